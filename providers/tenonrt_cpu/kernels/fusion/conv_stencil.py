"""Fuses a convolution with the depthwise convolution or pooling after it, tiled by rows and by panels of channels.

The padded tensor between them is never stored whole. One row block of it is in scratch, as `[row, column, nr]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenonrt.dims import Dim, Symbol, get_coefficient, get_terms, is_nonnegative, substitute
from tenonrt_cpu.cache_sizes import compute_max_intermediate_bytes
from tenonrt_cpu.codegen.kernel_builder import MIN_ITEMS_PER_THREAD, KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.conv.stencil import Stencil
from tenonrt_cpu.kernels.gemm.microkernel import RowTiling
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Literal, Load
from tenonrt_loops.ir.loop_transforms import replace_value

_MEMORY_ROUND_TRIP_COST = 12
"""The cost of storing an element and loading it again, in multiply-adds."""


@dataclass(eq=False, repr=False)
class PaddedLayout:
    """The position of the convolution's output in the padded tensor, and the stencil's vertical geometry, in pixels."""

    image_count: Dim
    height: Dim
    width: int
    padded_width: int
    pad_top: int
    pad_left: int
    output_height: Dim
    stride: int
    window_height: int
    """It includes the dilation."""

    def count_input_rows(self, output_row_count: int) -> int:
        return (output_row_count - 1) * self.stride + self.window_height

    def count_output_rows(self, input_pixel_count: int) -> int:
        return (input_pixel_count // self.padded_width - self.window_height) // self.stride + 1


@dataclass(eq=False, repr=False)
class FusedConvStencil:
    """A work item is up to `max_block_rows` output rows of one panel. Adjacent blocks both compute their shared halo.

    `conv` and `stencil` each address the scratch through their own buffer, as if no padding rows separated the images.
    """

    conv: TiledGemm
    stencil: Stencil
    pad_value: Literal
    layout: PaddedLayout
    max_block_rows: int

    @property
    def work(self) -> Dim:
        return self.conv.work + self.stencil.work

    @property
    def multiply_adds(self) -> Dim:
        return self.conv.multiply_adds + self.stencil.multiply_adds

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        layout = self.layout
        nr = self.conv.tile.nr
        output_height = root.emit_dim(layout.output_height)
        panel_count = root.emit_extent(self.conv.column).ceil_div(nr)
        total_panel_count = root.emit_dim(layout.image_count) * panel_count
        min_block_count = (builder.thread_count * MIN_ITEMS_PER_THREAD // 2).ceil_div(total_panel_count.max(1))
        target_block_count = output_height.ceil_div(self.max_block_rows).max(min_block_count).max(1)
        block_rows = output_height.ceil_div(target_block_count).max(1)
        block_count = output_height.ceil_div(block_rows)
        scratch = self._allocate_scratch(builder)
        item_count = total_panel_count * block_count
        item_work = root.emit_dim(self.work) // (total_panel_count * block_count).max(1)
        with builder.parallel_for(item_count, item_work) as work_item:
            panel = work_item % panel_count
            first_output_row = work_item // panel_count % block_count * block_rows
            image = work_item // panel_count // block_count
            stop_output_row = (first_output_row + block_rows).min(output_height)
            self._emit_block(root, scratch, image, panel, first_output_row, stop_output_row)

    def emit_rows(self, builder: KernelBuilder, first_row: Val, stop_row: Val) -> None:
        """As a `TileStage`: every panel of some output rows of one image, numbered across all images."""
        root = LoopScope(builder)
        output_height = root.emit_dim(self.layout.output_height)
        panel_count = root.emit_extent(self.conv.column).ceil_div(self.conv.tile.nr)
        image = first_row // output_height
        origin = first_row - image * output_height
        row_count = stop_row - first_row
        block_count = row_count.ceil_div(self.max_block_rows)
        scratch = self._allocate_scratch(builder)
        with builder.loop(0, block_count) as block, builder.loop(0, panel_count) as panel:
            first, stop = (origin + index * row_count // block_count for index in (block, block + 1))
            self._emit_block(root, scratch, image, panel, first, stop)

    def count_block_rows(self, max_bytes: int) -> int:
        """The most output rows whose input fits in `max_bytes` of scratch."""
        return self.layout.count_output_rows(max_bytes // (self.conv.tile.nr * self.pad_value.dtype.itemsize))

    def _allocate_scratch(self, builder: KernelBuilder) -> Pointer:
        pixel_count = self.layout.count_input_rows(self.max_block_rows) * self.layout.padded_width
        return builder.allocate_scratch(self.pad_value.dtype, pixel_count * self.conv.tile.nr)

    def _emit_block(
        self, scope: LoopScope, scratch: Pointer, image: Val, panel: Val, first_output_row: Val, stop_output_row: Val
    ) -> None:
        layout = self.layout
        first_row = first_output_row * layout.stride - layout.pad_top
        stop_row = (stop_output_row - 1) * layout.stride + (layout.window_height - layout.pad_top)
        self._emit_padding(scope, scratch, first_row, stop_row)
        self._emit_conv(scope, scratch, image, panel, first_row, stop_row)
        image_start = image * scope.emit_dim(layout.output_height)
        self._emit_stencil(scope, scratch, panel, image_start + first_output_row, image_start + stop_output_row)

    def _emit_padding(self, scope: LoopScope, scratch: Pointer, first_row: Val, stop_row: Val) -> None:
        """The rows are those of the convolution's output, so a row of padding is negative or past its height."""
        builder = scope.builder
        layout = self.layout
        nr = self.conv.tile.nr
        pad_vector = scope.emit_value(self.pad_value).splat(nr)
        with builder.loop(first_row, stop_row) as row:
            is_image_row = (row >= 0) & (row < scope.emit_dim(layout.height))
            left_stop = is_image_row.select(layout.pad_left, layout.padded_width)
            for bounds in ((0, left_stop), (layout.pad_left + layout.width, layout.padded_width)):
                with builder.loop(*bounds) as column:
                    (scratch + ((row - first_row) * layout.padded_width + column) * nr).store(pad_vector)

    def _emit_conv(
        self, scope: LoopScope, scratch: Pointer, image: Val, panel: Val, first_row: Val, stop_row: Val
    ) -> None:
        builder = scope.builder
        layout = self.layout
        conv = self.conv
        height = scope.emit_dim(layout.height)
        origin = layout.pad_left - panel - (image * height + first_row) * layout.padded_width
        pixel_count = (stop_row.min(height) - first_row.max(0)).max(0) * layout.width
        first_pixel = (image * height + first_row.max(0)) * layout.width
        rows = RowTiling(conv.tile.mr, pixel_count, first_row=first_pixel)
        builder.buffers[conv.kernel.buffer] = scratch + origin * conv.tile.nr
        with builder.loop(0, rows.tile_count, conv.mc_tiles) as first_tile:
            stop_tile = (first_tile + conv.mc_tiles).min(rows.tile_count)
            conv.emit_macrokernel(scope.bind({conv.batch: builder.constant(0)}), rows, first_tile, stop_tile, panel)

    def _emit_stencil(self, scope: LoopScope, scratch: Pointer, panel: Val, first_outer: Val, stop_outer: Val) -> None:
        """The stencil's `outer` loop runs over the output rows of all images."""
        builder = scope.builder
        stencil = self.stencil
        nr = self.conv.tile.nr
        row_stride = self.layout.stride * self.layout.padded_width
        builder.buffers[stencil.source.buffer] = scratch + (first_outer * row_stride + panel) * -nr
        width = get_size_hint(get_extent(stencil.x))
        channel_count = scope.emit_extent(stencil.channel)
        channel_bounds = panel * nr, (panel * nr + nr).min(channel_count)
        with builder.loop(first_outer, stop_outer) as outer, builder.loop(0, width, stencil.block_size) as x:
            first_x = x.min(width - stencil.block_size)
            stencil.emit_block(scope.bind({stencil.outer: outer}), first_x, stencil.block_size, channel_bounds)


