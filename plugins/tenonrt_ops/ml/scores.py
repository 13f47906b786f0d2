"""Shared by classifiers and regressors: the input matrix, post transforms of the scores, and label selection."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, TensorType, require_equal
from tenonrt_ops.attributes import HostArray
from tenonrt_ops.nn.normalization import compute_softmax


def get_matrix_shape(x: TensorType) -> tuple[Dim, Dim]:
    """Returns the row count and the feature count. A 1-D input is one row."""
    if x.ndim not in (1, 2):
        raise InvalidArgument(f"its input has shape {list(x.shape)}, but must be [rows, features] or [features]")
    row_count = x.shape[0] if x.ndim == 2 else 1
    return row_count, x.shape[-1]


def get_row_count(x: TensorType, feature_count: int) -> Dim:
    row_count, column_count = get_matrix_shape(x)
    require_equal(column_count, feature_count, "the numbers of features in its input and in the model")
    return row_count


def to_matrix(xp: Namespace, x: Array, dtype: DTypeLike) -> Array:
    return xp.cast(xp.reshape(x, get_matrix_shape(x)), dtype)


def infer_classifier_types(row_count: Dim, labels: HostArray, score_count: int) -> list[TensorType]:
    return [TensorType(labels.dtype, [row_count]), TensorType(np.float32, [row_count, score_count])]


def find_best_class(xp: Namespace, scores: Array) -> Array:
    """Returns the index of each row's first maximum, or 0 if the row has a NaN."""
    columns = xp.where(scores < xp.max(scores, [1]), scores.shape[1], xp.arange(scores.shape[1]))
    return xp.min(columns, [1])


def gather_labels(xp: Namespace, labels: HostArray, class_indices: Array) -> Array:
    """`class_indices` has shape [rows, 1], and may be bool for two classes."""
    return xp.take(
        xp.constant(labels, labels.dtype), xp.reshape(xp.cast(class_indices, np.int64), class_indices.shape[:1]), 0
    )


def expand_binary_score(xp: Namespace, score: Array, is_probability: bool) -> Array:
    """Returns the scores of both classes, given the `score` of the second."""
    return xp.concatenate([1 - score if is_probability else -score, score], 1)


def _softmax_zero(xp: Namespace, scores: Array) -> Array:
    return compute_softmax(xp, xp.where(xp.abs(scores) <= 1e-7, -math.inf, scores), [1])


def _probit(xp: Namespace, scores: Array) -> Array:
    # Winitzki's approximation of erfinv, within 0.2%. Other runtimes use it, so the exact function would not match.
    centered = 2 * scores - 1
    logarithm = xp.log((1 - centered) * (1 + centered))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    magnitude = xp.sqrt(2 * (xp.sqrt(middle * middle - logarithm / 0.147) - middle))
    return xp.where(centered < 0, -magnitude, magnitude)


POST_TRANSFORMS: dict[str, Callable[[Namespace, Array], Array]] = {
    "NONE": lambda xp, scores: scores,
    "SOFTMAX": lambda xp, scores: compute_softmax(xp, scores, [1]),
    "LOGISTIC": lambda xp, scores: 1 / (1 + xp.exp(-scores)),
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}
"""Ordered by TreeEnsemble's integer codes for `post_transform`."""

PROBABILITY_TRANSFORMS = ("NONE", "PROBIT")
"""The transforms whose input may be a probability. The others expect margins."""
