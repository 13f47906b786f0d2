"""A CUDA stream with its argument table and scratch memory, and the state that all streams of one GPU share."""

from __future__ import annotations

import math
import threading
import weakref
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

from numpy.typing import NDArray

from tenonrt.plugin import Allocator, Arena, Block, DType, Host, Memory
from tenonrt_cuda.libraries.driver import Driver, Stream, get_driver
from tenonrt_cuda.runtime.check_status import CheckStatus

ARGUMENT_SLOT_COUNT = 4096
ARGUMENT_BYTES = 8


class PinnedMemory(Host):
    """Page-locked host memory, which a GPU accesses by DMA. Its tensors are NumPy arrays."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.memory = Memory("cuda_pinned", driver.device_id)

    def allocate(self, size: int) -> Block:
        return self._driver.allocate(size, pinned=True)

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        block = self.allocate(math.prod(shape) * dtype.itemsize)
        return self.wrap(block.address, shape, dtype, block)

    def upload(self, value: Any) -> Any:
        tensor = self.empty(value.shape, value.dtype)
        self.copy(tensor, value)
        return tensor

    def download(self, value: Any) -> Any:
        return value.copy()


class StreamQueue:
    """`lock` keeps each run's launches contiguous, because runs share the scratch memory and the argument table."""

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self.driver = driver
        self.stream = stream
        self.lock = threading.RLock()
        self.pending_uploads: list[NDArray[Any]] = []
        """The staging buffers of uploads that have not been synchronized."""
        self.argument_table = driver.allocate(ARGUMENT_SLOT_COUNT * ARGUMENT_BYTES)
        self._arguments = array("q")
        self._scratch = Block(0, 0, None)

    def synchronize(self) -> None:
        if not self.pending_uploads:
            self.stream.synchronize()
            return
        with self.lock:
            finished = {id(staged): staged for staged in self.pending_uploads}
        self.stream.synchronize()
        with self.lock:  # Release them only now: after an interrupted wait, the GPU may still be reading them.
            self.pending_uploads = [staged for staged in self.pending_uploads if id(staged) not in finished]

    def write_arguments(self, arguments: array[int], stream: Stream) -> None:
        """Updates the argument table in stream order. CUDA reads pageable memory before the call returns."""
        if arguments and arguments != self._arguments:
            self._arguments = array("q")  # The table's contents are unknown if the copy is interrupted.
            self.driver.copy_async(
                self.argument_table.address, arguments.buffer_info()[0], len(arguments) * ARGUMENT_BYTES, stream
            )
            self._arguments = arguments

    def reserve_scratch(self, size: int) -> Block:
        """Returns scratch memory for a library call. A replaced block stays valid while a graph refers to it."""
        if size > self._scratch.size:
            self._scratch = self.driver.allocate(1 << (size - 1).bit_length())
        return self._scratch


class SharedDeviceState:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.status = CheckStatus(driver)
        self.default_queue = StreamQueue(driver, driver.default_stream)
        self.staging: Allocator = Arena(get_pinned_memory(driver.device_id))
        self.weights: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


@cache
def get_shared_state(device_id: int) -> SharedDeviceState:
    return SharedDeviceState(get_driver(device_id))


@cache
def get_pinned_memory(device_id: int) -> PinnedMemory:
    return PinnedMemory(get_driver(device_id))
