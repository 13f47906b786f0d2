"""Fusion: decides which tensors are materialized in buffers, and so what each kernel computes.

The graph is walked from its outputs. Each tensor is either inlined into its consumers, or materialized by a kernel of
its own. The rules depend only on how the tensor is accessed:

- A view is index arithmetic, and is inlined at no cost.
- An elementwise result is inlined if its accesses are few, in one kernel, and do not recompute elements.
- A reduction is inlined into a kernel that can compute it once per row, as in a softmax or a normalization.
- A contraction is inlined into the kernel that reads each of its elements once, which becomes its epilogue.
- A materialized tensor that is also concatenated or padded is written only to the concat buffer.
- A tensor that checks an index or a divisor is materialized if its consumers skip elements, so that all are checked.
- Nothing moves into or out of a loop or a branch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tenonrt.dims import Symbol, get_coefficient, get_unbacked_symbols, product, substitute
from tenonrt_loops.analysis.attention import MAX_HEAD_SIZE
from tenonrt_loops.fusion_groups import Access, AccessKind, FusionGroup, Storage
from tenonrt_loops.ir.indexing import Index, find_loop_indices
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import (
    IN_MEMORY_TYPES,
    Concat,
    Constant,
    Contraction,
    Elementwise,
    ExternCall,
    Gather,
    Reduce,
    StateStore,
    Tensor,
    View,
    sort_topologically,
    strip_views,
)

_MAX_INLINED_ACCESSES = 4
_MAX_EXPRESSION_DEPTH = 48
_MAX_VIEW_ACCESSES = 48
_MAX_VIEW_DEPTH = 2 * _MAX_EXPRESSION_DEPTH


class FusionPlan:
    """The kernels that compute `outputs`, and where each materialized tensor is stored."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.outputs = outputs
        self.groups: list[FusionGroup | ExternCall] = []
        """In execution order."""
        self.consumers: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.storages: dict[Tensor, Storage] = {}
        self.row_major_tensors = set(outputs)
        """The tensors whose layout is fixed: outputs, and the operands of extern calls."""
        self._accesses: dict[Tensor, dict[tuple[FusionGroup, Index, AccessKind], Access]] = defaultdict(dict)
        self._concat_copies: set[FusionGroup] = set()
        self._fully_computed: set[Tensor] = set()
        self._follows_contraction: set[Tensor] = set()
        self._follows_reduction: set[Tensor] = set()

        graph = sort_topologically(outputs)
        for tensor in graph:
            self._analyze_tensor(tensor)
        for tensor in reversed(graph):
            self._plan_tensor(tensor)
        self.groups.reverse()

    def _analyze_tensor(self, tensor: Tensor) -> None:
        """Records consumers, and whether `tensor` follows element for element from a contraction or a reduction."""
        for operand in tensor.operands:
            self.consumers[operand].append(tensor)
        if isinstance(tensor, ExternCall):
            self.row_major_tensors.update(tensor.operands)

        is_pointwise = isinstance(tensor, Elementwise) or (isinstance(tensor, View) and tensor.is_bijective)
        pointwise_operands = tensor.operands if is_pointwise else ()
        if isinstance(tensor, Reduce) or not self._follows_reduction.isdisjoint(pointwise_operands):
            self._follows_reduction.add(tensor)
        if isinstance(tensor, Contraction) or not self._follows_contraction.isdisjoint(pointwise_operands):
            self._follows_contraction.add(tensor)
        # An epilogue sees one tile, so it cannot use a statistic of a whole row.
        if any(map(self._is_broadcast_statistic, tensor.operands)):
            self._follows_contraction.discard(tensor)

    def _is_broadcast_statistic(self, tensor: Tensor) -> bool:
        return isinstance(tensor, View) and tensor.repeats_elements and tensor.operands[0] in self._follows_reduction

    def _plan_tensor(self, tensor: Tensor) -> None:
        """Inlines or materializes `tensor`, whose consumers have all been planned."""
        accesses = list(self._accesses.pop(tensor, {}).values())
        is_fully_read = any(map(self._reads_every_element, self.consumers[tensor]))
        would_skip_checks = not is_fully_read and _has_runtime_check(tensor)
        if tensor in self.row_major_tensors or would_skip_checks or not self._should_inline(tensor, accesses):
            self._materialize_tensor(tensor, accesses)
            return
        if is_fully_read:
            self._fully_computed.add(tensor)
        for access in accesses:
            self._inline_access(access)

    def _reads_every_element(self, consumer: Tensor) -> bool:
        return consumer in self._fully_computed and not (isinstance(consumer, View) and consumer.omits_elements)

    def _should_inline(self, tensor: Tensor, accesses: Sequence[Access]) -> bool:
        if isinstance(tensor, (IN_MEMORY_TYPES, Concat, ExternCall)):
            return False
        if isinstance(tensor, View):
            return len(accesses) <= _MAX_VIEW_ACCESSES and all(access.depth < _MAX_VIEW_DEPTH for access in accesses)
        if any(access.kind is AccessKind.MEMORY for access in accesses):
            return False
        if not tensor.operands:
            return True
        if len(accesses) > _MAX_INLINED_ACCESSES:
            return False
        if any(access.group.region is not tensor.region or access.depth > _MAX_EXPRESSION_DEPTH for access in accesses):
            return False
        if self._is_cheap_to_recompute(tensor) and all(map(_is_injective_value_access, accesses)):
            return True
        if any(access.group is not accesses[0].group for access in accesses):
            return False
        return self._should_inline_into_one_group(tensor, accesses)

    def _should_inline_into_one_group(self, tensor: Tensor, accesses: Sequence[Access]) -> bool:
        access = accesses[0]
        has_one_access = len(accesses) == 1
        if isinstance(tensor, Contraction):
            return has_one_access and _can_inline_contraction(access, tensor)
        if isinstance(tensor, Reduce):
            return has_one_access and _can_inline_reduction(access)
        if tensor in self._follows_contraction:
            # Unless the contraction can follow it into this group, it is better as the contraction's epilogue.
            return has_one_access and access.is_bijective and access.group.row_loops is None
        if all(access.is_injective for access in accesses):
            return True
        if tensor in self._follows_reduction:
            return has_one_access and _can_inline_reduction(access)
        if has_one_access and _is_scaled_constant(tensor):
            return True
        return product(tensor.shape) == 1

    def _is_cheap_to_recompute(self, tensor: Tensor) -> bool:
        """Whether it is like `x - mean(x)`, which costs less to compute in each consumer than to store."""
        match tensor:
            case Elementwise(op=ElementwiseOp.SUBTRACT, operands=(minuend, subtrahend)):
                return self._is_broadcast_statistic(subtrahend) and len(self.consumers[minuend]) > 1
        return False

    def _materialize_tensor(self, tensor: Tensor, accesses: Sequence[Access]) -> None:
        self._fully_computed.add(tensor)
        for access in accesses:
            access.is_materialized = True
        storage = self._eliminate_concat_copy(tensor, accesses) or Storage(tensor)
        self.storages[tensor] = storage
        if isinstance(tensor, Concat):
            self._add_concat_copies(tensor, storage)
        elif isinstance(tensor, ExternCall):
            self.groups.append(tensor)
        elif not isinstance(tensor, IN_MEMORY_TYPES):
            group = FusionGroup(storage, tensor.shape, tensor.region)
            group.root = Access(tensor, group, group.index, AccessKind.VALUE, True, True, depth=0)
            self.groups.append(group)
            self._inline_access(group.root)

    def _add_concat_copies(self, concat: Concat, storage: Storage) -> None:
        """Adds a group for each operand, which writes it to its part of `storage`."""
        for operand, offsets in reversed(list(zip(concat.operands, concat.offsets))):
            group = FusionGroup(storage.shift_by(offsets), operand.shape, concat.region)
            group.root = self._add_access(Access(operand, group, group.index, AccessKind.VALUE, True, True, depth=0))
            self.groups.append(group)
            # A loop may overwrite its initial state, so that copy must stay.
            is_initial_state = isinstance(concat, StateStore) and offsets[0] == 0
            if not is_initial_state:
                self._concat_copies.add(group)

    def _eliminate_concat_copy(self, tensor: Tensor, accesses: Sequence[Access]) -> Storage | None:
        """If a group only copies `tensor` into a concat buffer, removes that group and returns its destination."""
        if tensor in self.row_major_tensors or isinstance(tensor, (IN_MEMORY_TYPES, ExternCall, StateStore)):
            return None
        for access in accesses:
            group = access.group
            if group not in self._concat_copies or group.region is not tensor.region:
                continue
            # The producer could no longer choose its layout. A concat has no preference.
            if group.storage.owner in self.row_major_tensors and not isinstance(tensor, Concat):
                continue
            if _is_permuted_copy(group, access) and not _uses_other_unbacked_symbols(group, tensor):
                self.groups.remove(group)
                return Storage(group.storage.owner, partial(_map_copied_index, group, access.index))
        return None

    def _inline_access(self, access: Access) -> None:
        """Adds the accesses to operands that computing this element takes."""
        tensor = access.tensor
        if isinstance(tensor, View):
            is_injective = access.is_injective and not tensor.repeats_elements
            is_bijective = is_injective and access.is_bijective and not tensor.omits_elements
            index = tensor.map_index(access.index)
            self._add_operand(access, tensor.operands[0], index, access.kind, is_injective, is_bijective)
        elif isinstance(tensor, Gather):
            self._inline_gather(access, tensor)
        elif isinstance(tensor, Reduce):
            self._inline_reduction(access, tensor)
        elif isinstance(tensor, Contraction):
            self._inline_contraction(access, tensor)
        else:
            for operand in tensor.operands:
                self._add_operand(access, operand, access.index, access.kind, access.is_injective, access.is_bijective)

    def _inline_gather(self, access: Access, gather: Gather) -> None:
        data, indices = gather.operands
        start = gather.axis
        stop = start + len(indices.shape)
        indirect_index = access.group.create_loop(data.shape[start])
        access.bound_indices = (indirect_index,)
        data_index = (*access.index[:start], indirect_index, *access.index[stop:])
        self._add_operand(access, data, data_index, AccessKind.MEMORY)
        is_injective = access.is_injective and indices.shape == gather.shape
        self._add_operand(access, indices, access.index[start:stop], AccessKind.VALUE, is_injective)

    def _inline_reduction(self, access: Access, reduction: Reduce) -> None:
        (operand,) = reduction.operands
        access.group.row_loops = find_loop_indices(*access.index)
        loops = {axis: access.group.create_loop(operand.shape[axis]) for axis in reduction.axes}
        access.bound_indices = tuple(loops.values())
        index = tuple(loops.get(axis, coordinate) for axis, coordinate in enumerate(access.index))
        self._add_operand(access, operand, index, AccessKind.VALUE, is_injective=True)

    def _inline_contraction(self, access: Access, contraction: Contraction) -> None:
        left, right, *zero_points = contraction.operands
        access.group.contractions[access.kind] = contraction
        contracted_index = access.group.create_index(left.shape[len(access.index) :])
        access.bound_indices = tuple(loop for loop in contracted_index if isinstance(loop, Symbol))
        left_kind = AccessKind.SCORES if contraction.has_softmax else AccessKind.MEMORY
        for operand, kind in ((left, left_kind), (right, AccessKind.MEMORY)):
            outer_index = [0 if size == 1 else coordinate for coordinate, size in zip(access.index, operand.shape)]
            index = (*outer_index, *contracted_index)
            self._add_operand(access, operand, index, kind, is_injective=True, is_bijective=True)
        for zero_point in zero_points:
            self._add_operand(access, zero_point, (), AccessKind.VALUE)

    def _add_operand(
        self,
        consumer: Access,
        operand: Tensor,
        index: Index,
        kind: AccessKind,
        is_injective: bool = False,
        is_bijective: bool = False,
    ) -> None:
        access = Access(operand, consumer.group, index, kind, is_injective, is_bijective, consumer.depth + 1)
        consumer.operands.append(self._add_access(access))

    def _add_access(self, access: Access) -> Access:
        """Merges `access` with any earlier one to the same element in the same group, so that it is computed once."""
        merged = self._accesses[access.tensor].setdefault((access.group, access.index, access.kind), access)
        merged.is_injective &= access.is_injective
        merged.is_bijective &= access.is_bijective
        merged.depth = max(merged.depth, access.depth)
        return merged


