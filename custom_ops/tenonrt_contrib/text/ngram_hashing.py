"""Hashes the n-grams that end at each token into embedding indices, for Engram layers."""

from typing import Annotated, NamedTuple

from onnx_ir import Value

from tenonrt.plugin import Builder, Dim, require_at_least
from tenonrt_contrib.bounds_checks import check_condition
from tenonrt_contrib.primitives import (
    add_optional,
    arange,
    emit_dim,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_scalar,
    unsqueeze,
)
from tenonrt_contrib.ragged_batch import RaggedBatch, validate_capture_count
from tenonrt_contrib.schema import Formal, Int32, OptionalInt32, expansion

Ids = Annotated[Value, Formal("int32 int64", "M")]
OptionalIds = Annotated[Value | None, Formal("int32 int64", "M", optional=True)]
OptionalId = Annotated[Value | None, Formal("int32 int64", "M", optional=True, scalar=True)]


class _NGramHasher(NamedTuple):
    op: Builder
    multipliers: Value
    vocab_sizes: Value
    head_offsets: Value | None
    eos_token_id: Value | None
    max_ngram_size: int
    heads_per_ngram: int
    pad_id: int
    reset_on_eos: int

    def validate_inputs(self, past_ids: Value | None, batch_size: Dim) -> None:
        op = self.op
        require_at_least(self.max_ngram_size, 2, "max_ngram_size")
        require_at_least(self.heads_per_ngram, 1, "n_head_per_ngram")
        (multiplier_count,) = require_input_shape(op, self.multipliers, [None], "multipliers")
        require_at_least(multiplier_count, self.max_ngram_size, "for this max_ngram_size, the number of multipliers")
        head_count = (self.max_ngram_size - 1) * self.heads_per_ngram
        require_input_shape(op, self.vocab_sizes, [head_count], "vocab_sizes")
        require_input_shape(op, self.head_offsets, [head_count], "head_offsets")
        require_input_shape(op, past_ids, [batch_size, self.max_ngram_size - 1], "past_ids")

    def emit_id(self, value: int) -> Value:
        return self.op.CastLike(emit_ints(self.op, value), self.multipliers)

    def emit_fill_id(self) -> Value:
        """The id that replaces a missing token, or one behind a boundary."""
        return self.emit_id(self.pad_id) if self.eos_token_id is None else to_scalar(self.op, self.eos_token_id)

    def emit_history_shape(self, batch_shape: Value) -> Value:
        return self.op.Concat(batch_shape, emit_ints(self.op, [self.max_ngram_size - 1]), axis=0)

    def emit_window_offsets(self) -> Value:
        return emit_ints(self.op, range(0, -self.max_ngram_size, -1))

    def hash_windows(self, windows: Value, segments: Value | None) -> Value:
        """The last axis of `windows` holds a token's id and then its predecessors. `segments` has their segment ids."""
        op = self.op

        def select_lag(x: Value, lag: int) -> Value:
            return slice_axis(op, x, -1, lag, lag + 1)

        fill_id = self.emit_fill_id()
        is_reset = op.constant(False, bool)
        mix = op.Mul(select_lag(windows, 0), select_lag(self.multipliers, 0))
        is_positive = op.Greater(self.vocab_sizes, self.emit_id(0))
        vocab_sizes = check_condition(op, self.vocab_sizes, is_positive, "each of vocab_sizes must be positive")
        hashes = []
        for lag in range(1, self.max_ngram_size):
            ids = select_lag(windows, lag)
            if self.reset_on_eos and self.eos_token_id is not None:
                is_reset = op.Or(is_reset, op.Equal(ids, fill_id))
            if segments is not None:
                is_reset = op.Or(is_reset, op.Not(op.Equal(select_lag(segments, lag), select_lag(segments, 0))))
            mix = op.BitwiseXor(mix, op.Mul(op.Where(is_reset, fill_id, ids), select_lag(self.multipliers, lag)))
            moduli = slice_axis(op, vocab_sizes, 0, (lag - 1) * self.heads_per_ngram, lag * self.heads_per_ngram)
            hashes.append(op.Mod(mix, moduli))
        return add_optional(op, op.Concat(*hashes, axis=-1), self.head_offsets)


