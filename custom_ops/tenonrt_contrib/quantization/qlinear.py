"""Quantized operators. Most dequantize their inputs, apply a standard operator and quantize its result."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import (
    Builder,
    InvalidArgument,
    Operator,
    axis_index,
    require_at_least,
    require_broadcastable,
    require_equal,
)
from tenonrt_contrib.primitives import to_scalar
from tenonrt_contrib.schema import Formal, OptionalInts, expansion

_INT8_TYPES = "uint8 int8"
_QUANTIZED_TYPES = "uint8 int8 uint16 int16 uint4 int4"
_DATA = Formal(_INT8_TYPES, "T")
_SCALE = Formal("float32", scalar=True)
_ZERO_POINT = Formal(_INT8_TYPES, "T", optional=True, scalar=True)
Data = Annotated[Value, _DATA]
Scale = Annotated[Value, _SCALE]
ZeroPoint = Annotated[Value | None, _ZERO_POINT]
Weights = Annotated[Value, Formal(_INT8_TYPES, "W")]
Scales = Annotated[Value, Formal("float32")]
Bias = Annotated[Value | None, Formal("int32", optional=True)]
Float = Annotated[Value, Formal("float32 float16", "R")]


def _squeeze_to_scalar(op: Builder, x: Value | None) -> Value | None:
    return x if x is None or not op.type_of(x).ndim else to_scalar(op, x)


def _dequantize(op: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    return op.DequantizeLinear(x, _squeeze_to_scalar(op, scale), _squeeze_to_scalar(op, zero))


def _quantize(op: Builder, y: Value, scale: Value, zero: Value | None, *, like: Value) -> Value:
    zero = op.constant(0, op.type_of(like).dtype) if zero is None else _squeeze_to_scalar(op, zero)
    return op.QuantizeLinear(y, _squeeze_to_scalar(op, scale), zero)


def _get_layout_permutations(op: Builder, x: Value) -> tuple[list[int], list[int]]:
    """Returns the permutations from channels-last to channels-first, and back."""
    rank = op.type_of(x).ndim
    require_at_least(rank, 3, "the input's rank")
    return [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]


def _apply_channels_first(
    op: Builder,
    op_type: str,
    x: Value,
    *other_inputs: Value | None,
    channels_last_input: Value | None,
    **attributes: Any,
) -> Value:
    """Applies a channels-first operator. `channels_last_input` is the node's input if channels-last, or None."""
    if channels_last_input is None:
        return getattr(op, op_type)(x, *other_inputs, **attributes)
    to_channels_first, to_channels_last = _get_layout_permutations(op, channels_last_input)
    y = getattr(op, op_type)(op.Transpose(x, perm=to_channels_first), *other_inputs, **attributes)
    return op.Transpose(y, perm=to_channels_last)


@expansion("QuantizeLinear")
def quantize_linear(
    op: Builder,
    x: Float,
    scale: Float,
    zero: Annotated[Value | None, Formal(_QUANTIZED_TYPES, optional=True)],
    *,
    axis: int = 1,
) -> Value:
    return op.QuantizeLinear(x, scale, zero, axis=axis)


@expansion("DequantizeLinear")
def dequantize_linear(
    op: Builder,
    x: Annotated[Value, Formal(f"{_QUANTIZED_TYPES} int32", "T")],
    scale: Float,
    zero: Annotated[Value | None, Formal(f"{_QUANTIZED_TYPES} int32", "T", optional=True)],
    *,
    axis: int = 1,
) -> Value:
    return op.DequantizeLinear(x, scale, zero, axis=axis)


def _define_binary_operator(op_type: str) -> Operator:
    @expansion(f"QLinear{op_type}")
    def expand(
        op: Builder,
        a: Data,
        a_scale: Scale,
        a_zero: ZeroPoint,
        b: Data,
        b_scale: Scale,
        b_zero: ZeroPoint,
        y_scale: Scale,
        y_zero: ZeroPoint,
    ) -> Value:
        y = getattr(op, op_type)(_dequantize(op, a, a_scale, a_zero), _dequantize(op, b, b_scale, b_zero))
        return _quantize(op, y, y_scale, y_zero, like=a)

    return expand


qlinear_add = _define_binary_operator("Add")
qlinear_mul = _define_binary_operator("Mul")


@expansion("QLinearSigmoid")
def qlinear_sigmoid(
    op: Builder, x: Data, x_scale: Scale, x_zero: ZeroPoint, y_scale: Scale, y_zero: ZeroPoint
) -> Value:
    return _quantize(op, op.Sigmoid(_dequantize(op, x, x_scale, x_zero)), y_scale, y_zero, like=x)


