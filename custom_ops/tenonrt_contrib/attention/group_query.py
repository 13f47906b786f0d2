"""GroupQueryAttention: decoder attention with rotary embeddings and a KV cache. Query heads share KV heads."""

from collections.abc import Sequence
from itertools import batched
from typing import Annotated

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import (
    Builder,
    Dim,
    InvalidArgument,
    Unknown,
    assume_equal,
    exact_quotient,
    require_at_least,
    require_choice,
    require_equal,
)
from tenonrt_contrib.attention.heads import emit_scaled_scores, merge_heads, split_heads, validate_attention_bias
from tenonrt_contrib.attention.kv_cache import append_to_caches, validate_pasts
from tenonrt_contrib.attention.kv_cache_quantization import CacheEncoding
from tenonrt_contrib.attention.masks import find_masked_rows, mask_key_range
from tenonrt_contrib.attention.rotary import apply_rotary, get_rotary_dim
from tenonrt_contrib.primitives import (
    add_optional,
    arange,
    emit_dim,
    emit_float,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_int64,
    to_scalar,
    unsqueeze,
    upcast,
)
from tenonrt_contrib.schema import (
    FLOATS,
    INTERNAL_DOMAIN,
    Float,
    Formal,
    Int32,
    OptionalFloat,
    OptionalInt32,
    expansion,
)

Past = Annotated[Value | None, Formal(f"{FLOATS} int8 uint8", "CACHE", optional=True)]
Scale = Annotated[Value | None, Formal("float32", optional=True)]


# Values of the attribute `qk_output`.
_NO_QK_OUTPUT = 0
_QK_BEFORE_SOFTMAX = 1
_QK_AFTER_SOFTMAX = 2


def _emit_qkv(
    op: Builder, query: Value, key: Value | None, value: Value | None, head_count: int, kv_head_count: int
) -> tuple[list[Value], Dim]:
    """Returns the queries, keys and values split into heads, and the head size."""
    batch_size, _, hidden_size = require_input_shape(op, query, [None] * 3, "query")
    require_at_least(head_count, 1, "num_heads")
    exact_quotient(head_count, kv_head_count, "num_heads", "kv_num_heads")
    head_counts = [head_count, kv_head_count, kv_head_count]
    if key is None and value is None:
        head_size = exact_quotient(hidden_size, sum(head_counts), "the packed hidden size", "the number of all heads")
        packed = split_heads(op, upcast(op, query), sum(head_counts))
        return list(op.Split(packed, emit_ints(op, head_counts), axis=1, outputs=3)), head_size
    if key is None or value is None:
        raise InvalidArgument("it must have both of the inputs 'key' and 'value', or neither")
    head_size = exact_quotient(hidden_size, head_count, "the hidden size", "num_heads")
    key_shape = require_input_shape(op, key, [batch_size, None, kv_head_count * head_size], "key")
    require_input_shape(op, value, key_shape, "value")
    return [split_heads(op, upcast(op, x), count) for x, count in zip((query, key, value), head_counts)], head_size


def _has_new_keys(op: Builder, key: Value | None, query_length: Dim) -> bool:
    """There is one new key for each query, or none in a layer that reads another layer's cache."""
    if key is None:
        return True
    key_length = op.type_of(key).shape[1]
    try:
        if assume_equal(key_length, query_length):
            return True
        if assume_equal(key_length, 0):
            return False
    except Unknown:  # Passes make no assumptions, and the output types are the same either way.
        return True
    raise InvalidArgument(
        f"the numbers of new keys and of queries must be equal, but are {key_length} and {query_length}"
    )


def _validate_lengths(op: Builder, batch_size: Dim, **inputs: Value | None) -> None:
    for name, lengths in inputs.items():
        if lengths is not None:
            require_equal(op.type_of(lengths).size, batch_size, f"the size of {name!r} and the batch's")


def _validate_window(op: Builder, past: Value | None, causal: int, window_size: int, sliding_window_cache: int) -> None:
    require_choice("its attribute 'causal'", causal, [0, 1])
    if window_size == 0 or (window_size > 0 and not causal):
        raise InvalidArgument(f"local_window_size is {window_size}, but must be -1, or positive if it is causal")
    if sliding_window_cache:
        if past is None or window_size < 0:
            raise InvalidArgument("sliding_window_cache needs a past and a local_window_size")
        require_at_least(op.type_of(past).shape[2], window_size, "for this window, the length of the past")


