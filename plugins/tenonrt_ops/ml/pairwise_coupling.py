"""Class probabilities from those of pairs of classes, by the second method of Wu, Lin and Weng.

It minimizes p'Qp subject to sum(p) = 1. libsvm's descent stops well short of the minimum, so matching it takes the same
steps and the same stopping rule. Rows are on the last axis of every array, which is the one to vectorize.
"""

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, Turn
from tenonrt_ops.index_arithmetic import select_first_axis

_MAX_ITERATION_COUNT = 100
_TOLERANCE = 0.005


def couple_probabilities(xp: Namespace, pair_probabilities: Array) -> Array:
    """Maps `[class, class, row]` to `[class, row]`. Elements [i, j] and [j, i] are those of the lower class."""
    class_count, _, row_count = pair_probabilities.shape
    shape = [class_count, row_count]
    classes = xp.reshape(xp.arange(class_count), [class_count, 1])
    first_classes = xp.reshape(classes, [class_count, 1, 1])
    losses = xp.where(first_classes < classes, 1 - pair_probabilities, pair_probabilities)
    is_diagonal = first_classes == classes
    diagonal = xp.sum(xp.where(is_diagonal, 0, losses * losses), [1])
    q = xp.where(is_diagonal, diagonal, (pair_probabilities - 1) * pair_probabilities)

    def update_class(index: Dim, p: Array, gradient: Array) -> Turn:
        q_row = select_first_axis(xp, q, index)
        step = (xp.sum(p * gradient, [0]) - xp.slice(gradient, 0, index, 1)) / xp.slice(q_row, 0, index, 1)
        scale = 1 / (1 + step)
        p = xp.where(classes == xp.constant(index, np.int64), p + step, p)
        return None, [p * scale, (gradient + step * q_row) * scale], []

    def update_rows(index: Dim, p: Array) -> Turn:
        gradient = xp.reshape(xp.sum(q * p, [1]), shape)
        error = xp.max(xp.abs(gradient - xp.sum(p * gradient, [0])), [0])
        (updated, _), _ = xp.loop(class_count, None, [p, gradient], update_class)
        # A row whose error is NaN takes its update, which is NaN, but does not prolong the loop.
        has_active_row = xp.max(error >= _TOLERANCE / class_count, [1])
        return has_active_row, [xp.where(error < _TOLERANCE / class_count, p, updated)], []

    uniform = xp.broadcast_to(xp.constant(1 / class_count, pair_probabilities.dtype), shape)
    (probabilities,), _ = xp.loop(_MAX_ITERATION_COUNT, xp.constant(True, bool), [uniform], update_rows)
    return probabilities
