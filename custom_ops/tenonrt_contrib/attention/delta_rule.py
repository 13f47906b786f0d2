"""The recurrence of GatedDeltaNet, on inputs of shape [batch, length, ...] and a value-major state."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    TensorType,
    exact_quotient,
    require_at_least,
    require_equal,
    require_shape,
)
from tenonrt_contrib.nn.array_functions import compute_sigmoid, compute_softplus
from tenonrt_contrib.schema import internal_operator
from tenonrt_loops.linear_attention import compute_linear_attention, repeat_token_heads

_SWAPPED_STATE_AXES = (0, 1, 3, 2)


class _HeadLayout(NamedTuple):
    key_heads: Dim
    key_size: Dim
    value_heads: Dim
    value_size: Dim


def _get_head_layout(query: Any, key: Any, value: Any, state: Any) -> _HeadLayout:
    """The arguments are types or arrays. Without `key` and `value`, `query` holds all three."""
    if key is not None:
        *token_dims, key_heads, key_size = require_shape(query, [None] * 4, "the batched queries")
        require_shape(key, query.shape, "the batched keys")
        value_heads, value_size = require_shape(value, [*token_dims, None, None], "the batched values")[2:]
        return _HeadLayout(key_heads, key_size, value_heads, value_size)
    _, value_heads, value_size, key_size = require_shape(state, [None] * 4, "initial_state")
    query_key_size = query.shape[2] - value_heads * value_size
    key_heads = exact_quotient(query_key_size, 2 * key_size, "the packed size of Q and K", "twice the head size")
    return _HeadLayout(key_heads, key_size, value_heads, value_size)


def _infer_delta_rule_shape(
    query: TensorType,
    key: TensorType | None,
    value: TensorType | None,
    decay: TensorType | None,
    beta: TensorType | None,
    state: TensorType | None,
    a_log: TensorType | None,
    dt_bias: TensorType | None,
    lengths: TensorType | None,
    capture_counts: TensorType,
    *,
    prepared: Mapping[str, Any],
) -> list[TensorType]:
    key_heads, key_size, value_heads, value_size = _get_head_layout(query, key, value, state)
    batch_size, length = query.shape[:2]
    require_at_least(length, 1, "the sequence length")
    exact_quotient(value_heads, key_heads, "the number of value heads", "the number of key heads")
    state_shape = [batch_size, value_heads, value_size, key_size]
    require_shape(state, state_shape, "initial_state")
    gate_shape = [batch_size, length, value_heads]
    has_decay_per_key = decay is not None and decay.ndim == 4
    decay_shape = [*gate_shape, key_size] if has_decay_per_key else gate_shape
    require_shape(decay, decay_shape, "the batched decay")
    require_shape(beta, gate_shape, "the batched beta")
    require_shape(a_log, [value_heads], "a_log")
    decay_size = product(decay_shape[2:])
    if dt_bias is not None:
        bias_width = exact_quotient(dt_bias.size, value_heads, "the size of dt_bias", "the number of value heads")
        if bias_width != 1:
            require_equal(dt_bias.size, decay_size, "the size of dt_bias and that of a token's decay")
    update_size = decay_size + key_heads * key_size + value_heads * value_size
    return [
        TensorType(query.dtype, [*gate_shape, value_size]),
        TensorType(np.float32, state_shape),
        TensorType(np.float32, [batch_size, prepared["capacity"] * update_size]),
    ]


def _unpack_qkv(xp: Namespace, packed: Array, layout: _HeadLayout) -> list[Array]:
    operands = []
    start: Dim = 0
    for head_dims in (layout[:2], layout[:2], layout[2:]):
        size = product(head_dims)
        operands.append(xp.reshape(xp.slice(packed, 2, start, size), [*packed.shape[:2], *head_dims]))
        start += size
    return operands


def _compute_decay_factors(
    xp: Namespace, decay: Array, a_log: Array, dt_bias: Array, attributes: Mapping[str, Any]
) -> Array:
    """Returns [batch, length, value heads, 1 or key size]."""
    head_count = decay.shape[2]
    decay = xp.reshape(decay, [*decay.shape[:3], product(decay.shape[3:])])
    if attributes["gate_activation"] == "none":
        return xp.exp(decay)
    rate = xp.reshape(xp.exp(a_log), [head_count, 1])
    decay = decay + xp.reshape(dt_bias, [head_count, product(dt_bias.shape) // head_count])
    if attributes["gate_activation"] == "softplus":
        return xp.exp(-rate * compute_softplus(xp, decay))
    return xp.exp(attributes["gate_lower_bound"] * compute_sigmoid(xp, rate * decay))


def _capture_updates(xp: Namespace, factors: Sequence[Array], capture_counts: Array, capacity: int) -> Array:
    """Concatenates the first `capacity` tokens of each of `factors`. Those from `capture_counts` on are zero."""
    batch_size, length = factors[0].shape[:2]
    positions = xp.minimum(xp.arange(capacity), xp.constant(length - 1, np.int64))
    is_captured = xp.reshape(xp.arange(capacity), [capacity, 1, 1]) < xp.reshape(capture_counts, [batch_size, 1, 1, 1])
    captured = [xp.where(is_captured, xp.take(factor, positions, 1), 0) for factor in factors]
    return xp.concatenate([xp.reshape(part, [batch_size, product(part.shape[1:])]) for part in captured], 1)


@internal_operator("DeltaRule", shape=_infer_delta_rule_shape, prepare=dict, arithmetic=True)
def delta_rule(
    xp: Namespace,
    query: Array,
    key: Array | None,
    value: Array | None,
    decay: Array | None,
    beta: Array | None,
    state: Array | None,
    a_log: Array | None,
    dt_bias: Array | None,
    lengths: Array | None,
    capture_counts: Array,
    *,
    prepared: Mapping[str, Any],
    **attributes: Any,
) -> list[Array]:
    """Returns the outputs, the final state and the captured updates. Tokens from `lengths` on are padding."""
    layout = _get_head_layout(query, key, value, state)
    batch_size, length = query.shape[:2]
    if key is None:
        query, key, value = _unpack_qkv(xp, query, layout)
    assert value is not None
    if prepared["qk_l2_norm"]:
        epsilon = 1e-6 if prepared["gate_activation"] == "sigmoid" else 1e-12
        query, key = (x * (1 / xp.sqrt(xp.sum(x * x, [-1]) + epsilon)) for x in (query, key))
    if decay is None:
        factors = xp.broadcast_to(xp.constant(1, np.float32), [batch_size, length, layout.value_heads, 1])
    else:
        factors = _compute_decay_factors(xp, decay, a_log, dt_bias, prepared)
    if beta is not None and prepared["beta_activation"] == "sigmoid":
        beta = compute_sigmoid(xp, beta)
    if lengths is not None:  # A padding token leaves the state unchanged.
        is_token = xp.reshape(xp.arange(length), [length, 1, 1]) < xp.reshape(lengths, [batch_size, 1, 1, 1])
        factors = xp.where(is_token, factors, 1)
        key = xp.where(is_token, key, 0)
        value = xp.where(is_token, value, 0)
        if beta is not None:
            beta = xp.where(xp.reshape(is_token, [batch_size, length, 1]), beta, 0)
    capacity = prepared["capacity"]
    query = repeat_token_heads(xp, query, layout.value_heads)
    result = compute_linear_attention(
        xp,
        xp.reshape(query, [batch_size, length, layout.value_heads, 1, layout.key_size]),
        repeat_token_heads(xp, key, layout.value_heads),
        value,
        None if state is None else xp.transpose(state, _SWAPPED_STATE_AXES),
        factors,
        beta,
        records_updates=capacity > 0,
    )
    scale = prepared["scale"] or 1 / xp.sqrt(xp.constant(layout.key_size, np.float32))
    if capacity:
        updates = _capture_updates(xp, [factors, key, result.updates], capture_counts, capacity)
    else:
        updates = xp.broadcast_to(xp.constant(0, np.float32), [batch_size, 0])
    return [
        xp.reshape(result.outputs, value.shape) * scale,
        xp.transpose(result.final_state, _SWAPPED_STATE_AXES),
        updates,
    ]
