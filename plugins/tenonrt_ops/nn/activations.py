"""Activation functions."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tenonrt.plugin import (
    Array,
    Namespace,
    TensorType,
    like_broadcast,
    like_input,
    operator,
    require_choice,
    require_shape,
)
from tenonrt_ops.dtypes import to_float
from tenonrt_ops.operands import require_scalar


@operator("Relu", since=6, shape=like_input)
def relu(xp: Namespace, x: Array) -> Array:
    return xp.maximum(x, 0)


@operator("LeakyRelu", since=6, shape=like_input)
def leaky_relu(xp: Namespace, x: Array, *, alpha: float) -> Array:
    return xp.where(x < 0, alpha * x, x)


@operator("PRelu", since=7, shape=like_broadcast)
def prelu(xp: Namespace, x: Array, slope: Array) -> Array:
    """The specification broadcasts only `slope`, but onnxruntime broadcasts `x` too."""
    return leaky_relu.function(xp, x, alpha=slope)


@operator("ThresholdedRelu", since=10, shape=like_input)
def thresholded_relu(xp: Namespace, x: Array, *, alpha: float) -> Array:
    return xp.where(x > alpha, x, 0)


@operator("Elu", since=6, shape=like_input)
def elu(xp: Namespace, x: Array, *, alpha: float) -> Array:
    return xp.where(x < 0, alpha * xp.map("expm1", x), x)


@operator("Selu", since=6, shape=like_input)
def selu(xp: Namespace, x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu.function(xp, x, alpha=alpha)


@operator("Celu", since=12, shape=like_input)
def celu(xp: Namespace, x: Array, *, alpha: float) -> Array:
    return xp.where(x < 0, alpha * xp.map("expm1", x / alpha), x)


@operator("Sigmoid", since=6, shape=like_input)
def sigmoid(xp: Namespace, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


@operator("HardSigmoid", since=6, shape=like_input)
def hard_sigmoid(xp: Namespace, x: Array, *, alpha: float, beta: float) -> Array:
    return xp.clip(alpha * x + beta, 0, 1)


@operator("Swish", since=24, shape=like_input)
def swish(xp: Namespace, x: Array, *, alpha: float) -> Array:
    return x * sigmoid.function(xp, alpha * x)


@operator("HardSwish", since=14, shape=like_input)
def hard_swish(xp: Namespace, x: Array) -> Array:
    return x * hard_sigmoid.function(xp, x, alpha=1 / 6, beta=0.5)


@operator("Softplus", shape=like_input)
def softplus(xp: Namespace, x: Array) -> Array:
    # log(1 + exp(x)), with an exponent that is never positive and so cannot overflow.
    return xp.maximum(x, 0) + xp.map("log1p", xp.exp(-xp.abs(x)))


@operator("Mish", since=18, shape=like_input)
def mish(xp: Namespace, x: Array) -> Array:
    return x * xp.tanh(softplus.function(xp, x))


@operator("Softsign", shape=like_input)
def softsign(xp: Namespace, x: Array) -> Array:
    return x / (1 + xp.abs(x))


@operator("Shrink", since=9, shape=like_input)
def shrink(xp: Namespace, x: Array, *, bias: float, lambd: float) -> Array:
    x_float = to_float(xp, x)
    if x.dtype.kind != "f" and bias.is_integer():  # float64 would lose the low bits of a large integer.
        offset = xp.cast(xp.constant(bias, np.int64), x.dtype)
    else:
        x = x_float
        offset = bias
    return xp.where(x_float < -lambd, x + offset, xp.where(x_float > lambd, x - offset, 0))


def infer_gelu_shape(x: TensorType, *, approximate: str) -> TensorType:
    require_choice("approximate", approximate, ("none", "tanh"))
    return like_input(x)


@operator("Gelu", since=20, shape=infer_gelu_shape)
def gelu(xp: Namespace, x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))


def infer_gated_shape(gate: TensorType, value: TensorType, *, approximate: str = "none") -> TensorType:
    require_shape(value, gate.shape, "B")
    return infer_gelu_shape(gate, approximate=approximate)


@operator("SwiGLU", since=28, shape=infer_gated_shape)
def swiglu(xp: Namespace, gate: Array, value: Array, *, alpha: float) -> Array:
    return swish.function(xp, gate, alpha=alpha) * value


@operator("GeGLU", since=29, shape=infer_gated_shape)
def geglu(xp: Namespace, gate: Array, value: Array, *, approximate: str) -> Array:
    return gelu.function(xp, gate, approximate=approximate) * value


@operator("Clip", since=6, shape=like_input)
def clip_6(xp: Namespace, x: Array, *, min: float, max: float) -> Array:
    return xp.clip(x, min, max)


def infer_clip_shape(x: TensorType, *bounds: TensorType | None) -> TensorType:
    for bound, name in zip(bounds, ("min", "max")):
        require_scalar(bound, name)
    return like_input(x)


@operator("Clip", since=11, shape=infer_clip_shape)
def clip_11(
    xp: Namespace, x: Array, min_value: Array = None, max_value: Array = None, *, results: Sequence[TensorType]
) -> Array:
    if x.dtype.kind == "f":  # The default bounds are the dtype's finite limits, so they clip infinities.
        limit = float(ml_dtypes.finfo(results[0].dtype).max)
        min_value = xp.constant(-limit, x.dtype) if min_value is None else min_value
        max_value = xp.constant(limit, x.dtype) if max_value is None else max_value
    x = x if min_value is None else xp.maximum(x, xp.reshape(min_value, []))
    return x if max_value is None else xp.minimum(x, xp.reshape(max_value, []))
