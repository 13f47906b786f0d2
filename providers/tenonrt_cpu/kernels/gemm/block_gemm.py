"""The loops around the microkernels for block-quantized weights: threading, prefetching and the fused epilogues."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, total
from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.codegen.kernel_builder import MIN_ITEMS_PER_THREAD, KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.schedule import MULTIPLY_ADDS_PER_OPERATION
from tenonrt_cpu.kernels.gemm.block_weights import BlockFormat, BlockQuantizedWeights, PanelList
from tenonrt_cpu.kernels.gemm.cache_blocking import compute_mc_tiles
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Value

_OPERATIONS_PER_WEIGHT = 2
"""The cost of one weight for one row tile. It sets how many panels form a chunk."""
_NEXT_GEMM_PREFETCH_BYTES = 2048
"""How much of its share of the next GEMM's weights a thread prefetches before the barrier."""
_OUTPUT_PREFETCH_TILES = 1
"""How far ahead a row's destination is prefetched. The hardware does not prefetch rows that are pages apart."""


@dataclass(eq=False, repr=False, kw_only=True)
class Product(Value):
    """In an epilogue, an element of A times `weights`, whose columns count from the panel `first_panel`."""

    weights: BlockQuantizedWeights
    first_panel: int
    position: Dim
    """An expression that depends on the epilogue's row and column."""

    @property
    def index_expression(self) -> Dim:
        return self.position


@dataclass(eq=False, repr=False)
class GemmOutput:
    """`kernel` has the loops `(row, column)`, and is an elementwise function of one or more `Product`s."""

    kernel: Kernel
    column_count: int

    @property
    def products(self) -> list[Product]:
        return [value for value in self.kernel.value.walk() if isinstance(value, Product)]


@dataclass(eq=False, repr=False)
class MatrixSelection:
    """Divides the result's rows into `group_count` groups, each with its own matrix of weights."""

    group_count: Dim
    shares_a: bool
    """Whether every group multiplies the same rows of A."""
    indices: Buffer | None
    """Each group's matrix. Without it, the matrices are in the order of the groups."""
    row_counts: Buffer | None
    """How many of each group's rows are multiplied. The products of the others are 0."""


@dataclass(eq=False, repr=False)
class NextWeights:
    """The weights of the following GEMM. Its sizes are arguments, so that they are not part of the cache key."""

    quantized: Buffer
    panel_count: Symbol
    panel_bytes: Symbol


class ResultRows(NamedTuple):
    """Finished rows of a work item. Row `r` of product `p` is at `c + p * product_stride + r * nr`."""

    first_row: Val
    row_count: Val
    c: Pointer
    product_stride: int


