"""Writes the schedules, the CUDA C and the PTX of a program's generated kernels, for `tenonrt.dump_ir_directory`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from tenonrt_cuda.libraries import nvrtc
from tenonrt_cuda.runtime.steps import KernelStep
from tenonrt_loops import PassInstrumentation, Program


def dump_kernel_steps(
    program: Program, steps: Sequence[KernelStep], architecture: int, instrumentation: PassInstrumentation
) -> None:
    """A launch may run several schedules, and its files have the number of the first. No cache is read."""
    dump = instrumentation.dump
    if dump is None:
        return
    schedules = [(schedule.kernel, schedule) for step in steps for schedule in step.schedules]
    instrumentation.record_schedules(program, schedules)
    compile_ptx = cache(nvrtc.compile_ptx)
    schedule_index = 0
    for step in steps:
        name = f"step{schedule_index}-{type(step.schedules[0]).__name__}"
        source = step.generate_source()
        dump.write_file(f"{name}.cu", source)
        dump.write_file(f"{name}.ptx", compile_ptx(source, architecture))
        schedule_index += len(step.schedules)
