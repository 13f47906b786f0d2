"""RoiAlign on a channels-last image, so that each bilinear sample is four contiguous vector loads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.reductions import emit_combine
from tenonrt_cpu.llvm.values import INT64, Val
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import RoiAlignParams
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel
from tenonrt_loops.ir.ops import ReductionOp

_SCALAR_WORK_PER_SAMPLE = 100
_TYPICAL_ADAPTIVE_SAMPLING_RATIO = 2


class _Neighbor(NamedTuple):
    pixel_index: Val
    weight: Val


class _BinSamples(NamedTuple):
    """The evenly spaced samples of one bin along one axis. Those outside `first` to `stop` miss the image."""

    bin_start: Val
    bin_size: Val
    sample_count: Val
    """It is a float, because a huge region's may exceed int64."""
    first: Val
    stop: Val
    image_size: Val

    def emit_sample(self, index: Val) -> tuple[Val, list[_Neighbor]]:
        """Returns whether sample `index` is within one pixel of the image, and its two neighbors."""
        dtype = self.bin_start.dtype
        coordinate = self.bin_start + (index.to(dtype) + 0.5) * self.bin_size / self.sample_count
        is_inside = (coordinate >= -1) & (coordinate <= self.image_size.to(dtype))
        last_pixel = self.image_size - 1
        clipped = coordinate.max(0).min(last_pixel.to(dtype))
        low = clipped.to(INT64).min(last_pixel)  # Converting `last_pixel` to a float may have rounded it up.
        fraction = clipped - low.to(dtype)
        return is_inside, [_Neighbor(low, 1 - fraction), _Neighbor((low + 1).min(last_pixel), fraction)]


@dataclass(eq=False, repr=False)
class RoiAlign:
    """A work item is one row of a region's bins. Each bin accumulates in the result, which stays in L1."""

    pixels: Buffer
    boxes: Buffer
    batch_indices: Buffer
    result: Buffer
    params: RoiAlignParams
    region_count: Dim
    height: Dim
    width: Dim
    channel: Symbol
    lanes: int

    @property
    def work(self) -> Dim:
        return self.region_count * self.params.output_height * self._row_work

    @property
    def _row_work(self) -> Dim:
        sample_count = (self.params.sampling_ratio or _TYPICAL_ADAPTIVE_SAMPLING_RATIO) ** 2
        return self.params.output_width * sample_count * (4 * get_extent(self.channel) + _SCALAR_WORK_PER_SAMPLE)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        params = self.params
        height = root.emit_dim(self.height)
        width = root.emit_dim(self.width)
        item_count = root.emit_dim(self.region_count * params.output_height)
        with builder.parallel_for(item_count, root.emit_dim(self._row_work)) as work_item:
            region = work_item // params.output_height
            box = builder.buffers[self.boxes] + 4 * region
            first_row = builder.buffers[self.batch_indices][region] * height
            rows = self._emit_bin(box[1], box[3], work_item % params.output_height, params.output_height, height)
            with builder.loop(0, params.output_width) as bin_column:
                columns = self._emit_bin(box[0], box[2], bin_column, params.output_width, width)
                self._emit_pooling(root, work_item * params.output_width + bin_column, first_row, rows, columns)

    def _emit_bin(self, start: Val, end: Val, bin_index: Val, bin_count: int, image_size: Val) -> _BinSamples:
        roi_size = (end - start).max(1) if self.params.has_minimum_size else end - start
        bin_size = roi_size / bin_count
        bin_start = start + bin_index.to(start.dtype) * bin_size
        sampling_ratio = self.params.sampling_ratio
        if sampling_ratio:
            first = image_size.coerce(0)
            stop = image_size.coerce(sampling_ratio)
            return _BinSamples(bin_start, bin_size, start.coerce(sampling_ratio), first, stop, image_size)
        # Adaptive samples are over half a pixel apart. So few of them hit the image, however large the region is.
        sample_count = bin_size.call_intrinsic("ceil").max(0)
        first = ((-1 - bin_start) / bin_size * sample_count - 2).max(0).to(INT64)
        remaining_count = (sample_count.to(INT64) - first).min(2 * image_size + 8)
        return _BinSamples(bin_start, bin_size, sample_count, first, first + remaining_count, image_size)

    def _emit_pooling(
        self, root: LoopScope, bin_index: Val, first_row: Val, rows: _BinSamples, columns: _BinSamples
    ) -> None:
        builder = root.builder
        dtype = self.result.dtype
        channel_count = root.emit_extent(self.channel)
        result_offset = bin_index * channel_count
        sample_count = rows.sample_count * columns.sample_count
        is_max = self.params.op is ReductionOp.MAX
        for scope in root.emit_vector_loop(self.channel, self.lanes):
            result, lanes, mask = scope.emit_access(self.result, self.channel)
            (result + result_offset).store(builder.constant(-float("inf") if is_max else 0, dtype, lanes), mask)

        hit_count = builder.variable(0)
        with builder.loop(rows.first, rows.stop) as row_sample:
            is_row_inside, row_neighbors = rows.emit_sample(row_sample)
            with builder.emit_if(is_row_inside), builder.loop(columns.first, columns.stop) as column_sample:
                is_column_inside, column_neighbors = columns.emit_sample(column_sample)
                with builder.emit_if(is_column_inside):
                    hit_count.set(hit_count.get() + 1)
                    neighbors = [
                        _Neighbor((first_row + y) * columns.image_size + x, y_weight * x_weight)
                        for y, y_weight in row_neighbors
                        for x, x_weight in column_neighbors
                    ]
                    self._emit_accumulation(root, result_offset, neighbors)

        # A sample that misses the image counts as 0, and so does a bin with no samples.
        has_zero_sample = hit_count.get().to(dtype) < sample_count.max(1)
        for scope in root.emit_vector_loop(self.channel, self.lanes):
            result, lanes, mask = scope.emit_access(self.result, self.channel)
            value = (result + result_offset).load(lanes, mask)
            if is_max:
                value = has_zero_sample.select(value.max(0), value)
            else:
                value = value * (sample_count.coerce(1) / sample_count.max(1))
            (result + result_offset).store(value, mask)

    def _emit_accumulation(self, root: LoopScope, result_offset: Val, neighbors: list[_Neighbor]) -> None:
        channel_count = root.emit_extent(self.channel)
        for scope in root.emit_vector_loop(self.channel, self.lanes):
            pixels, lanes, mask = scope.emit_access(self.pixels, self.channel)
            result = scope.emit_pointer(self.result, self.channel) + result_offset
            value = result.load(lanes, mask)
            for pixel_index, weight in neighbors:
                pixel = (pixels + pixel_index * channel_count).load(lanes, mask)
                if self.params.op is ReductionOp.SUM:
                    value = pixel.fma(weight, value)
                else:
                    value = emit_combine(self.params.op, value, pixel * weight)
            result.store(value, mask)


def schedule_roi_align(kernel: ExternKernel, unit: VectorUnit) -> RoiAlign:
    pixels, boxes, batch_indices = kernel.inputs
    (_, height, width, channel_count), (region_count, _), _ = kernel.input_shapes
    params = kernel.get_params(RoiAlignParams)
    channel = Symbol("channel", channel_count)
    lanes = select_vector_width(channel_count, unit.get_lane_count())
    return RoiAlign(pixels, boxes, batch_indices, kernel.buffer, params, region_count, height, width, channel, lanes)
