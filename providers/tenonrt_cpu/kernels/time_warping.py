"""Dynamic time warping: dynamic programming over the rows of a cost matrix, and then backtracking."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.values import FLOAT32, INT8, INT64, Val
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_WORK_PER_CELL = 100
# The bits of a cell's move to its predecessor. A diagonal move has both.
_MOVES_LEFT = 1
_MOVES_UP = 2


@dataclass(eq=False, repr=False)
class WarpingPath:
    costs: Buffer
    result: Buffer
    path_costs: Buffer
    """Those of the current row before the current column, and of the previous row from that column on."""
    moves: Buffer
    row_count: Dim
    column_count: Dim

    @property
    def work(self) -> Dim:
        return _WORK_PER_CELL * self.row_count * self.column_count

    def emit(self, builder: KernelBuilder) -> None:
        with builder.single_chunk():
            root = LoopScope(builder)
            row_count = root.emit_dim(self.row_count)
            column_count = root.emit_dim(self.column_count)
            self._emit_moves(builder, row_count, column_count)
            self._emit_backtracking(builder, row_count, column_count)

    def _emit_moves(self, builder: KernelBuilder, row_count: Val, column_count: Val) -> None:
        path_costs = builder.buffers[self.path_costs]
        infinity = builder.constant(math.inf, FLOAT32)
        with builder.loop(0, column_count) as column:
            path_costs[column] = infinity
        with builder.loop(0, row_count) as row:
            costs = builder.buffers[self.costs] + row * column_count
            moves = builder.buffers[self.moves] + row * column_count
            diagonal_cost = builder.variable(row.eq(0).select(0, infinity))
            left_cost = builder.variable(infinity)
            with builder.loop(0, column_count) as column:
                diagonal = diagonal_cost.get()
                left = left_cost.get()
                above = path_costs[column]
                # Only the last comparison and select depend on the previous cell. A tie gives `left`.
                prefers_diagonal = diagonal < above
                candidate = prefers_diagonal.select(diagonal, (above < diagonal).select(above, infinity))
                is_candidate_cheapest = candidate < left
                path_cost = is_candidate_cheapest.select(candidate, left) + costs[column]
                candidate_move = prefers_diagonal.select(_MOVES_LEFT | _MOVES_UP, _MOVES_UP)
                moves[column] = is_candidate_cheapest.select(candidate_move, _MOVES_LEFT)
                path_costs[column] = path_cost
                diagonal_cost.set(above)
                left_cost.set(path_cost)

    def _emit_backtracking(self, builder: KernelBuilder, row_count: Val, column_count: Val) -> None:
        result = builder.buffers[self.result]
        length = row_count + column_count - 1
        row = builder.variable(row_count - 1)
        column = builder.variable(column_count - 1)
        with builder.loop(0, length) as step:
            result[length - 1 - step] = row.get()
            result[2 * length - 1 - step] = column.get()
            with builder.emit_if((row.get() >= 0) & (column.get() >= 0)):
                move = builder.buffers[self.moves][row.get() * column_count + column.get()]
                row.set(row.get() - (move & _MOVES_UP).ne(0).to(INT64))
                column.set(column.get() - (move & _MOVES_LEFT).ne(0).to(INT64))


def schedule_warping_path(kernel: ExternKernel) -> WarpingPath:
    (costs,) = kernel.inputs
    ((row_count, column_count),) = kernel.input_shapes
    moves = Buffer(INT8, row_count * column_count)
    return WarpingPath(costs, kernel.buffer, Buffer(FLOAT32, column_count), moves, row_count, column_count)
