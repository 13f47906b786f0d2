"""Greedy non-maximum suppression, with one block for each batch and class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cuda.codegen.expressions import format_function
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.thread_groups import compute_grid, iterate_rows, reduce_group
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, Grid, KernelWriter
from tenonrt_cuda.ir.values import INT64
from tenonrt_loops.ir.extern import SuppressBoxesParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel
from tenonrt_loops.ir.ops import ElementwiseOp


@dataclass
class BoxSuppression:
    """For each selected box, the threads suppress later candidates in parallel, and find the first that remains.

    `order` has each row's boxes in ascending order of key. A suppressed candidate becomes -1 there. A thread owns the
    positions that equal its rank modulo the block size, so the only shared value is the next selected position.
    """

    kernel: ExternKernel
    corners: Buffer
    keys: Buffer
    max_iou: Buffer
    order: Buffer
    batch_size: Dim
    class_count: Dim
    box_count: Dim
    max_box_count: Dim

    def get_extents(self) -> list[Dim]:
        return [self.batch_size * self.class_count]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        return compute_grid(extents[0], BLOCK_SIZE)

    def emit(self, writer: KernelWriter) -> None:
        scope = CodegenScope(writer)
        box_count = scope.emit_dim(self.box_count)
        max_box_count = scope.emit_dim(self.max_box_count)
        class_count = scope.emit_dim(self.class_count)
        with iterate_rows(writer, scope.emit_dim(self.get_extents()[0]), BLOCK_SIZE) as (row, rank, _):
            order = f"({writer.buffers[self.order]} + {row} * {box_count})"
            keys = f"({writer.buffers[self.keys]} + {row} * {box_count})"
            corners = f"({writer.buffers[self.corners]} + {row} / {class_count} * {box_count} * 4)"
            results = f"({writer.buffers[self.kernel.buffer]} + {row} * {max_box_count})"
            position = writer.declare_variable(INT64, "0")
            selected_count = writer.declare_variable(INT64, "0")
            is_candidate = (
                f"{position} < {box_count} && {keys}[{order}[{position}]] != {SuppressBoxesParams.EXCLUDED_KEY}"
            )
            with writer.emit_block(f"while ({selected_count} < {max_box_count} && {is_candidate})"):
                selected = writer.declare_variable(INT64, f"{order}[{position}]")
                writer.emit_line(f"if ({rank} == 0) {results}[{selected_count}] = {selected};")
                writer.emit_line(f"++{selected_count};")
                selected_box = self._load_box(writer, corners, selected)
                next_position = writer.declare_variable(INT64, box_count)
                first_owned = f"{position} + 1 + (({rank} - {position} - 1) & {BLOCK_SIZE - 1})"
                with writer.emit_loop(first_owned, box_count, BLOCK_SIZE) as other_position:
                    other = writer.declare_variable(INT64, f"{order}[{other_position}]")
                    writer.emit_line(f"if ({other} < 0) continue;")
                    writer.emit_line(f"if ({keys}[{other}] == {SuppressBoxesParams.EXCLUDED_KEY}) break;")
                    iou = self._emit_iou(writer, selected_box, self._load_box(writer, corners, other))
                    writer.emit_line(f"if ({iou} > {writer.buffers[self.max_iou]}[0]) {order}[{other_position}] = -1;")
                    writer.emit_line(
                        f"else if ({other_position} < {next_position}) {next_position} = {other_position};"
                    )
                reduce_group(writer, ElementwiseOp.MINIMUM, INT64, next_position)
                writer.emit_line(f"{position} = {next_position};")
            with writer.emit_loop(f"{selected_count} + {rank}", max_box_count, BLOCK_SIZE) as index:
                writer.emit_line(f"{results}[{index}] = -1;")

    def _load_box(self, writer: KernelWriter, corners: str, box: str) -> list[str]:
        return [writer.declare_variable(self.corners.dtype, f"{corners}[{box} * 4 + {index}]") for index in range(4)]

    def _emit_iou(self, writer: KernelWriter, first: Sequence[str], second: Sequence[str]) -> str:
        """Each box is its low corner and then its high one. The IoU of empty boxes is NaN, which suppresses nothing."""
        dtype = self.corners.dtype

        def emit_function(op: ElementwiseOp, a: str, b: str) -> str:
            return writer.declare_variable(dtype, format_function(op, dtype, a, b))

        overlaps = []
        for axis in range(2):
            low = emit_function(ElementwiseOp.MAXIMUM, first[axis], second[axis])
            high = emit_function(ElementwiseOp.MINIMUM, first[axis + 2], second[axis + 2])
            overlaps.append(emit_function(ElementwiseOp.MAXIMUM, emit_function(ElementwiseOp.SUBTRACT, high, low), "0"))
        intersection = emit_function(ElementwiseOp.MULTIPLY, *overlaps)
        areas = [f"({box[2]} - {box[0]}) * ({box[3]} - {box[1]})" for box in (first, second)]
        return writer.declare_variable(dtype, f"{intersection} / ({' + '.join(areas)} - {intersection})")
