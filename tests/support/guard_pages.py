"""Buffers next to a guard page, so that an out-of-bounds access by generated code faults."""

import ctypes
import math
import mmap

import numpy as np

from tenonrt._memory.device import Host
from tenonrt_cpu.kernels import packing
from tenonrt_cpu.runtime import dynamic_executable, executable

_protect = ctypes.CDLL(None).mprotect


def allocate_guarded_bytes(size, at_end):
    """Returns memory that is filled with NaNs and borders a guard page."""
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    try:
        memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    except (OSError, OverflowError):
        raise MemoryError(f"{size} bytes") from None
    memory[page:-page] = 0xFF
    for guard_page in (0, page + inside):
        assert _protect(ctypes.c_void_p(memory.ctypes.data + guard_page), page, 0) == 0
    start = page + (inside - size) * at_end
    return memory[start : start + size]


def install_guard_pages(monkeypatch, at_end):
    """Puts guard pages beside outputs, packed weights and workspace regions. Returns the same for feeds."""

    def empty(shape, dtype):
        if dtype.hasobject:
            return np.empty(shape, dtype)
        return allocate_guarded_bytes(math.prod(shape) * dtype.itemsize, at_end).view(dtype).reshape(shape)

    def regions(self, frame, offsets, call):
        sizes = self._workspace.compute_region_sizes(call.sizes)
        call.kept = [allocate_guarded_bytes(size, at_end) for size in sizes]
        return [region.ctypes.data for region in call.kept]

    def allocate_block(self, call, size):
        block = allocate_guarded_bytes(size, at_end)
        vars(call).setdefault("kept", []).append(block)
        return block.ctypes.data

    def preallocate_regions(self, frame, preallocation, call):
        for slot, size in preallocation.region_sizes.items():
            frame[slot] = allocate_block(self, call, size)

    def zeros(size):
        memory = allocate_guarded_bytes(size, at_end)
        memory[:] = 0
        return memory

    def relocate(array):
        copy = empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    monkeypatch.setattr(Host, "empty", lambda self, shape, dtype: empty(shape, dtype))
    monkeypatch.setattr(executable.CompiledPartition, "_allocate_regions", regions)
    monkeypatch.setattr(executable.CompiledPartition, "supports_direct_call", lambda self: False)
    monkeypatch.setattr(dynamic_executable.DynamicPartition, "_allocate_block", allocate_block)
    monkeypatch.setattr(dynamic_executable.DynamicPartition, "_preallocate_regions", preallocate_regions)
    monkeypatch.setattr(packing, "aligned_bytes", zeros)
    return relocate
