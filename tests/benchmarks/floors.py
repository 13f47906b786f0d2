"""Prints each kernel's time as a multiple of its roofline bound: `python -m tests.benchmarks.floors CASE...`.

The bound is the larger of the kernel's compute time and its memory time, each at this machine's measured peak rate.
"""

import ctypes
import json
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tenonrt
from tenonrt.plugin import aligned_bytes
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.ir import Module
from tenonrt_cpu.llvm.machine import get_host_machine, link_object
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32
from tenonrt_cpu.target import select_vector_unit
from tests.benchmarks import other_models  # noqa: F401 (it registers its builders)
from tests.benchmarks.cases import CASES, expand_suites
from tests.benchmarks.models import get_model_path

LANE_COUNT = select_vector_unit(get_host_machine().enabled_features).get_lane_count()
ACCUMULATOR_COUNT = 12
FLOAT_BYTES = 4
MIN_RUN_COUNT = 5
MAX_RUN_COUNT = 200


def compile_fma_microbenchmark(reads_memory):
    """Returns a native `function(address, element_count, repeat_count)` that executes independent FMAs."""
    module = Module(get_host_machine().enabled_features)
    builder = FunctionBuilder(module, "microbenchmark", 3)
    address, element_count, repeat_count = builder.arguments
    data = Pointer.from_address(address, FLOAT32)
    one = builder.constant(1, FLOAT32, LANE_COUNT)
    accumulators = [builder.variable((data + index).load(LANE_COUNT)) for index in range(ACCUMULATOR_COUNT)]
    step = ACCUMULATOR_COUNT * LANE_COUNT
    with builder.loop(0, repeat_count), builder.loop(0, element_count - step, step) as offset:
        for index, accumulator in enumerate(accumulators):
            operand = (data + offset + index * LANE_COUNT).load(LANE_COUNT) if reads_memory else accumulator.get()
            accumulator.set(operand.fma(one * 0.5, accumulator.get()))
    data.store(sum((accumulator.get() for accumulator in accumulators), one * 0))
    builder.emit_return(0)
    library = link_object(get_host_machine().compile(module), "microbenchmark")
    library.detach()
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library["microbenchmark"])


