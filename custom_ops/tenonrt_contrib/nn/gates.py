"""Fused gates of hybrid decoders."""

from typing import Annotated, Literal

import numpy as np
from onnx_ir import Value

from tenonrt import errors
from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Builder,
    InvalidArgument,
    Namespace,
    TensorType,
    exact_quotient,
    like_input,
    require_at_least,
    require_shape,
)
from tenonrt_contrib.nn.array_functions import compute_sigmoid, normalize_rms
from tenonrt_contrib.primitives import emit_float, flatten_input, require_input_shape, to_scalar, upcast
from tenonrt_contrib.schema import (
    NARROW_FLOATS,
    Float32,
    FloatArray,
    Formal,
    NarrowFloat,
    OptionalFloatArray,
    OptionalNarrowFloat,
    expansion,
)

_MIN_ENGRAM_SIMILARITY = 1e-6


@expansion("GatedAdd")
def gated_add(
    op: Builder, x: NarrowFloat, y: NarrowFloat, gate: NarrowFloat, gate_weight: OptionalNarrowFloat
) -> Value:
    if gate_weight is not None:
        raise errors.NotImplemented("its input 'gate_weight' is for GPU kernels. Export the projection as a MatMul.")
    shape = op.type_of(x).shape
    require_input_shape(op, y, shape, "y")
    require_input_shape(op, gate, [*shape[:-1], 1], "gate")
    return op.Add(x, op.Mul(y, gate))


@expansion("ScaledSiLU")
def scaled_silu(
    op: Builder,
    x: NarrowFloat,
    scale: Annotated[Value | None, Formal(NARROW_FLOATS, optional=True, scalar=True)],
    *,
    alpha: float = 1.0,
) -> Value:
    upcast_x = upcast(op, x)
    factor = emit_float(op, alpha, like=upcast_x) if scale is None else to_scalar(op, upcast(op, scale))
    return op.CastLike(op.Swish(op.Mul(upcast_x, factor)), x)


@expansion("LinearAttentionGate", outputs=2)
def linear_attention_gate(
    op: Builder, a: NarrowFloat, dt_bias: Float32, decay_scale: Float32, b: OptionalNarrowFloat, *, output_count: int
) -> list[Value]:
    shape = op.type_of(a).shape
    require_at_least(len(shape), 1, "the rank of its input 'a'")
    dt_bias = flatten_input(op, dt_bias, shape[-1], "dt_bias")
    decay_scale = flatten_input(op, decay_scale, shape[-1], "decay_scale")
    require_input_shape(op, b, shape, "b")
    if b is None and output_count > 1:
        raise InvalidArgument("its output 'beta' needs the input 'b'")
    decay = op.CastLike(op.Mul(decay_scale, op.Softplus(op.Add(upcast(op, a), dt_bias))), a)
    return [decay] if b is None else [decay, op.Sigmoid(b)]


def _infer_gated_rms_norm_shape(x: TensorType, scale: TensorType, gate: TensorType) -> TensorType:
    require_at_least(x.ndim, 1, "the rank of its first input")
    exact_quotient(x.shape[-1], scale.size, "the last size of its first input", "the size of 'scale'")
    require_shape(gate, x.shape, "its input 'gate'")
    return like_input(x)


@expansion("GatedRMSNorm", shape=_infer_gated_rms_norm_shape)
def gated_rms_norm(
    xp: Namespace,
    x: FloatArray,
    scale: FloatArray,
    gate: FloatArray,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Array:
    group_size = product(scale.shape)
    scale = xp.reshape(scale, [group_size])
    grouped_shape = [*x.shape[:-1], x.shape[-1] // group_size, group_size]
    gate = xp.reshape(gate, grouped_shape)
    factor = compute_sigmoid(xp, gate)
    if activation != "sigmoid":
        factor = factor * gate
    return xp.reshape(normalize_rms(xp, xp.reshape(x, grouped_shape), epsilon) * scale * factor, x.shape)


def _infer_engram_gate_shape(
    key: TensorType,
    query: TensorType,
    value: TensorType,
    key_norm_scale: TensorType,
    query_norm_scale: TensorType,
    conv_norm_scale: TensorType | None = None,
    *,
    output_count: int,
) -> list[TensorType]:
    shape = require_shape(key, [None] * 4, "its input 'key'")
    require_shape(query, shape, "its input 'query'")
    require_shape(value, [*shape[:2], shape[3]], "its input 'value'")
    for name, scale in {"key": key_norm_scale, "query": query_norm_scale, "conv": conv_norm_scale}.items():
        require_shape(scale, shape[2:], f"its input '{name}_norm_scale'")
    if conv_norm_scale is None and output_count > 1:
        raise InvalidArgument("its second output needs the input 'conv_norm_scale'")
    return [like_input(key)] * output_count


@expansion("EngramGate", shape=_infer_engram_gate_shape, outputs=2)
def engram_gate(
    xp: Namespace,
    key: FloatArray,
    query: FloatArray,
    value: FloatArray,
    key_norm_scale: FloatArray,
    query_norm_scale: FloatArray,
    conv_norm_scale: OptionalFloatArray = None,
    *,
    epsilon: float = 1e-5,
) -> list[Array]:
    batch_size, length, _, hidden_size = key.shape
    key = normalize_rms(xp, key, epsilon) * key_norm_scale
    query = normalize_rms(xp, query, epsilon) * query_norm_scale
    similarity = xp.sum(key * query, [-1]) / xp.sqrt(xp.constant(hidden_size, np.float32))
    magnitude = xp.sqrt(xp.maximum(xp.abs(similarity), _MIN_ENGRAM_SIMILARITY))
    signed_root = xp.where(similarity == 0, similarity, xp.where(similarity < 0, -magnitude, magnitude))
    y = compute_sigmoid(xp, signed_root) * xp.reshape(value, [batch_size, length, 1, hidden_size])
    return [y] if conv_norm_scale is None else [y, normalize_rms(xp, y, epsilon) * conv_norm_scale]
