"""RoiAlign, with one thread for each output element. Consecutive threads read consecutive channels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from tenonrt_cuda.codegen.element_schedule import ElementSchedule
from tenonrt_cuda.codegen.expressions import format_cast, format_function, format_literal, get_c_type
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.writer import KernelWriter
from tenonrt_cuda.ir.values import BOOL, INT64
from tenonrt_loops.ir.extern import RoiAlignParams
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

_FLOAT64 = np.dtype(np.float64)


class _Axis(NamedTuple):
    """One output bin along one axis of the image."""

    size: str
    start: str
    bin_size: str
    sample_count: str


class _Sample(NamedTuple):
    neighbors: list[tuple[str, str]]
    """The index and the weight of the two nearest pixels along one axis."""
    is_inside: str


@dataclass
class RoiAlign(ElementSchedule):
    def emit_element(self, scope: CodegenScope, element: str) -> None:
        writer = scope.writer
        params = self.kernel.get_params(RoiAlignParams)
        pixels, _, batch_indices = (writer.buffers[buffer] for buffer in self.kernel.inputs)
        _, height, width, channel_count = map(scope.emit_dim, self.kernel.input_shapes[0])
        dtype = self.kernel.buffer.dtype
        bin_index = writer.declare_variable(INT64, f"{element} / {channel_count}")
        region = writer.declare_variable(INT64, f"{bin_index} / {params.output_height * params.output_width}")
        bin_row = f"{bin_index} / {params.output_width} % {params.output_height}"
        rows = self._emit_axis(writer, f"{region} * 4 + 1", bin_row, params.output_height, height)
        columns = self._emit_axis(
            writer, f"{region} * 4", f"{bin_index} % {params.output_width}", params.output_width, width
        )
        image = writer.declare_variable(INT64, f"{batch_indices}[{region}]")
        accumulator_dtype = dtype if params.op is ReductionOp.MAX else _FLOAT64
        accumulator = writer.declare_variable(
            accumulator_dtype, format_literal(params.op.get_identity(accumulator_dtype), accumulator_dtype)
        )
        # After a failed check a region may be infinite.
        has_samples = writer.declare_variable(
            BOOL, f"status[0] == 0 && {rows.sample_count} > 0 && {columns.sample_count} > 0"
        )
        with (
            writer.emit_block(f"if ({has_samples})"),
            self._iterate_samples(writer, rows) as row,
            self._iterate_samples(writer, columns) as column,
        ):
            for (y, y_weight), (x, x_weight) in product(row.neighbors, column.neighbors):
                offset = f"(({image} * {height} + {y}) * {width} + {x}) * {channel_count} + {element} % {channel_count}"
                weighted = f"{pixels}[{offset}] * ({y_weight} * {x_weight})"
                term = writer.declare_variable(dtype, f"{row.is_inside} && {column.is_inside} ? {weighted} : 0")
                writer.emit_line(
                    f"{accumulator} = {format_function(params.op.combiner, accumulator_dtype, accumulator, term)};"
                )
        if params.op is ReductionOp.SUM:
            writer.emit_line(f"{accumulator} /= (double){rows.sample_count} * {columns.sample_count};")
        writer.emit_line(f"{writer.buffers[self.kernel.buffer]}[{element}] = {has_samples} ? {accumulator} : 0;")

    def _emit_axis(self, writer: KernelWriter, box_offset: str, bin_index: str, bin_count: int, size: str) -> _Axis:
        params = self.kernel.get_params(RoiAlignParams)
        boxes = self.kernel.inputs[1]
        dtype = boxes.dtype
        start = writer.declare_variable(dtype, f"{writer.buffers[boxes]}[{box_offset}]")
        region_size = writer.declare_variable(dtype, f"{writer.buffers[boxes]}[{box_offset} + 2] - {start}")
        if params.has_minimum_size:
            writer.emit_line(f"if ({region_size} < 1) {region_size} = 1;")
        bin_size = writer.declare_variable(dtype, f"{region_size} / {bin_count}")
        rounded_size = writer.declare_variable(dtype, format_function(ElementwiseOp.CEIL, dtype, bin_size))
        sample_count = writer.declare_variable(
            INT64, str(params.sampling_ratio or format_cast(rounded_size, dtype, INT64))
        )
        bin_start = writer.declare_variable(dtype, f"{start} + ({get_c_type(dtype)})({bin_index}) * {bin_size}")
        return _Axis(size, bin_start, bin_size, sample_count)

    @contextmanager
    def _iterate_samples(self, writer: KernelWriter, axis: _Axis) -> Iterator[_Sample]:
        dtype = self.kernel.inputs[1].dtype
        with writer.emit_loop(0, axis.sample_count) as sample:
            offset = f"({sample} + {format_literal(0.5, dtype)}) * {axis.bin_size} / {axis.sample_count}"
            coordinate = writer.declare_variable(dtype, f"{axis.start} + {offset}")
            is_inside = writer.declare_variable(BOOL, f"{coordinate} >= -1 && {coordinate} <= {axis.size}")
            last = f"({axis.size} - 1)"
            clipped = writer.declare_variable(
                dtype, f"{coordinate} > {last} ? {last} : {coordinate} > 0 ? {coordinate} : 0"
            )
            low = writer.declare_variable(INT64, format_function(ElementwiseOp.MINIMUM, INT64, f"(i64){clipped}", last))
            high = writer.declare_variable(INT64, f"{low} < {last} ? {low} + 1 : {last}")
            fraction = writer.declare_variable(dtype, f"{clipped} - {low}")
            yield _Sample([(low, f"(1 - {fraction})"), (high, fraction)], is_inside)
