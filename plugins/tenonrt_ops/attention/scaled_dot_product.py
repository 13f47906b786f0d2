"""Attention as matmul, elementwise steps, softmax and matmul: the dataflow that the compiler fuses into one kernel."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from tenonrt.dims import maximum
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    TensorType,
    assume_equal,
    exact_quotient,
    operator,
    require_at_least,
    require_broadcastable,
    require_choice,
    require_shape,
)
from tenonrt_loops.tracing.key_ranges import apply_key_range, supports_key_ranges
from tenonrt_ops.attention.heads import infer_split_heads_shape, merge_heads, repeat_heads, split_heads
from tenonrt_ops.dtypes import get_dtype, get_float_dtype
from tenonrt_ops.nn.normalization import compute_softmax

_UNLIMITED_WINDOW_SIZE = 1 << 62
"""A position plus a larger window could overflow int64."""


class AttentionAttributes(NamedTuple):
    q_num_heads: int | None
    kv_num_heads: int | None
    scale: float | None
    softcap: float
    softmax_precision: int | None
    qk_matmul_output_mode: int
    is_causal: int
    left_window_size: int = -1
    right_window_size: int = -1
    pads_mask: bool = False
    """Whether this version of the operator pads an `attn_mask` that is shorter than the keys."""

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any], pads_mask: bool = False) -> Self:
        parsed = cls(**attributes, pads_mask=pads_mask)
        require_choice("qk_matmul_output_mode", parsed.qk_matmul_output_mode, range(4))
        require_at_least(min(parsed.left_window_size, parsed.right_window_size), -1, "each window size")
        if parsed.softmax_precision:
            get_float_dtype("softmax_precision", parsed.softmax_precision)
        return parsed


def validate_qkv_shapes(q: TensorType, k: TensorType, v: TensorType) -> tuple[Shape, Shape, Shape]:
    """Checks that `q`, `k` and `v`, already split into heads, are compatible, and returns their shapes."""
    q_shape = require_shape(q, [None] * 4, "the queries")
    batch, q_num_heads, _, head_size = q_shape
    k_shape = require_shape(k, [batch, None, None, head_size], "the keys")
    exact_quotient(q_num_heads, k_shape[1], "the count of query heads", "the count of key heads")
    v_shape = require_shape(v, [*k_shape[:3], None], "the values")
    return q_shape, k_shape, v_shape


def compute_scaled_scores(xp: Namespace, q: Array, k: Array, scale: float | None) -> Array:
    scores = xp.matmul(q, xp.transpose(repeat_heads(xp, k, q.shape[1]), [0, 1, 3, 2]))
    if scale is not None:
        return scores * scale
    head_size = q.shape[3]
    if isinstance(head_size, int):
        return scores * max(head_size, 1) ** -0.5
    return scores * (1 / xp.sqrt(xp.constant(maximum(head_size, 1), q.dtype)))


def infer_attention_shape(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    attn_mask: TensorType | None = None,
    past_key: TensorType | None = None,
    past_value: TensorType | None = None,
    nonpad_kv_seqlen: TensorType | None = None,
    *,
    prepared: AttentionAttributes,
) -> list[TensorType]:
    if not q.ndim == k.ndim == v.ndim:
        raise InvalidArgument(f"the queries {q}, keys {k} and values {v} must have one rank")
    if (past_key is None) != (past_value is None) or (past_key and nonpad_kv_seqlen):
        raise InvalidArgument("past_key and past_value must be given together, and never with nonpad_kv_seqlen")
    q_shape, _, v_shape = validate_qkv_shapes(
        infer_split_heads_shape(q, prepared.q_num_heads, "the queries", "q_num_heads"),
        infer_split_heads_shape(k, prepared.kv_num_heads, "the keys", "kv_num_heads"),
        infer_split_heads_shape(v, prepared.kv_num_heads, "the values", "kv_num_heads"),
    )
    batch, q_num_heads, q_length, head_size = q_shape
    _, kv_num_heads, total_length, v_head_size = v_shape
    past_shape = require_shape(past_key, [batch, kv_num_heads, None, head_size], "past_key")
    if past_shape:
        total_length = past_shape[2] + total_length
        require_shape(past_value, [*past_shape[:3], v_head_size], "past_value")
    require_shape(nonpad_kv_seqlen, [batch], "nonpad_kv_seqlen")
    if attn_mask is not None:
        mask_length = attn_mask.shape[-1] if prepared.pads_mask and attn_mask.ndim else total_length
        require_at_least(total_length, mask_length, "the count of keys, for this mask,")
        require_broadcastable(attn_mask.shape, [batch, q_num_heads, q_length, mask_length], "the mask")
    y_shape = (
        [batch, q_num_heads, q_length, v_head_size] if q.ndim == 4 else [batch, q_length, q_num_heads * v_head_size]
    )
    return [
        TensorType(q.dtype, y_shape),
        TensorType(k.dtype, [batch, kv_num_heads, total_length, head_size]),
        TensorType(v.dtype, [batch, kv_num_heads, total_length, v_head_size]),
        TensorType(q.dtype, [batch, q_num_heads, q_length, total_length]),
    ]


def _compute_key_range(
    xp: Namespace,
    q_length: Dim,
    total_length: Dim,
    past_length: Dim,
    nonpad_kv_seqlen: Array,
    attributes: AttentionAttributes,
) -> tuple[Array, Array] | None:
    """The start and the stop of the keys that padding, causality and the window leave each query. None means all."""
    right_window_size = 0 if attributes.is_causal == 1 else attributes.right_window_size
    if nonpad_kv_seqlen is None and right_window_size < 0 and attributes.left_window_size < 0:
        return None
    start = xp.constant(0, np.int64)
    stop = xp.constant(total_length, np.int64)
    query_offset = xp.constant(past_length, np.int64)
    if nonpad_kv_seqlen is not None:
        error_message = "nonpad_kv_seqlen is {0}, but must lie between 0 and {1}, the count of keys"
        checked_lengths = xp.check_range(nonpad_kv_seqlen, total_length, error_message)
        valid_lengths = xp.reshape(checked_lengths, [*nonpad_kv_seqlen.shape, 1, 1, 1])
        query_offset = valid_lengths - xp.constant(q_length, np.int64)
        stop = valid_lengths
    query_positions = xp.reshape(xp.arange(q_length), [q_length, 1]) + query_offset
    if right_window_size >= 0:
        stop = xp.minimum(stop, query_positions + (min(right_window_size, _UNLIMITED_WINDOW_SIZE) + 1))
    if attributes.left_window_size >= 0:
        start = xp.maximum(query_positions - min(attributes.left_window_size, _UNLIMITED_WINDOW_SIZE), 0)
    return start, stop


def _build_bias(
    xp: Namespace,
    scores: Array,
    attn_mask: Array,
    key_range: tuple[Array, Array] | None,
    attributes: AttentionAttributes,
) -> Array:
    """Returns the additive bias for `attn_mask` and `key_range`, or None if there is neither."""
    negative_infinity = xp.constant(-np.inf, scores.dtype)
    bias = None
    if attn_mask is not None:
        bias = (
            xp.where(attn_mask, 0, negative_infinity)
            if attn_mask.dtype == np.bool_
            else xp.cast(attn_mask, scores.dtype)
        )
        if attributes.pads_mask and attn_mask.ndim and not assume_equal(attn_mask.shape[-1], scores.shape[3]):
            after = [*[0] * (attn_mask.ndim - 1), scores.shape[3] - attn_mask.shape[-1]]
            bias = xp.pad(bias, [0] * attn_mask.ndim, after, negative_infinity)
    if key_range is None:
        return bias
    start, stop = key_range
    keys = xp.arange(scores.shape[3])
    return xp.where((keys >= start) & (keys < stop), 0 if bias is None else bias, negative_infinity)


def _add_bias(scores: Array, bias: Array | None) -> Array:
    return scores if bias is None else scores + bias


def _compute_probabilities(xp: Namespace, scores: Array, precision: int | None) -> Array:
    """Applies softmax with its input and output rounded to `precision`. The result has the dtype of `scores`."""
    dtype = get_dtype(precision) if precision else scores.dtype
    compute_dtype = dtype if dtype.itemsize > 2 else np.float32
    probabilities = compute_softmax(xp, xp.cast(xp.cast(scores, dtype), compute_dtype), [3])
    return xp.cast(xp.cast(probabilities, dtype), scores.dtype)


def _attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    nonpad_kv_seqlen: Array = None,
    *,
    prepared: AttentionAttributes,
    results: Sequence[TensorType],
) -> list[Array]:
    q = split_heads(xp, q, prepared.q_num_heads)
    k = split_heads(xp, k, prepared.kv_num_heads)
    v = split_heads(xp, v, prepared.kv_num_heads)
    past_length = 0
    if past_key is not None:
        past_length = past_key.shape[2]
        k = xp.concatenate([past_key, k], 2)
        v = xp.concatenate([past_value, v], 2)

    scores = compute_scaled_scores(xp, q, k, prepared.scale)
    capped_scores = prepared.softcap * xp.tanh(scores / prepared.softcap) if prepared.softcap else scores
    key_range = _compute_key_range(xp, q.shape[2], k.shape[2], past_length, nonpad_kv_seqlen, prepared)
    bias = _build_bias(xp, scores, attn_mask, key_range, prepared)
    if key_range is not None and supports_key_ranges(xp):
        mask_bias = _build_bias(xp, scores, attn_mask, None, prepared)
        biased_scores = apply_key_range(xp, _add_bias(capped_scores, mask_bias), *key_range)
    else:
        biased_scores = _add_bias(capped_scores, bias)
    probabilities = _compute_probabilities(xp, biased_scores, prepared.softmax_precision)
    y = xp.matmul(probabilities, repeat_heads(xp, xp.cast(v, q.dtype), q.shape[1]))

    if attn_mask is not None or nonpad_kv_seqlen is not None or prepared.left_window_size >= 0:
        # A fully masked query gives zeros. They are set after the matmul, so that it is the softmax's only consumer.
        if key_range is not None and attn_mask is None:
            is_fully_masked = key_range[0] >= key_range[1]
        else:
            is_fully_masked = xp.equal(xp.max(bias, range(bias.ndim)[-1:]), -np.inf)
        y = xp.where(is_fully_masked, 0, y)
        probabilities = xp.where(is_fully_masked, 0, probabilities) if len(results) > 3 else None
    qk_matmul_output = (scores, capped_scores, biased_scores, probabilities)[prepared.qk_matmul_output_mode]
    return [merge_heads(xp, y, results[0].shape), k, v, qk_matmul_output]


attention_23 = operator(
    "Attention", since=23, shape=infer_attention_shape, prepare=AttentionAttributes.from_attributes
)(_attention)
attention_24 = operator(
    "Attention",
    since=24,
    shape=infer_attention_shape,
    prepare=partial(AttentionAttributes.from_attributes, pads_mask=True),
)(_attention)
