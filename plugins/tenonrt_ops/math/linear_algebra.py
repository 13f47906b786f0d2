"""Matrix multiplication and the determinant."""

from collections.abc import Sequence

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Namespace,
    TensorType,
    broadcast_shapes,
    operator,
    require_at_least,
    require_broadcastable,
    require_equal,
    require_shape,
)
from tenonrt_loops.ir.extern import DeterminantParams
from tenonrt_ops.index_arithmetic import require_in_bounds
from tenonrt_ops.operands import require_rank


def infer_matmul_shape(a: TensorType, b: TensorType) -> TensorType:
    require_at_least(min(a.ndim, b.ndim), 1, "each operand's rank")
    require_equal(a.shape[-1], b.shape[max(b.ndim - 2, 0)], f"the inner sizes of {list(a.shape)} and {list(b.shape)}")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return TensorType(a.dtype, [*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns])


def _matmul(xp: Namespace, a: Array, b: Array, *, results: Sequence[TensorType]) -> Array:
    a = a if a.ndim > 1 else xp.reshape(a, [1, *a.shape])
    b = b if b.ndim > 1 else xp.reshape(b, [*b.shape, 1])
    return xp.reshape(xp.matmul(a, b), results[0].shape)


def _get_permutation(ndim: int, transposed: int) -> list[int]:
    """Returns the identity permutation, with the last two axes swapped if `transposed` is set."""
    axes = list(range(ndim))
    return axes[:-2] + axes[-2:][::-1] if transposed else axes


def infer_gemm_shape(
    a: TensorType, b: TensorType, c: TensorType | None = None, *, transA: int, transB: int
) -> TensorType:
    require_rank(b, 2, "B")
    a_shape = [a.shape[axis] for axis in _get_permutation(a.ndim, transA)]
    b_shape = [b.shape[axis] for axis in _get_permutation(b.ndim, transB)]
    y = infer_matmul_shape(TensorType(a.dtype, a_shape), TensorType(b.dtype, b_shape))
    if c is not None:
        require_broadcastable(c.shape, y.shape, "its input C")
    return y


def infer_gemm_7_shape(
    a: TensorType, b: TensorType, c: TensorType | None = None, *, transA: int, transB: int
) -> TensorType:
    require_rank(a, 2, "A")
    return infer_gemm_shape(a, b, c, transA=transA, transB=transB)


def _multiply_by(xp: Namespace, x: Array, factor: float) -> Array:
    if factor == 1:
        return x
    return xp.constant(factor if x.dtype.kind == "f" else int(factor), x.dtype) * x


def _gemm(
    xp: Namespace,
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    results: Sequence[TensorType],
) -> Array:
    if transA:
        a = xp.transpose(a, _get_permutation(a.ndim, transA))
    if transB:
        b = xp.transpose(b, _get_permutation(b.ndim, transB))
    y = _matmul(xp, a, b, results=results)
    if y.dtype.kind != "f" and not (alpha.is_integer() and beta.is_integer()):
        y = xp.cast(y, np.float64)
    y = _multiply_by(xp, y, alpha)
    if c is None or beta == 0:
        return y
    return y + _multiply_by(xp, xp.cast(c, y.dtype), beta)


matmul = operator("MatMul", shape=infer_matmul_shape)(_matmul)
gemm_7 = operator("Gemm", since=7, shape=infer_gemm_7_shape)(_gemm)
gemm_29 = operator("Gemm", since=29, shape=infer_gemm_shape)(_gemm)


def infer_grouped_matmul_shape(
    x: TensorType, weights: TensorType, group_indices: TensorType, bias: TensorType | None = None, *, transB: int
) -> TensorType:
    require_rank(weights, 3, "weights")
    require_rank(group_indices, 2, "group_indices")
    group_count, k, n = (weights.shape[axis] for axis in _get_permutation(3, transB))
    require_shape(x, [group_indices.shape[0], k], "input")
    require_shape(bias, [group_count, n], "bias")
    return TensorType(x.dtype, [*group_indices.shape, n])


@operator("GroupedMatMul", since=29, shape=infer_grouped_matmul_shape, arithmetic=False, expandable=False)
def grouped_matmul(
    xp: Namespace,
    x: Array,
    weights: Array,
    group_indices: Array,
    bias: Array = None,
    *,
    transB: int,
    results: Sequence[TensorType],
) -> Array:
    """Runs one matmul per group in use. The schema's function body would copy a weight matrix per token."""
    library = xp.library
    compute_dtype = np.float64 if x.dtype == np.float64 else np.float32
    require_in_bounds(group_indices, len(weights), 0)
    y = library.empty(results[0].shape, compute_dtype)
    for group in library.unique(group_indices).tolist():
        rows, slots = library.nonzero(group_indices == group)
        group_weights = weights[group].T if transB else weights[group]
        group_y = xp.cast(x[rows], compute_dtype) @ xp.cast(group_weights, compute_dtype)
        y[rows, slots] = group_y if bias is None else group_y + xp.cast(bias[group], compute_dtype)
    return y


def infer_det_shape(x: TensorType) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    require_equal(x.shape[-2], x.shape[-1], "the numbers of rows and of columns")
    return TensorType(x.dtype, x.shape[:-2])


@operator("Det", since=11, shape=infer_det_shape)
def det(xp: Namespace, x: Array) -> Array:
    matrix_count = product(x.shape[:-2])
    matrices = xp.reshape(x, [matrix_count, *x.shape[-2:]])
    result_type = TensorType(x.dtype, [matrix_count])
    y = xp.call_extern_kernel(DeterminantParams(), _compute_determinants, result_type, matrices)
    return xp.reshape(y, x.shape[:-2])


def _compute_determinants(xp: Namespace, params: DeterminantParams, matrices: Array) -> Array:
    return xp.library.linalg.det(matrices)