@dataclass(eq=False, repr=False)
class BlockQuantizedGemm:
    """Multiplies one A by the weights of all `outputs`. A work item is a block of rows of one panel of one output."""

    a: Buffer
    row_count: Dim
    """Of each group, if there is a `selection`."""
    block_format: BlockFormat
    tile: RegisterTile
    outputs: tuple[GemmOutput, ...]
    selection: MatrixSelection | None
    next_weights: NextWeights | None = field(default=None, kw_only=True)

    @property
    def work(self) -> Dim:
        return self.multiply_adds // MULTIPLY_ADDS_PER_OPERATION

    @property
    def multiply_adds(self) -> Dim:
        """A k group counts as one."""
        column_count = total(output.column_count * len(output.products) for output in self.outputs)
        return self._group_count * self.row_count * column_count * (self.block_format.k_count // self.tile.k_group)

    @property
    def panel_counts(self) -> list[int]:
        """Of each output."""
        return [-(-output.column_count // self.tile.nr) for output in self.outputs]

    @property
    def _group_count(self) -> Dim:
        return self.selection.group_count if self.selection else 1

    @property
    def _mc_tiles(self) -> int:
        tile_bytes = self.tile.mr * self.block_format.k_count * self.a.dtype.itemsize
        return compute_mc_tiles(tile_bytes)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        tile = self.tile
        row_count = root.emit_dim(self.row_count)
        panel_count = sum(self.panel_counts)
        total_panel_count = root.emit_dim(self._group_count) * panel_count
        tile_count = row_count.ceil_div(tile.mr)
        min_block_count = (builder.thread_count * MIN_ITEMS_PER_THREAD).ceil_div(total_panel_count.max(1))
        target_block_count = tile_count.ceil_div(self._mc_tiles).max(min_block_count)
        tiles_per_block = tile_count.ceil_div(target_block_count).max(1)
        block_count = tile_count.ceil_div(tiles_per_block)
        item_count = total_panel_count * block_count
        panels = PanelList(builder, self.block_format, max(len(output.products) for output in self.outputs))
        item_work = tiles_per_block * (panels.capacity * self.block_format.k_count * tile.nr * _OPERATIONS_PER_WEIGHT)
        with builder.parallel_for(item_count, item_work) as work_item:
            panel = work_item % panel_count
            block = work_item // panel_count
            group = block // block_count if self.selection else builder.constant(0)
            first_row = (block - group * block_count) * tiles_per_block * tile.mr
            block_height = (row_count - first_row).min(tiles_per_block * tile.mr)
            first_result_row = group * row_count + first_row
            first_a_row = first_row if self.selection and self.selection.shares_a else first_result_row
            indices = self.selection.indices if self.selection else None
            matrix = builder.buffers[indices][group] if indices else group
            for output, output_panel in self._emit_output_cases(builder, panel):
                panels.assign(
                    [
                        (product.weights, matrix * product.weights.panel_count + output_panel + product.first_panel)
                        for product in output.products
                    ]
                )
            used_height = block_height
            if self.selection and self.selection.row_counts:
                used_height = (builder.buffers[self.selection.row_counts][group] - first_row).max(0).min(block_height)
            for rows in self._emit_block(root.create_child(), panels, first_a_row, used_height, block_height):
                for output, output_panel in self._emit_output_cases(builder, panel):
                    self._emit_epilogue(root.create_child(), output, rows, first_result_row, output_panel * tile.nr)
            if self.next_weights:
                with builder.emit_if(block_count.eq(1)):
                    _prefetch_next_weights(root.create_child(), self.next_weights, work_item, item_count)

    def _emit_block(
        self, scope: LoopScope, panels: PanelList, first_a_row: Val, used_height: Val, height: Val
    ) -> Iterator[ResultRows]:
        """`_emit_products` for the first `used_height` rows, and zeros for the rest of `height`."""
        builder = scope.builder
        if used_height is height:
            yield from self._emit_products(scope, panels, first_a_row, height)
            return
        with builder.emit_if(used_height > 0):
            yield from self._emit_products(scope, panels, first_a_row, used_height)
        zeros = builder.allocate_scratch(self.tile.dtype, self.tile.nr)
        zeros.store(builder.constant(0, self.tile.dtype, self.tile.nr))
        with builder.loop(used_height, height) as row:
            yield ResultRows(row, builder.constant(1), zeros, product_stride=0)

    def _emit_products(
        self, scope: LoopScope, panels: PanelList, first_a_row: Val, row_count: Val
    ) -> Iterator[ResultRows]:
        """Multiplies `row_count` rows of A by each of `panels`, and yields once, where the epilogue belongs."""
        raise NotImplementedError

    def _emit_output_cases(self, builder: KernelBuilder, panel: Val) -> Iterator[tuple[GemmOutput, Val]]:
        """A branch for each output. `panel` counts through all outputs, and the yielded index through one."""
        panel_counts = self.panel_counts
        bounds = list(accumulate(panel_counts))
        for bound in builder.emit_cases(panel + 1, bounds):
            index = bounds.index(bound)
            yield self.outputs[index], panel - (bound - panel_counts[index])

    def _emit_epilogue(
        self, scope: LoopScope, output: GemmOutput, rows: ResultRows, first_result_row: Val, first_column: Val
    ) -> None:
        builder = scope.builder
        nr = self.tile.nr
        row, column = output.kernel.loops
        remaining_columns = output.column_count - first_column
        for panel_width in builder.emit_cases(remaining_columns, [nr - 1, nr] if output.column_count % nr else [nr]):
            if panel_width == nr:
                columns = scope.bind_lanes(column, first_column, nr)
            else:
                columns = scope.bind_masked_lanes(column, first_column, nr, remaining_columns)
            with builder.loop(0, rows.row_count) as row_index:
                products = {
                    product: (rows.c + index * rows.product_stride + row_index * nr).load(nr)
                    for index, product in enumerate(output.products)
                }
                result_row = first_result_row + rows.first_row + row_index
                columns.bind({row: result_row}).bind(products).store_result(output.kernel)
                with builder.emit_if(rows.row_count >= self.tile.mr):
                    next_tile = columns.bind({row: result_row + self.tile.mr * _OUTPUT_PREFETCH_TILES})
                    target = next_tile.emit_pointer(output.kernel.buffer, output.kernel.offset)
                    for offset in range(0, nr, CACHE_LINE // target.dtype.itemsize):
                        (target + offset).prefetch()


def _prefetch_next_weights(scope: LoopScope, weights: NextWeights, work_item: Val, item_count: Val) -> None:
    """After the last item of a thread's queue, prefetches where that thread will start in the next GEMM."""
    builder = scope.builder
    thread_count = builder.thread_count
    thread = work_item * thread_count // item_count
    with builder.emit_if((work_item + 1) * thread_count >= (thread + 1) * item_count):
        first_panel = (scope.emit_dim(weights.panel_count) * thread).ceil_div(thread_count)
        start = builder.buffers[weights.quantized] + first_panel * scope.emit_dim(weights.panel_bytes)
        with builder.loop(0, _NEXT_GEMM_PREFETCH_BYTES, CACHE_LINE) as offset:
            (start + offset).prefetch()
