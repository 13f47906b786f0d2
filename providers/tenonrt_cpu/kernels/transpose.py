"""Elementwise kernels that load along one loop and store along another, with 8 × 8 register transposes."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, get_coefficient
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.register_transpose import transpose_vectors
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.analysis.kernel_key import parameterize_base_offsets
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Kernel, Load
from tenonrt_loops.ir.loop_transforms import flatten_loops

_TILE_SIZE = 8
# A block reads and writes whole cache lines, and fits in L1.
_BLOCK_ROWS = 32
_BLOCK_COLUMNS = 128
_WORK_PER_ELEMENT = 4


@dataclass(eq=False, repr=False)
class TransposeKernel:
    """The result is contiguous along `column`, and each of `transposed_loads` along `row`. A work item is a block."""

    kernel: Kernel
    transposed_loads: list[Load]
    outer: Symbol
    row: Symbol
    column: Symbol

    @property
    def work(self) -> Dim:
        return get_trip_count([self.outer, self.row, self.column]) * _WORK_PER_ELEMENT

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        height = root.emit_extent(self.row)
        width = root.emit_extent(self.column)
        row_blocks = height.ceil_div(_BLOCK_ROWS)
        column_blocks = width.ceil_div(_BLOCK_COLUMNS)
        block_work = height.min(_BLOCK_ROWS) * width.min(_BLOCK_COLUMNS) * _WORK_PER_ELEMENT
        with builder.parallel_for(root.emit_extent(self.outer) * column_blocks * row_blocks, block_work) as work_item:
            scope = root.bind({self.outer: work_item // row_blocks // column_blocks})
            row_block = work_item % row_blocks
            column_block = work_item // row_blocks % column_blocks
            rows = row_block * _BLOCK_ROWS, (row_block * _BLOCK_ROWS + _BLOCK_ROWS).min(height)
            columns = column_block * _BLOCK_COLUMNS, (column_block * _BLOCK_COLUMNS + _BLOCK_COLUMNS).min(width)
            scope.hoist_invariants(self.kernel.value)
            fits_tile = height.min(width) >= _TILE_SIZE
            with (
                builder.emit_if(fits_tile),
                builder.loop(*rows, _TILE_SIZE) as y,
                builder.loop(*columns, _TILE_SIZE) as x,
            ):  # The last tile of each axis overlaps the previous one.
                self._emit_tile(scope.create_child(), y.min(height - _TILE_SIZE), x.min(width - _TILE_SIZE))
            with builder.emit_if(~fits_tile), builder.loop(*rows) as y, builder.loop(*columns) as x:
                scope.bind({self.row: y, self.column: x}).store_result(self.kernel)

    def _emit_tile(self, scope: LoopScope, y: Val, x: Val) -> None:
        builder = scope.builder
        tiles = {load: builder.allocate_scratch(load.dtype, _TILE_SIZE**2) for load in self.transposed_loads}
        for load, tile in tiles.items():
            origin = scope.bind({self.row: y, self.column: x}).emit_pointer(load.buffer, load.offset)
            columns = [
                (origin + scope.emit_stride(load, self.column) * index).load(_TILE_SIZE) for index in range(_TILE_SIZE)
            ]
            for index, vector in enumerate(transpose_vectors(columns)):
                (tile + index * _TILE_SIZE).store(vector)
        lanes = scope.bind_lanes(self.column, x, _TILE_SIZE)
        lanes.hoist_invariants(self.kernel.value)
        is_plain_copy = self.kernel.value in tiles
        for row in builder.iterate_range(_TILE_SIZE, unroll=is_plain_copy):
            loaded = {load: (tile + row * _TILE_SIZE).load(_TILE_SIZE) for load, tile in tiles.items()}
            lanes.bind({self.row: y + row, **loaded}).store_result(self.kernel)


def schedule_transpose(kernel: Kernel) -> TransposeKernel | None:
    if kernel.find_reductions() or len(kernel.loops) < 2:
        return None
    *other_loops, column = kernel.loops
    if get_coefficient(kernel.offset, column) != 1:
        return None
    for row in reversed(other_loops):
        fits_tile = all(get_size_hint(get_extent(loop)) >= _TILE_SIZE for loop in (row, column))
        if fits_tile and _find_transposed_loads(kernel, row, column):
            kernel, outer = flatten_loops(kernel, [loop for loop in other_loops if loop != row], "outer")
            kernel = parameterize_base_offsets(kernel)
            return TransposeKernel(kernel, _find_transposed_loads(kernel, row, column), outer, row, column)
    return None


def _find_transposed_loads(kernel: Kernel, row: Symbol, column: Symbol) -> list[Load]:
    """The loads that are contiguous along `row`, and whose stride along `column` would be slow to vectorize."""
    return [
        load
        for load in kernel.find_loads()
        if not load.indirect_indices
        and load.dtype.kind != "b"
        and get_coefficient(load.offset, row) == 1
        and get_coefficient(load.offset, column) not in (None, 0, 1, 2)
    ]
