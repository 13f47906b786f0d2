"""Every call that depends on the operating system or the C library.

`linux`, `macos` and `windows` have the same functions, which query the processor and may raise `OSError`. A process
imports only its own, and a system that is none of them gets Linux's.
"""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

if sys.platform == "darwin":
    from tenonrt._support.platform import macos as _system
elif sys.platform == "win32":
    from tenonrt._support.platform import windows as _system
else:
    from tenonrt._support.platform import linux as _system

HAS_POSITIONAL_READ = hasattr(os, "preadv")
_MAX_DYNAMIC_MMAP_THRESHOLD = 32 << 20
HUGE_PAGE_BYTES = 2 << 20
_C_LIBRARY = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None, use_errno=True)


class CacheSizes(NamedTuple):
    """One core's share of the data caches."""

    l1_bytes: int
    l2_bytes: int


def require_stored_plan_support() -> None:
    """Raises `OSError` on a system where plans from the cache or from a compiled model have never run."""
    if sys.platform != "linux":
        raise OSError(f"plans are stored only on Linux, not on {sys.platform}")


class NativeLock(NamedTuple):
    """A lock for machine code. Its functions need no GIL, and any thread may release it."""

    handle: int
    acquire_address: int
    """Of `acquire(handle, blocks)`."""
    release_address: int
    """Of `release(handle)`."""


@cache
def describe_processor() -> str:
    """Identifies the processor, for the key of a stored plan. Raises `OSError` if no plan may be stored."""
    require_stored_plan_support()
    return f"{_system.read_processor_model()} {sorted(list_processor_features())} {get_cache_sizes()}"


@cache
def list_processor_features() -> frozenset[str]:
    """Under their names in Linux's /proc/cpuinfo. Raises `OSError` on a system that does not list them."""
    return _system.read_processor_features()


@cache
def get_cache_sizes() -> CacheSizes | None:
    """Those of the first core, so that they do not depend on the affinity. None if the system does not report them."""
    try:
        sizes = _system.read_cache_sizes()
        return CacheSizes(sizes[1], sizes[2]) if sizes[1] > 0 and sizes[2] > 0 else None
    except (OSError, ValueError, KeyError):
        return None


def count_usable_cpus() -> int:
    """The logical CPUs in the process's affinity mask, or fewer if a cgroup's CPU quota is lower."""
    return max(1, math.ceil(min(len(_list_allowed_cpus()), _system.read_cpu_quota())))


def count_usable_cores() -> int:
    """Like `count_usable_cpus`, but the hardware threads of one physical core count once."""
    cpu_count = count_usable_cpus()
    try:
        return max(1, min(cpu_count, _system.count_physical_cores(_list_allowed_cpus())))
    except (OSError, ValueError):
        return cpu_count


def _list_allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


@cache
def request_amx_permission() -> bool:
    """Whether every thread of this process, and of its forks, may now use AMX."""
    return _system.request_amx_permission()


def find_c_symbol(name: str) -> int | None:
    """The address of a symbol of the C library, or of another library that is loaded globally."""
    try:
        return _get_function_address(_C_LIBRARY[name])
    except AttributeError:
        return None


def free_c_memory(address: int) -> None:
    """Frees a result of `malloc`."""
    _C_LIBRARY.free(ctypes.c_void_p(address))


def trim_heap() -> None:
    """Makes glibc return its free pages to the operating system. Does nothing with another C library."""
    with suppress(AttributeError):
        _C_LIBRARY.malloc_trim(0)


@cache
def raise_heap_thresholds() -> None:
    """Makes glibc reuse freed blocks of up to 32 MiB, where it would unmap them and fault their pages in again.

    glibc raises its thresholds to the size of the largest mapped block that is freed, unless the application set them.
    """
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _C_LIBRARY))
    free_c_memory(allocate(_MAX_DYNAMIC_MMAP_THRESHOLD - 2 * mmap.PAGESIZE))


def map_private_memory(size: int) -> mmap.mmap:
    """Maps `size` zeroed bytes, which a forked process does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def map_huge_pages(size: int) -> NDArray[np.uint8]:
    """Maps `size` zeroed bytes that start on a huge page, and asks for huge pages where the system has them."""
    try:
        mapping = map_private_memory(size + HUGE_PAGE_BYTES)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"{size} bytes cannot be allocated") from error
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE_BYTES
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE_BYTES)
    return memory[start : start + size]


def make_executable(address: int, size: int) -> None:
    """Makes `size` bytes from the page at `address` executable and read-only, or raises `OSError`."""
    if sys.platform == "win32":
        raise OSError("mprotect is not available on Windows")
    if _C_LIBRARY.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
        raise _create_os_error("mprotect", ctypes.get_errno())


def map_file(descriptor: int, size: int) -> mmap.mmap:
    """Maps a file read-only. The mapping outlives the descriptor, and the file's deletion."""
    has_trackfd = sys.version_info >= ((3, 15) if sys.platform == "win32" else (3, 13))
    options = {"trackfd": False} if has_trackfd else {}  # Otherwise it holds a file descriptor.
    return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, **options)


def read_file_at(descriptor: int, offset: int, destination: NDArray[np.uint8]) -> int:
    """Fills `destination` unless the file ends first, and returns the byte count. It does not move the position."""
    if sys.platform == "win32":
        raise OSError("preadv is not available on Windows")
    total_count = 0
    while total_count < destination.size:
        byte_count = os.preadv(descriptor, [destination[total_count:].data], offset + total_count)
        if byte_count == 0:
            break
        total_count += byte_count
    return total_count


def sync_file(stream: BinaryIO) -> None:
    """Blocks until everything written to `stream` is on the disk."""
    stream.flush()
    os.fsync(stream.fileno())


def get_user_id() -> int:
    """The effective user ID. Raises `OSError` on Windows, where `os.stat` reports no owner to compare it with."""
    if sys.platform == "win32":
        raise OSError("the owner of a file cannot be checked on Windows")
    return os.geteuid()


def create_thread_key(key_address: int) -> None:
    """Stores a new key for `pthread_getspecific` at `key_address`. A thread passes its value to `free` at its exit."""
    if sys.platform == "win32":
        raise OSError("pthread_key_create is not available on Windows")
    error_number = _C_LIBRARY.pthread_key_create(ctypes.c_void_p(key_address), _C_LIBRARY.free)
    if error_number:
        raise _create_os_error("pthread_key_create", error_number)


def create_native_lock() -> NativeLock:
    """Creates a lock that is already held, and is never freed. Python's C API provides it on every system."""
    library = ctypes.pythonapi
    handle = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", library))()
    if not handle:
        raise MemoryError("PyThread_allocate_lock failed")
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", library))
    acquire(handle, 0)
    return NativeLock(handle, _get_function_address(acquire), _get_function_address(library["PyThread_release_lock"]))


def register_fork_hooks(**hooks: Callable[[], object]) -> None:
    """Registers `before`, `after_in_parent` and `after_in_child` hooks. The latest `before` hook runs first."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def _get_function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _create_os_error(function_name: str, error_number: int) -> OSError:
    return OSError(error_number, f"{function_name} failed: {os.strerror(error_number)}")
