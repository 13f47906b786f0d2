"""Lowers fusion groups to loop IR kernels, and chooses the memory layout of each materialized tensor."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from tenonrt.dims import Dim, Symbol, get_coefficient, get_symbols, product, substitute
from tenonrt.plugin import INDEX_FAULT, DType, Shape
from tenonrt_loops.analysis.float16 import infer_float16_dtype
from tenonrt_loops.analysis.gemm import match_gemm
from tenonrt_loops.fusion import FusionPlan
from tenonrt_loops.fusion_groups import Access, FusionGroup
from tenonrt_loops.ir import tensor_ir
from tenonrt_loops.ir.dtypes import BOOL, INT64
from tenonrt_loops.ir.indexing import Index, compute_dense_strides, compute_offset, get_extent, get_size_hint
from tenonrt_loops.ir.kernel_template import TEMPLATE_CACHE_SIZE, KernelTemplate, abstract_kernel, abstract_result
from tenonrt_loops.ir.loop_ir import (
    Apply,
    Buffer,
    Dot,
    ExternKernel,
    IndexExpr,
    Kernel,
    Literal,
    Load,
    Program,
    Reduction,
    RuntimeCheck,
    SequentialLoop,
    SoftmaxDot,
    Value,
)
from tenonrt_loops.ir.loop_transforms import (
    coalesce_loops,
    find_dominant_offset,
    sort_loops_by_stride,
    split_divided_loops,
)
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.resizable_buffers import AliasBuffer, Allocation
from tenonrt_loops.ir.sequential_loops import group_kernels_by_loop
from tenonrt_loops.ir.tensor_ir import Tensor
from tenonrt_loops.ir.undefined import UndefinedFill, UndefinedLiteral

_ROW_MAJOR_TYPES = (*tensor_ir.IN_MEMORY_TYPES, tensor_ir.StateStore, tensor_ir.ExternCall)


@dataclasses.dataclass(frozen=True)
class _LayoutHints:
    """What the consumers of a tensor contribute to the choice of its layout."""

    shape: Shape
    read_order: tuple[int, ...]
    prefers_row_major: bool


def lower_to_loops(plan: FusionPlan) -> Program:
    return _ProgramBuilder(plan).build_program()


class _ProgramBuilder:
    def __init__(self, plan: FusionPlan) -> None:
        self._plan = plan
        self._inputs: dict[int, Buffer] = {}
        self._buffers: dict[Tensor, Buffer] = {}
        self._allocations: dict[Tensor, Allocation] = defaultdict(Allocation)
        self._float16_dtypes: dict[Tensor, DType | None] = {}
        self._strides = {tensor: compute_dense_strides(tensor.shape) for tensor in plan.row_major_tensors}
        self._sequential_loops: dict[tensor_ir.Region, SequentialLoop] = {}
        self._values: dict[Access, Value] = {}
        """Those of the group being lowered."""

    def build_program(self) -> Program:
        outputs = [self._get_buffer(tensor) for tensor in self._plan.outputs if not tensor_ir.is_size_binding(tensor)]
        kernels = [
            self._lower_group(group) if isinstance(group, FusionGroup) else self._lower_extern_call(group)
            for group in self._plan.groups
        ]
        for buffer in (*self._inputs.values(), *outputs):
            buffer.tail_padding = None
        return Program(self._inputs, outputs, group_kernels_by_loop(kernels))

    def _get_buffer(self, tensor: Tensor) -> Buffer:
        if isinstance(tensor, _ROW_MAJOR_TYPES) and tensor not in self._strides:
            self._strides[tensor] = compute_dense_strides(tensor.shape)
        owner = tensor.storage if isinstance(tensor, tensor_ir.StateStore | tensor_ir.StateLoad) else tensor
        if isinstance(owner, tensor_ir.ResizableStorage):
            alias = AliasBuffer(tensor.dtype, product(tensor.shape), allocation=self._allocations[owner])
            return self._buffers.setdefault(tensor, alias)
        if owner not in self._buffers:
            weight = tensor.weight if isinstance(tensor, tensor_ir.Constant) else None
            size = product(tensor.shape)
            float16_dtype = infer_float16_dtype(tensor, self._float16_dtypes)
            self._buffers[owner] = Buffer(tensor.dtype, size, weight, float16_dtype=float16_dtype)
        if isinstance(tensor, tensor_ir.Input):
            self._inputs[tensor.input_index] = self._buffers[owner]
        return self._buffers[owner]

    def _lower_region(self, region: tensor_ir.Region | None) -> SequentialLoop | None:
        if region is None:
            return None
        if region not in self._sequential_loops:
            condition = self._get_buffer(region.condition) if region.condition else None
            parent = self._lower_region(region.parent)
            self._sequential_loops[region] = SequentialLoop(region.counter, region.trip_count, parent, condition)
        return self._sequential_loops[region]

    def _lower_extern_call(self, call: tensor_ir.ExternCall) -> ExternKernel:
        return ExternKernel(
            call.params,
            inputs=tuple(map(self._get_buffer, call.operands)),
            input_shapes=call.input_shapes,
            buffer=self._get_buffer(call),
            source_nodes=(call.source_node,),
            enclosing_loop=self._lower_region(call.region),
        )

    def _lower_group(self, group: FusionGroup) -> Kernel:
        self._values = {}
        value = self._lower_access(group.root)
        target = group.storage.owner
        source_nodes = self._collect_source_nodes() or (target.source_node,)
        loops = tuple(loop for loop in group.index if isinstance(loop, Symbol))
        kernel = Kernel(loops, self._get_buffer(target), 0, value, source_nodes, self._lower_region(group.region))
        layout = self._strides[target] if target in self._strides else self._find_layout_hints(target)
        template, bindings = abstract_kernel(kernel)
        template, self._strides[target] = _add_store(template, group.storage.map_index(group.index), layout)
        return template.instantiate(bindings, kernel)

    def _collect_source_nodes(self) -> tuple[str, ...]:
        """The nodes that the group being lowered computes."""
        source_nodes: list[str] = []
        for access in self._values:
            if access.operands and not access.is_materialized:
                if isinstance(access.tensor, tensor_ir.Contraction):
                    source_nodes += access.tensor.softmax_nodes
                source_nodes.append(access.tensor.source_node)
        return tuple(dict.fromkeys(source_nodes))

    def _find_layout_hints(self, target: Tensor) -> _LayoutHints:
        order = list(range(len(target.shape)))
        match self._plan.consumers[target]:
            case [tensor_ir.View(permutation=(*outer_axes, last_axis))] if last_axis == order[-1]:
                # Stored in the order in which it is read, so that a reshape after the transpose is free too.
                order = [*outer_axes, last_axis]
        return _LayoutHints(tuple(target.shape), tuple(order), self._is_gathered_into_row_major(target))

    def _is_gathered_into_row_major(self, tensor: Tensor) -> bool:
        """Whether a larger row-major tensor is interpolated from it. The smaller kernel should do the transposing."""
        consumers = self._plan.consumers
        if not consumers[tensor] or not all(isinstance(consumer, tensor_ir.Gather) for consumer in consumers[tensor]):
            return False
        result = consumers[tensor][0]
        while result not in self._plan.storages and isinstance(consumers[result][0], tensor_ir.Elementwise):
            result = consumers[result][0]
        is_larger = get_size_hint(product(result.shape)) > get_size_hint(product(tensor.shape))
        return is_larger and result in self._plan.row_major_tensors

    def _lower_access(self, access: Access) -> Value:
        if access not in self._values:
            self._values[access] = self._lower_load(access) if access.is_materialized else self._lower_inlined(access)
        return self._values[access]

    def _lower_load(self, access: Access) -> Value:
        owner, map_index = self._plan.storages[access.tensor]
        buffer = self._get_buffer(owner)
        return Load(owner.dtype, buffer=buffer, offset=compute_offset(map_index(access.index), self._strides[owner]))

    def _lower_inlined(self, access: Access) -> Value:
        tensor = access.tensor
        operands = tuple(map(self._lower_access, access.operands))
        match tensor:
            case tensor_ir.View():
                return operands[0]
            case tensor_ir.Elementwise():
                message = tensor.error_message
                check = None if message is None else RuntimeCheck(tensor.source_node, message)
                return Apply(tensor.dtype, operands, op=tensor.op, check=check)
            case UndefinedFill():
                return UndefinedLiteral(tensor.dtype, value=tensor.value)
            case tensor_ir.Fill():
                return Literal(tensor.dtype, value=tensor.value)
            case tensor_ir.Iota():
                return IndexExpr(tensor.dtype, dim=access.index[0])
            case tensor_ir.DimVector():
                return _select_dim(tensor.values, access.index[0])
            case tensor_ir.Gather():
                return _build_indirect_load(tensor, operands[0], operands[1], access.bound_indices[0])
            case tensor_ir.Reduce():
                return Reduction(tensor.dtype, operands, op=tensor.op, loops=access.bound_indices)
            case tensor_ir.Contraction(has_softmax=True):
                return SoftmaxDot(tensor.dtype, operands, loops=access.bound_indices, zero_nans=tensor.zero_nans)
            case tensor_ir.Contraction():
                return Dot(tensor.dtype, operands, loops=access.bound_indices)
        raise AssertionError(f"a {type(tensor).__name__} cannot be inlined")


@lru_cache(TEMPLATE_CACHE_SIZE)
def _add_store(template: KernelTemplate, index: Index, layout: Index | _LayoutHints) -> tuple[KernelTemplate, Index]:
    """Returns the kernel that stores at `index`, with its loops simplified, and the strides of its buffer.

    `layout` is those strides if they are already fixed. Otherwise they are chosen from the loops after they are split.
    """
    placeholders = template.create_placeholders()
    kernel, substitutions = split_divided_loops(template.instantiate(placeholders))
    index = tuple(substitute(coordinate, substitutions) for coordinate in index)
    if isinstance(layout, _LayoutHints):
        strides = compute_dense_strides(layout.shape, _choose_axis_order(kernel, index, layout))
    else:
        strides = layout
    kernel = coalesce_loops(dataclasses.replace(kernel, offset=compute_offset(index, strides)))
    return abstract_result(kernel, placeholders), strides


def _choose_axis_order(kernel: Kernel, index: Index, hints: _LayoutHints) -> list[int]:
    """The layout of the result, outermost axis first. A GEMM makes its columns contiguous; others follow their input.

    That alone makes a convolutional network run channels-last from its first layer on.
    """
    order = list(hints.read_order)
    gemm = match_gemm(kernel)
    if gemm:
        return sorted(order, key=lambda axis: gemm.column in get_symbols(index[axis]))
    if hints.prefers_row_major:
        return sorted(order)
    if order != sorted(order) or any(isinstance(value, SoftmaxDot) for value in kernel.value.walk()):
        return order
    return _match_input_layout(kernel, index)


def _match_input_layout(kernel: Kernel, index: Index) -> list[int]:
    """Orders the axes of `index` as the kernel's dominant load orders their loops. Constant axes do not move."""
    loops = sort_loops_by_stride(kernel.loops, find_dominant_offset(kernel.value, kernel.loops))
    innermost_depths: dict[int, int] = {}
    for axis, coordinate in enumerate(index):
        for depth, loop in enumerate(loops):
            if get_coefficient(coordinate, loop) != 0:
                innermost_depths[axis] = depth
    sorted_axes = iter(sorted(innermost_depths, key=innermost_depths.__getitem__))
    return [next(sorted_axes) if axis in innermost_depths else axis for axis in range(len(index))]