def _is_permuted_copy(group: FusionGroup, access: Access) -> bool:
    """Whether `group` does nothing but copy the whole tensor of `access`, perhaps with its axes permuted."""
    source = group.root
    while isinstance(source.tensor, View) and source.operands and not source.is_materialized:
        source = source.operands[0]
    return (
        source is access
        and access.is_bijective
        and all(coordinate == 0 or coordinate in group.loops for coordinate in access.index)
        and find_loop_indices(*access.index) == group.loops
    )


def _uses_other_unbacked_symbols(copy: FusionGroup, source: Tensor) -> bool:
    """Whether the destination of `copy` depends on a symbol that may be bound only after `source` is computed."""
    symbols = get_unbacked_symbols(*copy.storage.owner.shape, *copy.storage.map_index(copy.index))
    return not symbols <= get_unbacked_symbols(*source.shape)


def _map_copied_index(copy: FusionGroup, read_index: Index, index: Index) -> Index:
    """Where `copy`, which reads its source at `read_index`, would have written the source's element at `index`."""
    loop_values = {loop: coordinate for loop, coordinate in zip(read_index, index) if isinstance(loop, Symbol)}
    return copy.storage.map_index(tuple(substitute(coordinate, loop_values) for coordinate in copy.index))


def _is_scaled_constant(tensor: Tensor) -> bool:
    """Whether it is a constant times a computed scalar, as a dynamically quantized GEMM's column scales are."""
    if not isinstance(tensor, Elementwise) or tensor.op is not ElementwiseOp.MULTIPLY:
        return False
    sources = [strip_views(operand) for operand in tensor.operands]
    computed = [source for source in sources if source.operands]
    has_constant = any(isinstance(source, Constant) for source in sources)
    return has_constant and len(computed) == 1 and product(computed[0].shape) == 1


