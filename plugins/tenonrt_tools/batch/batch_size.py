"""Chooses the row count of a batch, which is one run of the model, and of a chunk. Neither depends on a timing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tenonrt import NodeArg
from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.chunks import CHUNK_BYTES, READ_BYTES, Chunk
from tenonrt_tools.batch.scorer import Scorer

SAMPLE_ROW_COUNT = 8
_MAX_BATCH_SIZE = 4096
_MAX_SEQUENCE_BATCH_SIZE = 32
"""A row of tokens is small, but its activations are large."""


def get_static_batch_size(inputs: Sequence[NodeArg], requested_size: int | None) -> int | None:
    """Returns the static size of the inputs' first axis, if any, and validates `requested_size` against it."""
    sizes = {arg.name: arg.shape[0] for arg in inputs if arg.shape and isinstance(arg.shape[0], int)}
    if len(set(sizes.values())) > 1:
        raise InvalidArgument(f"The first axis of each input must be the batch axis, but their sizes differ: {sizes}.")
    static_size = next(iter(sizes.values()), None)
    if requested_size is not None and (requested_size < 1 or static_size not in (None, requested_size)):
        raise InvalidArgument(
            f"The batch size is {requested_size}, but this model needs {static_size or 'at least 1'}."
        )
    return static_size


@dataclass(frozen=True)
class RowSize:
    input_bytes: int
    total_bytes: int
    """Includes the outputs, which may be much larger than the input, and whose size only a run determines."""

    @classmethod
    def from_sample(cls, scorer: Scorer, chunk: Chunk) -> Self:
        sample = chunk[:SAMPLE_ROW_COUNT]
        input_bytes = sample.table.nbytes // len(sample) + 1
        output_bytes = scorer.score_chunk(sample).table.nbytes // len(sample)
        return cls(input_bytes, input_bytes + output_bytes)

    def choose_batch_size(self, inputs: Sequence[NodeArg]) -> int:
        """Returns a power of two."""
        has_sequences = any(not isinstance(dim, int) for arg in inputs for dim in arg.shape[1:])
        max_size = _MAX_SEQUENCE_BATCH_SIZE if has_sequences else _MAX_BATCH_SIZE
        size = min(max(READ_BYTES // self.total_bytes, 1), max_size)
        return 1 << (size.bit_length() - 1)

    def compute_chunk_limits(self, batch_size: int) -> tuple[int, int]:
        """Returns a chunk's maximum row count, and a limit on its input bytes for rows larger than the sample's."""
        batches_in_budget = max(CHUNK_BYTES // self.total_bytes // batch_size, 1)
        # A chunk has few batches, so that a slow model reports progress and is distributed over a cluster.
        batch_count = min(batches_in_budget, max(16, 512 // batch_size))
        return batch_count * batch_size, 2 * batches_in_budget * batch_size * self.input_bytes
