"""Operators with quantized operands and float outputs, which dynamic quantization produces."""

from collections.abc import Sequence
from typing import Annotated

from onnx_ir import DataType, Value

from tenonrt.plugin import Builder, require_at_least, require_broadcastable
from tenonrt_contrib.primitives import add_optional, emit_ints, require_input_shape, upcast
from tenonrt_contrib.schema import Float, Formal, OptionalFloat, OptionalInt32, expansion

Quantized = Annotated[Value, Formal("uint8 int8", "A")]
OptionalQuantized = Annotated[Value | None, Formal("uint8 int8", "A", optional=True, scalar=True)]
Weights = Annotated[Value, Formal("uint8 int8", "W")]
OptionalWeights = Annotated[Value | None, Formal("uint8 int8", "W", optional=True)]


def emit_scaled_matmul(
    op: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value | None,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None,
    bias: Value | None,
) -> Value:
    """`a @ b`, dequantized, plus `bias`.

    `b` and the later parameters must be inputs of the node. `a_scale` and the result are floats of at least 32 bits.
    """
    require_at_least(op.type_of(b).ndim, 1, "the weights' rank")
    require_input_shape(op, bias, op.type_of(b).shape[-1:], "bias")
    scale = op.Mul(a_scale, upcast(op, b_scale))
    accumulator = op.MatMulInteger(a, b, a_zero_point, b_zero_point)
    y = op.Mul(op.CastLike(accumulator, scale), scale)
    return add_optional(op, y, bias and upcast(op, bias))


def _validate_scale(op: Builder, scale: Value, a: Value, b: Value, name: str) -> None:
    """Accepts any `scale` that broadcasts against `a @ b`, since onnxruntime's optimizer fuses any such factor."""
    a_shape = op.type_of(a).shape
    b_shape = op.type_of(b).shape
    if min(len(a_shape), len(b_shape)) > 1:
        require_broadcastable(
            op.type_of(scale).shape[-2:], [a_shape[-2], b_shape[-1]], f"the end of its input {name!r}"
        )


@expansion("MatMulIntegerToFloat")
def matmul_integer_to_float(
    op: Builder,
    a: Quantized,
    b: Weights,
    a_scale: Float,
    b_scale: Float,
    a_zero_point: OptionalQuantized,
    b_zero_point: OptionalWeights,
    bias: OptionalFloat,
) -> Value:
    _validate_scale(op, a_scale, a, b, "a_scale")
    _validate_scale(op, b_scale, a, b, "b_scale")
    return op.CastLike(
        emit_scaled_matmul(op, a, upcast(op, a_scale), a_zero_point, b, b_scale, b_zero_point, bias), a_scale
    )


@expansion("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    op: Builder, a: Float, b: Weights, b_scale: Float, b_zero_point: OptionalWeights, bias: OptionalFloat
) -> Value:
    _validate_scale(op, b_scale, a, b, "b_scale")
    quantized, scale, zero_point = op.DynamicQuantizeLinear(op.Cast(a, to=DataType.FLOAT), outputs=3)
    return op.CastLike(emit_scaled_matmul(op, quantized, scale, zero_point, b, b_scale, b_zero_point, bias), a)


def _dequantize_lstm_weights(op: Builder, weights: Value, scale: Value, zero_point: Value, name: str) -> Value:
    """Converts `weights` of shape [directions, inputs, gates] to floats in LSTM's layout, [directions, gates, inputs].

    `scale` has one element for each direction, or for each direction and gate.
    """
    direction_count, _, gate_count = require_input_shape(op, weights, [None] * 3, name)
    expected_shape = [direction_count, gate_count] if op.type_of(scale).ndim > 1 else [direction_count]
    scale_shape = require_input_shape(op, scale, expected_shape, f"{name}_scale")
    require_input_shape(op, zero_point, scale_shape, f"{name}_zero_point")
    scale, zero_point = (op.Reshape(x, emit_ints(op, [0, -1, 1])) for x in (scale, zero_point))
    transposed = op.CastLike(op.Transpose(weights, perm=[0, 2, 1]), scale)
    return op.Mul(op.Sub(transposed, op.CastLike(zero_point, scale)), scale)


@expansion("DynamicQuantizeLSTM", outputs=3)
def dynamic_quantize_lstm(
    op: Builder,
    x: Float,
    W: Weights,
    R: Weights,
    bias: OptionalFloat,
    sequence_lens: OptionalInt32,
    initial_h: OptionalFloat,
    initial_c: OptionalFloat,
    peepholes: OptionalFloat,
    W_scale: Float,
    W_zero_point: Weights,
    R_scale: Float,
    R_zero_point: Weights,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """Only the weights are quantized here. onnxruntime also rounds the input and each state to 8 bits, for speed."""
    weights = _dequantize_lstm_weights(op, W, W_scale, W_zero_point, "W")
    recurrent_weights = _dequantize_lstm_weights(op, R, R_scale, R_zero_point, "R")
    return op.LSTM(
        x,
        weights,
        recurrent_weights,
        bias,
        sequence_lens,
        initial_h,
        initial_c,
        peepholes,
        outputs=3,
        activations=activations,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        hidden_size=hidden_size,
        direction=direction,
        clip=clip,
        input_forget=input_forget,
    )
