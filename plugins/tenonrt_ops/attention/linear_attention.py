"""Linear attention: each token updates a state matrix, which the queries then read."""

from collections.abc import Sequence
from contextlib import suppress

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    Unknown,
    assume_equal,
    exact_quotient,
    operator,
    require_at_least,
    require_choice,
    require_equal,
    require_shape,
)
from tenonrt_loops.linear_attention import compute_linear_attention, repeat_token_heads


def _validate_gate(
    gate: TensorType | None, is_required: bool, leading_dims: Sequence[Dim], allowed_sizes: Sequence[Dim], name: str
) -> None:
    if (gate is not None) != is_required:
        raise InvalidArgument(
            f"its input {name!r} must be {'given' if is_required else 'omitted'} with this update_rule"
        )
    if gate is not None:
        size = require_shape(gate, [*leading_dims, None], name)[2]
        with suppress(Unknown):
            if not any(assume_equal(size, allowed) for allowed in allowed_sizes):
                raise InvalidArgument(
                    f"the last size of {name} is {size}, but must be {allowed_sizes[0]} or {allowed_sizes[1]}"
                )


def infer_linear_attention_shape(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    past_state: TensorType | None = None,
    decay: TensorType | None = None,
    beta: TensorType | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    v_num_heads: int = 0,
) -> list[TensorType]:
    require_choice("update_rule", update_rule, ["linear", "gated", "delta", "gated_delta"])
    batch, length, q_hidden_size = require_shape(q, [None] * 3, "the queries")
    head_size = exact_quotient(q_hidden_size, q_num_heads, "the queries' hidden size", "q_num_heads")
    state_heads = v_num_heads or kv_num_heads
    output_heads = v_num_heads or q_num_heads
    exact_quotient(output_heads, kv_num_heads, "the count of output heads", "kv_num_heads")
    if v_num_heads:
        require_equal(q_num_heads, kv_num_heads, "with v_num_heads, q_num_heads and kv_num_heads")
    require_shape(k, [batch, length, kv_num_heads * head_size], "the keys")
    v_hidden_size = require_shape(v, [batch, length, None], "the values")[2]
    v_head_size = exact_quotient(v_hidden_size, state_heads, "the values' hidden size", "their count of heads")
    for size in (head_size, v_head_size):
        require_at_least(size, 1, "a head's size")
    _validate_gate(decay, "gated" in update_rule, [batch, length], [state_heads, state_heads * head_size], "decay")
    _validate_gate(beta, "delta" in update_rule, [batch, length], [state_heads, 1], "beta")
    require_shape(past_state, [batch, state_heads, head_size, v_head_size], "past_state")
    state_dtype = (past_state or q).dtype
    return [
        TensorType(q.dtype, [batch, length, output_heads * v_head_size]),
        TensorType(state_dtype, [batch, state_heads, head_size, v_head_size]),
        TensorType(state_dtype, [batch, length, state_heads, head_size, v_head_size]),
    ]


@operator("LinearAttention", since=27, shape=infer_linear_attention_shape)
def linear_attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    past_state: Array = None,
    decay: Array = None,
    beta: Array = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    scale: float,
    v_num_heads: int = 0,
    results: Sequence[TensorType],
) -> list[Array]:
    batch, state_heads, head_size, v_head_size = results[1].shape
    length = q.shape[1]
    output_heads = v_num_heads or q_num_heads
    decay_factors = None
    if decay is not None:
        decay_factors = xp.exp(xp.reshape(decay, [batch, length, state_heads, decay.shape[2] // state_heads]))
    q = repeat_token_heads(xp, xp.reshape(q, [batch, length, q_num_heads, head_size]), output_heads)
    result = compute_linear_attention(
        xp,
        xp.reshape(q, [batch, length, state_heads, output_heads // state_heads, head_size]),
        repeat_token_heads(xp, xp.reshape(k, [batch, length, kv_num_heads, head_size]), state_heads),
        xp.reshape(v, [batch, length, state_heads, v_head_size]),
        past_state,
        decay_factors,
        beta,
        records_states=len(results) > 2,
    )
    y = xp.reshape(result.outputs, results[0].shape) * (scale or 1 / xp.sqrt(xp.constant(head_size, q.dtype)))
    return [y, result.final_state, result.states]
