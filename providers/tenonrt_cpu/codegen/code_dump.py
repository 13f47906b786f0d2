"""Writes the LLVM IR and the assembly of scheduled kernels, for `tenonrt.dump_ir_directory`."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel, build_kernel_module
from tenonrt_cpu.llvm.machine import get_host_machine
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.dump import DumpDirectory


def dump_kernel_code(kernels: Sequence[ScheduledKernel], dump: DumpDirectory) -> None:
    """Generates each distinct kernel again, as the code cache holds only machine code."""
    listings_by_key: dict[str, dict[str, str]] = {}
    for index, (_, schedule) in enumerate(kernels):
        key = KernelKey(schedule)
        if key.text not in listings_by_key:
            listings_by_key[key.text] = _generate_listings(schedule, key)
        for suffix, text in listings_by_key[key.text].items():
            dump.write_file(f"step{index}-{type(schedule).__name__}{suffix}", text)


def _generate_listings(schedule: KernelSchedule, key: KernelKey) -> dict[str, str]:
    """The text of each level, by file suffix."""
    machine = get_host_machine()
    module = build_kernel_module(schedule, key, machine)
    optimized_ir = machine.emit_optimized_ir(module)  # It also sets the module's target triple.
    return {".ll": str(module), ".optimized.ll": optimized_ir, ".s": machine.emit_assembly(module)}
