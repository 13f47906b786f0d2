"""One GPU's memory, streams, modules and graphs, through CuPy and the CUDA driver API.

A session's stream is a blocking stream: CUDA orders it with the default stream in both directions, and with no other
stream. Work that CuPy or torch enqueued on the default stream therefore precedes a run, and sessions run concurrently.
"""

from __future__ import annotations

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
from cuda.bindings.driver import CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, cuLaunchKernelEx
from cupy.cuda import runtime

from tenonrt.errors import EPFail, Fail
from tenonrt.plugin import Block, DType, InvalidArgument
from tenonrt_cuda.codegen.intrinsics import OVERLAPPED_LAUNCH_ARCHITECTURE, TENSOR_CORE_ARCHITECTURE
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, ENTRY_POINT

type Stream = Any
type Launch = Callable[[Stream], None]
"""Enqueues work on a stream."""

type KernelFunction = Callable[[int, tuple[int, ...], Stream], None]
"""Enqueues a kernel. It takes the block count, the kernel arguments and the stream."""

_SHORT_LAUNCH_SECONDS = 3e-4
_SHORT_LAUNCH_REPEAT_COUNT = 10
_MEASUREMENT_COUNT = 3

_OUT_OF_MEMORY_STATUS = 2


class _ExternalStream:
    def __init__(self, address: int) -> None:
        self._address = address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._address


class _Allocation:
    """Frees its memory when it is garbage-collected. CUDA first waits for all enqueued work."""

    def __init__(self, address: int, free: Callable[[int], None]) -> None:
        weakref.finalize(self, _free_memory, free, address, os.getpid()).atexit = False


def _free_memory(free: Callable[[int], None], address: int, process_id: int) -> None:
    if os.getpid() == process_id:
        free(address)


class Driver:
    """Most methods must be called inside `select_device`."""

    library = cupy

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        self.name = runtime.getDeviceProperties(device_id)["name"].decode()
        self.architecture = int(cupy.cuda.Device(device_id).compute_capability)
        self.default_stream = cupy.cuda.Stream.null
        self._process_id = os.getpid()

    @property
    def has_tensor_cores(self) -> bool:
        return self.architecture >= TENSOR_CORE_ARCHITECTURE

    @contextmanager
    def select_device(self) -> Iterator[None]:
        if os.getpid() != self._process_id:
            raise Fail("CUDA cannot be used after a fork. Start the process with multiprocessing's method 'spawn'.")
        previous_device_id = runtime.getDevice()
        runtime.setDevice(self.device_id)  # Even if unchanged: the driver API needs a current context on this thread.
        try:
            yield
        finally:
            if previous_device_id != self.device_id:
                runtime.setDevice(previous_device_id)

    def create_stream(self) -> Stream:
        with self.select_device():
            return cupy.cuda.Stream()

    def allocate(self, size: int, *, pinned: bool = False) -> Block:
        memory_name = "page-locked memory" if pinned else f"memory on CUDA device {self.device_id}"
        out_of_memory = MemoryError(
            f"Cannot allocate {size} bytes of {memory_name}. Use smaller inputs, or free some memory."
        )
        if size >= 1 << 63:
            raise out_of_memory
        try:
            with self.select_device():
                size = max(size, 1)
                address = runtime.hostAlloc(size, runtime.hostAllocPortable) if pinned else runtime.malloc(size)
        except runtime.CUDARuntimeError as error:
            if error.status == _OUT_OF_MEMORY_STATUS:
                raise out_of_memory from None
            raise
        return Block(address, size, _Allocation(address, runtime.freeHost if pinned else runtime.free))

    def _to_memory_pointer(self, block: Block) -> Any:
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(block.address, block.size, block.owner, self.device_id), 0
        )

    def wrap(self, address: int, shape: Sequence[int], dtype: DType, owner: Any) -> Any:
        return cupy.ndarray(
            tuple(shape), dtype, self._to_memory_pointer(Block(address, math.prod(shape) * dtype.itemsize, owner))
        )

    @contextmanager
    def use_allocator(self, allocate: Callable[[int], Block]) -> Iterator[None]:
        """Makes CuPy's functions obtain their memory from `allocate`."""
        with cupy.cuda.using_allocator(lambda size: self._to_memory_pointer(allocate(size))):
            yield

    def copy_async(self, target: int, source: int, size: int, stream: Stream) -> None:
        if size:
            runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def wrap_external_stream(self, address: int) -> Stream:
        return cupy.cuda.Stream.from_external(_ExternalStream(address))

    def load_kernel(self, cubin: bytes) -> KernelFunction:
        """With programmatic dependent launch, a kernel starts early and waits for its predecessor in its own code."""
        module = cupy.cuda.Module()
        module.load(cubin)
        function = module.get_function(ENTRY_POINT)
        overlap = CUlaunchAttribute()
        overlap.id = CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        attributes = [overlap] if self.architecture >= OVERLAPPED_LAUNCH_ARCHITECTURE else []

        def launch(block_count: int, arguments: tuple[int, ...], stream: Stream) -> None:
            config = CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = block_count, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = BLOCK_SIZE, 1, 1
            config.hStream = stream.ptr
            config.attrs = attributes
            config.numAttrs = len(attributes)
            (status,) = cuLaunchKernelEx(config, function.ptr, (arguments, (ctypes.c_int64,) * len(arguments)), 0)
            if status:
                raise EPFail(f"CUDA could not launch a kernel: {status.name}.")

        return launch

    def capture_graph(self, launches: Sequence[Launch]) -> Launch:
        """Captures `launches` without running them. Work on the default stream would invalidate a blocking stream."""
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            for launch in launches:
                launch(stream)
        finally:
            graph = stream.end_capture()
        return graph.launch

    def measure_launch(self, launch: Launch, stream: Stream) -> float:
        """Returns the GPU time in seconds. A short launch is repeated in a graph, to exclude the launch overhead."""

        def time_launch(launch: Launch) -> float:
            start = stream.record(cupy.cuda.Event())
            launch(stream)
            end = stream.record(cupy.cuda.Event())
            stream.synchronize()
            return cupy.cuda.get_elapsed_time(start, end) / 1000

        launch(stream)
        repeat_count = 1 if time_launch(launch) > _SHORT_LAUNCH_SECONDS else _SHORT_LAUNCH_REPEAT_COUNT
        graph = self.capture_graph([launch] * repeat_count)
        return min(time_launch(graph) for _ in range(_MEASUREMENT_COUNT)) / repeat_count


def get_device_count() -> int:
    return runtime.getDeviceCount()


_drivers: dict[int, Driver] = {}


def get_driver(device_id: int) -> Driver:
    if device_id not in _drivers:
        device_ids = list(range(get_device_count()))
        if device_id not in device_ids:
            raise InvalidArgument(f"There is no CUDA device with device_id {device_id}: the choices are {device_ids}.")
        _drivers.setdefault(device_id, Driver(device_id))
    return _drivers[device_id]