def _normalize_heads(op: Builder, x: Value, weight: Value | None, head_size: Dim, epsilon: float, name: str) -> Value:
    require_input_shape(op, weight, [head_size], name)
    return x if weight is None else op.RMSNormalization(x, upcast(op, weight), epsilon=epsilon)


def _gather_bias_columns(op: Builder, bias: Value, slot_positions: Value, sliding_window_cache: int) -> Value:
    """The column of `bias` for each attended slot. Those of empty slots are arbitrary, since they are masked."""
    if not sliding_window_cache:
        return slice_axis(op, bias, 3, 0, emit_dim(op, slot_positions, 1))

    def broadcast_leading_axes(x: Value, other: Value) -> Value:
        return op.Expand(x, op.Concat(op.Shape(other, end=3), emit_ints(op, [1]), axis=0))

    last_column = op.Sub(emit_dim(op, bias, 3), emit_ints(op, 1))
    columns = unsqueeze(op, op.Min(slot_positions, last_column), 1, 2)
    return op.GatherElements(broadcast_leading_axes(bias, columns), broadcast_leading_axes(columns, bias), axis=3)


def _repeat_kv_heads(op: Builder, x: Value, group_size: int) -> Value:
    """Repeats each KV head for the `group_size` consecutive query heads that share it."""
    repeated = op.Expand(unsqueeze(op, x, 2), emit_ints(op, [group_size, 1, 1]))
    head_count = op.Mul(op.Shape(x, start=1, end=2), emit_ints(op, group_size))
    return op.Reshape(repeated, op.Concat(op.Shape(x, end=1), head_count, op.Shape(x, start=2), axis=0), allowzero=1)


def _apply_softcap(op: Builder, scores: Value, softcap: float) -> Value:
    if softcap > 0:
        limit = emit_float(op, softcap, like=scores)
        return op.Mul(op.Tanh(op.Div(scores, limit)), limit)
    return scores


def _emit_sink(op: Builder, head_sink: Value | None, head_count: int, smooth_softmax: int, zero: Value) -> Value | None:
    """The attention sink: the score of an extra key whose value is zero."""
    require_input_shape(op, head_sink, [head_count], "head_sink")
    if head_sink is not None:
        return unsqueeze(op, upcast(op, head_sink), 1, 2)
    return zero if smooth_softmax == 1 else None


def _emit_softmax(op: Builder, scores: Value, sink: Value | None) -> Value:
    if sink is None:
        return op.Softmax(scores)
    sink_column = op.Expand(sink, op.Concat(op.Shape(scores, end=3), emit_ints(op, [1]), axis=0))
    return slice_axis(op, op.Softmax(op.Concat(scores, sink_column, axis=3)), 3, 0, emit_dim(op, scores, 3))


def _create_empty_pasts(
    op: Builder, kv: Sequence[Value], encodings: Sequence[CacheEncoding], like: Value
) -> list[Value]:
    return [slice_axis(op, encoding.encode(op, x, like), 2, 0, 0) for x, encoding in zip(kv, encodings)]