def _has_runtime_check(tensor: Tensor) -> bool:
    return isinstance(tensor, Gather) or (isinstance(tensor, Elementwise) and tensor.error_message is not None)


def _is_injective_value_access(access: Access) -> bool:
    return access.is_injective and access.kind is AccessKind.VALUE


def _can_inline_contraction(access: Access, contraction: Contraction) -> bool:
    group = access.group
    if not access.is_bijective or group.row_loops is not None or access.kind in group.contractions:
        return False
    if access.kind is not AccessKind.SCORES:
        return True
    # It would be the product of the queries and keys of a fused attention.
    if contraction.dtype != group.contractions[AccessKind.VALUE].dtype:
        return False
    if contraction.contracted_rank != 1 or contraction.has_softmax:
        return False
    head_size = contraction.operands[0].shape[-1]
    return isinstance(head_size, int) and 1 < head_size <= MAX_HEAD_SIZE


def _can_inline_reduction(access: Access) -> bool:
    """Whether the access's index identifies a row of its kernel, and no two rows would compute the same element."""
    group = access.group
    row_loops = find_loop_indices(*access.index)
    if group.contractions or not row_loops <= group.loops or group.row_loops not in (None, row_loops):
        return False
    if access.is_injective:
        return True
    is_affine = all(get_coefficient(coordinate, loop) is not None for coordinate in access.index for loop in row_loops)
    return bool(row_loops) and is_affine