@expansion("QLinearLeakyRelu")
def qlinear_leaky_relu(
    op: Builder, x: Data, x_scale: Scale, x_zero: ZeroPoint, y_scale: Scale, y_zero: ZeroPoint, *, alpha: float = 0.01
) -> Value:
    return _quantize(op, op.LeakyRelu(_dequantize(op, x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, like=x)


@expansion("QLinearSoftmax")
def qlinear_softmax(
    op: Builder,
    x: Data,
    x_scale: Scale,
    x_zero: ZeroPoint,
    y_scale: Scale,
    y_zero: ZeroPoint,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    dequantized = _dequantize(op, x, x_scale, x_zero)
    axis = axis_index(axis, op.type_of(x).ndim)
    if opset >= 13:
        y = op.Softmax(dequantized, axis=axis)
    else:
        y = op.Reshape(op.Softmax(op.Flatten(dequantized, axis=axis)), op.Shape(x), allowzero=1)
    return _quantize(op, y, y_scale, y_zero, like=x)


@expansion("QLinearReduceMean")
def qlinear_reduce_mean(
    op: Builder,
    x: Data,
    x_scale: Scale,
    x_zero: ZeroPoint,
    y_scale: Scale,
    y_zero: ZeroPoint,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Value:
    y = op.ReduceMean(_dequantize(op, x, x_scale, x_zero), op.constant(axes, np.int64), keepdims=keepdims)
    return _quantize(op, y, y_scale, y_zero, like=x)


@expansion("QLinearWhere")
def qlinear_where(
    op: Builder,
    condition: Annotated[Value, Formal("bool")],
    a: Data,
    a_scale: Scale,
    a_zero: ZeroPoint,
    b: Data,
    b_scale: Scale,
    b_zero: ZeroPoint,
    y_scale: Scale,
    y_zero: ZeroPoint,
) -> Value:
    y = op.Where(condition, _dequantize(op, a, a_scale, a_zero), _dequantize(op, b, b_scale, b_zero))
    return _quantize(op, y, y_scale, y_zero, like=a)


@expansion("QLinearConcat")
def qlinear_concat(
    op: Builder, y_scale: Scale, y_zero: ZeroPoint, *inputs: Annotated[Value, (_DATA, _SCALE, _ZERO_POINT)], axis: int
) -> Value:
    requantized = []
    for x, scale, zero in zip(inputs[::3], inputs[1::3], inputs[2::3]):
        requantized.append(_quantize(op, _dequantize(op, x, scale, zero), y_scale, y_zero, like=x))
    return op.Concat(*requantized, axis=axis)


@expansion("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    op: Builder,
    x: Data,
    x_scale: Scale,
    x_zero: ZeroPoint,
    y_scale: Scale,
    y_zero: ZeroPoint,
    *,
    channels_last: int = 0,
) -> Value:
    """It averages the codes, so that only the averages are dequantized."""
    y = _apply_channels_first(
        op, "GlobalAveragePool", op.CastLike(x, x_scale), channels_last_input=x if channels_last else None
    )
    if x_zero is not None:
        y = op.Sub(y, op.CastLike(_squeeze_to_scalar(op, x_zero), x_scale))
    y = op.Mul(y, _squeeze_to_scalar(op, x_scale))
    return _quantize(op, y, y_scale, y_zero, like=x)


@expansion("QLinearAveragePool")
def qlinear_average_pool(
    op: Builder,
    x: Data,
    x_scale: Scale,
    x_zero: ZeroPoint,
    y_scale: Scale,
    y_zero: ZeroPoint,
    *,
    kernel_shape: Sequence[int],
    strides: OptionalInts = None,
    pads: OptionalInts = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Value:
    window: dict[str, Any] = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    window |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    y = _apply_channels_first(
        op,
        "AveragePool",
        _dequantize(op, x, x_scale, x_zero),
        channels_last_input=x if channels_last else None,
        **window,
    )
    return _quantize(op, y, y_scale, y_zero, like=x)


@expansion("QLinearConv")
def qlinear_conv(
    op: Builder,
    x: Data,
    x_scale: Scale,
    x_zero: Data,
    w: Weights,
    w_scale: Scales,
    w_zero: Weights,
    y_scale: Scale,
    y_zero: Annotated[Value, Formal(_INT8_TYPES)],
    bias: Bias,
    *,
    kernel_shape: OptionalInts = None,
    strides: OptionalInts = None,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    channels_last: int = 0,
) -> Value:
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    other_inputs = x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias
    channels_last_input = x if channels_last else None
    return _apply_channels_first(
        op,
        "QLinearConv",
        x,
        *other_inputs,
        channels_last_input=channels_last_input,
        auto_pad=auto_pad,
        group=group,
        **window,
    )


@expansion("QGemm")
def q_gemm(
    op: Builder,
    a: Data,
    a_scale: Scale,
    a_zero: ZeroPoint,
    b: Weights,
    b_scale: Scales,
    b_zero: Weights,
    c: Bias,
    y_scale: Annotated[Value | None, _SCALE._replace(optional=True)],
    y_zero: Annotated[Value | None, _ZERO_POINT._replace(variable="")],
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The output is float32 unless it has a scale and a zero point. `c` has the scale of the int32 accumulator."""
    if (y_scale is None) != (y_zero is None):
        raise InvalidArgument("it must have both of the inputs 'y_scale' and 'y_zero', or neither")
    for operand in (a, b):
        require_equal(op.type_of(operand).ndim, 2, "an operand's rank and 2")
    shape = [op.type_of(a).shape[1 if transA else 0], op.type_of(b).shape[0 if transB else 1]]
    require_broadcastable(op.type_of(b_scale).shape, shape[1:], "its input 'b_scale'")
    require_broadcastable(op.type_of(b_zero).shape, shape[1:], "its input 'b_zero'")
    accumulator = op.MatMulInteger(
        op.Transpose(a) if transA else a, op.Transpose(b) if transB else b, _squeeze_to_scalar(op, a_zero), b_zero
    )
    if c is not None:
        require_broadcastable(op.type_of(c).shape, shape, "its input 'c'")
        accumulator = op.Add(accumulator, c)
    accumulator_scale = op.Mul(op.Mul(op.constant(alpha, np.float32), _squeeze_to_scalar(op, a_scale)), b_scale)
    if y_scale is None:
        return op.Mul(op.CastLike(accumulator, accumulator_scale), accumulator_scale)
    requantized = op.Mul(
        op.CastLike(accumulator, accumulator_scale), op.Div(accumulator_scale, _squeeze_to_scalar(op, y_scale))
    )
    return op.QuantizeLinear(requantized, op.constant(1, np.float32), _squeeze_to_scalar(op, y_zero))
