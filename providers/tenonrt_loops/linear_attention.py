"""The recurrence of linear attention, in which each token updates a state matrix that its queries then read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, product, total
from tenonrt.plugin import Array, Namespace, Shape, TensorType, Turn
from tenonrt_loops.ir.extern import LinearAttentionParams


class LinearAttentionResult(NamedTuple):
    """`LinearAttentionParams` gives the shapes."""

    outputs: Array
    final_state: Array
    updates: Array | None
    states: Array | None


def repeat_token_heads(xp: Namespace, x: Array, head_count: Dim) -> Array:
    """Repeats each head of `x`, which is [batch, length, head, size], consecutively until there are `head_count`."""
    *token_dims, source_count, size = x.shape
    if source_count == head_count:
        return x
    heads = xp.reshape(x, [*token_dims, source_count, 1, size])
    copies = xp.broadcast_to(heads, [*token_dims, source_count, head_count // source_count, size])
    return xp.reshape(copies, [*token_dims, head_count, size])


def compute_linear_attention(
    xp: Namespace,
    query: Array,
    key: Array,
    value: Array,
    state: Array | None,
    decay_factors: Array | None,
    beta: Array | None,
    *,
    records_updates: bool = False,
    records_states: bool = False,
) -> LinearAttentionResult:
    """The operands are those of `LinearAttentionParams`, but `decay_factors` and `beta` need only broadcast to theirs.

    Without `state` the initial state is zero, and without `decay_factors` nothing decays.
    """
    batch_size, length, head_count, group_size, key_size = query.shape
    value_size = value.shape[3]
    token_dims = (batch_size, length, head_count)
    state_shape = (batch_size, head_count, key_size, value_size)
    if state is None:
        state = xp.broadcast_to(xp.constant(0, query.dtype), state_shape)
    if decay_factors is None:
        decay_factors = xp.constant([1], query.dtype)
    decay_size = 1 if decay_factors.shape[-1] == 1 else key_size
    inputs = [query, key, value, state, xp.broadcast_to(decay_factors, (*token_dims, decay_size))]
    if beta is not None:
        inputs.append(xp.broadcast_to(beta, token_dims))

    params = LinearAttentionParams(group_size, key_size, records_updates, records_states)
    shapes = params.get_result_shapes(batch_size, length, head_count, value_size)
    result_type = TensorType(query.dtype, [total(product(shape) for shape in shapes if shape is not None)])
    packed = xp.call_extern_kernel(params, _run_recurrence, result_type, *inputs)
    return LinearAttentionResult(*_unpack_results(xp, packed, shapes))


def _unpack_results(xp: Namespace, packed: Array, shapes: Sequence[Shape | None]) -> list[Array | None]:
    results: list[Array | None] = []
    start: Dim = 0
    for shape in shapes:
        if shape is None:
            results.append(None)
        else:
            results.append(xp.reshape(xp.slice(packed, 0, start, product(shape)), shape))
            start += product(shape)
    return results


def _run_recurrence(
    xp: Namespace,
    params: LinearAttentionParams,
    query: Array,
    key: Array,
    value: Array,
    state: Array,
    decay_factors: Array,
    beta: Array | None = None,
) -> Array:
    batch_size, length, head_count, group_size, key_size = query.shape
    value_size = value.shape[3]

    def flatten(x: Array) -> Array:
        return xp.reshape(x, [product(x.shape)])

    def run_token(position: Dim, previous: Array) -> Turn:
        def select_token(x: Array, *shape: Dim) -> Array:
            return xp.reshape(xp.slice(x, 1, position, 1), [batch_size, head_count, *shape])

        token_key = select_token(key, key_size, 1)
        update = select_token(value, 1, value_size)
        factors = select_token(decay_factors, decay_factors.shape[3], 1)
        if beta is not None:
            retrieved = xp.sum(previous * (factors * token_key), [2])
            update = select_token(beta, 1, 1) * (update - retrieved)
        updated = previous * factors + token_key * update
        shared_state = xp.reshape(updated, [batch_size, head_count, 1, key_size, value_size])
        records = [xp.sum(shared_state * select_token(query, group_size, key_size, 1), [3])]
        if params.records_updates:
            records.append(update)
        if params.records_states:
            records.append(updated)
        return None, [updated], records

    if length == 0:
        return flatten(state)
    (final_state,), stacked = xp.loop(length, None, [state], run_token)
    assert stacked is not None
    outputs, *histories = (flatten(xp.transpose(x, [1, 0, *range(2, x.ndim)])) for x in stacked)
    return xp.concatenate([outputs, flatten(final_state), *histories], 0)
