"""The generic kernel for elementwise operations and reductions, and its sequential variant for scans."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, ceil_div, get_coefficient, substitute
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.thread_groups import SATURATING_THREAD_COUNT, compute_grid, iterate_rows
from tenonrt_cuda.codegen.vectorization import MAX_LANE_COUNT, choose_lane_count, split_lanes
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, WARP_SIZE, Grid, KernelWriter
from tenonrt_cuda.ir.scatter import split_scatter
from tenonrt_loops.analysis.kernel_key import parameterize_base_offsets
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Kernel, Reduction, Value
from tenonrt_loops.ir.loop_transforms import find_dominant_offset, flatten_loops

_MIN_GROUP_ROW_LENGTH = 32
_ITERATIONS_PER_THREAD = 4


@dataclass
class LoopNestKernel:
    """Computes the reductions once for each `row`, and then stores the row's outputs in the loop `inner`.

    A thread group may share a row. It does if the row `is_contiguous`, so that a warp's loads coalesce, and otherwise
    only if there are too few rows to saturate the GPU. A `group_size` of None is chosen at launch.
    """

    kernel: Kernel
    row: Symbol
    inner: Symbol
    group_size: int | None
    is_contiguous: bool
    store_lane: Symbol | None
    reduction_lanes: tuple[Symbol, ...]

    def get_extents(self) -> list[Dim]:
        """Returns the row count, the output count of a row, and the outer trip count of each reduction."""
        reduction_lengths = [get_trip_count(reduction.loops[:1]) for reduction in self.kernel.find_reductions()]
        return [get_extent(self.row), get_extent(self.inner), *reduction_lengths]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        row_count, *lengths = extents
        if not (row_count and lengths[0]):
            return Grid(0)
        if self.group_size:
            return compute_grid(row_count, self.group_size)
        threads_per_row = SATURATING_THREAD_COUNT // row_count
        if threads_per_row >= BLOCK_SIZE and self._has_dynamic_length():
            return compute_grid(row_count, BLOCK_SIZE)  # The grid, and so the CUDA graph, is the same as a row grows.
        useful_threads = max(lengths) // _ITERATIONS_PER_THREAD
        min_group_size = WARP_SIZE if self.is_contiguous else 1
        return compute_grid(row_count, min(max(threads_per_row, min_group_size), useful_threads))

    def emit(self, writer: KernelWriter) -> None:
        root_scope = CodegenScope(writer, self.reduction_lanes)
        with iterate_rows(writer, root_scope.emit_dim(get_extent(self.row)), self.group_size) as row:
            scope = root_scope.create_child({self.row: row.row_index}).hoist_divisions(self.kernel)
            for reduction in _sort_reductions(self.kernel.value, set()):
                if self.group_size != 1:
                    scope.reduce_in_group(reduction, row.rank, self.group_size)
                elif self.store_lane not in reduction.free_indices:
                    scope.emit_value(reduction)
            with (
                writer.emit_block(f"if ({row.in_bounds})"),
                scope.iterate_in_group(self.inner, row.rank, self.group_size) as inner_scope,
            ):
                inner_scope.emit_store(self.kernel, self.store_lane)

    def _has_dynamic_length(self) -> bool:
        return not all(isinstance(length, int) for length in self.get_extents()[1:])


@dataclass
class Scan:
    """A sequential loop in which each thread reads only its own earlier stores, so one launch runs all iterations."""

    kernel: Kernel
    row: Symbol
    counter: Symbol
    trip_count: Dim

    def get_extents(self) -> list[Dim]:
        return [get_extent(self.row)]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        return compute_grid(extents[0])

    def emit(self, writer: KernelWriter) -> None:
        root_scope = CodegenScope(writer)
        with (
            iterate_rows(writer, root_scope.emit_dim(get_extent(self.row)), 1) as row,
            writer.emit_block(f"if ({row.in_bounds})"),
            writer.emit_loop(0, root_scope.emit_dim(self.trip_count)) as counter,
        ):
            root_scope.create_child({self.row: row.row_index, self.counter: counter}).emit_store(self.kernel)


def plan_loop_nest(kernel: Kernel) -> LoopNestKernel:
    reductions = kernel.find_reductions()
    row_loops, inner_loops = _split_row_loops(kernel)
    loop_nests = [inner_loops, *(reduction.loops for reduction in reductions)]
    is_grouped = any(get_size_hint(get_trip_count(loops)) >= _MIN_GROUP_ROW_LENGTH for loops in loop_nests)
    is_contiguous = _has_contiguous_rows(kernel, inner_loops)

    reduction_lanes: list[Symbol] = []
    if is_grouped:
        reduction_nests = dict.fromkeys(reduction.loops for reduction in reductions if reduction.loops)
        for index, loops in enumerate(reduction_nests):
            kernel, lane = _vectorize_reductions(kernel, loops, f"reduction {index}")
            if lane is not None:
                reduction_lanes.append(lane)

    store_lane = None
    store_loops = inner_loops if inner_loops or is_grouped else row_loops
    has_static_reductions = all(isinstance(get_trip_count(reduction.loops), int) for reduction in reductions)
    if store_loops and (inner_loops or has_static_reductions):
        lane_count = _choose_store_lane_count(kernel, store_loops[-1])
        if lane_count > 1:
            kernel, vector_loop, store_lane = split_lanes(kernel, store_loops[-1], lane_count)
            store_loops[-1] = vector_loop  # This updates `inner_loops` or `row_loops`.

    kernel, row = flatten_loops(kernel, row_loops, "row")
    kernel, inner = flatten_loops(kernel, inner_loops, "inner")
    kernel = parameterize_base_offsets(kernel, MAX_LANE_COUNT)
    schedule = LoopNestKernel(kernel, row, inner, 1, is_contiguous, store_lane, tuple(reduction_lanes))
    if is_grouped:
        schedule.group_size = _choose_static_group_size(schedule.get_extents()[1:]) if is_contiguous else None
    return schedule


def _split_row_loops(kernel: Kernel) -> tuple[list[Symbol], list[Symbol]]:
    """Returns the loops that some reduction varies with, and the others. Without reductions all are row loops."""
    reductions = kernel.find_reductions()
    if not reductions:
        return list(kernel.loops), []
    row_loops = [loop for loop in kernel.loops if any(loop in reduction.free_indices for reduction in reductions)]
    return row_loops, [loop for loop in kernel.loops if loop not in row_loops]


def _has_contiguous_rows(kernel: Kernel, inner_loops: Sequence[Symbol]) -> bool:
    """Whether a row's stores, or the loads of one of its reductions, have unit stride."""
    if inner_loops and get_coefficient(kernel.offset, inner_loops[-1]) == 1:
        return True
    return any(_is_contiguous(reduction, reduction.loops) for reduction in kernel.find_reductions() if reduction.loops)


