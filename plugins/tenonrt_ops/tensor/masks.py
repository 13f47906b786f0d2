"""Trilu, EyeLike and OneHot, which select between two values by an element's index."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    TensorType,
    axis_index,
    like_input,
    operator,
    require_at_least,
    require_shape,
)
from tenonrt_ops.dtypes import infer_shape_with_dtype, make_zero
from tenonrt_ops.index_arithmetic import align_to_axis, select_last_axis
from tenonrt_ops.operands import bind_dims, read_dim, require_rank, require_scalar


def _compute_diagonal_offsets(xp: Namespace, rows: Dim, columns: Dim) -> Array:
    """Returns `column - row` for each element of a matrix."""
    return align_to_axis(xp, xp.arange(columns), 1, 2) - align_to_axis(xp, xp.arange(rows), 0, 2)


def infer_trilu_shape(x: TensorType, k: TensorType | None = None) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    require_scalar(k, "k")
    return like_input(x)


@operator("Trilu", since=14, shape=infer_trilu_shape, arithmetic=False)
def trilu(xp: Namespace, x: Array, k: Array = None, *, upper: int, results: Sequence[TensorType]) -> Array:
    offsets = _compute_diagonal_offsets(xp, *x.shape[-2:])
    k = 0 if k is None else xp.reshape(k, [])
    return xp.where(offsets >= k if upper else offsets <= k, x, make_zero(xp, results[0].dtype))


def infer_eye_like_shape(x: TensorType, *, dtype: int | None) -> TensorType:
    require_rank(x, 2, "input")
    return infer_shape_with_dtype(x, dtype=dtype)


@operator("EyeLike", since=9, shape=infer_eye_like_shape, arithmetic=False)
def eye_like(xp: Namespace, x: Array, *, k: int) -> Array:
    return xp.equal(_compute_diagonal_offsets(xp, *x.shape), xp.constant(k, np.int64))


def infer_one_hot_shape(indices: TensorType, depth: TensorType, values: TensorType, *, axis: int) -> TensorType:
    require_shape(values, [2], "values")
    axis = axis_index(axis, indices.ndim + 1)
    return TensorType(values.dtype, [*indices.shape[:axis], read_dim(depth, "depth"), *indices.shape[axis:]])


def _one_hot(
    allows_negative_indices: bool,
    xp: Namespace,
    indices: Array,
    depth: Array,
    values: Array,
    *,
    axis: int,
    results: Sequence[TensorType],
) -> Array:
    axis = axis_index(axis, indices.ndim + 1)
    class_count = results[0].shape[axis]
    bind_dims(xp, xp.reshape(depth, [1]), [class_count])
    hot_indices = xp.reshape(xp.cast(indices, np.int64), [*indices.shape[:axis], 1, *indices.shape[axis:]])
    if allows_negative_indices and indices.dtype.kind != "u":
        hot_indices = xp.where(hot_indices < 0, hot_indices + xp.constant(class_count, np.int64), hot_indices)
    is_hot = xp.equal(hot_indices, align_to_axis(xp, xp.arange(class_count), axis, hot_indices.ndim))
    return xp.where(is_hot, select_last_axis(xp, values, 1), select_last_axis(xp, values, 0))


one_hot_9 = operator("OneHot", since=9, shape=infer_one_hot_shape, arithmetic=False)(partial(_one_hot, False))
one_hot_11 = operator("OneHot", since=11, shape=infer_one_hot_shape, arithmetic=False)(partial(_one_hot, True))
