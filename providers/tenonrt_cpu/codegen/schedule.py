"""The interface of a kernel generator."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.llvm.ir import Module
from tenonrt_cpu.llvm.machine import TargetMachine
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.loop_ir import ExternKernel, Kernel

MULTIPLY_ADDS_PER_OPERATION = 2
"""How many multiply-adds of a GEMM microkernel count as one elementwise operation in `KernelSchedule.work`."""


class KernelSchedule(Protocol):
    """A kernel with every scheduling decision made.

    It is a dataclass whose fields determine its code, so they form its cache key. Profiles and logs show the
    name of its class.
    """

    @property
    def work(self) -> Dim:
        """Its estimated cost, in elementwise operations."""

    def emit(self, builder: KernelBuilder) -> None: ...


class ScheduledKernel(NamedTuple):
    """One step of a program. `schedule` computes `kernel`, or a staging copy that `kernel` needs."""

    kernel: Kernel | ExternKernel
    schedule: KernelSchedule


def build_kernel_module(schedule: KernelSchedule, key: KernelKey, machine: TargetMachine) -> Module:
    module = Module(machine.enabled_features)
    module.triple = machine.triple
    schedule.emit(KernelBuilder(module, key))
    return module