def _is_contiguous(value: Value, loops: Sequence[Symbol]) -> bool:
    return get_coefficient(find_dominant_offset(value, loops), loops[-1]) == 1


def _vectorize_reductions(kernel: Kernel, loops: Sequence[Symbol], name: str) -> tuple[Kernel, Symbol | None]:
    """Flattens the reduction `loops` into one for a thread group to divide. Returns the lane loop, if vectorized."""
    *outer_loops, last_loop = loops
    reductions = [reduction for reduction in kernel.find_reductions() if reduction.loops == loops]
    operands = [operand for reduction in reductions for operand in reduction.operands]
    lane = None
    if any(_is_contiguous(operand, loops) for operand in operands):
        lane_count = choose_lane_count(last_loop, operands)
        if lane_count > 1:
            kernel, last_loop, lane = split_lanes(kernel, last_loop, lane_count)
    kernel, _ = flatten_loops(kernel, [*outer_loops, last_loop], name)
    return kernel, lane


def _choose_store_lane_count(kernel: Kernel, loop: Symbol) -> int:
    element, _, index = split_scatter(kernel)
    if get_coefficient(kernel.offset, loop) != 1 or (index is not None and loop in index.free_indices):
        return 1
    return choose_lane_count(loop, [element])


def _choose_static_group_size(lengths: Sequence[Dim]) -> int | None:
    """Returns at least a warp if the row fills one, and more above `_ITERATIONS_PER_THREAD`. None for dynamic rows."""
    if not all(isinstance(length, int) for length in lengths):
        return None
    length = max(map(get_size_hint, lengths))
    thread_count = max(min(length, WARP_SIZE), get_size_hint(ceil_div(length, _ITERATIONS_PER_THREAD)), 2)
    return min(1 << (thread_count - 1).bit_length(), BLOCK_SIZE)


def plan_scan(kernel: Kernel) -> Scan | None:
    """`kernel` is the whole body of its sequential loop. Returns None if a thread needs another thread's results."""
    loop = kernel.enclosing_loop
    assert loop is not None
    if kernel.find_reductions():
        return None
    previous_offset = substitute(kernel.offset, {loop.counter: loop.counter - 1})
    if any(load.buffer is kernel.buffer and load.offset != previous_offset for load in kernel.find_loads()):
        return None
    kernel, row = flatten_loops(dataclasses.replace(kernel, enclosing_loop=None), kernel.loops, "row")
    return Scan(kernel, row, loop.counter, loop.trip_count)


def _sort_reductions(value: Value, visited: set[Value]) -> list[Reduction]:
    """Returns the reductions in `value` in topological order."""
    if value in visited:
        return []
    visited.add(value)
    nested = [reduction for operand in value.operands for reduction in _sort_reductions(operand, visited)]
    return [*nested, value] if isinstance(value, Reduction) else nested
