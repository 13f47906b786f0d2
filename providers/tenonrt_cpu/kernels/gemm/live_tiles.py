"""Skips the row tiles of a GEMM in which every row is dead."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from tenonrt.dims import Symbol
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile, RowTiling
from tenonrt_cpu.llvm.values import BOOL, Val
from tenonrt_loops.analysis.predication import match_row_predicate
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Kernel, Value


class _Gemm(Protocol):
    kernel: Kernel
    batch: Symbol
    row: Symbol
    column: Symbol
    tile: RegisterTile


def emit_live_tile_ranges(
    gemm: _Gemm, scope: LoopScope, rows: RowTiling, tiles: Bounds, panel: Val
) -> Iterator[Bounds]:
    """Yields the bounds of each run of live tiles within `tiles`, and stores any fill of the others in `panel`."""
    predicate = match_row_predicate(gemm.kernel, [gemm.batch, gemm.row])
    if predicate is None:
        yield tiles
        return
    builder = scope.builder
    first_tile, stop_tile = tiles
    run_start = builder.variable(first_tile)
    with builder.loop(first_tile, stop_tile + 1) as tile_index:  # The extra iteration ends the last run.
        is_live = builder.variable(builder.constant(False, BOOL))
        with builder.emit_if(tile_index < stop_tile):
            first_row = rows.emit_first_row(tile_index)
            bounds = first_row, first_row + rows.emit_height(tile_index)
            is_live.set(_emit_has_live_row(scope, predicate.is_live, gemm.row, bounds))
            if predicate.fill:
                with builder.emit_if(~is_live.get()):
                    _emit_fill(gemm, scope.create_child(), predicate.fill, bounds, panel)
        with builder.emit_if(~is_live.get()):
            start = run_start.get()
            run_start.set(tile_index + 1)
            with builder.emit_if(start < tile_index):
                yield start, tile_index


def _emit_has_live_row(scope: LoopScope, is_live: Value, row: Symbol, bounds: Bounds) -> Val:
    builder = scope.builder
    first_row, stop_row = bounds
    has_live_row = builder.variable(scope.bind({row: first_row}).emit_value(is_live))
    with builder.emit_if(~has_live_row.get()), builder.loop(first_row + 1, stop_row) as row_index:
        has_live_row.set(has_live_row.get() | scope.bind({row: row_index}).emit_value(is_live))
    return has_live_row.get()


def _emit_fill(gemm: _Gemm, scope: LoopScope, fill: Kernel, bounds: Bounds, panel: Val) -> None:
    nr = gemm.tile.nr
    first_column = panel * nr
    if get_extent(gemm.column) % nr == 0:
        columns = scope.bind_lanes(gemm.column, first_column, nr)
    else:
        columns = scope.bind_masked_lanes(gemm.column, first_column, nr, scope.emit_extent(gemm.column) - first_column)
    with scope.builder.loop(*bounds) as row_index:
        columns.bind({gemm.row: row_index}).store_result(fill)
