"""Linear quantization and dequantization, with per-tensor, per-axis or blocked scales."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tenonrt.dims import ceil_div
from tenonrt.plugin import (
    Array,
    DType,
    InvalidArgument,
    Namespace,
    TensorType,
    axis_index,
    operator,
    require_at_least,
    require_broadcastable,
    require_equal,
    type_name,
)
from tenonrt_ops.dtypes import get_dtype, get_float_dtype
from tenonrt_ops.index_arithmetic import select_first_axis


def validate_granularity(x: TensorType, parameter: TensorType | None, axis: int | None, block_size: int = 0) -> None:
    """Checks that `parameter`, a scale or zero point, fits `x`. If `axis` is None it must be per-tensor."""
    require_at_least(block_size, 0, "block_size")
    if parameter is None or parameter.shape in ((), (1,)):
        return
    if block_size and axis is not None:
        require_equal(parameter.ndim, x.ndim, "the ranks of the input and of a blocked scale or zero point")
        for index, (size, actual) in enumerate(zip(x.shape, parameter.shape)):
            expected = ceil_div(size, block_size) if index == axis_index(axis, x.ndim) else size
            require_equal(actual, expected, f"a scale's or zero point's size and the count of blocks on axis {index}")
    else:
        axis_size = x.shape[axis] if axis is not None and -x.ndim <= axis < x.ndim else 1
        require_broadcastable(parameter.shape, [axis_size], f"the scale or zero point for axis {axis} of {x}")


def broadcast_parameter(xp: Namespace, parameter: Array, x: Array, axis: int | None, block_size: int = 0) -> Array:
    """Reshapes a validated scale or zero point so that it broadcasts against `x`. `parameter` may be None."""
    if parameter is None:
        return None
    if tuple(parameter.shape) in ((), (1,)) or axis is None or not -x.ndim <= axis < x.ndim:
        return xp.reshape(parameter, [])
    axis %= x.ndim
    if not block_size:
        return xp.reshape(parameter, [*parameter.shape, *[1] * (x.ndim - 1 - axis)])
    return xp.take(parameter, xp.divide(xp.arange(x.shape[axis]), block_size), axis)


def quantize(xp: Namespace, scaled: Array, zero_point: Array, dtype: DType, saturate: int = 1) -> Array:
    """Returns `saturate(round(scaled) + zero_point)` as `dtype`. `scaled` is `x / scale`; `zero_point` may be None."""
    is_integer = "int" in dtype.name
    y = xp.map("rint", scaled) if is_integer else scaled
    if zero_point is not None:
        y = y + xp.cast(zero_point, y.dtype)
    if dtype.kind in "iu":  # A cast to a built-in integer type saturates.
        return xp.cast(y, dtype)
    limits = ml_dtypes.iinfo(dtype) if is_integer else ml_dtypes.finfo(dtype)
    if is_integer or saturate:
        y = xp.clip(y, float(limits.min), float(limits.max))
    return xp.cast(xp.cast(y, np.int8) if is_integer else y, dtype)


def subtract_zero_point(xp: Namespace, x: Array, zero_point: Array) -> Array:
    """Subtracts exactly: in int32 for integers, otherwise in float32. `zero_point` may be None."""
    compute_dtype = np.int32 if "int" in x.dtype.name else np.float32
    return (
        xp.cast(x, compute_dtype)
        if zero_point is None
        else xp.cast(x, compute_dtype) - xp.cast(zero_point, compute_dtype)
    )


def infer_quantize_shape(
    x: TensorType,
    scale: TensorType,
    zero_point: TensorType | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> TensorType:
    for parameter in (scale, zero_point):
        validate_granularity(x, parameter, axis, block_size)
    default_dtype = zero_point.dtype if zero_point else np.dtype(np.uint8)
    dtype = get_dtype(output_dtype) if output_dtype else default_dtype
    if zero_point and zero_point.dtype != dtype:
        raise InvalidArgument(f"output_dtype is {type_name(dtype)}, but must be the zero point's {zero_point.dtype}")
    if dtype.itemsize > (2 if dtype.kind in "iu" else 1) or dtype.name in ("bool", "float8_e8m0fnu"):
        raise InvalidArgument(f"output_dtype is {type_name(dtype)}, but must be a quantized type such as int8")
    if precision:
        get_float_dtype("precision", precision)
    return TensorType(dtype, x.shape)


def _divide_in_precision(xp: Namespace, x: Array, scale: Array, precision: DType) -> Array:
    """Returns `x / scale` as computed in `precision`, stored as float32 or float64."""
    if precision.name not in ("float16", "bfloat16"):
        compute_dtype = np.float64 if precision in (np.float64, np.int32) else np.float32
        return xp.cast(x, compute_dtype) / xp.cast(scale, compute_dtype)
    x, scale = (xp.cast(xp.cast(operand, precision), np.float32) for operand in (x, scale))
    return xp.cast(xp.cast(x / scale, precision), np.float32)


@operator("QuantizeLinear", since=10, shape=infer_quantize_shape, arithmetic=False)
def quantize_linear(
    xp: Namespace,
    x: Array,
    scale: Array,
    zero_point: Array = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    precision: int = 0,
    saturate: int = 1,
    results: Sequence[TensorType],
) -> Array:
    division_dtype = get_dtype(precision) if precision else scale.dtype
    scaled = _divide_in_precision(xp, x, broadcast_parameter(xp, scale, x, axis, block_size), division_dtype)
    zero_point = broadcast_parameter(xp, zero_point, x, axis, block_size)
    return quantize(xp, scaled, zero_point, results[0].dtype, saturate)


def infer_dequantize_shape(
    x: TensorType,
    scale: TensorType,
    zero_point: TensorType | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
    output_dtype: int = 0,
) -> TensorType:
    for parameter in (scale, zero_point):
        validate_granularity(x, parameter, axis, block_size)
    dtype = get_dtype(output_dtype) if output_dtype else scale.dtype
    if dtype.name not in ("float32", "float16", "bfloat16"):
        raise InvalidArgument(f"its output would be {type_name(dtype)}; set output_dtype to float, float16 or bfloat16")
    return TensorType(dtype, x.shape)


@operator("DequantizeLinear", since=10, shape=infer_dequantize_shape)
def dequantize_linear(
    xp: Namespace, x: Array, scale: Array, zero_point: Array = None, *, axis: int | None = None, block_size: int = 0
) -> Array:
    centered = subtract_zero_point(xp, x, broadcast_parameter(xp, zero_point, x, axis, block_size))
    return xp.cast(centered, np.float32) * broadcast_parameter(xp, scale, x, axis, block_size)


def infer_dynamic_quantize_shape(x: TensorType) -> list[TensorType]:
    return [TensorType(np.uint8, x.shape), TensorType(np.float32, []), TensorType(np.uint8, [])]


@operator("DynamicQuantizeLinear", since=11, shape=infer_dynamic_quantize_shape)
def dynamic_quantize_linear(xp: Namespace, x: Array) -> list[Array]:
    *leading_dims, row_size = x.shape or [1]
    leading_rank = len(leading_dims)
    # One reduction finds max(x) and max(-x) while each row is in cache, so the range takes one pass over `x`.
    both_signs = xp.reshape(x, [*leading_dims, 1, row_size]) * xp.constant([[1], [-1]], x.dtype)
    row_maxima = xp.max(both_signs, [leading_rank + 1])
    maxima = xp.maximum(xp.reshape(xp.max(row_maxima, range(leading_rank)), [2]), 0)
    x_max, x_min = (select_first_axis(xp, maxima, index) * sign for index, sign in enumerate((1, -1)))
    y_scale = xp.where(xp.equal(x_max, x_min), 1, (x_max - x_min) / 255)
    y_zero_point = quantize(xp, -x_min / y_scale, None, np.dtype(np.uint8))
    y = quantize(xp, x / y_scale, y_zero_point, y_zero_point.dtype)
    return [y, y_scale, y_zero_point]
