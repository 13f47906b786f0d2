"""MaxRoiPool on a channels-last image, vectorized over channels."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.reductions import emit_combine
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import MaxRoiPoolParams
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel
from tenonrt_loops.ir.ops import ReductionOp

_TYPICAL_PIXELS_PER_BIN = 9


@dataclass(eq=False, repr=False)
class MaxRoiPool:
    """A work item is one row of a region's bins."""

    pixels: Buffer
    batch_indices: Buffer
    row_ranges: Buffer
    column_ranges: Buffer
    result: Buffer
    params: MaxRoiPoolParams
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
        return self.params.output_width * _TYPICAL_PIXELS_PER_BIN * get_extent(self.channel)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        params = self.params
        height = root.emit_dim(self.height)
        width = root.emit_dim(self.width)
        channel_count = root.emit_extent(self.channel)
        item_count = root.emit_dim(self.region_count * params.output_height)
        with builder.parallel_for(item_count, root.emit_dim(self._row_work)) as work_item:
            region = work_item // params.output_height
            first_row = builder.buffers[self.batch_indices][region] * height
            top, bottom = (builder.buffers[self.row_ranges][2 * work_item + end] for end in (0, 1))
            with builder.loop(0, params.output_width) as bin_column:
                column_range = builder.buffers[self.column_ranges] + 2 * (region * params.output_width + bin_column)
                left = column_range[0]
                right = column_range[1]
                is_empty = (top >= bottom) | (left >= right)
                result_offset = (work_item * params.output_width + bin_column) * channel_count
                for scope in root.emit_vector_loop(self.channel, self.lanes):
                    pixels, lanes, mask = scope.emit_access(self.pixels, self.channel)
                    maximum = builder.variable(builder.constant(-float("inf"), self.result.dtype, lanes))
                    with builder.loop(top, bottom) as row, builder.loop(left, right) as column:
                        pixel = (pixels + ((first_row + row) * width + column) * channel_count).load(lanes, mask)
                        maximum.set(emit_combine(ReductionOp.MAX, maximum.get(), pixel))
                    result = scope.emit_pointer(self.result, self.channel) + result_offset
                    result.store(is_empty.select(0, maximum.get()), mask)


def schedule_max_roi_pool(kernel: ExternKernel, unit: VectorUnit) -> MaxRoiPool:
    pixels, batch_indices, row_ranges, column_ranges = kernel.inputs
    (_, height, width, channel_count), (region_count,), _, _ = kernel.input_shapes
    return MaxRoiPool(
        pixels,
        batch_indices,
        row_ranges,
        column_ranges,
        kernel.buffer,
        kernel.get_params(MaxRoiPoolParams),
        region_count,
        height,
        width,
        Symbol("channel", channel_count),
        select_vector_width(channel_count, unit.get_lane_count()),
    )
