"""Hyper-connections: the residual is several streams, stored as [..., branches, hidden] or [..., branches * hidden]."""

from collections.abc import Sequence
from typing import Annotated, Any

from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    Shape,
    TensorType,
    assume_equal,
    exact_quotient,
    like_input,
    require_at_least,
    require_shape,
)
from tenonrt_contrib.nn.array_functions import normalize_rms
from tenonrt_contrib.schema import NARROW_FLOATS, FloatArray, Formal, expansion

Gate = Annotated[Array, Formal(NARROW_FLOATS, "M")]
OptionalGate = Annotated[Array, Formal(NARROW_FLOATS, "M", optional=True)]


def _get_grouped_shape(shape: Sequence[Dim], num_branches: int) -> Shape:
    """The streams' shape as [..., branches, hidden]."""
    require_at_least(num_branches, 0, "num_branches")
    require_at_least(len(shape), 1 if num_branches else 2, "the rank of its first input")
    if not num_branches:
        return tuple(shape)
    hidden_size = exact_quotient(shape[-1], num_branches, "the last size of its first input", "num_branches")
    return (*shape[:-1], num_branches, hidden_size)


def _get_gate_shape(gate: Any, grouped_shape: Shape, name: str) -> Shape:
    """Validates `gate`, a type or an array, and returns its shape as [..., branches, 1 or hidden]."""
    *leading_dims, branch_count, hidden_size = grouped_shape
    description = f"its input {name!r}"
    if gate.ndim == len(grouped_shape):
        width = 1 if assume_equal(gate.shape[-1], 1) else hidden_size
        return require_shape(gate, [*leading_dims, branch_count, width], description)
    last_size = require_shape(gate, [*leading_dims, None], description)[-1]
    width = 1 if assume_equal(last_size, branch_count) else hidden_size
    require_shape(gate, [*leading_dims, branch_count * width], description)
    return (*leading_dims, branch_count, width)


def _get_scale_shape(scale: Any, grouped_shape: Shape) -> Shape:
    """Validates `scale`, a type or an array, and returns its shape as [1 or branches, hidden]."""
    branch_count, hidden_size = grouped_shape[-2:]
    if scale.ndim != 1:
        return require_shape(scale, [branch_count, hidden_size], "its input 'scale'")
    row_count = 1 if assume_equal(scale.shape[0], hidden_size) else branch_count
    require_shape(scale, [row_count * hidden_size], "its input 'scale'")
    return (row_count, hidden_size)


def _infer_branchwise_rms_norm_shape(
    x: TensorType, scale: TensorType | None = None, *, num_branches: int
) -> TensorType:
    grouped_shape = _get_grouped_shape(x.shape, num_branches)
    if scale is not None:
        _get_scale_shape(scale, grouped_shape)
    return like_input(x)


@expansion("BranchwiseRMSNorm", shape=_infer_branchwise_rms_norm_shape)
def branchwise_rms_norm(
    xp: Namespace, x: FloatArray, scale: OptionalGate = None, *, num_branches: int = 0, epsilon: float = 1e-5
) -> Array:
    grouped_shape = _get_grouped_shape(x.shape, num_branches)
    y = normalize_rms(xp, xp.reshape(x, grouped_shape), epsilon)
    if scale is not None:
        y = y * xp.reshape(scale, _get_scale_shape(scale, grouped_shape))
    return xp.reshape(y, x.shape)


def _infer_pre_mix_shape(streams: TensorType, pre_mix: TensorType, *, num_branches: int) -> TensorType:
    grouped_shape = _get_grouped_shape(streams.shape, num_branches)
    _get_gate_shape(pre_mix, grouped_shape, "pre_mix")
    return TensorType(streams.dtype, [*grouped_shape[:-2], grouped_shape[-1]])


@expansion("HyperConnectionPreMix", shape=_infer_pre_mix_shape)
def hyper_connection_pre_mix(
    xp: Namespace, streams: FloatArray, pre_mix: Gate, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Array:
    grouped_shape = _get_grouped_shape(streams.shape, num_branches)
    gate = xp.reshape(pre_mix, _get_gate_shape(pre_mix, grouped_shape, "pre_mix"))
    y = xp.sum(xp.reshape(streams, grouped_shape) * gate, [-2]) * reduction_scale
    return xp.reshape(y, [*grouped_shape[:-2], grouped_shape[-1]])


def _infer_post_mix_shape(
    streams: TensorType,
    block_output: TensorType,
    post_mix: TensorType,
    stream_mix: TensorType | None = None,
    *,
    num_branches: int,
) -> TensorType:
    grouped_shape = _get_grouped_shape(streams.shape, num_branches)
    *leading_dims, branch_count, hidden_size = grouped_shape
    require_shape(block_output, [*leading_dims, hidden_size], "its input 'block_output'")
    _get_gate_shape(post_mix, grouped_shape, "post_mix")
    require_shape(stream_mix, [*leading_dims, branch_count, branch_count], "its input 'stream_mix'")
    return like_input(streams)


@expansion("HyperConnectionPostMix", shape=_infer_post_mix_shape)
def hyper_connection_post_mix(
    xp: Namespace,
    streams: FloatArray,
    block_output: FloatArray,
    post_mix: Gate,
    stream_mix: OptionalGate = None,
    *,
    num_branches: int = 0,
) -> Array:
    grouped_shape = _get_grouped_shape(streams.shape, num_branches)
    rank = len(grouped_shape)
    mixed = xp.reshape(streams, grouped_shape)
    if stream_mix is not None:
        mixed = xp.matmul(xp.transpose(stream_mix, [*range(rank - 2), rank - 1, rank - 2]), mixed)
    gate = xp.reshape(post_mix, _get_gate_shape(post_mix, grouped_shape, "post_mix"))
    injected = gate * xp.reshape(block_output, [*grouped_shape[:-2], 1, grouped_shape[-1]])
    return xp.reshape(mixed + injected, streams.shape)
