"""Matrix multiplication and convolution of quantized operands. Integer accumulation is exact, in int32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenonrt.plugin import Array, Namespace, TensorType, operator, require_broadcastable
from tenonrt_ops.math.linear_algebra import infer_matmul_shape, matmul
from tenonrt_ops.nn.convolution import add_bias, conv, infer_conv_shape, validate_bias
from tenonrt_ops.nn.windows import WindowAttributes
from tenonrt_ops.quantization.linear import broadcast_parameter, quantize, subtract_zero_point, validate_granularity

_ROW_AXIS = -2
_COLUMN_AXIS = -1


def _validate_matmul_parameters(x: TensorType, parameters: Sequence[TensorType | None], axis: int) -> None:
    """Checks that each scale or zero point is per-tensor, or per-row or per-column of `x` as `axis` selects."""
    for parameter in filter(None, parameters):
        if parameter.ndim < 2 or x.ndim < 2:
            validate_granularity(x, parameter, axis if x.ndim > 1 else None)
        else:
            matrix_dims = [x.shape[_ROW_AXIS], 1] if axis == _ROW_AXIS else [1, x.shape[_COLUMN_AXIS]]
            require_broadcastable(parameter.shape, [*x.shape[:-2], *matrix_dims], "a scale or zero point")


def _broadcast_matmul_parameter(xp: Namespace, parameter: Array, x: Array, axis: int) -> Array:
    if parameter is None or parameter.ndim > 1:
        return parameter
    return broadcast_parameter(xp, parameter, x, axis if x.ndim > 1 else None)


def infer_matmul_integer_shape(
    a: TensorType, b: TensorType, a_zero_point: TensorType | None = None, b_zero_point: TensorType | None = None
) -> TensorType:
    _validate_matmul_parameters(a, [a_zero_point], _ROW_AXIS)
    _validate_matmul_parameters(b, [b_zero_point], _COLUMN_AXIS)
    return TensorType(np.int32, infer_matmul_shape(a, b).shape)


@operator("MatMulInteger", since=10, shape=infer_matmul_integer_shape)
def matmul_integer(
    xp: Namespace,
    a: Array,
    b: Array,
    a_zero_point: Array = None,
    b_zero_point: Array = None,
    *,
    results: Sequence[TensorType],
) -> Array:
    a = subtract_zero_point(xp, a, _broadcast_matmul_parameter(xp, a_zero_point, a, _ROW_AXIS))
    b = subtract_zero_point(xp, b, _broadcast_matmul_parameter(xp, b_zero_point, b, _COLUMN_AXIS))
    if a.dtype != b.dtype:  # QLinearMatMul may pair an 8-bit float with an integer.
        a = xp.cast(a, np.float32)
        b = xp.cast(b, np.float32)
    return matmul.function(xp, a, b, results=results)


def _requantize(
    xp: Namespace, accumulator: Array, accumulator_scale: Array, y_scale: Array, y_zero_point: Array, y_type: TensorType
) -> Array:
    scaled = xp.cast(accumulator, np.float32) * (accumulator_scale / xp.reshape(y_scale, []))
    return quantize(xp, scaled, xp.reshape(y_zero_point, []), y_type.dtype)


def infer_qlinear_matmul_shape(*operands: TensorType) -> TensorType:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = operands
    _validate_matmul_parameters(a, [a_scale, a_zero_point], _ROW_AXIS)
    _validate_matmul_parameters(b, [b_scale, b_zero_point], _COLUMN_AXIS)
    y = TensorType(y_zero_point.dtype, infer_matmul_shape(a, b).shape)
    for parameter in (y_scale, y_zero_point):
        validate_granularity(y, parameter, None)
    return y


@operator("QLinearMatMul", since=10, shape=infer_qlinear_matmul_shape)
def qlinear_matmul(xp: Namespace, *operands: Array, results: Sequence[TensorType]) -> Array:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = operands
    accumulator_scale = _broadcast_matmul_parameter(xp, a_scale, a, _ROW_AXIS) * _broadcast_matmul_parameter(
        xp, b_scale, b, _COLUMN_AXIS
    )
    if min(a.ndim, b.ndim) == 1 and accumulator_scale.ndim > 1:
        # The output has no axis for a 1-D operand.
        accumulator_scale = xp.reshape(
            accumulator_scale,
            [*accumulator_scale.shape[:-2], accumulator_scale.shape[_ROW_AXIS] * accumulator_scale.shape[_COLUMN_AXIS]],
        )
    accumulator = matmul_integer.function(xp, a, b, a_zero_point, b_zero_point, results=results)
    return _requantize(xp, accumulator, accumulator_scale, y_scale, y_zero_point, results[0])


def infer_conv_integer_shape(
    x: TensorType,
    w: TensorType,
    x_zero_point: TensorType | None = None,
    w_zero_point: TensorType | None = None,
    *,
    prepared: WindowAttributes,
) -> TensorType:
    validate_granularity(x, x_zero_point, None)
    validate_granularity(w, w_zero_point, 0)
    return TensorType(np.int32, infer_conv_shape(x, w, prepared=prepared).shape)


@operator("ConvInteger", since=10, shape=infer_conv_integer_shape, prepare=WindowAttributes.from_attributes)
def conv_integer(
    xp: Namespace,
    x: Array,
    w: Array,
    x_zero_point: Array = None,
    w_zero_point: Array = None,
    *,
    prepared: WindowAttributes,
    results: Sequence[TensorType],
) -> Array:
    x = subtract_zero_point(xp, x, broadcast_parameter(xp, x_zero_point, x, None))
    w = subtract_zero_point(xp, w, broadcast_parameter(xp, w_zero_point, w, 0))
    return conv.function(xp, x, w, prepared=prepared, results=results)


def infer_qlinear_conv_shape(*operands: Any, prepared: WindowAttributes) -> TensorType:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point = operands[:8]
    bias = operands[8] if len(operands) > 8 else None
    y = TensorType(
        y_zero_point.dtype, infer_conv_integer_shape(x, w, x_zero_point, w_zero_point, prepared=prepared).shape
    )
    validate_bias(bias, w.shape[0])
    validate_granularity(w, w_scale, 0)
    for parameter in (x_scale, y_scale, y_zero_point):
        validate_granularity(y, parameter, None)
    return y


@operator("QLinearConv", since=10, shape=infer_qlinear_conv_shape, prepare=WindowAttributes.from_attributes)
def qlinear_conv(xp: Namespace, *operands: Array, prepared: WindowAttributes, results: Sequence[TensorType]) -> Array:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point = operands[:8]
    bias = operands[8] if len(operands) > 8 else None
    accumulator = conv_integer.function(xp, x, w, x_zero_point, w_zero_point, prepared=prepared, results=results)
    accumulator = add_bias(xp, accumulator, bias)
    accumulator_scale = xp.reshape(x_scale, []) * broadcast_parameter(xp, w_scale, accumulator, 1)
    return _requantize(xp, accumulator, accumulator_scale, y_scale, y_zero_point, results[0])
