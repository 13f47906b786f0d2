"""A chunk is a table of rows, with the file and the row numbers that error messages need."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

READ_BYTES = 1 << 20
"""The approximate size of a chunk that a source yields."""
CHUNK_BYTES = 4 << 20
"""The approximate size of a chunk that is scored, including its outputs. Dask warns about a task above 10 MB."""


@dataclass(frozen=True)
class Chunk:
    file: str
    row_numbers: NDArray[np.int64]
    """The number of each row in `file`. The first row after any header is 1."""
    table: pa.Table

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Chunk:
        table = self.table[rows] if isinstance(rows, slice) else self.table.take(rows)
        return Chunk(self.file, self.row_numbers[rows], table)

    def select_columns(self, columns: Sequence[str]) -> Chunk:
        return Chunk(self.file, self.row_numbers, self.table.select(columns))

    def format_location(self, row_index: int, column: str | None = None) -> str:
        location = f"{self.file}, row {self.row_numbers[row_index]}"
        return location if column is None else f"{location}, column {column!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Serializes with Arrow IPC, because the pickle of a sliced table contains the whole of its buffers."""
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, self.table.schema) as writer:
            writer.write_table(self.table)
        return _deserialize_chunk, (self.file, self.row_numbers, stream.getvalue())


def _deserialize_chunk(file: str, row_numbers: NDArray[np.int64], ipc_buffer: pa.Buffer) -> Chunk:
    return Chunk(file, row_numbers, pa.ipc.open_stream(ipc_buffer).read_all())


def to_chunks(file: object, record_batches: Iterable[pa.RecordBatch]) -> Iterator[Chunk]:
    """Numbers the rows of `record_batches` from 1, and skips empty batches."""
    first_row_number = 1
    for record_batch in record_batches:
        row_numbers = np.arange(first_row_number, first_row_number + record_batch.num_rows)
        if record_batch.num_rows:
            yield Chunk(str(file), row_numbers, pa.Table.from_batches([record_batch]))
        first_row_number += record_batch.num_rows


def resize_chunks(chunks: Iterable[Chunk], max_row_count: int, max_bytes: int) -> Iterator[Chunk]:
    """Yields chunks of `max_row_count` rows. A chunk ends early at the end of a file, or at about `max_bytes`."""
    for _, file_chunks in groupby(chunks, lambda chunk: chunk.file):
        parts: list[Chunk] = []
        row_count = byte_count = 0
        for remainder in file_chunks:
            row_bytes = remainder.table.nbytes // len(remainder) + 1
            while len(remainder):
                part = remainder[: min(max_row_count - row_count, (max_bytes - byte_count) // row_bytes + 1)]
                remainder = remainder[len(part) :]
                parts.append(part)
                row_count += len(part)
                byte_count += len(part) * row_bytes
                if row_count == max_row_count or byte_count >= max_bytes:
                    yield _concatenate_chunks(parts)
                    parts = []
                    row_count = byte_count = 0
        if parts:
            yield _concatenate_chunks(parts)


def _concatenate_chunks(chunks: Sequence[Chunk]) -> Chunk:
    table = pa.concat_tables(chunk.table for chunk in chunks)
    return Chunk(chunks[0].file, np.concatenate([chunk.row_numbers for chunk in chunks]), table)
