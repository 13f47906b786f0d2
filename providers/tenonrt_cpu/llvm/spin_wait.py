"""The instruction that a thread executes while it polls memory."""

from __future__ import annotations

from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.values import INT32, call_external, get_llvm_type

_ISB_FULL_SYSTEM = 15


def emit_spin_hint(builder: FunctionBuilder) -> None:
    if builder.targets_x86:
        call_external(builder.ir_builder, "llvm.x86.sse2.pause", ir.VOID)
    elif builder.targets_arm64:
        call_external(builder.ir_builder, "llvm.aarch64.isb", ir.VOID, get_llvm_type(INT32)(_ISB_FULL_SYSTEM))