@expansion("NGramHashMapping", outputs=2)
def ngram_hash_mapping(
    op: Builder,
    input_ids: Ids,
    multipliers: Ids,
    vocab_sizes: Ids,
    past_ids: OptionalIds,
    head_offsets: OptionalIds,
    eos_token_id: OptionalId,
    segment_ids: OptionalInt32,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> list[Value]:
    hasher = _NGramHasher(
        op, multipliers, vocab_sizes, head_offsets, eos_token_id, max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos
    )
    shape = require_input_shape(op, input_ids, [None, None], "input_ids")
    hasher.validate_inputs(past_ids, shape[0])
    require_input_shape(op, segment_ids, shape, "segment_ids")
    history = past_ids or op.Expand(hasher.emit_fill_id(), hasher.emit_history_shape(op.Shape(input_ids, end=1)))
    all_ids = op.Concat(history, input_ids, axis=1)
    length = emit_dim(op, input_ids, 1)
    positions = op.Add(unsqueeze(op, arange(op, length), 1), hasher.emit_window_offsets())
    windows = op.Gather(all_ids, op.Add(positions, emit_ints(op, max_ngram_size - 1)), axis=1)
    # The history belongs to the segment of the first token.
    segments = segment_ids and op.Gather(segment_ids, op.Max(positions, emit_ints(op, 0)), axis=1)
    return [hasher.hash_windows(windows, segments), slice_axis(op, all_ids, 1, length, emit_dim(op, all_ids, 1))]


@expansion("VarlenNGramHashMapping", outputs=4)
def varlen_ngram_hash_mapping(
    op: Builder,
    input_ids: Ids,
    multipliers: Ids,
    vocab_sizes: Ids,
    cumulative_sequence_length: Int32,
    past_ids: OptionalIds,
    head_offsets: OptionalIds,
    eos_token_id: OptionalId,
    segment_ids: OptionalInt32,
    past_segment_ids: OptionalInt32,
    capture_count: OptionalInt32,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
    state_update_capacity: int = 0,
) -> list[Value]:
    hasher = _NGramHasher(
        op, multipliers, vocab_sizes, head_offsets, eos_token_id, max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos
    )
    shape = require_input_shape(op, input_ids, [None], "input_ids")
    batch = RaggedBatch.from_offsets(op, cumulative_sequence_length, input_ids, "cumulative_sequence_length")
    hasher.validate_inputs(past_ids, batch.batch_size)
    require_input_shape(op, segment_ids, shape, "segment_ids")
    require_input_shape(op, past_segment_ids, [batch.batch_size, max_ngram_size - 1], "past_segment_ids")
    validate_capture_count(op, capture_count, state_update_capacity, batch.batch_size)

    history_shape = hasher.emit_history_shape(op.Shape(batch.starts))
    history = past_ids or op.Expand(hasher.emit_fill_id(), history_shape)
    sequences = unsqueeze(op, batch.emit_sequence_indices(), 1)
    segments = None
    present_segment_ids = op.Expand(op.constant(0, "int32"), history_shape)
    if segment_ids is not None:
        first_segments = batch.gather_tokens(segment_ids, sequences, emit_ints(op, 0))
        segment_history = past_segment_ids or op.Expand(first_segments, history_shape)
        segments = batch.gather_windows(segment_ids, segment_history, hasher.emit_window_offsets())
        present_segment_ids = batch.advance_history(segment_ids, segment_history)
    hashes = hasher.hash_windows(batch.gather_windows(input_ids, history, hasher.emit_window_offsets()), segments)

    captured_positions = unsqueeze(op, emit_ints(op, range(state_update_capacity)), 1)
    state_positions = op.Add(captured_positions, emit_ints(op, range(2 - max_ngram_size, 1)))
    states = batch.gather_tokens(input_ids, unsqueeze(op, sequences, 2), state_positions, history)
    is_captured = batch.emit_capture_mask(capture_count, state_update_capacity)
    state_update = op.Where(is_captured, states, hasher.emit_id(pad_id))
    return [hashes, batch.advance_history(input_ids, history), present_segment_ids, state_update]
