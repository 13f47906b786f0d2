"""Inverse: Gauss-Jordan elimination with partial pivoting, on a batch of matrices."""

from typing import Annotated

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, TensorType, Turn, like_input, require_at_least, require_equal
from tenonrt_contrib.schema import FLOATS, Formal, expansion


def _infer_inverse_shape(x: TensorType) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    require_equal(x.shape[-2], x.shape[-1], "the numbers of rows and of columns")
    return like_input(x)


@expansion("Inverse", shape=_infer_inverse_shape)
def inverse(xp: Namespace, x: Annotated[Array, Formal(FLOATS)]) -> Array:
    """A singular matrix gives infinities or NaN."""
    size = x.shape[-1]
    row_axis = x.ndim - 2
    column_axis = x.ndim - 1
    rows = xp.reshape(xp.arange(size), [size, 1])

    def eliminate_column(index: Dim, augmented: Array) -> Turn:
        diagonal = xp.constant(index, np.int64)
        magnitudes = xp.where(rows >= diagonal, xp.abs(xp.slice(augmented, column_axis, index, 1)), -1)
        is_largest = magnitudes == xp.max(magnitudes, [row_axis])
        is_pivot = rows == xp.max(xp.where(is_largest, rows, -1), [row_axis])
        pivot_row = xp.sum(xp.where(is_pivot, augmented, 0), [row_axis])
        pivot_row = pivot_row / xp.slice(pivot_row, column_axis, index, 1)
        swapped = xp.where(is_pivot, xp.slice(augmented, row_axis, index, 1), augmented)
        reduced = swapped - xp.slice(swapped, column_axis, index, 1) * pivot_row
        return None, [xp.where(rows == diagonal, pivot_row, reduced)], []

    identity = xp.broadcast_to(xp.cast(rows == xp.arange(size), x.dtype), x.shape)
    (augmented,), _ = xp.loop(size, None, [xp.concatenate([x, identity], column_axis)], eliminate_column)
    return xp.slice(augmented, column_axis, size, size)
