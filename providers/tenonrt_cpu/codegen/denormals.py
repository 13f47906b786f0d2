"""Generated code that sets the flush-to-zero and denormals-are-zero modes, which avoid slow paths for denormals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.values import INT32, INT64, Val, call_external, get_llvm_type

_MXCSR_FTZ_AND_DAZ = 0x8040
_FPCR_FZ = 1 << 24


@contextmanager
def flush_denormals_if(builder: FunctionBuilder, condition: Val) -> Iterator[None]:
    """The mode belongs to the thread, which also runs other sessions and the user's code, so it is restored after."""
    ir_builder = builder.ir_builder
    saved_mode = builder.allocate_scratch(INT32 if builder.targets_x86 else INT64, 1)
    flush_mode = builder.allocate_scratch(INT32, 1)
    with builder.emit_if(condition, likely=False):
        if builder.targets_x86:
            call_external(ir_builder, "llvm.x86.sse.stmxcsr", ir.VOID, saved_mode.raw)
            flush_mode[0] = saved_mode[0] | _MXCSR_FTZ_AND_DAZ
            call_external(ir_builder, "llvm.x86.sse.ldmxcsr", ir.VOID, flush_mode.raw)
        elif builder.targets_arm64:
            fpcr = call_external(ir_builder, "llvm.aarch64.get.fpcr", get_llvm_type(INT64))
            saved_mode[0] = Val(ir_builder, fpcr, INT64)
            call_external(ir_builder, "llvm.aarch64.set.fpcr", ir.VOID, (saved_mode[0] | _FPCR_FZ).raw)
    yield
    with builder.emit_if(condition, likely=False):
        if builder.targets_x86:
            call_external(ir_builder, "llvm.x86.sse.ldmxcsr", ir.VOID, saved_mode.raw)
        elif builder.targets_arm64:
            call_external(ir_builder, "llvm.aarch64.set.fpcr", ir.VOID, saved_mode[0].raw)
