"""The GEMM on AMX tiles, for int8 and bfloat16: 2 × 2 tiles of accumulators, 2 tiles of A and 2 of B."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, substitute
from tenonrt_cpu.cache_sizes import get_target_cache_sizes
from tenonrt_cpu.codegen.float16 import BFLOAT16
from tenonrt_cpu.codegen.kernel_builder import MIN_ITEMS_PER_THREAD, KernelBuilder
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.matrix_tiles import TILE_LANES, TILE_ROWS, TileRegisters, use_tile_registers
from tenonrt_cpu.kernels.gemm.microkernel import MAX_MR, KLoop, RegisterTile, emit_outer_k_loops
from tenonrt_cpu.kernels.gemm.microkernel_family import GemmProblem, MicrokernelFamily
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm, WorkItems
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import UINT8, Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count

_MR = 2 * TILE_ROWS
_NR = 2 * TILE_LANES
_FIRST_A_REGISTER = 4
_FIRST_B_REGISTER = 6
_MIN_INNER_K = 16
_MAX_K_GROUPS = 4096  # The copy of `_MR` rows of A then takes 512 KiB of scratch.
_B_BLOCKS_PER_L2 = 4  # The panels of one work item stay in L2.
_PREFETCH_DISTANCE_LANES = 2048
_SPEEDUP_OVER_VECTORS = 4
_EPILOGUE_ROW_MULTIPLE = 2  # An epilogue may interleave this many rows.


class AmxFamily(MicrokernelFamily):
    """Its generator configures the tile registers for each work item, and releases them after it."""

    groups_per_step = TILE_LANES
    reads_padding = False

    def supports_problem(self, problem: GemmProblem) -> bool:
        if not super().supports_problem(problem) or not problem.can_prepack:
            return False
        inner_k_count = get_extent(problem.k_loops[-1])
        outer_k_count = get_trip_count(problem.k_loops[:-1])
        if not isinstance(inner_k_count, int) or not isinstance(outer_k_count, int) or inner_k_count < _MIN_INNER_K:
            return False
        if outer_k_count * (inner_k_count // problem.terms_per_lane + TILE_LANES) > _MAX_K_GROUPS:
            return False
        is_padded = inner_k_count % (problem.terms_per_lane * TILE_LANES) != 0
        return not (is_padded and problem.a_dtype == BFLOAT16)  # Padding could multiply a NaN by 0.

    def select_tile(self, unit: VectorUnit, problem: GemmProblem) -> RegisterTile:
        return RegisterTile(problem.c_dtype, MAX_MR, _NR // TILE_LANES, TILE_LANES, problem.terms_per_lane)

    def create_generator(self, gemm: TiledGemm, problem: GemmProblem) -> TiledGemm:
        return AmxGemm(**vars(gemm), inner_k_count=get_size_hint(get_extent(problem.k_loops[-1])))


@dataclass(eq=False, repr=False)
class AmxGemm(TiledGemm):
    """A work item is `_MR` rows times a block of panels. The innermost k loop is a multiple of a tile's row.

    The rows of a convolution's A have no constant stride, so a work item first copies them into tiles.
    """

    inner_k_count: int
    """The terms of the innermost k loop, without its padding."""
    supports_split_k = False

    @property
    def work(self) -> Dim:
        return super().work // _SPEEDUP_OVER_VECTORS

    @property
    def _k_group_count(self) -> int:
        count = get_trip_count([self.outer_k, *self.k_loops])
        assert isinstance(count, int)
        return count

    def _create_work_items(self, builder: KernelBuilder) -> WorkItems:
        root = LoopScope(builder)
        panel_size = self._k_group_count * _NR
        row_count = root.emit_extent(self.row)
        row_tile_count = row_count.ceil_div(_MR)
        batch_count = root.emit_extent(self.batch)
        panel_count = root.emit_extent(self.column).ceil_div(_NR)
        # Each block copies A and fills the pipeline, which for one row tile costs more than a load imbalance.
        items_per_thread = (row_tile_count > 1).select(MIN_ITEMS_PER_THREAD, 1)
        min_block_count = (builder.thread_count * items_per_thread).ceil_div((batch_count * row_tile_count).max(1))
        block_lanes = get_target_cache_sizes().l2_bytes // (_B_BLOCKS_PER_L2 * self.tile.dtype.itemsize)
        cache_block_count = (panel_count * panel_size).ceil_div(block_lanes)
        panels_per_block = panel_count.ceil_div(cache_block_count.max(min_block_count).max(1)).max(1)
        block_count = panel_count.ceil_div(panels_per_block)
        a_tiles = builder.allocate_scratch(self.tile.dtype, _MR * self._k_group_count)
        item_work = panels_per_block * (panel_size * _MR // (2 * _SPEEDUP_OVER_VECTORS))

        def emit_item(work_item: Val) -> None:
            first_row = work_item % row_tile_count * _MR
            first_panel = work_item // row_tile_count % block_count * panels_per_block
            stop_panel = (first_panel + panels_per_block).min(panel_count)
            scope = root.bind({self.batch: work_item // row_tile_count // block_count})
            height = (row_count - first_row).min(_MR)
            if self.on_demand_rows:
                self.on_demand_rows.emit_rows(builder, first_row, first_row + height)
            self._emit_a_copy(scope, first_row, height, a_tiles)
            # Later row tiles find the weights in L2, unless each thread has only one.
            reads_new_weights = first_row.eq(0) | (row_tile_count <= builder.thread_count)
            self._emit_panel_loop(scope, a_tiles, (first_row, height), (first_panel, stop_panel), reads_new_weights)

        return WorkItems(batch_count * block_count * row_tile_count, item_work, emit_item)

    def _emit_a_copy(self, scope: LoopScope, first_row: Val, height: Val, a_tiles: Pointer) -> None:
        """Stores `[k tile, _MR, TILE_LANES]`. Rows past `height` keep stale data, which reaches no stored result."""
        builder = scope.builder
        k_loops = [KLoop(scope.emit_extent(loop), scope.emit_stride(self.a, loop)) for loop in self.k_loops]
        inner_group_count, group_stride, _ = k_loops[-1]
        lanes = TILE_LANES * self.tile.k_group
        a_offset = substitute(self.a.offset, dict.fromkeys(self.k_loops, 0))
        groups_per_outer_k = scope.emit_dim(get_trip_count(self.k_loops))
        with builder.loop(0, height) as row, builder.loop(0, scope.emit_extent(self.outer_k)) as outer_k:
            a_row = scope.bind({self.row: first_row + row, self.outer_k: outer_k}).emit_pointer(self.a.buffer, a_offset)
            for (a_start,), first_group in emit_outer_k_loops(builder, [a_row], k_loops):
                target = a_tiles + ((outer_k * groups_per_outer_k + first_group) * _MR + row * TILE_LANES)
                with builder.loop(0, inner_group_count, TILE_LANES) as group:
                    source = (a_start + group * group_stride).load(lanes, self._emit_term_mask(builder, group))
                    (target + group * _MR).store(source.bitcast(self.tile.dtype))

    def _emit_term_mask(self, builder: FunctionBuilder, first_group: Val) -> Val | None:
        """The terms of one tile row that are not padding, or None if there is none."""
        lanes = TILE_LANES * self.tile.k_group
        if self.inner_k_count % lanes == 0:
            return None
        term_count = (self.inner_k_count - first_group * self.tile.k_group).min(lanes)
        return builder.iota(lanes, UINT8) < term_count.to(UINT8)

    def _emit_panel_loop(
        self, scope: LoopScope, a_tiles: Pointer, rows: tuple[Val, Val], panels: Bounds, prefetches_weights: Val
    ) -> None:
        """It is software-pipelined: each k step also runs some rows of the previous panel's epilogue.

        `rows` is the first row and the height.
        """
        builder = scope.builder
        first_row, height = rows
        first_panel, stop_panel = panels
        step_count = self._k_group_count // TILE_LANES
        rows_per_step = height.ceil_div(step_count * _EPILOGUE_ROW_MULTIPLE) * _EPILOGUE_ROW_MULTIPLE
        weights = scope.emit_pointer(self.b.buffer, self.b.offset).with_dtype(self.tile.dtype)
        c = builder.allocate_scratch(self.tile.dtype, _MR * _NR)
        with use_tile_registers(builder) as tiles, builder.loop(first_panel, stop_panel + 1) as panel:
            for accumulator, _, _ in _list_accumulators(_MR):
                tiles.zero(accumulator)
            with builder.loop(0, step_count) as step:
                with builder.emit_if(panel < stop_panel):
                    b_tiles = weights + (panel * step_count + step) * (TILE_LANES * _NR)
                    with builder.emit_if(prefetches_weights):
                        _prefetch_weights(b_tiles)
                    for tile_height in builder.emit_cases(height, [TILE_ROWS, _MR]):
                        self._emit_k_step(tiles, a_tiles + step * (TILE_LANES * _MR), b_tiles, tile_height)
                row = step * rows_per_step
                with builder.emit_if((panel > first_panel) & (row < height)):
                    row_count = (height - row).min(rows_per_step)
                    self._emit_epilogue(
                        scope.create_child(), c + row * _NR, first_row + row, row_count, (panel - 1) * _NR
                    )
            with builder.emit_if(panel < stop_panel):
                for tile_height in builder.emit_cases(height, [TILE_ROWS, _MR]):
                    for accumulator, i, j in _list_accumulators(tile_height):
                        tiles.store(accumulator, c + (i * TILE_ROWS * _NR + j * TILE_LANES), _NR)

    def _emit_k_step(self, tiles: TileRegisters, a_tiles: Pointer, b_tiles: Pointer, height: int) -> None:
        for accumulator, i, j in _list_accumulators(height):
            if j == 0:
                tiles.load(_FIRST_A_REGISTER + i, a_tiles + i * TILE_ROWS * TILE_LANES, TILE_LANES)
            if i == 0:
                tiles.load(_FIRST_B_REGISTER + j, b_tiles + j * TILE_LANES, _NR)
            tiles.multiply_add(accumulator, _FIRST_A_REGISTER + i, _FIRST_B_REGISTER + j, self.a.dtype)


def _list_accumulators(height: int) -> list[tuple[int, int, int]]:
    """Each one's register, and the indices of its tile of rows and its tile of columns."""
    return [(2 * i + j, i, j) for i in range(height // TILE_ROWS) for j in range(2)]


def _prefetch_weights(b_tiles: Pointer) -> None:
    """The hardware prefetcher falls behind when the weights come from memory."""
    for offset in range(0, TILE_LANES * _NR, TILE_LANES):
        (b_tiles + (offset + _PREFETCH_DISTANCE_LANES)).prefetch()
