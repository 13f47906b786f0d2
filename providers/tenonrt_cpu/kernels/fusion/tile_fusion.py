"""Runs consecutive kernels one tile of rows at a time, so that the tensors between them stay in cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from tenonrt.dims import Dim, Symbol, total
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.live_tiles import emit_live_tile_ranges
from tenonrt_cpu.kernels.gemm.microkernel import RowTiling
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer

_MIN_TILES_PER_THREAD = 2  # Smaller tiles would recompute more of a stencil's halo.


class TileStage(Protocol):
    """A kernel that can compute any range of the fusion's rows. It is a dataclass, like a `KernelSchedule`."""

    @property
    def work(self) -> Dim: ...

    @property
    def multiply_adds(self) -> Dim: ...

    def emit_rows(self, builder: KernelBuilder, first_row: Val, stop_row: Val) -> None: ...


@dataclass(eq=False, repr=False)
class GemmStage:
    gemm: TiledGemm
    gemm_rows_per_row: int

    @property
    def work(self) -> Dim:
        return self.gemm.work

    @property
    def multiply_adds(self) -> Dim:
        return self.gemm.multiply_adds

    def emit_rows(self, builder: KernelBuilder, first_row: Val, stop_row: Val) -> None:
        gemm = self.gemm
        scope = LoopScope(builder).bind({gemm.batch: builder.constant(0)})
        factor = self.gemm_rows_per_row
        rows = RowTiling(gemm.tile.mr, (stop_row - first_row) * factor, first_row=first_row * factor)
        panel_count = scope.emit_extent(gemm.column).ceil_div(gemm.tile.nr)
        with builder.loop(0, rows.tile_count, gemm.mc_tiles) as first_tile, builder.loop(0, panel_count) as panel:
            stop_tile = (first_tile + gemm.mc_tiles).min(rows.tile_count)
            for live_tiles in emit_live_tile_ranges(gemm, scope, rows, (first_tile, stop_tile), panel):
                gemm.emit_macrokernel(scope.create_child(), rows, *live_tiles, panel)


@dataclass(eq=False, repr=False)
class LoopNestStage:
    """`nest` computes one value of `row`."""

    nest: LoopNestKernel
    row: Symbol

    @property
    def work(self) -> Dim:
        return self.nest.work * get_extent(self.row)

    @property
    def multiply_adds(self) -> Dim:
        return self.work // 2

    def emit_rows(self, builder: KernelBuilder, first_row: Val, stop_row: Val) -> None:
        with builder.loop(first_row, stop_row) as row:
            builder.sizes[self.row] = row
            self.nest.emit(builder)
        del builder.sizes[self.row]


@dataclass(eq=False, repr=False)
class ScratchTensor:
    """An intermediate of which only the current tile is stored. `buffer` has no memory of its own."""

    buffer: Buffer
    row_size: int


@dataclass(eq=False, repr=False)
class TileFusion:
    """A work item runs all `stages` for up to `max_tile_rows` rows of one segment, such as an image."""

    stages: tuple[TileStage, ...]
    scratch_tensors: tuple[ScratchTensor, ...]
    segment_count: Dim
    segment_rows: Dim
    max_tile_rows: int

    @property
    def work(self) -> Dim:
        return total(stage.work for stage in self.stages)

    @property
    def multiply_adds(self) -> Dim:
        return total(stage.multiply_adds for stage in self.stages)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        segment_count = root.emit_dim(self.segment_count)
        segment_rows = root.emit_dim(self.segment_rows)
        tiles_per_segment = self._emit_tiles_per_segment(builder, segment_count, segment_rows)
        tile_count = segment_count * tiles_per_segment
        scratches = [
            builder.allocate_scratch(tensor.buffer.dtype, tensor.row_size * self.max_tile_rows)
            for tensor in self.scratch_tensors
        ]
        with builder.parallel_for(tile_count, root.emit_dim(self.work) // tile_count.max(1)) as tile:
            first_row, stop_row = (index * segment_rows // tiles_per_segment for index in (tile, tile + 1))
            for tensor, scratch in zip(self.scratch_tensors, scratches):
                builder.buffers[tensor.buffer] = scratch + first_row * -tensor.row_size
            for stage in self.stages:
                stage.emit_rows(builder, first_row, stop_row)

    def _emit_tiles_per_segment(self, builder: KernelBuilder, segment_count: Val, segment_rows: Val) -> Val:
        """Where segments are few, their tiles are a multiple of the threads that share each."""
        threads_per_segment = builder.thread_count.ceil_div(segment_count.max(1))
        tiles_per_thread = segment_rows.ceil_div(self.max_tile_rows).ceil_div(threads_per_segment)
        return (tiles_per_thread.max(_MIN_TILES_PER_THREAD) * threads_per_segment).min(segment_rows)
