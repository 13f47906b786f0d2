"""Devices and allocators. A provider names its device, and the core transfers values between devices."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tenonrt._memory.arena_config import OrtArenaCfg
from tenonrt._shapes.types import DType
from tenonrt._support.platform import HUGE_PAGE_BYTES, map_huge_pages

CACHE_LINE = 64
_MIN_ALIGNED_BYTES = 64 << 10
ARRAY_DATA_FIELD = object.__basicsize__
"""The byte offset of the data pointer in a NumPy array object."""


class Block(NamedTuple):
    """Raw memory, which is valid for as long as `owner` lives."""

    address: int
    size: int
    owner: Any


class Memory(NamedTuple):
    """Identifies a device's address space. Devices that share one, such as two streams, need no transfer."""

    kind: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"


class Allocator(Protocol):
    """Provides working memory. Any thread may call either method."""

    def take(self, size: int) -> Block:
        """Allocates at least `size` bytes, aligned to 64. Raises `MemoryError` if they are not available."""

    def give_back(self, block: Block) -> None:
        """Releases `block`. The garbage collector may call it, also during `take`."""


class Device:
    """A device's base class. Its tensors have NumPy's `shape`, `dtype` and `flags.c_contiguous`, and support DLPack.

    Memory returns to its allocator as soon as an executable returns. A device that queues work must therefore order it
    after the work of every other device in the same memory.
    """

    memory: Memory
    arena_config = OrtArenaCfg({})
    """The settings of an arena that is given none, such as a session's."""
    allocator: Allocator | None = None
    """If set, the session uses it instead of a new arena, so that the device's tensors can come from it too."""

    def allocate(self, size: int) -> Block:
        """Returns `size` bytes, aligned to 64. Raises `MemoryError` if they are not available."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        """Returns a new, uninitialized, contiguous tensor."""
        raise NotImplementedError

    def upload(self, value: Any) -> Any:
        """Transfers `value` from the host to the device."""
        raise NotImplementedError

    def download(self, value: Any) -> Any:
        """Transfers `value` to the host, once all work on it has finished."""
        raise NotImplementedError

    def download_all(self, values: Sequence[Any]) -> Sequence[Any]:
        """Transfers a run's results to the host. Override it to synchronize only once."""
        return [self.download(value) for value in values]

    def copy(self, target: Any, source: Any) -> None:
        """Copies between two of its tensors, which have the same shape and dtype."""
        raise NotImplementedError

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: Any) -> Any:
        """Returns a contiguous tensor over existing memory. The tensor and its views keep `owner` alive."""
        raise NotImplementedError

    def address(self, tensor: Any) -> int:
        """Returns the address of the first element of `tensor`."""
        raise NotImplementedError

    def from_dlpack(self, source: Any) -> Any:
        """Returns a view of `source`, which has `__dlpack__` and is in this device's memory."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits until all queued work has finished."""

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which an operator's own kernel is called."""
        return contextlib.nullcontext()


class DeviceKind(NamedTuple):
    """Lets users name a provider's memory, for values and allocators that belong to no session."""

    name: str
    """The `kind` of that `Memory`, in lower case."""
    open: Callable[[int], Device]
    """Returns the device with that index. Raises, with the cause, if there is none."""
    dlpack_type: int | None = None


class Host(Device):
    """Host memory, in which a tensor is a NumPy array."""

    memory = Memory("cpu")

    def allocate(self, size: int) -> Block:
        memory = aligned_bytes(size)
        return Block(memory.ctypes.data, size, memory)

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        try:
            size = math.prod(shape) * dtype.itemsize
            if size < _MIN_ALIGNED_BYTES or dtype.hasobject:
                return np.empty(shape, dtype)
            memory = np.empty(size + CACHE_LINE, np.uint8)  # NumPy aligns to 16 bytes, so vectors would cross lines.
            return np.ndarray(shape, dtype, memory, -address_of(memory) % CACHE_LINE)
        except ValueError as error:
            raise MemoryError(f"a tensor of shape {list(shape)} is too large") from error

    def upload(self, value: Any) -> Any:
        return value

    def download(self, value: Any) -> Any:
        return value

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: Any) -> Any:
        size = math.prod(shape) * dtype.itemsize
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)) if size else None
        return np.ndarray(shape, dtype, memory)

    def address(self, tensor: Any) -> int:
        return address_of(tensor)

    def from_dlpack(self, source: Any) -> Any:
        from tenonrt._memory import dlpack

        return dlpack.to_array(source)


def address_of(array: NDArray[Any]) -> int:
    """Returns `array.ctypes.data`, without creating its intermediate objects."""
    return ctypes.c_size_t.from_address(id(array) + ARRAY_DATA_FIELD).value


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Allocates zeroed, cache-line-aligned memory. A large block is mapped, so freeing returns it to the system."""
    if size >= HUGE_PAGE_BYTES:
        return map_huge_pages(size)
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


HOST: Device = Host()
