"""The loops around a GEMM microkernel: threading, cache blocking and the fused elementwise epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, NamedTuple

from tenonrt.dims import Dim, Symbol, ceil_div, get_coefficient, get_unbacked_symbols, substitute
from tenonrt.plugin import CACHE_LINE, DType
from tenonrt_cpu.codegen.epilogue import emit_interleaved_epilogues, has_high_latency_op
from tenonrt_cpu.codegen.kernel_builder import MIN_ITEMS_PER_THREAD, KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.schedule import MULTIPLY_ADDS_PER_OPERATION
from tenonrt_cpu.kernels.gemm.cache_blocking import (
    compute_max_k_block_terms,
    compute_max_resident_bytes,
    select_k_blocking,
    select_mc_tiles,
)
from tenonrt_cpu.kernels.gemm.live_tiles import emit_live_tile_ranges
from tenonrt_cpu.kernels.gemm.microkernel import (
    KLoop,
    Microkernel,
    PanelMicrokernel,
    RegisterTile,
    RowTiling,
    emit_outer_k_loops,
)
from tenonrt_cpu.kernels.gemm.on_demand_rows import OnDemandRows
from tenonrt_cpu.kernels.gemm.prefetcher import BlockPrefetcher, Prefetcher
from tenonrt_cpu.kernels.gemm.split_k import MAX_SPLIT_TILES, SplitK, SplitWorkItem, create_split_k
from tenonrt_cpu.llvm.freeze import emit_freeze
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_extent, get_lower_bound, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Load, Reduction
from tenonrt_loops.ir.loop_transforms import flatten_loops

_GEMV_KC_FACTOR = 8
_INTERLEAVED_EPILOGUE_VECTORS = 4
_MIN_K_TO_HIDE_PREFETCHES = 128
_MAX_MEMORY_BOUND_TILES = 4
_MAX_SPLIT_COLUMNS = 256
_MIN_SPLIT_K_BLOCKS = 8


class WorkItems(NamedTuple):
    """A GEMM's parallel loop in one run."""

    item_count: Val
    item_work: Val
    emit_item: Callable[[Val], None]


