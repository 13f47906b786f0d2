"""The format of a cache entry: a prefix, then aligned blocks of bytes. It is mapped, not read.

The prefix refers to the root block, and blocks refer to other blocks. Each reference has the checksum of its target,
so a block is verified when it is first used, and one that a process never uses is never paged in. A write that a crash
has lost fails that check too, so writing needs no `fsync`.
"""

from __future__ import annotations

import struct
import zlib
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt._memory.device import CACHE_LINE

type Bytes = NDArray[np.uint8]

_MAGIC = b"tenonrt1"
"""It ends with the format version."""
_PREFIX = struct.Struct("<8s4Q")
"""The magic, the file's size, and the root's `BlockReference`."""
_PAGE_WORDS = 512
_PAGE_BYTES = 8 * _PAGE_WORDS


class DamagedEntry(Exception):
    pass


class BlockReference(NamedTuple):
    offset: int
    size: int
    checksum: int


def compute_checksum(data: Bytes) -> int:
    """A CRC of each page's sum of words, so it runs at memory bandwidth. It detects damage, and is no content hash."""
    paged_size = data.size - data.size % _PAGE_BYTES
    page_sums = data[:paged_size].view(np.uint64).reshape(-1, _PAGE_WORDS).sum(axis=1)
    return zlib.crc32(data[paged_size:].data, zlib.crc32(page_sums.data))


class EntryWriter:
    """Assigns offsets to blocks, which it neither copies nor stores twice."""

    def __init__(self) -> None:
        self.size = CACHE_LINE
        self._blocks: list[tuple[Bytes, BlockReference]] = []
        self._by_address: dict[tuple[int, int], tuple[Bytes, BlockReference]] = {}
        """It holds each array, so that no other can get its address."""
        self._by_checksum: dict[tuple[int, int], tuple[Bytes, BlockReference]] = {}

    def add_block(self, data: Bytes) -> BlockReference:
        address_key = data.ctypes.data, data.size
        if address_key not in self._by_address:
            self._by_address[address_key] = data, self._find_or_append(data)
        return self._by_address[address_key][1]

    def write(self, stream: BinaryIO, root: BlockReference) -> None:
        position = stream.write(_PREFIX.pack(_MAGIC, self.size, *root))
        for data, reference in self._blocks:
            position += stream.write(bytes(reference.offset - position))
            position += stream.write(data.data)
        stream.write(bytes(self.size - position))

    def _find_or_append(self, data: Bytes) -> BlockReference:
        checksum = compute_checksum(data)
        candidate = self._by_checksum.get((data.size, checksum))
        if candidate and np.array_equal(candidate[0], data):
            return candidate[1]
        reference = BlockReference(self.size, data.size, checksum)
        self.size += data.size + -data.size % CACHE_LINE
        self._blocks.append((data, reference))
        self._by_checksum[data.size, checksum] = data, reference
        return reference


class EntryReader:
    """Its blocks are views of `contents`, which is usually a mapping."""

    def __init__(self, contents: Bytes) -> None:
        if contents.size < CACHE_LINE:
            raise DamagedEntry(f"it has only {contents.size} bytes")
        magic, expected_size, *root = _PREFIX.unpack_from(contents.data)
        if magic != _MAGIC or expected_size != contents.size:
            raise DamagedEntry(f"its prefix does not describe an entry of {contents.size} bytes")
        self.root = BlockReference(*root)
        self._bytes = contents
        self._verified: set[BlockReference] = set()

    def get_block(self, reference: BlockReference) -> Bytes:
        """Returns a read-only view. Raises `DamagedEntry` if its checksum differs."""
        data = self._bytes[reference.offset : reference.offset + reference.size]
        if reference not in self._verified:
            if data.size != reference.size or compute_checksum(data) != reference.checksum:
                raise DamagedEntry(f"the {reference.size} bytes at offset {reference.offset} have another checksum")
            self._verified.add(reference)
        return data
