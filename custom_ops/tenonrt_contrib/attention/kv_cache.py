"""KV caches of shape [batch, heads, slots, head size], in which each sequence has its own length."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from tenonrt.dims import maximum
from tenonrt.plugin import (
    Array,
    Builder,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    assume_at_least,
)
from tenonrt_contrib.attention.heads import SWAP_HEADS_AND_SEQUENCE
from tenonrt_contrib.primitives import require_input_shape
from tenonrt_contrib.schema import INTERNAL_DOMAIN, internal_operator
from tenonrt_loops.ir.extern import CacheAppendParams, CacheShape


def validate_pasts(
    op: Builder, key: Value | None, value: Value | None, key_shape: Sequence["Dim | None"], value_head_size: Dim
) -> list[Value]:
    """Returns the past key and value, or an empty list if both are omitted. They may differ only in the last dim."""
    if key is None and value is None:
        return []
    if key is None or value is None:
        raise InvalidArgument("it must have both of the inputs 'past_key' and 'past_value', or neither")
    leading_dims = require_input_shape(op, key, key_shape, "past_key")[:3]
    require_input_shape(op, value, [*leading_dims, value_head_size], "past_value")
    return [key, value]


def _infer_appended_shape(
    start: TensorType, stop: TensorType, length_reference: TensorType | None, *arrays: TensorType
) -> list[TensorType]:
    slot_count = maximum(arrays[0].shape[2], length_reference.shape[-1] if length_reference else 0)
    return [TensorType(past.dtype, [*past.shape[:2], slot_count, past.shape[3]]) for past in arrays[:2]]


def _compute_slots(
    xp: Namespace, cache: CacheShape, slots: Array, past: Array | None, new_rows: Array, start: Array, stop: Array
) -> Array:
    """The cache's contents at the indices `slots`. `past` is None for slots beyond the old capacity."""
    batch_size, new_length, head_count, head_size = new_rows.shape
    slot_count = slots.shape[0]
    # Broadcasting before the comparisons lets them fuse into this kernel.
    slot_index = xp.broadcast_to(xp.reshape(slots, [slot_count, 1]), [batch_size, head_count, slot_count, head_size])
    if cache.preserves_unused_slots and past is not None:
        contents = past
    else:
        contents = xp.broadcast_to(xp.constant(0, new_rows.dtype), slot_index.shape)
    if assume_at_least(new_length, 1):
        first_rows = xp.reshape(xp.arange(batch_size), [batch_size, 1]) * xp.constant(new_length, np.int64)
        tokens = xp.clip(slots - xp.reshape(start, [batch_size, 1]), 0, xp.constant(new_length - 1, np.int64))
        rows = xp.take(xp.reshape(new_rows, [batch_size * new_length, head_count, head_size]), first_rows + tokens, 0)
        is_written = slot_index < xp.reshape(stop, [batch_size, 1, 1, 1])
        contents = xp.where(is_written, xp.transpose(rows, SWAP_HEADS_AND_SEQUENCE), contents)
    if past is None:
        return contents
    return xp.where(slot_index < xp.reshape(start, [batch_size, 1, 1, 1]), past, contents)


def _append_by_selection(xp: Namespace, params: CacheAppendParams, past: Array, *update: Array) -> Array:
    """The old and the added slots are concatenated last, so that each is written once."""
    cache = params.cache
    old = _compute_slots(xp, cache, xp.arange(cache.past_length), past, *update)
    added_slots = xp.arange(cache.length - cache.past_length) + xp.constant(cache.past_length, np.int64)
    return xp.concatenate([old, _compute_slots(xp, cache, added_slots, None, *update)], 2)


@internal_operator("Appended", shape=_infer_appended_shape)
def appended(
    xp: Namespace,
    start: Array,
    stop: Array,
    length_reference: Array | None,
    *arrays: Array,
    keeps: int,
    results: Sequence[TensorType],
) -> list[Array]:
    """See `append_to_caches`."""
    batch_size, head_count, past_length, _ = arrays[0].shape
    bounds = [xp.broadcast_to(xp.reshape(bound, bound.shape[:1]), [batch_size]) for bound in (start, stop)]
    read_length = 0 if length_reference is None else length_reference.shape[-1]
    presents = []
    for past, update, result in zip(arrays[:2], arrays[2:], results):
        cache = CacheShape(batch_size, head_count, past_length, result.shape[2], result.shape[3], bool(keeps))
        new_rows = xp.transpose(update, SWAP_HEADS_AND_SEQUENCE)
        params = CacheAppendParams(cache, read_length)
        presents.append(xp.call_extern_kernel(params, _append_by_selection, result, past, new_rows, *bounds))
    return presents


def append_to_caches(
    op: Builder,
    pasts: Sequence[Value],
    updates: Sequence[Value],
    write_range: Sequence[Value],
    length_reference: Value | None = None,
    keep_tail: bool = False,
) -> Sequence[Value]:
    """Returns the key and value caches `pasts`, with `updates` written to the slots in `write_range`.

    `write_range` is a start and a stop, each of shape [batch or 1, 1]. Slots from the stop on are zeroed unless
    `keep_tail` is set or the update is in place. The caches grow to the last dim of `length_reference`, if that is
    larger, and consumers read no slot beyond that dim.
    """
    return op.Appended(
        *write_range, length_reference, *pasts, *updates, domain=INTERNAL_DOMAIN, keeps=int(keep_tail), outputs=2
    )
