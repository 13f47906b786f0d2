"""The positions of the tokens of one GroupQueryAttention step, in their sequences and in the KV cache.

Per-sequence lengths are arrays of shape [batch, 1].
"""

from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, TensorType, assume_at_least
from tenonrt_contrib.bounds_checks import check_bounds
from tenonrt_contrib.schema import internal_operator


def _infer_timeline_shape(
    query: TensorType, tokens: TensorType, past: TensorType, *others: TensorType | None, slides: int
) -> list[TensorType]:
    batch_size, query_length, _ = query.shape
    slot_count = past.shape[2] + query_length if slides else tokens.shape[0]
    return [
        TensorType(np.bool_, [batch_size, 1, query_length, slot_count]),
        TensorType(np.int64, [batch_size, query_length]),
        TensorType(np.int64, [batch_size, slot_count]),
        *(TensorType(np.int64, [batch_size, 1]) for _ in range(4)),
        *(TensorType(np.int64, [batch_size, 1, query_length, 1]) for _ in range(2)),
    ]


def _compute_lengths(
    xp: Namespace, query: Array, tokens: Array, seqlens_k: Array, query_seqlens: Array, bias: Array
) -> tuple[Array, Array]:
    """Each sequence's length before and after the step."""
    batch_size, query_length, _ = query.shape
    total_length = check_bounds(xp, xp.reshape(seqlens_k, [batch_size, 1]), tokens.shape[0] - 1, "seqlens_k") + 1
    if bias is not None:
        total_length = check_bounds(xp, total_length, bias.shape[3], "for this attention_bias, the count of tokens")
    if query_seqlens is None:
        return xp.maximum(total_length - xp.constant(query_length, np.int64), 0), total_length
    new_length = check_bounds(xp, xp.reshape(query_seqlens, [batch_size, 1]), query_length, "query_seqlens")
    return total_length - new_length, total_length


def _count_evicted(xp: Namespace, length: Array, past: Array, window: int) -> Array:
    """How many of `length` tokens a sliding-window cache has evicted. When full, it evicts all outside the window."""
    eviction_size = xp.constant(past.shape[2] - window + 1, np.int64)
    return xp.divide(xp.maximum(length - window, 0), eviction_size) * eviction_size


def _trim_position_ids(xp: Namespace, position_ids: Array, query_length: Dim) -> Array:
    """onnxruntime reads wider `position_ids` with a row stride of `query_length`, and ignores the remainder."""
    batch_size, width = position_ids.shape
    if width == query_length:
        return position_ids
    elements = xp.slice(xp.reshape(position_ids, [batch_size * width]), 0, 0, batch_size * query_length)
    return xp.reshape(elements, [batch_size, query_length])


def _resolve_position_ids(xp: Namespace, position_ids: Array, tokens: Array) -> Array:
    """In the first prefill, positions count up from `position_ids[0, 0]`, and the other elements are ignored."""
    batch_size, query_length = position_ids.shape
    if not assume_at_least(batch_size * query_length, 1):
        return position_ids
    consecutive = xp.slice(xp.slice(position_ids, 0, 0, 1), 1, 0, 1) + xp.arange(query_length)
    is_first_prefill = xp.equal(xp.constant(query_length, np.int64), xp.constant(tokens.shape[0], np.int64))
    return xp.where(is_first_prefill, consecutive, position_ids)


def _compute_visibility(
    xp: Namespace, slot_positions: Array, last_visible: Array, shape: Sequence[Dim], window: int
) -> Array:
    """Whether each query attends to each slot. `last_visible` is the position of the last key that it attends to."""
    last_visible = xp.broadcast_to(xp.reshape(last_visible, [shape[0], 1, last_visible.shape[1], 1]), shape)
    distance = last_visible - xp.reshape(slot_positions, [slot_positions.shape[0], 1, 1, shape[3]])
    return (distance >= 0) & (distance < window) if window > 0 else distance >= 0


@internal_operator("Timeline", shape=_infer_timeline_shape)
def timeline(
    xp: Namespace,
    query: Array,
    tokens: Array,
    past: Array,
    seqlens_k: Array,
    query_seqlens: Array | None,
    bias: Array | None,
    position_ids: Array | None,
    *,
    causal: int,
    window: int,
    slides: int,
    writes: int,
    results: Sequence[TensorType],
) -> list[Array]:
    """Computes the attention mask and the cache indices of one step.

    `tokens` has length `total_sequence_length`. `slides` is 1 for a sliding-window cache. `writes` is 0 in a layer that
    reads another layer's cache. The outputs are, in order:

    - whether each query attends to each slot;
    - each query's position;
    - each slot's position in its sequence;
    - the start and stop slots of the new keys;
    - the start and stop slots of the keys that a sliding-window cache retains;
    - the start and stop slots of the keys that each query attends to.
    """
    mask_shape = results[0].shape
    _, _, query_length, slot_count = mask_shape
    capacity = past.shape[2]
    new_length = xp.constant(query.shape[1], np.int64)
    past_length, total_length = _compute_lengths(xp, query, tokens, seqlens_k, query_seqlens, bias)
    past_limit = tokens.shape[0] if slides else capacity
    past_length = check_bounds(xp, past_length, past_limit, "the count of past tokens, by seqlens_k,")

    unclamped_positions = past_length + xp.arange(query_length)
    clamped_positions = xp.minimum(unclamped_positions, total_length - 1)  # Padding takes the last valid position.
    if position_ids is None:
        query_positions = unclamped_positions if query_seqlens is None else clamped_positions
    elif query_seqlens is None:
        query_positions = _resolve_position_ids(xp, _trim_position_ids(xp, position_ids, query_length), tokens)
    else:
        query_positions = _trim_position_ids(xp, position_ids, query_length)

    slot_positions = xp.reshape(xp.arange(slot_count), [1, slot_count])
    write_range = [past_length, past_length + new_length if query_seqlens is None else total_length]
    if not writes:
        cached_length = total_length
        if not slides:
            cached_length = check_bounds(xp, total_length, capacity, "the count of cached tokens, by seqlens_k,")
        write_range = [cached_length, cached_length]
    retained_range = write_range
    last_visible = clamped_positions if causal else total_length - 1
    key_stop = last_visible + 1
    if slides:
        evicted_before = _count_evicted(xp, write_range[0], past, window)
        evicted_after = _count_evicted(xp, total_length, past, window)
        slot_positions = slot_positions + evicted_before
        key_stop = key_stop - evicted_before
        write_range = [bound - evicted_before for bound in write_range]
        retained_range = [evicted_before - evicted_after, total_length - evicted_after]

    key_stop = xp.reshape(key_stop, [key_stop.shape[0], 1, key_stop.shape[1], 1])
    key_start = key_stop - window if window > 0 else xp.constant(0, np.int64)
    is_visible = _compute_visibility(xp, slot_positions, last_visible, mask_shape, window)
    return [
        is_visible,
        query_positions,
        xp.broadcast_to(slot_positions, results[2].shape),
        *write_range,
        *retained_range,
        xp.broadcast_to(key_start, results[-2].shape),
        xp.broadcast_to(key_stop, results[-1].shape),
    ]
