"""Lower bounds on a step's arithmetic and memory traffic, which a profile reports beside its time."""

from __future__ import annotations

from collections import defaultdict

from tenonrt.dims import Dim, minimum, product, total
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.conv.winograd_patches import PatchTransform
from tenonrt_cpu.kernels.packing import PackedBuffer
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, SequentialLoop
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops

_OPERATIONS_PER_MULTIPLY_ADD = 2
"""Simple vector operations have twice as many execution ports."""


def estimate_step_cost(
    schedule: KernelSchedule, key: KernelKey, enclosing_loop: SequentialLoop | None
) -> dict[str, Dim]:
    """Its arithmetic, as the count of float32 multiply-adds that takes as long, and the bytes that it accesses."""
    iteration_count = product(loop.counter for loop in get_enclosing_loops(enclosing_loop))
    execution_count = iteration_count * minimum(schedule.work, 1)
    byte_counts = {
        buffer: element_count * buffer.dtype.itemsize * execution_count
        for buffer, element_count in _count_accessed_elements(schedule, key).items()
    }
    multiply_adds = getattr(schedule, "multiply_adds", schedule.work // _OPERATIONS_PER_MULTIPLY_ADD)
    return {
        "multiply_adds": multiply_adds * execution_count,
        "bytes": total(byte_counts.values()),
        "weight_bytes": total(count for buffer, count in byte_counts.items() if buffer.weight),
    }


def _count_accessed_elements(schedule: KernelSchedule, key: KernelKey) -> dict[Buffer, Dim]:
    """A buffer counts in full unless the schedule's loop IR describes its accesses."""
    access_counts: dict[Buffer, list[Dim]] = defaultdict(list)
    kernel = getattr(schedule, "kernel", None)
    if isinstance(kernel, Kernel):
        for load in kernel.find_loads():
            access_counts[load.buffer].append(get_trip_count(load.free_indices))
        access_counts[kernel.buffer].append(get_trip_count(kernel.loops))
    element_counts = {buffer: minimum(total(counts), buffer.size) for buffer, counts in access_counts.items()}
    for buffer in key.buffers:
        is_winograd_domain = isinstance(schedule, PatchTransform) and buffer is schedule.transformed
        if buffer not in access_counts or isinstance(buffer, PackedBuffer) or is_winograd_domain:
            element_counts[buffer] = buffer.size
    return element_counts
