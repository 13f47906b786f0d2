"""Layouts of the address space in which consecutive mappings lie far apart. Use them in a process of their own."""

import ctypes
import mmap

import numpy as np

_HOLE_DISTANCE = 5 << 30  # Beyond the range of a 32-bit relocation, and of AArch64's ADRP.
_HOLE_COUNT = 1024
_c_library = ctypes.CDLL(None)
_c_library.mmap.restype = ctypes.c_ssize_t
_c_library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_c_library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_arrays = []


def reserve_addresses(byte_count):
    address = _c_library.mmap(None, byte_count, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    assert address != -1
    return address


def crowd_address_space():
    """4 GiB of untouched arrays separate the existing gaps from the free addresses."""
    _arrays.extend(np.empty(64 << 20, np.uint8) for _ in range(64))


def fragment_address_space():
    """Each of the next `_HOLE_COUNT` mappings of one page is `_HOLE_DISTANCE` from the previous one."""
    start = reserve_addresses(_HOLE_COUNT * _HOLE_DISTANCE)
    for page_count in (4096, 64, 1):  # Linux takes the highest gap that fits, so this fills those above `start`.
        while reserve_addresses(page_count * mmap.PAGESIZE) > start:
            pass
    for index in range(_HOLE_COUNT):
        assert _c_library.munmap(start + index * _HOLE_DISTANCE, mmap.PAGESIZE) == 0
    assert abs(reserve_addresses(mmap.PAGESIZE) - reserve_addresses(mmap.PAGESIZE)) >= _HOLE_DISTANCE
