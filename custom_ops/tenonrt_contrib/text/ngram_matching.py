"""Decoding steps that search the tokens for the n-gram that the output ends with."""

import numpy as np
from onnx_ir import Value

from tenonrt.dims import minimum
from tenonrt.plugin import Array, Builder, Dim, Namespace, TensorType, Turn, require_at_least, require_equal
from tenonrt_contrib.bounds_checks import check_condition, check_index, check_length
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_float,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_scalar,
    unsqueeze,
)
from tenonrt_contrib.schema import INTERNAL_DOMAIN, Float, Int64, OptionalInt64, expansion, internal_operator


@expansion("NGramRepeatBlock")
def ngram_repeat_block(op: Builder, input_ids: Int64, scores: Float, *, ngram_size: int) -> Value:
    """Sets to -inf the score of each token that would complete an n-gram that `input_ids` already has."""
    batch_size, _ = require_input_shape(op, input_ids, [None, None], "input_ids")
    require_input_shape(op, scores, [batch_size, None], "scores")
    require_at_least(ngram_size, 1, "ngram_size")
    prefix_length = emit_ints(op, ngram_size - 1)
    ngram_count = op.Max(op.Sub(emit_dim(op, input_ids, 1), prefix_length), emit_ints(op, 0))
    starts = arange(op, ngram_count)
    offsets = arange(op, op.Min(prefix_length, emit_dim(op, input_ids, 1)))
    prefixes = op.Gather(input_ids, op.Add(unsqueeze(op, starts, 1), offsets), axis=1)
    suffix = op.Gather(input_ids, unsqueeze(op, op.Add(ngram_count, offsets), 0), axis=1)
    is_repeated = op.ReduceMin(op.Equal(prefixes, suffix), emit_ints(op, [2]), keepdims=0)
    tokens = op.Where(is_repeated, op.Gather(input_ids, op.Add(starts, prefix_length), axis=1), emit_ints(op, 0))
    limits = op.Where(is_repeated, emit_float(op, -np.inf, like=scores), emit_float(op, np.inf, like=scores))
    return op.ScatterElements(scores, check_index(op, tokens, scores, 1, "a token id"), limits, axis=1, reduction="min")


def _infer_suffix_match_shape(source: TensorType, tokens: TensorType) -> TensorType:
    return TensorType(np.int64, [1])


@internal_operator("SuffixMatch", shape=_infer_suffix_match_shape)
def suffix_match(xp: Namespace, source: Array, tokens: Array, *, min_size: int, max_size: int) -> Array:
    """The index after the longest suffix of `tokens` that occurs in `source`, or -1 unless it occurs exactly once."""
    (source_length,) = source.shape
    (token_count,) = tokens.shape
    ends = xp.arange(source_length)

    def extend_suffix(lag: Dim, is_match: Array, result: Array) -> Turn:
        distance = xp.constant(lag, np.int64)
        is_equal = xp.take(source, xp.maximum(ends - distance, 0), 0) == xp.slice(tokens, 0, token_count - 1 - lag, 1)
        is_match = is_match & is_equal & (ends >= distance)
        match_count = xp.sum(xp.cast(is_match, np.int64), [0])
        unique_end = xp.where(match_count == 1, xp.sum(xp.where(is_match, ends + 1, 0), [0]), -1)
        return None, [is_match, xp.where((match_count > 0) & (distance + 1 >= min_size), unique_end, result)], []

    initial_states = [xp.broadcast_to(xp.constant(True, bool), [source_length]), xp.constant([-1], np.int64)]
    (_, result), _ = xp.loop(minimum(token_count, max_size), None, initial_states, extend_suffix)
    return result


def _accept_predictions(op: Builder, source: Value, start: Value, predictions: Value) -> Value:
    """`predictions` up to and including the first that differs from `source[start:]`."""
    compared = slice_axis(op, predictions, 0, 0, -1)
    compared_count = emit_dim(op, compared, 0)
    start = check_length(op, start, source, 0, "prev_suffix_match_idx")
    has_expected_length = op.Equal(op.Add(start, compared_count), emit_dim(op, source, 0))
    message = "pred_tokens must have one more element than src_tokens has from prev_suffix_match_idx on"
    start = check_condition(op, start, has_expected_length, message)
    indices = arange(op, compared_count)
    is_equal = op.Equal(compared, op.Gather(source, op.Add(start, indices)))
    differences = op.Concat(op.Where(is_equal, compared_count, indices), unsqueeze(op, compared_count, 0), axis=0)
    return slice_axis(op, predictions, 0, 0, op.Add(op.ReduceMin(differences, keepdims=0), emit_ints(op, 1)))


@expansion("BifurcationDetector", outputs=2)
def bifurcation_detector(
    op: Builder,
    src_tokens: Int64,
    cur_tokens: Int64,
    prev_suffix_match_idx: Int64,
    pred_tokens: OptionalInt64,
    *,
    min_ngram_size: int = 1,
    max_ngram_size: int = 3,
) -> list[Value]:
    require_at_least(min_ngram_size, 1, "min_ngram_size")
    require_at_least(max_ngram_size, min_ngram_size, "for this min_ngram_size, max_ngram_size")
    for name, vector in {"src_tokens": src_tokens, "cur_tokens": cur_tokens, "pred_tokens": pred_tokens}.items():
        require_input_shape(op, vector, [None], name)
    require_equal(op.type_of(prev_suffix_match_idx).size, 1, "the size of its input 'prev_suffix_match_idx' and 1")
    tokens = cur_tokens
    if pred_tokens is not None:
        require_at_least(op.type_of(pred_tokens).size, 1, "the size of its input 'pred_tokens'")
        accepted = _accept_predictions(op, src_tokens, to_scalar(op, prev_suffix_match_idx), pred_tokens)
        tokens = op.Concat(cur_tokens, accepted, axis=0)
    end = op.SuffixMatch(src_tokens, tokens, domain=INTERNAL_DOMAIN, min_size=min_ngram_size, max_size=max_ngram_size)
    return [tokens, op.Reshape(end, op.Shape(prev_suffix_match_idx))]
