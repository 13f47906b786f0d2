"""SparseToDenseMatMul. A sparse tensor is dense by the time that a node reads it, with zeros for absent elements."""

from typing import Annotated, Any

import numpy as np

from tenonrt.plugin import Array, Namespace, TensorType, require_equal, require_shape
from tenonrt_contrib.schema import Formal, array_operator

Matrix = Annotated[TensorType, Formal("float32 float64 int32 int64 uint32 uint64", "T")]


def infer_matmul_shape(a: Matrix, b: Matrix, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> TensorType:
    row_count, a_inner_dim = require_shape(a, [None, None], "its input A")[:: -1 if transA else 1]
    b_inner_dim, column_count = require_shape(b, [None, None], "its input B")[:: -1 if transB else 1]
    require_equal(a_inner_dim, b_inner_dim, "the inner sizes")
    return TensorType(a.dtype, [row_count, column_count])


@array_operator("SparseToDenseMatMul", shape=infer_matmul_shape)
def sparse_to_dense_matmul(xp: Namespace, a: Array, b: Array, *, prepared: dict[str, Any]) -> Array:
    a = xp.transpose(a, [1, 0]) if prepared["transA"] else a
    b = xp.transpose(b, [1, 0]) if prepared["transB"] else b
    if a.dtype.kind != "f":
        y = xp.matmul(a, b)
        if prepared["alpha"].is_integer():
            return y * xp.cast(xp.cast(xp.constant(prepared["alpha"], np.float64), np.int64), a.dtype)
        return xp.cast(xp.cast(y, np.float64) * prepared["alpha"], a.dtype)
    is_finite = xp.max(xp.abs(b), [0, 1]) < np.inf
    (y,) = xp.branch(is_finite, lambda: [xp.matmul(a, b)], lambda: [_multiply_skipping_zeros(xp, a, b)])
    return y * prepared["alpha"]


def _multiply_skipping_zeros(xp: Namespace, a: Array, b: Array) -> Array:
    """`a @ b`, in which a NaN or an infinity of `b` reaches only the rows of `a` that have an element for it."""

    def has_term(a_condition: Array, b_condition: Array) -> Array:
        return xp.matmul(xp.cast(a_condition, a.dtype), xp.cast(b_condition, a.dtype)) > 0

    is_nan = ~xp.equal(b, b)
    is_positive_inf = xp.equal(b, np.inf)
    is_negative_inf = xp.equal(b, -np.inf)
    y = xp.matmul(a, xp.where(xp.abs(b) < np.inf, b, xp.where(is_nan, 0, xp.clip(b, -1, 1))))
    y = xp.where(has_term(a > 0, is_positive_inf) | has_term(a < 0, is_negative_inf), y + np.inf, y)
    y = xp.where(has_term(a > 0, is_negative_inf) | has_term(a < 0, is_positive_inf), y - np.inf, y)
    return xp.where(has_term(~xp.equal(a, 0), is_nan), np.nan, y)
