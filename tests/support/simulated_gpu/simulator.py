"""The state of the simulated GPUs. Enqueued work runs only at a synchronization, as late as CUDA allows."""

import ctypes
import threading
from importlib import import_module
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

POISON = 0xFF
"""The byte that fills new and freed memory. It is a NaN in every float dtype."""


class GpuSimulator:
    def __init__(self):
        self.lock = threading.RLock()
        self.local = threading.local()
        self.allocations = {}
        self.pinned = {}
        self.streams = {}
        self.clock = 0.0
        self.reset(None)

    def reset(self, nvrtc):
        self.nvrtc = nvrtc
        """The provider's real compiler."""
        self.capacity = 16 << 30
        self.is_unsupported = lambda operation: False
        self.captures_fail = False
        self.algorithm_costs = [1.0]
        """The libraries offer one algorithm for each entry, with that execution time."""
        self.events = []
        """The CUDA calls, as (event_type, detail)."""
        self.library_calls = []
        self.sources = {}

    def compile_with_nvrtc(self, marker_directory):
        """Compiles with the real NVRTC each kernel that was compiled or launched since `reset`.

        NVRTC takes most of these tests' time, so a file in `marker_directory` records each success for later runs.
        """
        nvrtc = import_module("tenonrt_cuda.libraries.nvrtc")
        for source, architecture in product(self.sources, (80, 90)):
            marker = marker_directory / nvrtc.compute_cache_key(source, architecture)
            if not marker.exists():
                assert self.nvrtc(source, architecture).startswith(b"\x7fELF")
                marker.touch()

    def count_events(self, event_type):
        return sum(event[0] == event_type for event in self.events)

    def get_event_details(self, event_type):
        return [detail for recorded_type, detail in self.events if recorded_type == event_type]

    @property
    def reserved_bytes(self):
        return sum(map(len, self.allocations.copy().values()))

    @property
    def device(self):
        return getattr(self.local, "device", 0)

    @property
    def current_stream(self):
        return getattr(self.local, "stream", 0)

    def contains_address(self, address, table=None):
        items = (self.allocations if table is None else table).copy().items()
        return any(start <= address < start + len(memory) for start, memory in items)

    def submit(self, stream, event_type, detail, work):
        if self.streams[stream].captured is None:
            self.events.append((event_type, detail))
        self.streams[stream].add(work)

    def run_algorithm(self, index, work):
        self.clock += self.algorithm_costs[index]
        work()

    def synchronize_all(self):
        for stream in list(self.streams.values()):
            stream.run()


SIMULATOR = GpuSimulator()


def view_device_memory(address, dtype, shape, strides):
    """Returns an array over device memory, with `strides` in elements. Both ends must be in allocated memory."""
    element_size = np.dtype(dtype).itemsize
    last_offset = sum((count - 1) * stride for count, stride in zip(shape, strides)) * element_size
    assert SIMULATOR.contains_address(address) and SIMULATOR.contains_address(address + last_offset), (
        "a library operand is not in device memory"
    )
    first_element = np.frombuffer((ctypes.c_char * element_size).from_address(address), dtype)
    return as_strided(first_element, shape, [stride * element_size for stride in strides])
