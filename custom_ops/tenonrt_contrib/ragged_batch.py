"""Sequences of different lengths, concatenated along axis 0 and delimited by cumulative lengths."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import Value

from tenonrt.plugin import Builder, Dim, InvalidArgument, require_at_least
from tenonrt_contrib.bounds_checks import check_condition
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_int64,
    unsqueeze,
)

_MAX_STATE_UPDATE_CAPACITY = 8


def validate_capture_count(op: Builder, capture_count: Value | None, capacity: int, batch_size: Dim) -> None:
    """Speculative decoders capture the state updates of up to `capacity` leading tokens of each sequence."""
    if not 0 <= capacity <= _MAX_STATE_UPDATE_CAPACITY:
        raise InvalidArgument(
            f"state_update_capacity is {capacity}, but must lie between 0 and {_MAX_STATE_UPDATE_CAPACITY}"
        )
    if (capture_count is not None) != (capacity > 0):
        raise InvalidArgument("it must have the input 'capture_count' exactly if state_update_capacity is positive")
    require_input_shape(op, capture_count, [batch_size], "capture_count")


@dataclass(frozen=True)
class RaggedBatch:
    op: Builder
    batch_size: Dim
    starts: Value
    """The index of each sequence's first token."""
    lengths: Value
    token_sequences: Value
    """The index of each token's sequence."""
    token_positions: Value
    """Each token's position within its sequence."""

    @classmethod
    def from_offsets(cls, op: Builder, offsets: Value, tokens: Value, name: str) -> RaggedBatch:
        """`offsets` is the node's input `name`. It is checked at run time against the length of `tokens`."""
        (offset_count,) = require_input_shape(op, offsets, [None], name)
        require_at_least(offset_count, 2, f"the size of its input {name!r}")
        require_at_least(op.type_of(tokens).shape[0], 1, "the number of tokens")
        token_count = emit_dim(op, tokens, 0)
        bounds = to_int64(op, offsets)
        starts = slice_axis(op, bounds, 0, 0, -1)
        stops = slice_axis(op, bounds, 0, 1, emit_dim(op, bounds, 0))
        starts_at_zero = op.Equal(op.Gather(bounds, emit_ints(op, 0)), emit_ints(op, 0))
        covers_tokens = op.And(starts_at_zero, op.Equal(op.Gather(bounds, emit_ints(op, -1)), token_count))
        is_valid = op.And(covers_tokens, op.LessOrEqual(starts, stops))
        message = f"{name} must start at 0, never decrease, and end at the number of tokens"
        starts = check_condition(op, starts, is_valid, message)
        token_indices = arange(op, token_count)
        has_started = to_int64(op, op.GreaterOrEqual(unsqueeze(op, token_indices, 1), starts))
        sequences = op.Sub(op.ReduceSum(has_started, emit_ints(op, [1]), keepdims=0), emit_ints(op, 1))
        positions = op.Sub(token_indices, op.Gather(starts, sequences))
        return cls(op, offset_count - 1, starts, op.Sub(stops, starts), sequences, positions)

    def emit_sequence_indices(self) -> Value:
        return arange(self.op, emit_dim(self.op, self.starts, 0))

    def gather_tokens(self, tokens: Value, sequences: Value, positions: Value, history: Value | None = None) -> Value:
        """The token at each of `positions` in the corresponding one of `sequences`. The two broadcast.

        Negative positions count from the end of `history`, which is [batch, length, ...]. Those past the end of a
        sequence give an arbitrary token.
        """
        op = self.op
        last_token = op.Sub(emit_dim(op, tokens, 0), emit_ints(op, 1))
        rows = op.Min(op.Add(op.Gather(self.starts, sequences), positions), last_token)
        if history is None:
            return op.Gather(tokens, rows)
        history_length = emit_dim(op, history, 1)
        history_ends = op.Add(emit_dim(op, tokens, 0), op.Mul(op.Add(sequences, emit_ints(op, 1)), history_length))
        rows = op.Where(op.Less(positions, emit_ints(op, 0)), op.Add(history_ends, positions), rows)
        row_count = op.Mul(op.Shape(history, end=1), history_length)
        history_rows = op.Reshape(history, op.Concat(row_count, op.Shape(history, start=2), axis=0), allowzero=1)
        return op.Gather(op.Concat(tokens, history_rows, axis=0), rows)

    def gather_windows(self, tokens: Value, history: Value, offsets: Value) -> Value:
        """For each token, the tokens at the non-positive `offsets` from it, as [tokens, offsets, ...]."""
        op = self.op
        positions = op.Add(unsqueeze(op, self.token_positions, 1), offsets)
        return self.gather_tokens(tokens, unsqueeze(op, self.token_sequences, 1), positions, history)

    def advance_history(self, tokens: Value, history: Value) -> Value:
        """`history` after each sequence's last token."""
        op = self.op
        offsets = arange(op, emit_ints(op, 0), start=op.Neg(emit_dim(op, history, 1)))
        positions = op.Add(unsqueeze(op, self.lengths, 1), offsets)
        return self.gather_tokens(tokens, unsqueeze(op, self.emit_sequence_indices(), 1), positions, history)

    def emit_capture_mask(self, capture_count: Value | None, capacity: int) -> Value:
        """Whether each of the first `capacity` positions of each sequence is captured, as [batch, capacity, 1]."""
        op = self.op
        counts = self.lengths if capture_count is None else op.Min(self.lengths, to_int64(op, capture_count))
        return unsqueeze(op, op.Less(emit_ints(op, range(capacity)), unsqueeze(op, counts, 1)), 2)
