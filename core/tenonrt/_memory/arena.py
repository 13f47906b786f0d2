"""The arena: a best-fit allocator that keeps working memory between runs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from tenonrt._memory.arena_config import ArenaExtendStrategy, OrtArenaCfg
from tenonrt._memory.device import HOST, Allocator, Block, Device
from tenonrt._memory.reclaimer import RECLAIMER
from tenonrt._support.platform import register_fork_hooks

MAX_IDLE_RUNS = 32
"""A chunk that this many consecutive runs have not needed is freed."""
_RUNS_PER_SECOND = 8
"""In host memory, elapsed time also counts as runs, so that an idle session frees its chunks."""
_MAX_CHUNK_TO_USE_RATIO = 4
_ALIGNMENT = 256

_lock = threading.RLock()  # It is held for microseconds, so one serves all arenas.
_host_arenas: weakref.WeakSet[Arena] = weakref.WeakSet()


class ArenaStatistics(NamedTuple):
    in_use: int
    reserved: int
    peak: int
    """The maximum of `in_use`."""
    allocations: int
    extensions: int
    """The number of chunks allocated from the device."""
    shrinkages: int
    """The number of chunks freed."""


class Unpooled:
    """Allocates each block from the device, and pools nothing."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def take(self, size: int) -> Block:
        return self._device.allocate(size)

    def give_back(self, block: Block) -> None:
        pass


class Lease:
    """Owns a block, and releases it when the last reference is dropped."""

    def __init__(self, allocator: Allocator, block: Block) -> None:
        self._allocator = allocator
        self.block = block

    def __del__(self) -> None:
        if hasattr(self, "block"):  # A KeyboardInterrupt may have ended `__init__` early.
            self._allocator.give_back(self.block)


class _Chunk:
    """`allocations` is its only state, and changes atomically, so neither a signal nor a finalizer can corrupt it."""

    def __init__(self, block: Block, run: int) -> None:
        self.block = block
        self.last_needed_run = run
        self.allocations: dict[int, int] = {}
        """The size of each allocated block, by address."""

    def iterate_gaps(self) -> Iterator[tuple[int, int]]:
        """Yields the size and address of each free range."""
        start = self.block.address
        for address, size in [*sorted(self.allocations.copy().items()), (start + self.block.size, 0)]:
            yield address - start, start
            start = address + size


