"""Determinants, by Gaussian elimination with partial pivoting in float64."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, ceil_div
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT64, Val
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_SCALAR_WORK_PER_ELEMENT = 32


@dataclass(eq=False, repr=False)
class Determinant:
    """A work item is one matrix. Its copy in `workspace` has rows of `row_stride` elements, which is whole vectors."""

    matrices: Buffer
    workspace: Buffer
    result: Buffer
    matrix_count: Dim
    size: Dim
    row_stride: Dim
    lanes: int

    @property
    def work(self) -> Dim:
        return self.matrix_count * self._matrix_work

    @property
    def _matrix_work(self) -> Dim:
        return self.size * self.size * (self.size + _SCALAR_WORK_PER_ELEMENT)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        size = root.emit_dim(self.size)
        row_stride = root.emit_dim(self.row_stride)
        with builder.parallel_for(root.emit_dim(self.matrix_count), root.emit_dim(self._matrix_work)) as work_item:
            source = builder.buffers[self.matrices] + work_item * size * size
            matrix = builder.buffers[self.workspace] + work_item * size * row_stride
            with builder.loop(0, size) as row:
                # Stale padding could be subnormal, which is slow.
                (matrix + ((row + 1) * row_stride - self.lanes)).store(builder.constant(0, FLOAT64, self.lanes))
                with builder.loop(0, size) as column:
                    matrix[row * row_stride + column] = source[row * size + column].to(FLOAT64)
            determinant = builder.variable(builder.constant(1, FLOAT64))
            with builder.loop(0, size) as step:
                determinant.set(determinant.get() * self._emit_step(builder, matrix, step, size, row_stride))
            builder.buffers[self.result][work_item] = determinant.get().to(self.result.dtype)

    def _emit_step(self, builder: KernelBuilder, matrix: Pointer, step: Val, size: Val, row_stride: Val) -> Val:
        """Eliminates column `step` below the diagonal. Returns the pivot, negated if two rows were swapped."""
        lanes = self.lanes
        top_row = matrix + step * row_stride
        pivot_index = builder.variable(step)
        largest = builder.variable(top_row[step].call_intrinsic("fabs"))
        with builder.loop(step + 1, size) as index:
            magnitude = matrix[index * row_stride + step].call_intrinsic("fabs")
            pivot_index.set((magnitude > largest.get()).select(index, pivot_index.get()))
            largest.set(largest.get().max(magnitude))

        pivot_row = matrix + pivot_index.get() * row_stride
        pivot = pivot_row[step]
        first_column = step & -lanes  # No later step reads the columns before `step` that this includes.
        with builder.loop(first_column, row_stride, lanes) as column:
            displaced = (top_row + column).load(lanes)
            (top_row + column).store((pivot_row + column).load(lanes))
            (pivot_row + column).store(displaced)

        divisor = pivot.eq(0).select(1, pivot)
        with builder.loop(step + 1, size) as index:
            row = matrix + index * row_stride
            factor = -row[step] / divisor
            with builder.loop(first_column, row_stride, lanes) as column:
                (row + column).store((top_row + column).load(lanes).fma(factor, (row + column).load(lanes)))
        return pivot_index.get().eq(step).select(pivot, -pivot)


def schedule_determinant(kernel: ExternKernel, unit: VectorUnit) -> Determinant:
    (matrices,) = kernel.inputs
    ((matrix_count, size, _),) = kernel.input_shapes
    lanes = select_vector_width(size, unit.get_lane_count(FLOAT64))
    row_stride = ceil_div(size, lanes) * lanes
    workspace = Buffer(FLOAT64, matrix_count * size * row_stride)
    return Determinant(matrices, workspace, kernel.buffer, matrix_count, size, row_stride, lanes)
