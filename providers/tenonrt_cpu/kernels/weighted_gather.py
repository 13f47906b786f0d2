"""A weighted sum of gathered rows, vectorized along the rows."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, product
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import WeightedGatherParams
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_SCALAR_WORK_PER_TAP = 32
_WORK_PER_ELEMENT = 4


@dataclass(eq=False, repr=False)
class WeightedGather:
    """A work item is one row of the result."""

    table: Buffer
    indices: tuple[Buffer, ...]
    weights: tuple[Buffer, ...]
    result: Buffer
    point_count: Dim
    column: Symbol
    lanes: int

    @property
    def work(self) -> Dim:
        return self.point_count * self._point_work

    @property
    def _point_work(self) -> Dim:
        return len(self.indices) * (_WORK_PER_ELEMENT * get_extent(self.column) + _SCALAR_WORK_PER_TAP)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        column_count = root.emit_extent(self.column)
        table = builder.buffers[self.table]
        with builder.parallel_for(root.emit_dim(self.point_count), root.emit_dim(self._point_work)) as point:
            result_row = builder.buffers[self.result] + point * column_count
            taps = []
            for indices, weights in zip(self.indices, self.weights):
                index = builder.buffers[indices][point]
                is_row = index >= 0
                # The table may be empty, so a tap without a row loads the result's, and discards it.
                address = is_row.select((table + index * column_count).to_address(), result_row.to_address())
                taps.append((is_row, Pointer.from_address(address, table.dtype), builder.buffers[weights][point]))
            for scope in root.emit_vector_loop(self.column, self.lanes):
                result, lanes, mask = scope.emit_access(self.result, self.column)
                first_column = scope.lanes.first if scope.lanes else scope.emit_dim(self.column)
                total = builder.constant(-0.0, table.dtype, lanes)
                for is_row, row, weight in taps:
                    total = is_row.select((row + first_column).load(lanes, mask), 0).fma(weight, total)
                (result + point * column_count).store(total, mask)


def schedule_weighted_gather(kernel: ExternKernel, unit: VectorUnit) -> WeightedGather:
    tap_count = kernel.get_params(WeightedGatherParams).tap_count
    table = kernel.inputs[0]
    indices = kernel.inputs[1 : 1 + tap_count]
    weights = kernel.inputs[1 + tap_count :]
    column_count = kernel.input_shapes[0][1]
    point_count = product(kernel.input_shapes[1])
    lanes = select_vector_width(column_count, unit.get_lane_count(table.dtype))
    return WeightedGather(table, indices, weights, kernel.buffer, point_count, Symbol("column", column_count), lanes)