def measure_peak_rate(function, working_set_bytes, thread_count, elements_per_thread):
    """Returns the elements per second that `function` processes, with the working set divided among the threads."""
    buffers = [aligned_bytes(working_set_bytes // thread_count) for _ in range(thread_count)]
    for buffer in buffers:
        buffer[:] = 0
    element_count = working_set_bytes // thread_count // FLOAT_BYTES
    repeat_count = max(1, elements_per_thread // element_count)
    durations = []
    with ThreadPoolExecutor(thread_count) as executor:
        for _ in range(7):
            start = time.perf_counter()
            list(executor.map(lambda buffer: function(buffer.ctypes.data, element_count, repeat_count), buffers))
            durations.append(time.perf_counter() - start)
    return thread_count * repeat_count * element_count / min(durations)


class Roofline:
    def __init__(self, thread_count):
        self.fma_rate = measure_peak_rate(compile_fma_microbenchmark(False), 1 << 16, thread_count, 1 << 30)
        read_memory = compile_fma_microbenchmark(True)
        working_set_sizes = [thread_count << 14, thread_count << 18, 1 << 24, 1 << 29]  # L1, L2, L3 and DRAM.
        self.bandwidths = [
            (size, FLOAT_BYTES * measure_peak_rate(read_memory, size, thread_count, 1 << 27))
            for size in working_set_sizes
        ]

    def compute_bound(self, kernel, model_weight_bytes):
        """Returns the lower bound in seconds, and the limiting resource.

        The weights are read from the cache level that holds all of the model's, and the activations from the level
        that holds this kernel's.
        """
        activation_bytes = kernel["bytes"] - kernel["weight_bytes"]
        activation_seconds = activation_bytes / self._get_bandwidth(activation_bytes)
        weight_seconds = kernel["weight_bytes"] / self._get_bandwidth(model_weight_bytes)
        compute_seconds = kernel["multiply_adds"] / self.fma_rate
        return max((compute_seconds, "compute"), (activation_seconds + weight_seconds, "memory"))

    def _get_bandwidth(self, working_set_bytes):
        for size, bandwidth in self.bandwidths:
            if working_set_bytes <= 2 * size:
                return bandwidth
        return self.bandwidths[-1][1]


def profile_kernels(case, thread_count, duration_seconds=1.5):
    """Returns the arguments of each kernel's trace event, with its median time as "seconds"."""
    feed_sets = [case.generate_feeds(np.random.default_rng(seed)) for seed in range(4)]
    run_count = 0
    with tempfile.TemporaryDirectory() as directory:
        options = tenonrt.SessionOptions(intra_op_num_threads=thread_count, enable_profiling=True)
        options.profile_file_prefix = f"{directory}/profile"
        session = tenonrt.InferenceSession(get_model_path(case.model), options)
        deadline = time.perf_counter() + duration_seconds
        while run_count < MIN_RUN_COUNT or (time.perf_counter() < deadline and run_count < MAX_RUN_COUNT):
            session.run(None, feed_sets[run_count % len(feed_sets)])
            run_count += 1
        events = [event for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]
    kernel_count = len(events) // run_count
    kernels = []
    for index in range(kernel_count):
        median_us = statistics.median(event["dur"] for event in events[index::kernel_count])
        kernels.append(events[index]["args"] | {"seconds": median_us / 1e6})
    return kernels


@dataclass
class KernelTotals:
    count: int = 0
    seconds: float = 0
    bound_seconds: float = 0


def print_kernels(case_name, kernels, roofline, row_limit):
    """Groups equivalent kernels, and prints the groups furthest above their bound. A `row_limit` of 0 prints all."""
    model_weight_bytes = sum(kernel.get("weight_bytes", 0) for kernel in kernels)
    groups = defaultdict(KernelTotals)
    for index, kernel in enumerate(kernels):
        bound_seconds, resource = roofline.compute_bound(kernel, model_weight_bytes) if "bytes" in kernel else (0, "")
        operators = " ".join(dict.fromkeys(kernel["op_name"].split("+")))[:60]
        totals = groups[kernel["kernel"], operators, resource, None if row_limit else index]
        totals.count += 1
        totals.seconds += kernel["seconds"]
        totals.bound_seconds += bound_seconds
    total_ms = 1e3 * sum(totals.seconds for totals in groups.values())
    bound_ms = 1e3 * sum(totals.bound_seconds for totals in groups.values())
    typer.echo(f"\n{case_name}: {total_ms:.4g} ms, {total_ms / bound_ms:.2f} times its bound of {bound_ms:.4g} ms")
    keys = list(groups)
    if row_limit:
        keys = sorted(keys, key=lambda key: groups[key].bound_seconds - groups[key].seconds)[:row_limit]
    for key in keys:
        kernel_name, operators, resource, _ = key
        totals = groups[key]
        ratio = f"{totals.seconds / totals.bound_seconds:6.2f}" if totals.bound_seconds else "     -"
        typer.echo(
            f"{totals.seconds * 1e6:10.1f} us {ratio} x {resource:10} {totals.count:3} {kernel_name}: {operators}"
        )


def main(
    cases: list[str],
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rows: Annotated[int, typer.Option(min=0, help="Kernel groups to show; 0 shows every kernel in order.")] = 8,
):
    """Print the kernel groups that spend the most time above their roofline bounds."""
    roofline = Roofline(threads)
    bandwidths = ", ".join(f"{rate / 1e9:.0f} GB/s in {size >> 10} KiB" for size, rate in roofline.bandwidths)
    typer.echo(f"Peak rates: {roofline.fma_rate * 2 / 1e9:.0f} GFLOP/s; {bandwidths}")
    for name in expand_suites(cases):
        print_kernels(name, profile_kernels(CASES[name], threads), roofline, rows)


if __name__ == "__main__":
    typer.run(main)
