"""Attention masks: additive terms for the scores, and detection of fully masked rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import (
    Array,
    Builder,
    Dim,
    InvalidArgument,
    Namespace,
    Unknown,
    assume_equal,
    like_input,
    require_broadcastable,
)
from tenonrt_contrib.primitives import (
    add_optional,
    arange,
    emit_dim,
    emit_float,
    emit_ints,
    slice_axis,
    to_int64,
    unsqueeze,
    upcast,
)
from tenonrt_contrib.schema import INTERNAL_DOMAIN, internal_operator
from tenonrt_loops.tracing.key_ranges import apply_key_range, supports_key_ranges

_FLOAT32_MIN = float(np.finfo(np.float32).min)


class ScoreDims(NamedTuple):
    batch_size: Dim
    query_length: Dim
    key_length: Dim | None
    """None if it is data-dependent. A mask may then cover more keys than there are."""


def _has_start_positions(mask_length: Dim, batch_size: Dim) -> bool:
    """A rank-1 mask holds each sequence's end, followed by nothing, by its start, or by offsets for GPU kernels."""
    ends_only = batch_size
    with_starts = 2 * batch_size
    with_offsets = 3 * batch_size + 2
    try:
        for expected in (ends_only, with_starts, with_offsets):
            if assume_equal(mask_length, expected):
                return expected == with_starts
    except Unknown:  # Passes make no assumptions, and the output types are the same either way.
        return False
    raise InvalidArgument(
        f"its mask has size {mask_length}, but must have {ends_only}, {with_starts} or {with_offsets}"
    )


def _emit_range_mask(op: Builder, mask: Value, scores: Value, batch_size: Dim) -> Value:
    """The boolean form of a rank-1 `mask`."""
    key_positions = arange(op, emit_dim(op, scores, 3))
    row_count = emit_dim(op, scores, 0)
    bounds = unsqueeze(op, to_int64(op, mask), 1, 2, 3)
    is_visible = op.Less(key_positions, slice_axis(op, bounds, 0, 0, row_count))
    if not _has_start_positions(op.type_of(mask).shape[0], batch_size):
        return is_visible
    starts = slice_axis(op, bounds, 0, row_count, op.Add(row_count, row_count))
    return op.And(is_visible, op.GreaterOrEqual(key_positions, starts))


def _emit_boolean_mask(op: Builder, mask: Value, scores: Value, dims: ScoreDims) -> Value:
    """Whether each query attends to each key. The result broadcasts against `scores`."""
    shape = op.type_of(mask).shape
    rank = len(shape)
    if rank == 1:
        return _emit_range_mask(op, mask, scores, dims.batch_size)
    if rank not in (2, 3):
        raise InvalidArgument(f"its mask must have rank 1, 2 or 3, not shape {list(shape)}")
    leading_dims = [dims.batch_size] if rank == 2 else [dims.batch_size, dims.query_length]
    key_length = shape[-1] if dims.key_length is None else dims.key_length
    require_broadcastable(shape, [*leading_dims, key_length], "its mask")
    is_visible = op.Greater(slice_axis(op, mask, -1, 0, emit_dim(op, scores, 3)), op.constant(0, np.int32))
    return unsqueeze(op, is_visible, *range(1, 5 - rank))


def emit_additive_mask(
    op: Builder, mask: Value | None, scores: Value, dims: ScoreDims, filter_value: float, causal_offset: Value | None
) -> Value | None:
    """The term that adds `filter_value` to the scores of masked keys, or None if nothing is masked.

    `causal_offset` is the number of keys before the first query, or None if attention is not causal. As in
    onnxruntime, the last query attends to all keys, even if there are more new keys than queries.
    """
    zero = emit_float(op, 0, like=scores)
    term = None
    if mask is not None:
        term = op.Where(_emit_boolean_mask(op, mask, scores, dims), zero, emit_float(op, filter_value, like=scores))
    if causal_offset is None:
        return term
    _, key_stop = emit_causal_key_range(op, scores, causal_offset)
    is_causal = op.Less(arange(op, emit_dim(op, scores, 3)), key_stop)
    return op.Where(is_causal, term or zero, emit_float(op, _FLOAT32_MIN, like=scores))


def emit_causal_key_range(op: Builder, scores: Value, causal_offset: Value) -> list[Value]:
    """The start and the stop of the keys that each query attends to. See `emit_additive_mask`."""
    query_ends = unsqueeze(op, op.Add(arange(op, emit_dim(op, scores, 2)), emit_ints(op, 1)), 1)
    is_last_query = op.Equal(query_ends, emit_dim(op, scores, 2))
    return [emit_ints(op, 0), op.Where(is_last_query, emit_dim(op, scores, 3), op.Add(query_ends, causal_offset))]


@internal_operator("RangeMasked", shape=like_input)
def range_masked(xp: Namespace, scores: Array, additive_mask: Array, start: Array, stop: Array) -> Array:
    return apply_key_range(xp, scores, start, stop) if supports_key_ranges(xp) else scores + additive_mask


def mask_key_range(op: Builder, scores: Value, additive_mask: Value, key_range: Sequence[Value]) -> Value:
    """Masks the keys outside each query's `key_range`, a start and a stop. `additive_mask` must mask the same keys."""
    return op.RangeMasked(scores, additive_mask, *key_range, domain=INTERNAL_DOMAIN)


def add_bias_and_mask(op: Builder, scores: Value, attention_bias: Value | None, additive_mask: Value | None) -> Value:
    if attention_bias is not None:
        scores = op.Add(scores, upcast(op, attention_bias))
    return add_optional(op, scores, additive_mask)


def find_masked_rows(op: Builder, bias: Value, is_visible: Value) -> Value:
    """Whether `bias` masks all of a query's visible keys, with -inf or the lowest float32."""
    row_max = op.ReduceMax(op.Where(is_visible, bias, emit_float(op, -np.inf, like=bias)), emit_ints(op, [3]))
    return op.LessOrEqual(row_max, emit_float(op, _FLOAT32_MIN, like=bias))
