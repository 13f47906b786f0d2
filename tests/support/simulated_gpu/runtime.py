"""A fake of the `cupy.cuda` subset in use: memory, streams, modules and graphs."""

import collections
import ctypes
import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tests.support.simulated_gpu import arrays
from tests.support.simulated_gpu.host_kernels import Function
from tests.support.simulated_gpu.simulator import POISON, SIMULATOR

_ALIGNMENT = 256
_COPY_DIRECTIONS = {(False, True): "upload", (True, False): "download", (True, True): "copy"}
"""By whether the source and the destination are in device memory."""
_stream_handles = itertools.count(0x1000, 0x10)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA's error {status}")
        self.status = status


def _allocate(table, size):
    memory = np.full(size + _ALIGNMENT, POISON, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    table[memory.ctypes.data] = memory
    return memory.ctypes.data


def _free(table, address):
    SIMULATOR.synchronize_all()
    table.pop(address)[...] = POISON


class runtime:
    CUDARuntimeError = CUDARuntimeError
    hostAllocPortable = 1
    memcpyDefault = 4

    def getDeviceCount():
        return 2

    def getDevice():
        return SIMULATOR.device

    def setDevice(device):
        SIMULATOR.local.device = device

    def getDeviceProperties(device):
        return {"name": b"Simulated GPU"}

    def memGetInfo():
        return SIMULATOR.capacity - SIMULATOR.reserved_bytes, SIMULATOR.capacity

    def malloc(size):
        if SIMULATOR.reserved_bytes + size > SIMULATOR.capacity:
            raise CUDARuntimeError(2)
        SIMULATOR.events.append(("malloc", (SIMULATOR.device, size)))
        return _allocate(SIMULATOR.allocations, size)

    def hostAlloc(size, flags):
        return _allocate(SIMULATOR.pinned, size)

    def free(ptr):
        _free(SIMULATOR.allocations, ptr)

    def freeHost(ptr):
        _free(SIMULATOR.pinned, ptr)

    def memcpyAsync(dst, src, size, kind, stream):
        to_gpu, from_gpu = (
            SIMULATOR.contains_address(address) and SIMULATOR.contains_address(address + size - 1)
            for address in (dst, src)
        )
        assert to_gpu or from_gpu
        direction = _COPY_DIRECTIONS[from_gpu, to_gpu]
        if direction == "upload" and not SIMULATOR.contains_address(src, SIMULATOR.pinned):
            src = ctypes.string_at(src, size)  # Pageable memory is read before the call returns.
        SIMULATOR.submit(stream, direction, size, lambda: ctypes.memmove(dst, src, size))


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self._device_id = device


class Event:
    def __init__(self):
        self.queue = self.position = self.time = None


def get_elapsed_time(start_event, end_event):
    return end_event.time - start_event.time


class Graph:
    def __init__(self, tasks):
        self._tasks = tasks

    def launch(self, stream=None):
        SIMULATOR.submit(stream.ptr, "graph", stream.ptr, lambda: [task() for task in self._tasks])


class _Queue:
    """A stream's pending tasks. The default stream is ordered with every blocking stream, in both directions."""

    def __init__(self, is_default, is_blocking):
        self.pending = collections.deque()
        self.captured = None
        self.enqueued_count = 0
        self.started_count = 0
        self._is_default = is_default
        self.is_blocking = is_blocking

    def add(self, task):
        with SIMULATOR.lock:
            if self.captured is not None:
                return self.captured.append(task)
            others = [x for x in SIMULATOR.streams.copy().values() if x.is_blocking] if self._is_default else []
            others += [SIMULATOR.streams[0]] if self.is_blocking else []
            positions = [(other, other.enqueued_count) for other in others if other.pending]
            self.pending.append(lambda: ([other.run(position) for other, position in positions], task()))
            self.enqueued_count += 1

    def drain(self):
        """Runs every task that would precede a new one."""
        self.add(lambda: None)
        self.run()

    def run(self, until=None):
        """A finalizer may call this during a task. That reentrant call returns at once, so that the task can finish."""
        with SIMULATOR.lock:
            if until is None and getattr(SIMULATOR.local, "run_depth", 0):
                return
            while self.pending and (until is None or self.started_count < until):
                SIMULATOR.local.run_depth = getattr(SIMULATOR.local, "run_depth", 0) + 1
                self.started_count += 1
                try:
                    self.pending.popleft()()
                finally:
                    SIMULATOR.local.run_depth -= 1


def _destroy_stream(address):
    """CUDA completes the pending work of a destroyed stream."""
    SIMULATOR.streams[address].run()
    SIMULATOR.streams[address].is_blocking = False


class Stream:
    def __init__(self, null=False, *, non_blocking=False):
        self.ptr = 0 if null else next(_stream_handles)
        self._queue = SIMULATOR.streams[self.ptr] = _Queue(null, not null and not non_blocking)
        weakref.finalize(self, _destroy_stream, self.ptr).atexit = False

    @classmethod
    def from_external(cls, obj):
        stream = cls.__new__(cls)
        version, address = obj.__cuda_stream__()
        assert version == 0
        stream.ptr = address
        stream._queue = SIMULATOR.streams[address]
        return stream

    def __enter__(self):
        vars(SIMULATOR.local).setdefault("outer_streams", []).append(SIMULATOR.current_stream)
        SIMULATOR.local.stream = self.ptr
        return self

    def __exit__(self, *error):
        SIMULATOR.local.stream = SIMULATOR.local.outer_streams.pop()

    def synchronize(self):
        assert self._queue.captured is None
        SIMULATOR.events.append(("wait", self.ptr))
        self._queue.run()

    def record(self, event=None):
        event = event or Event()
        self._queue.add(lambda: setattr(event, "time", SIMULATOR.clock))
        event.queue = self._queue
        event.position = self._queue.enqueued_count
        return event

    def wait_event(self, event):
        self._queue.add(lambda: event.queue.run(event.position))

    def begin_capture(self):
        assert self.ptr, "the default stream cannot capture"
        self._queue.captured = []

    def end_capture(self):
        tasks = self._queue.captured
        self._queue.captured = None
        if SIMULATOR.captures_fail:
            raise CUDARuntimeError(901)
        graph = Graph(tasks)
        SIMULATOR.events.append(("capture", weakref.ref(graph)))
        return graph


class Module:
    def load(self, cubin):
        self._source = cubin.decode()

    def get_function(self, name):
        assert f" {name}(" in self._source
        return Function(self._source)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr = ptr
        self.device_id = device_id
        self._owner = owner


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + offset
        self.device_id = mem.device_id


@contextmanager
def using_allocator(allocator=None):
    previous_allocator = getattr(SIMULATOR.local, "allocator", None)
    SIMULATOR.local.allocator = allocator
    try:
        yield
    finally:
        SIMULATOR.local.allocator = previous_allocator


def _allocate_unpooled(size):
    memory = UnownedMemory(runtime.malloc(max(size, 1)), size, None, SIMULATOR.device)
    weakref.finalize(memory, runtime.free, memory.ptr).atexit = False
    return MemoryPointer(memory, 0)


Stream.null = Stream(null=True)
SIMULATOR.default_allocator = _allocate_unpooled
CUDA = SimpleNamespace(
    **{item.__name__: item for item in (runtime, Device, Event, Graph, Stream, Module, UnownedMemory, MemoryPointer)},
    using_allocator=using_allocator,
    get_elapsed_time=get_elapsed_time,
)
CUPY = arrays.FakeCupyModule(np)
vars(CUPY).update(cuda=CUDA, ndarray=arrays.ndarray, from_dlpack=arrays.from_dlpack)
