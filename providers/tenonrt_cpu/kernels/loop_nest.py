"""The general kernel: any elementwise operations and reductions, vectorized over one loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_coefficient, total
from tenonrt_cpu.codegen.epilogue import has_high_latency_op
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.row_phases import ROWS_PER_TILE, emit_row_tiles, find_row_phases
from tenonrt_cpu.codegen.softmax import replace_softmax_divisions
from tenonrt_cpu.codegen.store_forwarding import forward_reduction_terms
from tenonrt_cpu.kernels.packing import pack_weights_along
from tenonrt_cpu.target import GRAIN_SIZE, VectorUnit, select_vector_width
from tenonrt_loops.analysis.kernel_key import parameterize_base_offsets
from tenonrt_loops.analysis.predication import match_row_predicate
from tenonrt_loops.ir.indexing import get_extent, get_lower_bound, get_size_hint, get_trip_count
from tenonrt_loops.ir.kernel_template import TEMPLATE_CACHE_SIZE, KernelTemplate, abstract_kernel, abstract_result
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Load, Reduction, Value
from tenonrt_loops.ir.loop_transforms import flatten_loops
from tenonrt_loops.ir.ops import UNARY_FLOAT_OPS, ElementwiseOp

_HORIZONTAL_REDUCTION_COST = 8
_LONG_REDUCTION_TERMS = 64
_ROUNDING_OPS = {ElementwiseOp.FLOOR, ElementwiseOp.CEIL, ElementwiseOp.RINT}
_OP_COSTS = {**dict.fromkeys(UNARY_FLOAT_OPS - _ROUNDING_OPS, 16), ElementwiseOp.DIVIDE: 6, ElementwiseOp.POWER: 60}
"""In simple operations. Any other operation costs 1."""


@dataclass(eq=False, repr=False)
class LoopNestKernel:
    """The nest `outer`, `major_row`, `minor_row`, `inner_loops`. A work item is one `outer` and a block of `major_row`.

    The first three loops enumerate the rows, and each reduction is computed once per row. `inner_loops` span a row.
    """

    kernel: Kernel
    outer: Symbol
    major_row: Symbol
    minor_row: Symbol | None
    """A vectorized row loop that is too short to divide among threads."""
    inner_loops: tuple[Symbol, ...]
    vectorizes_rows: bool
    """If true, the lanes hold `minor_row`, or without one `major_row`. Otherwise they hold each innermost loop."""
    lanes: int

    @property
    def work(self) -> Dim:
        return get_extent(self.outer) * get_extent(self.major_row) * self._major_row_work

    @property
    def _major_row_work(self) -> Dim:
        minor_row_count = 1 if self.minor_row is None else get_extent(self.minor_row)
        return _estimate_row_work(self.kernel, self.inner_loops) * minor_row_count

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder, 1 if self.vectorizes_rows else self.lanes)
        vectorizes_major_row = self.vectorizes_rows and self.minor_row is None
        step = self._select_row_width(self.major_row) if vectorizes_major_row else 1
        phases = self._find_row_phases()
        if phases:
            step = ROWS_PER_TILE
        row_count = root.emit_extent(self.major_row)
        row_work = root.emit_dim(self._major_row_work).max(1)
        block_rows = builder.constant(GRAIN_SIZE).ceil_div(row_work * step) * step
        block_count = row_count.ceil_div(block_rows)
        has_elements = root.emit_dim(get_trip_count(self.inner_loops)) > 0
        item_count = has_elements.select(root.emit_extent(self.outer) * block_count, 0)
        with builder.parallel_for(item_count, row_work * block_rows.min(row_count)) as work_item:
            block = root.bind({self.outer: work_item // block_count})
            start = work_item % block_count * block_rows
            block.hoist_invariants(self.kernel.value)
            stop = (start + block_rows).min(row_count)
            if phases:
                major_rows = emit_row_tiles(block, self.major_row, (start, stop), phases)
            else:
                major_rows = block.emit_overlapping_loop(self.major_row, step, (start, stop))
            for major_row in major_rows:
                for live_row in self._emit_if_live(major_row):
                    live_row.hoist_invariants(self.kernel.value)
                    for row in self._emit_minor_row_loop(live_row):
                        self._emit_row(row, self.kernel)

    def _find_row_phases(self) -> list[Value]:
        if self.vectorizes_rows or match_row_predicate(self.kernel, [self.outer, self.major_row]):
            return []
        return find_row_phases(self.kernel, self.major_row, self.inner_loops)

    def _emit_if_live(self, major_row: LoopScope) -> Iterator[LoopScope]:
        """Yields the scope in which to compute `major_row`. A dead row only stores its fill."""
        predicate = None if major_row.lanes else match_row_predicate(self.kernel, [self.outer, self.major_row])
        if predicate is None:
            yield major_row
            return
        builder = major_row.builder
        is_live = major_row.emit_value(predicate.is_live)
        with builder.emit_if(is_live):
            yield major_row.create_child()
        if predicate.fill:
            with builder.emit_if(~is_live):
                for row in self._emit_minor_row_loop(major_row.create_child()):
                    self._emit_row(row, predicate.fill)

    def _emit_minor_row_loop(self, scope: LoopScope) -> Iterable[LoopScope]:
        if self.minor_row is None:
            return [scope]
        return scope.emit_overlapping_loop(self.minor_row, self._select_row_width(self.minor_row))

    def _select_row_width(self, loop: Symbol) -> int:
        """The vectorization factor of a row loop."""
        extent = get_extent(loop)
        reductions = self.kernel.find_reductions()
        four_vectors = 4 * self.lanes
        suits_four_vectors = extent % four_vectors == 0 or get_lower_bound(extent) > 32 * self.lanes
        if not reductions and has_high_latency_op(self.kernel) and suits_four_vectors:
            return four_vectors  # This interleaves four dependency chains.
        if isinstance(extent, int) and extent >= four_vectors and _is_bytewise(self.kernel, loop):
            return select_vector_width(extent, four_vectors)  # A register holds four bytes for each float32 lane.
        term_counts = (get_size_hint(get_trip_count(reduction.loops)) for reduction in reductions)
        has_long_reduction = any(count >= _LONG_REDUCTION_TERMS for count in term_counts)
        if has_long_reduction and isinstance(extent, int) and extent >= four_vectors:
            return select_vector_width(extent, 2 * self.lanes)  # A reduction down columns then reads whole cache lines.
        return select_vector_width(extent, self.lanes)

    def _emit_row(self, row: LoopScope, kernel: Kernel) -> None:
        if self.vectorizes_rows or not self.inner_loops:
            for iteration in row.emit_loops(self.inner_loops, kernel.value):
                iteration.store_result(kernel)
            return
        *scalar_loops, vector_loop = self.inner_loops
        width = select_vector_width(get_extent(vector_loop), self.lanes)
        is_in_place = kernel.buffer in kernel.get_read_buffers()
        for scope in row.emit_loops(scalar_loops, kernel.value):
            scope.hoist_invariants(kernel.value)
            emit_loop = scope.emit_vector_loop if is_in_place else scope.emit_overlapping_loop
            for iteration in emit_loop(vector_loop, width):
                iteration.store_result(kernel)


def schedule_loop_nest(kernel: Kernel, unit: VectorUnit) -> LoopNestKernel:
    """Kernels with one template share all but the packing of their weights."""
    lanes = unit.get_lane_count()
    template, bindings = abstract_kernel(kernel)
    roles = _assign_loop_roles(template, lanes)
    if roles.vector_row is not None:
        packed_kernel = pack_weights_along(kernel, roles.vector_row)
        if packed_kernel.value is not kernel.value:
            template, bindings = abstract_kernel(packed_kernel)
    template, create_schedule = _schedule_template(template, roles, lanes)
    return create_schedule(template.instantiate(bindings, kernel))


class _LoopRoles(NamedTuple):
    row_loops: tuple[Symbol, ...]
    inner_loops: tuple[Symbol, ...]
    vector_row: Symbol | None


@lru_cache(TEMPLATE_CACHE_SIZE)
def _assign_loop_roles(template: KernelTemplate, lanes: int) -> _LoopRoles:
    kernel = template.instantiate(template.create_placeholders())
    row_loops = tuple(_find_row_loops(kernel))
    inner_loops = tuple(loop for loop in kernel.loops if loop not in row_loops)
    return _LoopRoles(row_loops, inner_loops, _select_vectorized_row_loop(kernel, row_loops, inner_loops, lanes))


@lru_cache(TEMPLATE_CACHE_SIZE)
def _schedule_template(
    template: KernelTemplate, roles: _LoopRoles, lanes: int
) -> tuple[KernelTemplate, Callable[[Kernel], LoopNestKernel]]:
    """Returns the transformed template, and a function that returns the schedule of an instance of it."""
    placeholders = template.create_placeholders()
    kernel = template.instantiate(placeholders)
    row_loops, inner_loops, vector_row = roles
    scalar_rows = [loop for loop in row_loops if loop != vector_row]
    major_rows = scalar_rows[-1:]
    minor_row = None
    if vector_row is not None:
        work = get_extent(vector_row) * _estimate_row_work(kernel, inner_loops)
        if scalar_rows and isinstance(work, int) and 0 < work < GRAIN_SIZE:
            minor_row = vector_row
        else:
            major_rows = [vector_row]
    kernel, major_row = flatten_loops(kernel, major_rows, "major_row")
    kernel, outer = flatten_loops(kernel, [loop for loop in scalar_rows if loop not in major_rows], "outer")
    kernel = parameterize_base_offsets(kernel)
    if inner_loops:
        kernel = replace_softmax_divisions(kernel)
    if vector_row is None and len(inner_loops) == 1:
        kernel = forward_reduction_terms(kernel, inner_loops[0])

    def create_schedule(instance: Kernel) -> LoopNestKernel:
        return LoopNestKernel(instance, outer, major_row, minor_row, inner_loops, vector_row is not None, lanes)

    return abstract_result(kernel, placeholders), create_schedule


def _is_bytewise(kernel: Kernel, loop: Symbol) -> bool:
    """Whether every value that depends on `loop` has one byte, and is a contiguous load or a simple operation."""

    def is_simple(value: Value) -> bool:
        if isinstance(value, Load):
            has_invariant_indices = all(loop not in index.free_indices for index in value.operands)
            return has_invariant_indices and get_coefficient(value.offset, loop) == 1
        return isinstance(value, Apply) and not value.check and value.op not in _OP_COSTS

    varying_values = (value for value in kernel.value.walk() if loop in value.free_indices)
    has_contiguous_bytes = kernel.buffer.dtype.itemsize == 1 and get_coefficient(kernel.offset, loop) == 1
    return has_contiguous_bytes and all(value.dtype.itemsize == 1 and is_simple(value) for value in varying_values)


def _find_row_loops(kernel: Kernel) -> list[Symbol]:
    """The loops on which a reduction depends, or all loops if there is no reduction."""
    reductions = kernel.find_reductions()
    if not reductions:
        return list(kernel.loops)
    return [loop for loop in kernel.loops if any(loop in reduction.free_indices for reduction in reductions)]


def _select_vectorized_row_loop(
    kernel: Kernel, row_loops: Sequence[Symbol], inner_loops: Sequence[Symbol], lanes: int
) -> Symbol | None:
    """The cheapest row loop to vectorize. None if it is cheaper to vectorize the innermost loops."""
    costs: dict[Symbol | None, float] = {
        loop: _estimate_memory_instructions(kernel, lanes, {loop}) for loop in reversed(row_loops)
    }
    reductions = kernel.find_reductions()
    if reductions:
        innermost_loops = set(inner_loops[-1:]).union(*(reduction.loops[-1:] for reduction in reductions))
        horizontal_cost = _HORIZONTAL_REDUCTION_COST * len(reductions) * get_size_hint(get_trip_count(row_loops))
        costs[None] = _estimate_memory_instructions(kernel, lanes, innermost_loops) + horizontal_cost
    return min(costs, key=costs.__getitem__, default=None)


def _estimate_memory_instructions(kernel: Kernel, lanes: int, vector_loops: set[Symbol]) -> float:
    """The approximate count of loads and stores, if `vector_loops` are vectorized."""
    loads = kernel.find_loads()
    gather_loops = {load.offset: load.operands[0].free_indices for load in loads if load.indirect_indices}

    def estimate_access(offset: Dim, loops: frozenset[Symbol], can_repack: bool) -> float:
        count = float(get_size_hint(get_trip_count(loops)))
        for loop in vector_loops & loops:
            stride = get_coefficient(offset, loop)
            if (can_repack or stride == 1) and loop not in gather_loops.get(offset, ()):
                instructions_per_vector = 1.0
            elif stride == 2 and offset is not kernel.offset:
                instructions_per_vector = 3.0  # Two loads and a shuffle.
            else:
                instructions_per_vector = 1.5 * lanes
            active_lanes = max(1, min(lanes, get_size_hint(get_extent(loop))))
            count *= instructions_per_vector / active_lanes
        return count

    cost = estimate_access(kernel.offset, frozenset(kernel.loops), can_repack=False)
    for load in loads:
        can_repack = load.buffer.weight is not None and not load.indirect_indices
        cost += estimate_access(load.offset, load.free_indices, can_repack)
    return cost


def _estimate_row_work(kernel: Kernel, inner_loops: Sequence[Symbol]) -> Dim:
    elementwise_work = get_trip_count(inner_loops) * _count_operations(kernel.value)
    reductions = kernel.find_reductions()
    reduction_work = [get_trip_count(reduction.loops) * _count_operations(reduction) for reduction in reductions]
    return total([elementwise_work, *reduction_work])


def _count_operations(root: Value) -> int:
    """The cost of evaluating `root` once, excluding the reductions nested in it."""
    visited = {root}
    pending = [root]
    count = 1
    while pending:
        value = pending.pop()
        if isinstance(value, Apply):
            count += _OP_COSTS.get(value.op, 1)
        elif isinstance(value, Load):
            count += 1
        if value is root or not isinstance(value, Reduction):
            pending += [operand for operand in set(value.operands) if operand not in visited]
            visited.update(value.operands)
    return count
