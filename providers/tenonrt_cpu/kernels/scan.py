"""Cumulative reductions (prefix sums and products)."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, ceil_div, is_nonnegative
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.reductions import emit_combine
from tenonrt_cpu.llvm.values import FLOAT64
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import ScanParams
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_WORK_PER_ELEMENT = 4
_BLOCK_COLUMNS = 256


@dataclass(eq=False, repr=False)
class Scan:
    """Scans the middle axis of `[outer, step, column]`. A work item is a block of columns, and reads it row by row.

    Floats accumulate in float64.
    """

    source: Buffer
    result: Buffer
    outer_count: Dim
    step_count: Dim
    column: Symbol
    params: ScanParams
    lanes: int

    @property
    def work(self) -> Dim:
        return _WORK_PER_ELEMENT * self.outer_count * self.step_count * get_extent(self.column)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        params = self.params
        lanes = self.lanes
        dtype = self.source.dtype
        accumulator_dtype = FLOAT64 if dtype.kind == "f" else dtype
        identity = builder.constant(params.op.get_identity(accumulator_dtype), accumulator_dtype, lanes)
        step_count = root.emit_dim(self.step_count)
        column_count = root.emit_extent(self.column)
        block_count = root.emit_dim(ceil_div(get_extent(self.column), _BLOCK_COLUMNS))
        item_count = root.emit_dim(self.outer_count) * block_count
        item_work = step_count * _WORK_PER_ELEMENT * column_count.min(_BLOCK_COLUMNS).max(lanes)
        is_one_vector = is_nonnegative(lanes - get_extent(self.column))
        # With constant offsets, LLVM promotes the accumulators of one vector to registers.
        accumulators = builder.allocate_scratch(accumulator_dtype, lanes if is_one_vector else _BLOCK_COLUMNS)
        with builder.parallel_for(item_count, item_work) as work_item:
            first_column = work_item % block_count * _BLOCK_COLUMNS
            first_row = work_item // block_count * step_count
            stop_column = (first_column + _BLOCK_COLUMNS).min(column_count)
            with builder.loop(0, stop_column - first_column, lanes) as offset:
                (accumulators + (0 if is_one_vector else offset)).store(identity)
            with builder.loop(0, step_count) as step:
                row = first_row + (step_count - 1 - step if params.reverse else step)
                for scope in root.emit_vector_loop(self.column, lanes, (first_column, stop_column)):
                    source, _, mask = scope.emit_access(self.source, self.column)
                    column = scope.lanes.first if scope.lanes else scope.emit_dim(self.column)
                    accumulator = accumulators + (0 if is_one_vector else column - first_column)
                    previous = accumulator.load(lanes)
                    element = (source + row * column_count).load(lanes, mask).to(accumulator_dtype)
                    current = emit_combine(params.op, previous, element)
                    accumulator.store(current)
                    prefix = previous if params.exclusive else current
                    target = scope.emit_pointer(self.result, self.column) + row * column_count
                    target.store(prefix.to(dtype), mask)


def schedule_scan(kernel: ExternKernel, unit: VectorUnit) -> Scan:
    (source,) = kernel.inputs
    outer_count, step_count, column_count = kernel.input_shapes[0]
    column = Symbol("column", column_count)
    lanes = select_vector_width(column_count, 2 * unit.get_lane_count())
    return Scan(source, kernel.buffer, outer_count, step_count, column, kernel.get_params(ScanParams), lanes)
