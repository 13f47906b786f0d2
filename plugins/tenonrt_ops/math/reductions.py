"""Reductions. `axes` is an attribute in early opsets and an input in later ones; both bind to the same parameter."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenonrt.dims import maximum, product
from tenonrt.plugin import Array, Namespace, Operator, TensorType, axis_index, operator, require_at_least
from tenonrt_ops.dtypes import to_float
from tenonrt_ops.operands import normalize_axes


def _get_reduced_axes(ndim: int, axes: Any, noop_with_empty_axes: int) -> list[int]:
    is_empty = axes is None or getattr(axes, "shape", None) == (0,)
    reduced_axes = [] if is_empty else list(dict.fromkeys(normalize_axes(axes, ndim)))
    return reduced_axes if reduced_axes or noop_with_empty_axes == 1 else list(range(ndim))


def infer_reduction_shape(
    x: TensorType, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> TensorType:
    reduced_axes = _get_reduced_axes(x.ndim, axes, noop_with_empty_axes)
    if keepdims == 1:
        return TensorType(x.dtype, [1 if axis in reduced_axes else dim for axis, dim in enumerate(x.shape)])
    return TensorType(x.dtype, [dim for axis, dim in enumerate(x.shape) if axis not in reduced_axes])


def define_reduction(op_type: str, compute: Callable[[Namespace, Array, list[int]], Array]) -> Operator:
    @operator(op_type, shape=infer_reduction_shape)
    def function(
        xp: Namespace, x: Array, axes: Any = None, *, noop_with_empty_axes: int = 0, results: Sequence[TensorType]
    ) -> Array:
        return xp.reshape(compute(xp, x, _get_reduced_axes(x.ndim, axes, noop_with_empty_axes)), results[0].shape)

    return function


def _reduce_mean(xp: Namespace, x: Array, axes: list[int]) -> Array:
    """The mean of no elements, which the specification leaves undefined, is 0 as in onnxruntime."""
    divisor = maximum(product(x.shape[axis] for axis in axes), 1)
    if x.dtype.kind == "f":
        return xp.divide(xp.sum(x, axes), xp.constant(divisor, x.dtype))
    # The sum may overflow where the mean does not, so quotients and remainders are summed separately.
    x = xp.cast(x, np.uint64 if x.dtype.kind == "u" else np.int64)
    count = xp.constant(divisor, x.dtype)
    remainder_sum = xp.sum(xp.fmod(x, count), axes)
    quotient = xp.sum(xp.divide(x, count), axes) + xp.divide(remainder_sum, count)
    remainder = xp.fmod(remainder_sum, count)
    # Truncate toward zero where `quotient` and `remainder` have opposite signs.
    mean = quotient + xp.cast((quotient < 0) & (remainder > 0), x.dtype)
    return mean - xp.cast((quotient > 0) & (remainder < 0), x.dtype)


def _reduce_sum_square(xp: Namespace, x: Array, axes: list[int]) -> Array:
    return xp.sum(x * x, axes)


def _reduce_log_sum_exp(xp: Namespace, x: Array, axes: list[int]) -> Array:
    x = to_float(xp, x)
    largest = xp.max(x, axes)
    shift = xp.where(xp.abs(largest) < math.inf, largest, 0)
    return xp.log(xp.sum(xp.exp(x - shift), axes)) + shift


reduce_sum = define_reduction("ReduceSum", lambda xp, x, axes: xp.sum(x, axes))
reduce_mean = define_reduction("ReduceMean", _reduce_mean)
reduce_max = define_reduction("ReduceMax", lambda xp, x, axes: xp.max(x, axes))
reduce_min = define_reduction("ReduceMin", lambda xp, x, axes: xp.min(x, axes))
reduce_prod = define_reduction("ReduceProd", lambda xp, x, axes: xp.reduce("prod", x, axes))
reduce_l1 = define_reduction("ReduceL1", lambda xp, x, axes: xp.sum(xp.abs(x), axes))
reduce_l2 = define_reduction("ReduceL2", lambda xp, x, axes: xp.sqrt(_reduce_sum_square(xp, to_float(xp, x), axes)))
reduce_sum_square = define_reduction("ReduceSumSquare", _reduce_sum_square)
reduce_log_sum = define_reduction("ReduceLogSum", lambda xp, x, axes: xp.log(xp.sum(to_float(xp, x), axes)))
reduce_log_sum_exp = define_reduction("ReduceLogSumExp", _reduce_log_sum_exp)


def infer_arg_reduction_shape(x: TensorType, *, axis: int, keepdims: int) -> TensorType:
    require_at_least(x.shape[axis_index(axis, x.ndim)], 1, f"the size of axis {axis}")
    return TensorType(np.int64, infer_reduction_shape(x, [axis], keepdims=keepdims).shape)


def _find_extremum_index(xp: Namespace, op: str, x: Array, axis: int, select_last: bool) -> Array:
    """Returns the index of the "max" or "min" along `axis`, which is kept with size 1. NaN counts as either."""
    size = x.shape[axis]
    is_extremum = xp.equal(x, xp.reduce(op, x, [axis])) | ~xp.equal(x, x)
    indices = xp.reshape(xp.arange(size), [size, *[1] * (x.ndim - 1 - axis)])
    if select_last:
        return xp.max(xp.where(is_extremum, indices, 0), [axis])
    return xp.min(xp.where(is_extremum, indices, np.iinfo(np.int64).max), [axis])


def define_arg_reduction(op_type: str, op: str) -> Operator:
    @operator(op_type, shape=infer_arg_reduction_shape)
    def function(
        xp: Namespace, x: Array, *, axis: int, select_last_index: int = 0, results: Sequence[TensorType]
    ) -> Array:
        indices = _find_extremum_index(xp, op, x, axis % x.ndim, bool(select_last_index))
        return xp.reshape(indices, results[0].shape)

    return function


arg_max = define_arg_reduction("ArgMax", "max")
arg_min = define_arg_reduction("ArgMin", "min")