def fuse_conv_and_stencil(
    producer: Kernel, conv: TiledGemm, padding_kernels: Sequence[Kernel], consumer: Kernel, stencil: Stencil
) -> FusedConvStencil | None:
    """`producer` and `padding_kernels` write all of a tensor, which only `consumer` reads."""
    pad_value = _find_common_literal(padding_kernels)
    loads = [load for load in stencil.kernel.find_loads() if load.buffer is producer.buffer]
    if pad_value is None or loads != [stencil.source] or get_extent(conv.batch) != 1:
        return None
    channel_count = get_extent(conv.column)
    nr = conv.tile.nr
    if not isinstance(channel_count, int) or channel_count % stencil.lanes or nr % stencil.lanes:
        return None
    layout = _match_padded_layout(producer, conv.column, consumer, stencil)
    if layout is None:
        return None
    dtype = producer.buffer.dtype
    max_block_rows = _select_block_rows(layout, conv, dtype.itemsize)
    if max_block_rows is None:
        return None

    padded_pixel = conv.row + conv.row // layout.width * (layout.padded_width - layout.width)
    conv_kernel = replace(conv.kernel, buffer=Buffer(dtype, 0), offset=padded_pixel * nr + conv.column)
    window_pixel = substitute(stencil.source.offset, {stencil.outer: 0, stencil.channel: 0}) // channel_count
    source_offset = (stencil.outer * layout.stride * layout.padded_width + window_pixel) * nr + stencil.channel
    source = Load(dtype, buffer=Buffer(dtype, 0), offset=source_offset)
    stencil_kernel = replace_value(stencil.kernel, stencil.source, source)
    stencil = replace(stencil, kernel=stencil_kernel, reduction=stencil_kernel.find_reductions()[0])
    return FusedConvStencil(replace(conv, kernel=conv_kernel), stencil, pad_value, layout, max_block_rows)