def _build_indirect_load(gather: tensor_ir.Gather, data: Value, index: Value, indirect_index: Symbol) -> Load:
    """`data` is a load whose offset contains `indirect_index`, which becomes `index` after a bounds check."""
    assert isinstance(data, Load)
    check = RuntimeCheck(gather.source_node, INDEX_FAULT.replace("{axis}", str(gather.axis)))
    axis_size = IndexExpr(INT64, dim=get_extent(indirect_index))
    checked_index = Apply(INT64, (index, axis_size), op=ElementwiseOp.NORMALIZE_INDEX, check=check)
    return dataclasses.replace(data, operands=(checked_index,), indirect_indices=(indirect_index,))


def _select_dim(dims: Sequence[Dim], index: Dim) -> Value:
    """`dims[index]`, as a balanced tree of selects."""
    if isinstance(index, int) and 0 <= index < len(dims):
        return IndexExpr(INT64, dim=dims[index])
    if isinstance(index, int) or len(dims) == 1:
        return IndexExpr(INT64, dim=dims[0])
    middle = len(dims) // 2
    is_low = Apply(BOOL, (IndexExpr(INT64, dim=index), IndexExpr(INT64, dim=middle)), op=ElementwiseOp.LESS)
    low = _select_dim(dims[:middle], index)
    high = _select_dim(dims[middle:], index - middle)
    return Apply(INT64, (is_low, low, high), op=ElementwiseOp.WHERE)
