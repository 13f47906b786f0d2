"""Generated code that gives each thread its scratch buffer, so that kernels need little of the thread's stack.

The buffer is thread-specific data of the C library: it is allocated at a thread's first run and freed at its exit, and
only the pages that kernels touch become resident. Its contents are dead whenever the thread runs Python, so nested runs
from signal handlers and green threads can share it.
"""

from __future__ import annotations

from typing import Any

from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.abi import SCRATCH_KEY_SYMBOL
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT32, INT64, get_llvm_type


def build_get_scratch(module: Any, byte_count: int) -> FunctionBuilder:
    """get_scratch(): the address of the calling thread's buffer of `byte_count` bytes, or 0 if allocation fails."""
    key_variable = module.add_global_variable(SCRATCH_KEY_SYMBOL, get_llvm_type(INT64)(0))
    builder = FunctionBuilder(module, "get_scratch", 0)
    key = Pointer(builder.ir_builder, key_variable, INT64)[0]
    existing = builder.call("pthread_getspecific", key)
    with builder.emit_if(existing.ne(0), likely=True):
        builder.emit_return(existing)
    allocated = builder.call("aligned_alloc", CACHE_LINE, byte_count)
    with builder.emit_if(builder.call("pthread_setspecific", key, allocated).to(INT32).ne(0)):
        builder.call("free", allocated)
        builder.emit_return(0)
    builder.emit_return(allocated)
    return builder
