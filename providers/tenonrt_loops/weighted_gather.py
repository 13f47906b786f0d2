"""The weighted sum of gathered rows, which is the last step of every operator that interpolates an image."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

from tenonrt.dims import is_nonnegative, product
from tenonrt.plugin import Array, Namespace, TensorType, broadcast_shapes
from tenonrt_loops.ir.extern import WeightedGatherParams

_COPIED_ROWS_PER_STRIDED_ROW = 16
"""About how many rows can be made contiguous in the time that it takes to gather a strided one."""


def sum_weighted_rows(xp: Namespace, table: Array, indices: Sequence[Array], weights: Sequence[Array]) -> Array:
    """Returns the sum over taps of `table[indices[tap]] * weights[tap]`, with the columns of `table` on a last axis.

    Each index is a row of the matrix `table`, or -1 for a row of zeros. The arrays of all taps broadcast together.
    """
    row_count, column_count = table.shape
    shape = broadcast_shapes(*(array.shape for array in (*indices, *weights)))
    params = WeightedGatherParams(len(indices))
    point_count = product(shape)
    if is_nonnegative(row_count - _COPIED_ROWS_PER_STRIDED_ROW * params.tap_count * point_count):
        return _sum_taps(xp, params, table, *indices, *weights)
    operands = [xp.broadcast_to(array, shape) for array in (*indices, *weights)]
    return xp.call_extern_kernel(params, _sum_taps, TensorType(table.dtype, [*shape, column_count]), table, *operands)


def _sum_taps(xp: Namespace, params: WeightedGatherParams, table: Array, *operands: Array) -> Array:
    zero = xp.constant(0, table.dtype)
    if not is_nonnegative(table.shape[0] - 1):
        table = xp.pad(table, [0, 0], [1, 0], zero)

    def compute_term(indices: Array, weights: Array) -> Array:
        is_row = xp.reshape(indices, [*indices.shape, 1]) >= 0
        return xp.where(is_row, xp.take(table, indices, 0), zero) * xp.reshape(weights, [*weights.shape, 1])

    return reduce(add, map(compute_term, operands[: params.tap_count], operands[params.tap_count :]))