@dataclass(eq=False, repr=False)
class TiledGemm:
    """A work item is a block of about `mc_tiles` row tiles, times one panel of `nr` columns.

    The reduction is divided into k blocks, each one call of the microkernel. A k block is one iteration of `outer_k`,
    `kc` iterations of `k_loops[0]`, and all of the other `k_loops`. In a convolution, `outer_k` runs over the rows of
    the window. Blocking also limits the rounding error of a long sum.
    """

    kernel: Kernel
    reduction: Reduction
    batch: Symbol
    row: Symbol
    column: Symbol
    outer_k: Symbol
    k_loops: tuple[Symbol, ...]
    kc: int
    mc_tiles: int
    tile: RegisterTile
    has_interleaved_batches: bool
    """Whether the batches of A are adjacent within each row, as the groups of a convolution are."""
    on_demand_rows: OnDemandRows | None = field(default=None, kw_only=True)
    """What computes A, if no earlier step does."""
    split_k: SplitK | None = field(default=None, kw_only=True)
    supports_split_k: ClassVar[bool] = True

    @property
    def work(self) -> Dim:
        return self.multiply_adds // MULTIPLY_ADDS_PER_OPERATION

    @property
    def multiply_adds(self) -> Dim:
        """A k group counts as one."""
        return get_trip_count([self.batch, self.row, self.column, self.outer_k, *self.k_loops])

    @property
    def a(self) -> Load:
        load = self.reduction.operands[0]
        assert isinstance(load, Load)
        return load

    @property
    def b(self) -> Load:
        """The first element of the batch's first panel."""
        load = self.reduction.operands[1]
        assert isinstance(load, Load)
        return load

    @property
    def _has_one_k_block(self) -> bool:
        k_extent = get_extent(self.k_loops[0])
        return get_extent(self.outer_k) == 1 and isinstance(k_extent, int) and k_extent <= self.kc

    def enable_split_k(self) -> TiledGemm:
        """For a GEMM that is a step of its own. It is returned unchanged unless it is narrow, with a long k."""
        column_count = get_extent(self.column)
        k_block_count = get_extent(self.outer_k) * ceil_div(get_extent(self.k_loops[0]), self.kc)
        if not self.supports_split_k or not isinstance(column_count, int) or column_count > _MAX_SPLIT_COLUMNS:
            return self
        if not isinstance(k_block_count, int) or k_block_count < _MIN_SPLIT_K_BLOCKS:
            return self
        if any(isinstance(value, Apply) and value.check for value in self.kernel.value.walk()):
            return self  # A step that fails is run again without its prologue, and would then complete no tile.
        panel_count = get_extent(self.batch) * ceil_div(column_count, self.tile.nr)
        tile_count = panel_count * ceil_div(get_extent(self.row), self.tile.mr)
        if get_unbacked_symbols(tile_count) or get_lower_bound(tile_count) > MAX_SPLIT_TILES:
            return self
        return replace(self, split_k=create_split_k(self.tile, tile_count, k_block_count))

    def emit(self, builder: KernelBuilder) -> None:
        items = self.divide_work(builder)
        with builder.parallel_for(items.item_count, items.item_work) as work_item:
            items.emit_item(work_item)

    def divide_work(self, builder: KernelBuilder) -> WorkItems:
        """It reads no buffer, so the caller may replace those before it emits the work items."""
        if self.on_demand_rows:
            builder.step_prologues.append(partial(self.on_demand_rows.emit_reset, builder))
        return self._create_work_items(builder)

    def _create_work_items(self, builder: KernelBuilder) -> WorkItems:
        root = LoopScope(builder)
        tile = self.tile
        rows = RowTiling(tile.mr, root.emit_extent(self.row), get_extent(self.row))
        panel_count = root.emit_extent(self.column).ceil_div(tile.nr)
        total_panel_count = root.emit_extent(self.batch) * panel_count
        # Each block reads all of B, which for a few rows takes longer than their arithmetic.
        items_per_thread = (rows.tile_count <= _MAX_MEMORY_BOUND_TILES).select(1, MIN_ITEMS_PER_THREAD)
        min_block_count = (builder.thread_count * items_per_thread).ceil_div(total_panel_count.max(1))
        cache_block_count = (rows.tile_count + self.mc_tiles // 2) // self.mc_tiles
        target_block_count = cache_block_count.max(min_block_count).min(rows.tile_count)
        tiles_per_block = rows.tile_count.ceil_div(target_block_count.max(1))
        block_count = rows.tile_count.ceil_div(tiles_per_block.max(1))
        k_count = root.emit_dim(get_trip_count([self.outer_k, *self.k_loops]))
        item_count = total_panel_count * block_count
        item_work = tiles_per_block * k_count * (tile.mr * tile.nr // MULTIPLY_ADDS_PER_OPERATION)

        def emit_item(work_item: Val, split: SplitWorkItem | None = None) -> None:
            panel = work_item % panel_count
            first_tile = work_item // panel_count % block_count * tiles_per_block
            scope = root.bind({self.batch: emit_freeze(work_item // panel_count // block_count)})
            stop_tile = (first_tile + tiles_per_block).min(rows.tile_count)
            if self.on_demand_rows:
                self.on_demand_rows.emit_rows(builder, rows.emit_first_row(first_tile), rows.emit_first_row(stop_tile))
            for live_tiles in emit_live_tile_ranges(self, scope, rows, (first_tile, stop_tile), panel):
                self.emit_macrokernel(scope.create_child(), rows, *live_tiles, panel, split)

        split_k = self.split_k
        if split_k is None:
            return WorkItems(item_count, item_work, emit_item)
        # With fewer tiles than threads, a block has one tile.
        is_split = split_k.emit_is_used(builder, total_panel_count * rows.tile_count)
        k_block_count = root.emit_extent(self.outer_k) * root.emit_extent(self.k_loops[0]).ceil_div(self._emit_kc(root))
        part_count = is_split.select(k_block_count, 1)

        def emit_part(work_item: Val) -> None:
            unsplit_item = work_item // part_count
            split = SplitWorkItem(split_k, tile, is_split, unsplit_item, work_item % part_count, k_block_count)
            emit_item(unsplit_item, split)

        return WorkItems(item_count * part_count, item_work // part_count, emit_part)

    def emit_macrokernel(
        self,
        scope: LoopScope,
        rows: RowTiling,
        first_tile: Val,
        stop_tile: Val,
        panel: Val,
        split: SplitWorkItem | None = None,
    ) -> None:
        """Multiplies a block of row tiles by one panel: for each k block, the microkernel runs on each tile.

        The partial sums stay in scratch, and each tile's epilogue follows its last k block.
        """
        builder = scope.builder
        tile_size = self.tile.mr * self.tile.nr
        has_one_k_block = self._has_one_k_block
        blocked_k, *inner_k_loops = self.k_loops
        blocked_k_count = scope.emit_extent(blocked_k)
        inner_k_count = scope.emit_dim(get_trip_count(inner_k_loops))
        outer_k_count = scope.emit_extent(self.outer_k)
        kc = self._emit_kc(scope)
        blocks_per_outer_k = blocked_k_count.ceil_div(kc).max(1)
        k_block_count = outer_k_count.max(1) * blocks_per_outer_k
        c_tile_count = 1 if has_one_k_block else 2 * self.mc_tiles
        c_tiles = builder.allocate_scratch(self.tile.dtype, c_tile_count * tile_size)
        a_offset = substitute(self.a.offset, dict.fromkeys(inner_k_loops, 0))
        has_row_stride = get_coefficient(a_offset, self.row) is not None
        k_blocks = split.select_k_blocks() if split else (0, 1 if has_one_k_block else k_block_count)
        with builder.loop(*k_blocks) as k_block:
            outer_k = emit_freeze(k_block // blocks_per_outer_k)
            k_start = emit_freeze(k_block % blocks_per_outer_k * kc)
            block_length = (outer_k_count > 0).select((blocked_k_count - k_start).min(kc), 0)
            k_loops = self._emit_k_loop_bounds(scope, kc, block_length)
            first_b_row = emit_freeze(((panel * outer_k_count + outer_k) * blocked_k_count + k_start) * inner_k_count)
            b_row_count = block_length * inner_k_count
            microkernel = self._prepare_microkernel(scope, first_b_row, b_row_count, stop_tile - first_tile)
            block_scope = scope.bind({self.outer_k: outer_k, blocked_k: k_start})

            def locate_a_row(row: Val) -> Pointer:
                start = block_scope.bind({self.row: row}).emit_pointer(self.a.buffer, a_offset)
                return start if has_row_stride else emit_freeze(start)  # Each row then needs a register anyway.

            with builder.loop(first_tile, stop_tile) as tile_index:
                c = c_tiles if has_one_k_block else c_tiles + (tile_index - first_tile) * tile_size
                if split:
                    c = split.select_destination(builder, c)
                if self.has_interleaved_batches:
                    self._prefetch_next_a_tile(builder, rows, tile_index, locate_a_row, k_loops)
                is_last_k_block = k_block.eq(k_block_count - 1)
                self._prefetch_epilogue_rows(scope, rows, tile_index, panel, is_last_k_block)
                for a_rows in rows.emit_height_cases(builder, tile_index, locate_a_row):
                    microkernel.emit(a_rows, k_loops, c, accumulate=False if has_one_k_block else k_block > k_blocks[0])
                is_complete = is_last_k_block
                if split:
                    is_complete = split.emit_completion(builder, c, rows.emit_height(tile_index), is_complete)
                with builder.emit_if(is_complete):
                    first_row = rows.emit_first_row(tile_index)
                    height = rows.emit_height(tile_index)
                    self._emit_epilogue(scope.create_child(), c, first_row, height, panel * self.tile.nr)

    def _emit_kc(self, scope: LoopScope) -> Val | int:
        """A single row uses each weight once, so its k blocks need not fit in L1, and longer ones stream faster."""
        if self.tile.k_group > 1 or get_lower_bound(get_extent(self.row)) > 1:
            return self.kc
        return (scope.emit_extent(self.row) > 1).select(self.kc, self.kc * _GEMV_KC_FACTOR)

    def _emit_k_loop_bounds(self, scope: LoopScope, kc: Val | int, block_length: Val) -> list[KLoop]:
        """The microkernel's loops. The first has a constant trip count if every k block is full."""
        k_extent = get_extent(self.k_loops[0])
        is_divisible = isinstance(k_extent, int) and k_extent % self.kc == 0
        has_static_kc = self._has_one_k_block or isinstance(kc, int)
        is_constant = is_divisible and has_static_kc and isinstance(get_extent(self.outer_k), int)
        trip_multiple = math.gcd(k_extent, self.kc) if isinstance(k_extent, int) else 1
        blocked_k, *inner_k_loops = self.k_loops
        return [
            KLoop(self.kc if is_constant else block_length, scope.emit_stride(self.a, blocked_k), trip_multiple),
            *(KLoop(scope.emit_dim_or_int(get_extent(k)), scope.emit_stride(self.a, k)) for k in inner_k_loops),
        ]

    def _prepare_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> Microkernel:
        """Emits the setup for one k block, which `tile_count` tiles use. Subclasses override it for other formats of B.

        The block is `b_row_count` rows of `nr` columns. `first_b_row` counts the rows of all the batch's panels.
        """
        tile = self.tile
        element_dtype = tile.dtype if tile.k_group > 1 else self.b.dtype
        block, prefetcher = self._locate_b_block(scope, element_dtype, first_b_row, b_row_count, tile_count)
        return PanelMicrokernel(scope.builder, tile, block, prefetcher, self._prefetches_streams)

    @property
    def _prefetches_streams(self) -> bool:
        """The hardware prefetcher keeps up with narrower vectors, and prefetches slow a B that stays in L2."""
        has_full_line_vectors = self.tile.lanes * self.tile.dtype.itemsize == CACHE_LINE
        b_bytes = get_size_hint(self.b.buffer.size) * self.b.dtype.itemsize
        return has_full_line_vectors and b_bytes > compute_max_resident_bytes()

    def _locate_b_block(
        self, scope: LoopScope, element_dtype: DType, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> tuple[Pointer, Prefetcher]:
        """A k block of B, and the prefetcher for the next. An `element_dtype` is as large as one k group."""
        tile = self.tile
        block = scope.emit_pointer(self.b.buffer, self.b.offset).with_dtype(element_dtype) + first_b_row * tile.nr
        next_block = block + b_row_count * tile.nr
        return block, BlockPrefetcher(scope.builder, tile.nr * element_dtype.itemsize, next_block, tile_count)

    def _prefetch_next_a_tile(
        self,
        builder: KernelBuilder,
        rows: RowTiling,
        tile_index: Val,
        locate_a_row: Callable[[Val], Pointer],
        k_loops: Sequence[KLoop],
    ) -> None:
        """The contiguous ranges of an interleaved batch are too short and far apart for the hardware prefetcher."""
        next_rows = [locate_a_row(rows.emit_first_row(tile_index + 1) + row) for row in range(self.tile.mr)]
        for a_starts, _ in emit_outer_k_loops(builder, next_rows, k_loops):
            for a_start in a_starts:
                a_start.prefetch()

    def _prefetch_epilogue_rows(
        self, scope: LoopScope, rows: RowTiling, tile_index: Val, panel: Val, is_last_k_block: Val
    ) -> None:
        """Prefetches a tile of each matrix that the epilogue reads or writes, if those are too large to stay in L2."""
        builder = scope.builder
        kernel = self.kernel
        result = Load(kernel.buffer.dtype, buffer=kernel.buffer, offset=kernel.offset)
        matrices = [load for load in (result, *kernel.find_loads()) if self._is_row_major_matrix(load)]
        if not matrices or get_size_hint(get_trip_count([self.outer_k, *self.k_loops])) < _MIN_K_TO_HIDE_PREFETCHES:
            return
        matrix_bytes = get_trip_count([self.batch, self.row, self.column]) * self.tile.dtype.itemsize
        is_large = scope.create_child().emit_dim(matrix_bytes) > compute_max_resident_bytes()
        first_row = rows.emit_first_row(tile_index)
        with builder.emit_if(is_large & is_last_k_block), builder.loop(first_row, first_row + self.tile.mr) as row:
            row_scope = scope.bind({self.row: row, self.column: panel * self.tile.nr})
            for load in matrices:
                start = row_scope.emit_pointer(load.buffer, load.offset)
                for column in range(0, self.tile.nr, CACHE_LINE // load.dtype.itemsize):
                    (start + column).prefetch()

    def _is_row_major_matrix(self, load: Load) -> bool:
        is_in_memory = load.buffer.size != 0  # A fused kernel's scratch has no size.
        has_rows = self.row in load.free_indices and not load.indirect_indices
        return is_in_memory and has_rows and get_coefficient(load.offset, self.column) == 1

    def _list_panel_widths(self) -> list[int]:
        """The upper bounds of the epilogue's cases: `nr - 1` for a partial last panel, and `nr` for a full panel."""
        nr = self.tile.nr
        column_count = get_extent(self.column)
        if column_count % nr == 0:
            return [nr]
        if isinstance(column_count, int) and column_count < nr:
            return [nr - 1]
        return [nr - 1, nr]

    def _emit_epilogue(self, scope: LoopScope, c: Pointer, first_row: Val, height: Val, first_column: Val) -> None:
        """Applies the kernel's elementwise operations to the tile `c`, and stores the results."""
        builder = scope.builder
        nr = self.tile.nr
        remaining_columns = scope.emit_extent(self.column) - first_column
        scope.hoist_invariants(self.kernel.value, excluded=self.reduction)
        for panel_width in builder.emit_cases(remaining_columns, self._list_panel_widths()):
            rows_per_iteration = 1
            if panel_width == nr:
                columns = scope.bind_lanes(self.column, first_column, nr)
                if has_high_latency_op(self.kernel):
                    rows_per_iteration = _INTERLEAVED_EPILOGUE_VECTORS // self.tile.vectors_per_row
            else:
                columns = scope.bind_masked_lanes(self.column, first_column, nr, remaining_columns)
            if nr.bit_count() == 1:  # LLVM passes any other vector between basic blocks as scalars.
                columns.hoist_invariants(self.kernel.value, excluded=self.reduction)
            with builder.loop(0, height, rows_per_iteration) as first:  # The last row may be stored more than once.
                rows = [first, *((first + offset).min(height - 1) for offset in range(1, rows_per_iteration))]
                iterations = [
                    columns.bind({self.row: first_row + row, self.reduction: (c + row * nr).load(nr)}) for row in rows
                ]
                emit_interleaved_epilogues(iterations, self.row, self.kernel)


def create_tiled_gemm(
    kernel: Kernel,
    batch_loops: Sequence[Symbol],
    row_loops: Sequence[Symbol],
    column: Symbol,
    tile: RegisterTile,
    kc_multiple: int = 1,
) -> TiledGemm:
    """Selects the cache blocking of a GEMM whose A is strided and whose B is packed in panels.

    The innermost k loop is divided only at multiples of `kc_multiple`.
    """
    (reduction,) = kernel.find_reductions()
    k_loops = reduction.loops
    a = reduction.operands[0]
    assert isinstance(a, Load)
    max_block_terms = compute_max_k_block_terms(tile.nr * tile.dtype.itemsize)
    blocked_position, kc = select_k_blocking(k_loops, max_block_terms)
    if blocked_position == len(k_loops) - 1:
        kc += -kc % kc_multiple
    mc_tiles = select_mc_tiles(a, row_loops, k_loops, tile)
    has_interleaved_batches = _has_interleaved_batches(a, batch_loops, row_loops)
    kernel, batch = flatten_loops(kernel, batch_loops, "batch")
    kernel, row = flatten_loops(kernel, row_loops, "row")
    kernel, outer_k = flatten_loops(kernel, k_loops[:blocked_position], "tap")
    return TiledGemm(
        kernel=kernel,
        reduction=kernel.find_reductions()[0],
        batch=batch,
        row=row,
        column=column,
        outer_k=outer_k,
        k_loops=k_loops[blocked_position:],
        kc=kc,
        mc_tiles=mc_tiles,
        tile=tile,
        has_interleaved_batches=has_interleaved_batches,
    )


def _has_interleaved_batches(a: Load, batch_loops: Sequence[Symbol], row_loops: Sequence[Symbol]) -> bool:
    def estimate_stride(loop: Symbol) -> int:
        stride = get_coefficient(a.offset, loop)
        return 0 if stride is None else get_size_hint(stride)

    if not batch_loops or not row_loops:
        return False
    return 0 < max(map(estimate_stride, batch_loops)) < estimate_stride(row_loops[-1])