def _find_common_literal(kernels: Sequence[Kernel]) -> Literal | None:
    """The constant that all of `kernels` store."""
    literals = [kernel.value for kernel in kernels if isinstance(kernel.value, Literal)]
    if len(literals) < len(kernels) or len({literal.value.tobytes() for literal in literals}) != 1:
        return None
    return literals[0]


def _select_block_rows(layout: PaddedLayout, conv: TiledGemm, itemsize: int) -> int | None:
    """The most output rows whose input fits in scratch. None if recomputing the halo costs more than fusion saves."""
    block_rows = layout.count_output_rows(compute_max_intermediate_bytes() // (conv.tile.nr * itemsize))
    if isinstance(layout.output_height, int):
        block_rows = min(block_rows, layout.output_height)
    if block_rows < 1:
        return None
    halo_rows = max(layout.window_height - layout.stride, 0)
    recomputation_cost = halo_rows * get_size_hint(get_trip_count([conv.outer_k, *conv.k_loops]))
    saved_cost = _MEMORY_ROUND_TRIP_COST * block_rows * layout.stride
    return block_rows if block_rows == layout.output_height or recomputation_cost <= saved_cost else None


def _match_padded_layout(producer: Kernel, column: Symbol, consumer: Kernel, stencil: Stencil) -> PaddedLayout | None:
    """Infers the layout from the strides, and then verifies that it reproduces the offsets of both kernels."""
    reduction = consumer.find_reductions()[0]
    if min(len(producer.loops), len(consumer.loops)) < 3 or len(reduction.loops) != 2:
        return None
    *image_loops, y, x, _ = producer.loops
    *consumer_image_loops, output_y, output_x, channel = consumer.loops
    tap_y, tap_x = reduction.loops
    source = reduction.operands[0]
    assert isinstance(source, Load)
    if [*map(get_extent, [*image_loops, column])] != [*map(get_extent, [*consumer_image_loops, channel])]:
        return None
    if output_x != stencil.x or channel != stencil.channel:
        return None
    if not all(isinstance(get_extent(loop), int) for loop in (x, output_x, tap_y)):
        return None
    channel_count = get_size_hint(get_extent(column))

    def get_pixel_stride(offset: Dim, loop: Symbol) -> int:
        stride = get_coefficient(offset, loop)
        return stride // channel_count if isinstance(stride, int) else 0

    padded_width = get_pixel_stride(producer.offset, y)
    output_y_stride = get_pixel_stride(source.offset, output_y)
    tap_y_stride = get_pixel_stride(source.offset, tap_y)
    if min(padded_width, output_y_stride, tap_y_stride) < 1:
        return None
    first_pixel = get_terms(producer.offset).get((), 0) // channel_count
    pad_top, pad_left = divmod(first_pixel, padded_width)
    dilation = tap_y_stride // padded_width
    layout = PaddedLayout(
        image_count=get_trip_count(image_loops),
        height=get_extent(y),
        width=get_size_hint(get_extent(x)),
        padded_width=padded_width,
        pad_top=pad_top,
        pad_left=pad_left,
        output_height=get_extent(output_y),
        stride=output_y_stride // padded_width,
        window_height=(get_size_hint(get_extent(tap_y)) - 1) * dilation + 1,
    )

    load_x = output_x * stencil.stride + tap_x * stencil.dilation
    store_offset = ((y + pad_top) * padded_width + x + pad_left) * channel_count + column
    load_offset = ((output_y * layout.stride + tap_y * dilation) * padded_width + load_x) * channel_count + channel
    max_load_x = substitute(load_x, {loop: get_extent(loop) - 1 for loop in (output_x, tap_x)})
    margins = [padded_width - 1 - max_load_x, padded_width - pad_left - layout.width]
    image_stride = get_coefficient(producer.offset, image_loops[0]) if image_loops else None
    if image_stride is not None:
        store_offset += image_loops[0] * image_stride
        load_offset += consumer_image_loops[0] * image_stride
        margins.append(image_stride - (pad_top + layout.height) * padded_width * channel_count)
    reproduces_offsets = store_offset == producer.offset and load_offset == source.offset
    return layout if reproduces_offsets and all(map(is_nonnegative, margins)) else None
