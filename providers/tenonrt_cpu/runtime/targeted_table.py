"""A step table that runs code for the host, but is serialized with code for an x86-64 level."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.plugin import SessionSettings
from tenonrt_cpu.abi import KERNEL_SYMBOL
from tenonrt_cpu.cache_sizes import use_target_cache_sizes
from tenonrt_cpu.codegen.schedule import ScheduledKernel, build_kernel_module
from tenonrt_cpu.llvm.loaded_functions import ObjectCode
from tenonrt_cpu.llvm.targets import get_target_machine
from tenonrt_cpu.runtime.driver import build_driver_module
from tenonrt_cpu.runtime.driver_entry import get_driver
from tenonrt_cpu.runtime.step_table import StepTable, _KernelCall
from tenonrt_cpu.runtime.steps import Step
from tenonrt_cpu.target import get_target
from tenonrt_loops import Program


class TargetedStepTable(StepTable):
    """Its schedules must be those of the level's vector unit. They alone determine the steps and the packed weights."""

    def __init__(self, program: Program, kernels: Sequence[ScheduledKernel], options: SessionSettings) -> None:
        self._target = get_target(options)
        self._calls_by_address: dict[int, _KernelCall] = {}
        super().__init__(program, kernels, options)

    def cross_compile(self, kernel_addresses: Sequence[int]) -> tuple[ObjectCode, list[ObjectCode]]:
        """Returns the level's code for the driver, and for each of the host's kernels at `kernel_addresses`."""
        machine = get_target_machine(self._target)
        kernels = []
        for _, schedule, key in map(self._calls_by_address.__getitem__, kernel_addresses):
            with use_target_cache_sizes(self._target):
                module = build_kernel_module(schedule, key, machine)
            kernels.append(ObjectCode(machine.compile(module), [KERNEL_SYMBOL]))
        driver_code = machine.compile(build_driver_module(machine.triple))
        return ObjectCode(driver_code, get_driver().functions.source.symbols), kernels

    def _build_kernel_step(self, call: _KernelCall) -> Step:
        step = super()._build_kernel_step(call)
        self._calls_by_address[step.words[0]] = call
        return step