@expansion("GroupQueryAttention", outputs=4)
def group_query_attention(
    op: Builder,
    query: Float,
    key: OptionalFloat,
    value: OptionalFloat,
    past_key: Past,
    past_value: Past,
    seqlens_k: Int32,
    total_sequence_length: Annotated[Value, Formal("int32", scalar=True)],
    cos_cache: OptionalFloat,
    sin_cache: OptionalFloat,
    position_ids: Annotated[Value | None, Formal("int64", optional=True)],
    attention_bias: OptionalFloat,
    head_sink: OptionalFloat,
    k_scale: Scale,
    v_scale: Scale,
    q_norm_weight: OptionalFloat,
    k_norm_weight: OptionalFloat,
    query_seqlens: OptionalInt32,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
) -> list[Value]:
    # Validate the inputs.
    qk_outputs = [_NO_QK_OUTPUT] if sliding_window_cache else [_NO_QK_OUTPUT, _QK_BEFORE_SOFTMAX, _QK_AFTER_SOFTMAX]
    require_choice("its attribute 'qk_output'", qk_output, qk_outputs)
    (q, k, v), head_size = _emit_qkv(op, query, key, value, num_heads, kv_num_heads)
    batch_size, query_length, _ = op.type_of(query).shape
    has_new_keys = _has_new_keys(op, key, query_length)
    encodings = [
        CacheEncoding.from_attributes(op, k_quant_type, kv_cache_bit_width, k_scale, kv_num_heads, head_size),
        CacheEncoding.from_attributes(op, v_quant_type, kv_cache_bit_width, v_scale, kv_num_heads, head_size),
    ]
    stored_size = encodings[0].get_storage_head_size(head_size)
    pasts = validate_pasts(op, past_key, past_value, [batch_size, kv_num_heads, None, stored_size], stored_size)
    for past, encoding in zip(pasts, encodings):
        require_choice(
            "the dtype of a past", op.type_of(past).dtype, [encoding.get_storage_dtype(op.type_of(query).dtype)]
        )
    validate_attention_bias(op, attention_bias, batch_size, num_heads, query_length, None)
    if position_ids is not None:
        position_count = require_input_shape(op, position_ids, [batch_size, None], "position_ids")[1]
        require_at_least(position_count, query_length, "to cover the queries, the width of position_ids")
    _validate_lengths(op, batch_size, seqlens_k=seqlens_k, query_seqlens=query_seqlens)
    _validate_window(op, past_key, causal, local_window_size, sliding_window_cache)

    # Compute the mask and the cache indices.
    pasts = pasts or _create_empty_pasts(op, [k, v], encodings, like=query)
    tokens = arange(op, to_scalar(op, to_int64(op, total_sequence_length)))
    is_visible, query_positions, slot_positions, *slot_bounds = op.Timeline(
        query,
        tokens,
        pasts[0],
        seqlens_k,
        query_seqlens,
        attention_bias,
        position_ids,
        domain=INTERNAL_DOMAIN,
        causal=causal,
        window=local_window_size,
        slides=sliding_window_cache,
        writes=int(has_new_keys),
        outputs=9,
    )
    write_range, retained_range, key_range = batched(slot_bounds, 2)

    # Normalize and rotate the queries and the new keys.
    q = _normalize_heads(op, q, q_norm_weight, head_size, q_norm_epsilon or qk_norm_epsilon, "q_norm_weight")
    k = _normalize_heads(op, k, k_norm_weight, head_size, k_norm_epsilon or qk_norm_epsilon, "k_norm_weight")
    if do_rotary == 1:
        if cos_cache is None or sin_cache is None:
            raise InvalidArgument("do_rotary needs the inputs 'cos_cache' and 'sin_cache'")
        require_at_least(head_size, get_rotary_dim(op, cos_cache, sin_cache), "for these rotary caches, the head size")
        if has_new_keys:
            q, k = apply_rotary(op, [q, k], query_positions, cos_cache, sin_cache, rotary_interleaved)
        else:
            (q,) = apply_rotary(op, [q], query_positions, cos_cache, sin_cache, rotary_interleaved)

    # Update the caches.
    updates = [encoding.encode(op, x, query) for x, encoding in zip((k, v), encodings)]
    caches = append_to_caches(op, pasts, updates, write_range, length_reference=is_visible)
    presents = append_to_caches(op, pasts, caches, retained_range) if sliding_window_cache else caches

    # Attend to the cached keys and values.
    slot_count = emit_dim(op, is_visible, 3)
    zero = emit_float(op, 0, like=q)
    group_size = num_heads // kv_num_heads
    k, v = (
        _repeat_kv_heads(op, encoding.decode(op, slice_axis(op, cache, 2, 0, slot_count), q), group_size)
        for cache, encoding in zip(caches, encodings)
    )
    bias = None
    if attention_bias is not None:
        bias = op.CastLike(_gather_bias_columns(op, attention_bias, slot_positions, sliding_window_cache), q)
    scores = add_optional(op, _apply_softcap(op, emit_scaled_scores(op, q, k, scale), softcap), bias)
    sink = _emit_sink(op, head_sink, num_heads, smooth_softmax, zero)
    additive_mask = op.Where(is_visible, zero, emit_float(op, -np.inf, like=q))
    probabilities = _emit_softmax(op, mask_key_range(op, scores, additive_mask, key_range), sink)
    y = op.MatMul(probabilities, v)
    if bias is not None:  # Fully masked rows are zeroed after the matmul, so that it is the softmax's only consumer.
        is_masked = find_masked_rows(op, bias, is_visible)
        y = op.Where(is_masked, zero, y)
        if qk_output == _QK_AFTER_SOFTMAX:
            probabilities = op.Where(is_masked, zero, probabilities)

    outputs = [op.CastLike(merge_heads(op, y), query), *presents]
    if qk_output == _QK_BEFORE_SOFTMAX:
        outputs.append(op.CastLike(op.Where(is_visible, scores, zero), query))
    elif qk_output == _QK_AFTER_SOFTMAX:
        outputs.append(op.CastLike(probabilities, query))
    return outputs