class Arena:
    """Allocates from the best-fitting gap in its chunks, and frees the chunks that runs stop needing."""

    def __init__(self, device: Device, config: OrtArenaCfg | None = None) -> None:
        self._device = device
        self._config = (config or device.arena_config).resolve_defaults()
        self._initial_chunk_size = self._config.initial_chunk_size_bytes
        self._chunks: list[_Chunk] = []
        self._run_count = self._peak = self._allocation_count = self._extension_count = 0
        self.releasable_chunks: list[_Chunk] = []
        """The chunks that may be freed when idle. While it is empty, `finish_run` has nothing to do."""
        if device is HOST:
            _host_arenas.add(self)

    def take(self, size: int) -> Block:
        size = -(-max(size, 1) // _ALIGNMENT) * _ALIGNMENT
        with _lock:
            gap_size, address, chunk = self._find_best_fit(size) or self._extend(size)
            if gap_size < 2 * size and gap_size - size < self._config.max_dead_bytes_per_chunk:
                size = gap_size
            chunk.allocations[address] = size
            in_use = self._count_bytes_in_use()
            if in_use * _MAX_CHUNK_TO_USE_RATIO > chunk.block.size:
                chunk.last_needed_run = self._run_count
            self._allocation_count += 1
            self._peak = max(self._peak, in_use)
        return Block(address, size, chunk)

    def give_back(self, block: Block) -> None:
        chunk = block.owner
        del chunk.allocations[block.address]
        if block.size * _MAX_CHUNK_TO_USE_RATIO > chunk.block.size:  # Many short runs may have ended during this one.
            chunk.last_needed_run = self._run_count

    def finish_run(self, runs: int = 1) -> None:
        self._run_count += runs
        for chunk in self.releasable_chunks:
            if self._run_count - chunk.last_needed_run > MAX_IDLE_RUNS:
                return self._free_chunks(list(filter(self._is_idle, self.releasable_chunks)))

    def shrink(self) -> None:
        """Frees every chunk that is not in use."""
        self._initial_chunk_size = self._config.initial_growth_chunk_size_bytes
        self._free_chunks(self._chunks)

    def reset(self) -> None:
        """Drops all chunks. Allocated blocks stay valid, and a chunk is freed with its last block."""
        self._chunks = []
        self.releasable_chunks.clear()

    def statistics(self) -> ArenaStatistics:
        with _lock:
            counts = self._allocation_count, self._extension_count, self._extension_count - len(self._chunks)
            return ArenaStatistics(self._count_bytes_in_use(), self._count_reserved_bytes(), self._peak, *counts)

    def _count_bytes_in_use(self) -> int:
        return sum([sum(chunk.allocations.values()) for chunk in self._chunks])

    def _count_reserved_bytes(self) -> int:
        return sum(chunk.block.size for chunk in self._chunks)

    def _find_best_fit(self, size: int) -> tuple[int, int, _Chunk] | None:
        """Returns the size, address and chunk of the smallest sufficient gap, or None if a new chunk is better."""
        best_rank = None
        best_gap = None
        for chunk in self._chunks:
            # Overlapping runs would otherwise keep an oversized chunk from ever becoming empty.
            is_draining = self._is_idle(chunk) and chunk in self.releasable_chunks
            for gap_size, address in chunk.iterate_gaps():
                if size <= gap_size and (best_rank is None or (is_draining, gap_size) < best_rank):
                    best_rank = is_draining, gap_size
                    best_gap = gap_size, address, chunk
        if best_rank is not None and best_rank[0] and self._count_reserved_bytes() + size <= self._config.max_mem:
            return None
        return best_gap

    def _is_idle(self, chunk: _Chunk) -> bool:
        return self._run_count - chunk.last_needed_run > MAX_IDLE_RUNS

    def _extend(self, size: int) -> tuple[int, int, _Chunk]:
        limit = self._config.max_mem
        if size <= limit:
            self._free_chunks(self._chunks)  # An empty chunk has just proved too small.
        free_bytes = limit - self._count_reserved_bytes()
        if size > free_bytes:
            raise MemoryError(
                f"{size} bytes are needed, but the arena's max_mem is {limit}, "
                f"with {self._count_bytes_in_use()} in use. Raise that limit, or run smaller inputs."
            )
        try:
            block = self._device.allocate(min(self._choose_chunk_size(size), free_bytes) // _ALIGNMENT * _ALIGNMENT)
        except MemoryError:
            block = self._device.allocate(size)
        chunk = _Chunk(block, self._run_count)
        self._chunks = [*self._chunks, chunk]
        self._extension_count += 1
        if block.size > self._initial_chunk_size:
            self.releasable_chunks.append(chunk)
            if self._device is HOST:
                RECLAIMER.add(self._age_chunks)
        return block.size, block.address, chunk

    def _age_chunks(self) -> bool:
        self.finish_run(_RUNS_PER_SECOND)
        return bool(self.releasable_chunks)

    def _choose_chunk_size(self, size: int) -> int:
        if self._config.arena_extend_strategy == ArenaExtendStrategy.kSameAsRequested:
            return size
        first = max(self._initial_chunk_size, _ALIGNMENT)
        needed = sum(chunk.block.size for chunk in self._chunks if not self._is_idle(chunk))
        doubled = first << ((max(size, needed) - 1) // first).bit_length()
        return max(size, first, min(doubled, self._config.max_power_of_two_extend_bytes))

    def _free_chunks(self, candidates: list[_Chunk]) -> None:
        with _lock:
            self._chunks = [chunk for chunk in self._chunks if chunk.allocations or chunk not in candidates]
            self.releasable_chunks[:] = [chunk for chunk in self.releasable_chunks if chunk in self._chunks]


def _reset_in_child() -> None:
    """Resets the host arenas: other threads' blocks are never released, and written pages would be copied."""
    global _lock
    _lock = threading.RLock()
    for arena in _host_arenas:
        arena.reset()


register_fork_hooks(after_in_child=_reset_in_child)
