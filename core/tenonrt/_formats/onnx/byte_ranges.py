"""Reads tensors' bytes into arrays. Page faults and copies dominate a large read, so several threads share it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from io import BufferedReader, FileIO
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt._support.background_call import BackgroundCall
from tenonrt._support.platform import HAS_POSITIONAL_READ, count_usable_cpus, read_file_at

_MAX_THREADS = 4
_CHUNK_BYTES = 4 << 20
"""The largest read of one call, and the least that is worth a thread."""


class ByteRange(NamedTuple):
    offset: int
    size: int


class _Chunk(NamedTuple):
    offset: int
    destination: NDArray[np.uint8]


def read_byte_ranges(stream: BinaryIO, ranges: Sequence[ByteRange]) -> list[NDArray[np.uint8]]:
    """Returns a new array for each of `ranges`. Raises `ValueError` if `stream` ends before one does."""
    arrays = [np.empty(size, np.uint8) for _, size in ranges]
    chunks = [
        _Chunk(offset + start, array[start : start + _CHUNK_BYTES])
        for (offset, size), array in zip(ranges, arrays)
        for start in range(0, size, _CHUNK_BYTES)
    ]
    total_bytes = sum(size for _, size in ranges)
    thread_count = min(total_bytes // _CHUNK_BYTES, _MAX_THREADS)
    if thread_count > 1 and _supports_concurrent_reads(stream):
        shares = _partition_chunks(chunks, total_bytes, min(thread_count, count_usable_cpus()))
        _read_concurrently(stream.fileno(), shares)
        return arrays
    for chunk in chunks:
        stream.seek(chunk.offset)
        _require_complete(chunk, stream.readinto(chunk.destination))  # type: ignore[attr-defined]
    return arrays


def _supports_concurrent_reads(stream: object) -> bool:
    return HAS_POSITIONAL_READ and isinstance(stream, BufferedReader) and isinstance(stream.raw, FileIO)


def _partition_chunks(chunks: Sequence[_Chunk], total_bytes: int, share_count: int) -> list[list[_Chunk]]:
    """Each share is a consecutive part of `chunks`, so a file that is not in the page cache is read sequentially."""
    shares: list[list[_Chunk]] = [[] for _ in range(share_count)]
    assigned_bytes = 0
    for chunk in chunks:
        shares[assigned_bytes * share_count // total_bytes].append(chunk)
        assigned_bytes += chunk.destination.size
    return shares


def _read_concurrently(descriptor: int, shares: Sequence[Sequence[_Chunk]]) -> None:
    calls = [BackgroundCall(partial(_read_chunks, descriptor, share)) for share in shares[1:]]
    try:
        _read_chunks(descriptor, shares[0])
        for call in calls:
            call.get_result()
    finally:
        for call in calls:  # The caller closes `descriptor` next.
            call.wait_until_done()


def _read_chunks(descriptor: int, chunks: Sequence[_Chunk]) -> None:
    for chunk in chunks:
        _require_complete(chunk, read_file_at(descriptor, chunk.offset, chunk.destination))


def _require_complete(chunk: _Chunk, read_count: int) -> None:
    expected_count = chunk.destination.size
    if read_count != expected_count:
        raise ValueError(f"it is truncated: {read_count} bytes were left where {expected_count} should be")
