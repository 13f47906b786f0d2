"""Generalized cosine windows: Hann, Hamming and Blackman."""

import math
from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, TensorType, operator
from tenonrt_ops.dtypes import get_dtype
from tenonrt_ops.operands import read_dim


def infer_window_shape(size: TensorType, *, output_datatype: int) -> TensorType:
    return TensorType(get_dtype(output_datatype), [read_dim(size, "size")])


def _compute_cosine_sum(xp: Namespace, size: Dim, periodic: int, offset: float, *coefficients: float) -> Array:
    period = xp.constant(size if periodic else size - 1, np.float64)
    angles = xp.cast(xp.arange(size), np.float64) * math.tau / period
    return offset + sum(coefficient * xp.cos(harmonic * angles) for harmonic, coefficient in enumerate(coefficients, 1))


@operator("HannWindow", since=17, shape=infer_window_shape)
def hann_window(xp: Namespace, size: Array, *, periodic: int, results: Sequence[TensorType]) -> Array:
    return _compute_cosine_sum(xp, results[0].size, periodic, 0.5, -0.5)


@operator("HammingWindow", since=17, shape=infer_window_shape)
def hamming_window(
    xp: Namespace,
    size: Array,
    *,
    periodic: int,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    results: Sequence[TensorType],
) -> Array:
    return _compute_cosine_sum(xp, results[0].size, periodic, alpha, -beta)


@operator("BlackmanWindow", since=17, shape=infer_window_shape)
def blackman_window(xp: Namespace, size: Array, *, periodic: int, results: Sequence[TensorType]) -> Array:
    return _compute_cosine_sum(xp, results[0].size, periodic, 0.42, -0.5, 0.08)
