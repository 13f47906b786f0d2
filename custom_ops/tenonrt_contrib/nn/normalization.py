"""Layer normalizations, most of which first add a residual."""

from typing import Annotated

from onnx_ir import DataType, Value

from tenonrt.plugin import Builder, InvalidArgument, axis_index, require_broadcastable, require_equal
from tenonrt_contrib.primitives import add_optional, emit_float, emit_ints, require_input_shape, upcast
from tenonrt_contrib.schema import FLOATS, Float, Formal, OptionalFloat, expansion


def _emit_inverse_rms(op: Builder, x: Value, axes: range, epsilon: float, stash_type: int = DataType.FLOAT) -> Value:
    """1 / sqrt(mean(x²) + epsilon), which RMSNormalization does not output."""
    mean_square = op.ReduceMean(op.Mul(x, x), emit_ints(op, axes))
    return op.Cast(op.Reciprocal(op.Sqrt(op.Add(mean_square, emit_float(op, epsilon, like=x)))), to=stash_type)


def _emit_residual_sum(op: Builder, x: Value, skip: Value, bias: Value | None, **parameters: Value | None) -> Value:
    shape = op.type_of(x).shape
    skip_shape = op.type_of(skip).shape
    if len(shape) not in (2, 3) or len(skip_shape) not in (2, 3):
        raise InvalidArgument(f"its first two inputs must have rank 2 or 3, not shapes {[*shape]} and {[*skip_shape]}")
    require_broadcastable(skip_shape, shape, "its input 'skip'")
    for actual, expected in zip(skip_shape[-2:], shape[-2:]):
        require_equal(actual, expected, "the last two sizes of its input 'skip' and of the first")
    for name, vector in {**parameters, "bias": bias}.items():
        require_input_shape(op, vector, shape[-1:], name)
    return op.Add(add_optional(op, upcast(op, x), bias and upcast(op, bias)), upcast(op, skip))


@expansion("SkipLayerNormalization", outputs=4)
def skip_layer_normalization(
    op: Builder,
    x: Float,
    skip: Float,
    gamma: Float,
    beta: OptionalFloat,
    bias: OptionalFloat,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    residual_sum = _emit_residual_sum(op, x, skip, bias, gamma=gamma, beta=beta)
    y, mean, inverse_deviation = op.LayerNormalization(
        residual_sum, upcast(op, gamma), beta and upcast(op, beta), epsilon=epsilon, outputs=3
    )
    return [op.CastLike(y, x), mean, inverse_deviation, op.CastLike(residual_sum, x)]


@expansion("SkipSimplifiedLayerNormalization", outputs=4)
def skip_simplified_layer_normalization(
    op: Builder, x: Float, skip: Float, gamma: Float, bias: OptionalFloat, *, epsilon: float = 1e-12
) -> list[Value]:
    residual_sum = _emit_residual_sum(op, x, skip, bias, gamma=gamma)
    y = op.RMSNormalization(residual_sum, upcast(op, gamma), epsilon=epsilon)
    inverse_rms = _emit_inverse_rms(op, residual_sum, range(-1, 0), epsilon)
    return [op.CastLike(y, x), op.ConstantOfShape(op.Shape(inverse_rms)), inverse_rms, op.CastLike(residual_sum, x)]


@expansion("SimplifiedLayerNormalization", outputs=2, domain="", ignores_unknown_attributes=True)
def simplified_layer_normalization(
    op: Builder,
    x: Float,
    scale: Annotated[Value, Formal(FLOATS)],
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    upcast_x = upcast(op, x)
    rank = op.type_of(x).ndim
    y = op.RMSNormalization(upcast_x, op.CastLike(scale, upcast_x), axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [
        op.CastLike(y, scale),
        _emit_inverse_rms(op, upcast_x, range(axis_index(axis, rank), rank), epsilon, stash_type),
    ]
