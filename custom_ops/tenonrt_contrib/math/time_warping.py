"""DynamicTimeWarping: the cheapest monotonic path through a cost matrix, as in Whisper's word timestamps."""

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Array, Builder, Dim, Namespace, TensorType, Turn, require_at_least
from tenonrt_contrib.primitives import emit_ints, require_input_shape
from tenonrt_contrib.schema import INTERNAL_DOMAIN, Float32, expansion, internal_operator
from tenonrt_loops.ir.extern import WarpingPathParams

# The predecessor of a cell on its cheapest path.
_DIAGONAL = 0
_ABOVE = 1
_LEFT = 2


def _find_predecessors(xp: Namespace, costs: Array) -> Array:
    """Returns the predecessor of cell (i, j) at [i + j, i]. The cells of an antidiagonal are computed together."""
    row_count, column_count = costs.shape
    rows = xp.arange(row_count)
    width = xp.constant(column_count, np.int64)
    flat_costs = xp.reshape(costs, [row_count * column_count])
    infinity = xp.constant([np.inf], np.float32)

    def process_antidiagonal(index: Dim, second_last: Array, last: Array) -> Turn:
        """The states are the path costs of two antidiagonals. Element 0 of each is above the matrix."""
        diagonal = xp.slice(second_last, 0, 0, row_count)
        above = xp.slice(last, 0, 0, row_count)
        left = xp.slice(last, 0, 1, row_count)
        is_diagonal = (diagonal < above) & (diagonal < left)
        is_above = (above < diagonal) & (above < left)
        columns = xp.constant(index, np.int64) - rows
        cell_costs = xp.take(flat_costs, rows * width + xp.clip(columns, 0, width - 1), 0)
        totals = xp.where(is_diagonal, diagonal, xp.where(is_above, above, left)) + cell_costs
        totals = xp.where((columns >= 0) & (columns < width), totals, np.inf)
        predecessors = xp.where(is_diagonal, _DIAGONAL, xp.where(is_above, _ABOVE, xp.constant(_LEFT, np.int8)))
        return None, [last, xp.concatenate([infinity, totals], 0)], [predecessors]

    unreachable = xp.broadcast_to(infinity, [row_count + 1])
    origin = xp.where(xp.arange(row_count + 1) == 0, 0, unreachable)
    _, stacked = xp.loop(row_count + column_count - 1, None, [origin, unreachable], process_antidiagonal)
    assert stacked is not None
    return stacked[0]


def _infer_path_shape(costs: TensorType) -> TensorType:
    for size in costs.shape:
        require_at_least(size, 1, "each size of the cost matrix")
    return TensorType(np.int32, [2, costs.shape[0] + costs.shape[1] - 1])


@internal_operator("PaddedWarpingPath", shape=_infer_path_shape)
def padded_warping_path(xp: Namespace, costs: Array) -> Array:
    """The rows and columns of the path, preceded by cells with a negative coordinate up to the longest length."""
    result_type = TensorType(np.int32, [2, costs.shape[0] + costs.shape[1] - 1])
    return xp.call_extern_kernel(WarpingPathParams(), _find_path_by_antidiagonals, result_type, costs)


def _find_path_by_antidiagonals(xp: Namespace, params: WarpingPathParams, costs: Array) -> Array:
    row_count, column_count = costs.shape
    max_length = row_count + column_count - 1
    predecessors = xp.reshape(_find_predecessors(xp, costs), [max_length * row_count])

    def step_back(index: Dim, row: Array, column: Array) -> Turn:
        offset = (row + column) * xp.constant(row_count, np.int64) + row
        predecessor = xp.take(predecessors, xp.maximum(offset, 0), 0)
        previous_row = xp.where(predecessor == _LEFT, row, row - 1)
        previous_column = xp.where(predecessor == _ABOVE, column, column - 1)
        return None, [previous_row, previous_column], [row, column]

    last_cell = [xp.constant([size - 1], np.int64) for size in costs.shape]
    _, coordinates = xp.loop(max_length, None, last_cell, step_back)
    assert coordinates is not None
    backward_path = xp.transpose(xp.concatenate(coordinates, 1), [1, 0])
    return xp.cast(xp.slice(backward_path, 1, max_length - 1, max_length, -1), np.int32)


@expansion("DynamicTimeWarping")
def dynamic_time_warping(op: Builder, costs: Float32) -> Value:
    require_input_shape(op, costs, [1, None, None] if op.type_of(costs).ndim == 3 else [None, None], "input")
    path = op.PaddedWarpingPath(op.Flatten(costs, axis=-1), domain=INTERNAL_DOMAIN)
    is_inside = op.GreaterOrEqual(op.ReduceMin(path, emit_ints(op, [0]), keepdims=0), op.constant(0, np.int32))
    return op.Compress(path, is_inside, axis=1)
