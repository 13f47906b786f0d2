"""A decoder's self-attention KV cache, which follows the beams from one step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, Subgraph, TensorType, assume_at_least, unknown_dim
from tenonrt_contrib.generation.row_operations import make_row_indices
from tenonrt_contrib.generation.subgraph_signature import (
    count_leading_int32,
    get_declared_dim,
    get_declared_dtype,
    make_input_type,
)

_BUFFER_INPUT_RANKS = {"past_sequence_length": 1, "beam_width": 1, "cache_indirection": 3}
"""The last inputs of a decoder whose pasts are buffers of fixed capacity. It has the first, or all three."""
_LENGTH_AXIS = -2


def count_buffer_inputs(decoder: Subgraph) -> int:
    count = count_leading_int32(reversed(decoder.graph.inputs))
    if count not in (0, 1, len(_BUFFER_INPUT_RANKS)):
        raise InvalidArgument(
            f"its decoder has {count} int32 inputs after the pasts, but must have none, 'past_sequence_length' alone, "
            f"or {list(_BUFFER_INPUT_RANKS)}"
        )
    return count


def make_buffer_input_types(values: Sequence[Value]) -> list[TensorType]:
    shapes = ([1] if rank == 1 else [unknown_dim() for _ in range(rank)] for rank in _BUFFER_INPUT_RANKS.values())
    return [make_input_type(value, shape, is_int32=True) for value, shape in zip(values, shapes)]


def make_empty_past(xp: Namespace, past: Value, present: Value, leading_dims: Sequence[Dim]) -> Array:
    """Returns a past of shape `[*leading_dims, heads, 0, head_size]`, with the sizes that the file declares."""
    head_axis = len(leading_dims)
    head_count, head_size = (
        get_declared_dim(past, axis) or get_declared_dim(present, axis) for axis in (head_axis, head_axis + 2)
    )
    if head_count is None or head_size is None:
        raise InvalidArgument(f"its subgraph's input {past.name!r} must declare a static head count and head size")
    return xp.broadcast_to(xp.constant(0, get_declared_dtype(past)), [*leading_dims, head_count, 0, head_size])


@dataclass(frozen=True)
class CacheLayout:
    """The pasts grow by one slot in each step, unless the decoder has buffer inputs. Then their capacity is fixed."""

    row_axis: int
    buffer_input_count: int
    capacity: Dim
    batch_size: Dim
    beam_count: Dim

    def to_pasts(self, xp: Namespace, presents: Sequence[Array]) -> list[Array]:
        return [self._pad_to_capacity(xp, present) if self.buffer_input_count else present for present in presents]

    def select_rows(self, xp: Namespace, pasts: Sequence[Array], source_rows: Array | None) -> list[Array]:
        """Makes row `i` a copy of row `source_rows[i]`. None keeps every row."""
        return [past if source_rows is None else xp.take(past, source_rows, self.row_axis) for past in pasts]

    def build_buffer_inputs(self, xp: Namespace, past_length: Array) -> list[Array]:
        if self.buffer_input_count == 0:
            return []
        inputs = [xp.cast(past_length, np.int32)]
        if self.buffer_input_count > 1:
            # `select_rows` moves the history of each beam into its own row, so the indirection is the identity.
            beam_indices = xp.cast(make_row_indices(xp, self.beam_count), np.int32)
            indirection = xp.broadcast_to(beam_indices, [self.batch_size, self.beam_count, self.capacity])
            inputs += [xp.reshape(xp.constant(self.beam_count, np.int32), [1]), indirection]
        return inputs

    def _pad_to_capacity(self, xp: Namespace, present: Array) -> Array:
        length = present.shape[_LENGTH_AXIS]
        if length == self.capacity or not assume_at_least(self.capacity, length):
            return present
        padding: list[Dim] = [0] * present.ndim
        padding[_LENGTH_AXIS] = self.capacity - length
        return xp.pad(present, [0] * present.ndim, padding, xp.constant(0, present.dtype))
