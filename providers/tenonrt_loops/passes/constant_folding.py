"""Runs each kernel that reads only weights, such as one that dequantizes them, once at compile time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from tenonrt.dims import is_nonnegative, total
from tenonrt.limits import MAX_FOLDED_BYTES
from tenonrt.plugin import HOST, Call, Executable, InvalidArgument, Unpooled, Weight, current_run
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.analysis.memory_planning import get_byte_size
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Program
from tenonrt_loops.ir.resizable_buffers import AliasBuffer
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops

_MAX_GROWTH_FACTOR = 32  # From 2-bit weights to float64.


def fold_constants(program: Program, compile_program: Callable[[Program], Executable]) -> Program:
    """Returns `program` without its constant kernels. The buffers that they wrote become weights, in place."""
    producers: dict[Buffer, list[Kernel | ExternKernel]] = {}
    excluded_buffers: set[Buffer | None] = set(program.outputs)
    for kernel in program.kernels:
        producers.setdefault(kernel.buffer, []).append(kernel)
        excluded_buffers.update(loop.condition for loop in get_enclosing_loops(kernel.enclosing_loop))
    for buffer, kernels in producers.items():
        if buffer not in excluded_buffers and _is_foldable(buffer, kernels):
            with contextlib.suppress(InvalidArgument, MemoryError):  # A run that needs the buffer reports the error.
                buffer.weight = _evaluate_buffer(buffer, kernels, compile_program)
    return Program(program.inputs, program.outputs, [kernel for kernel in program.kernels if not kernel.buffer.weight])


def is_constant_kernel(kernel: Kernel | ExternKernel) -> bool:
    """Whether it reads only weights, and depends on no symbolic dim."""
    return (
        isinstance(kernel, Kernel)
        and all(buffer.weight for buffer in kernel.get_read_buffers())
        and not KernelKey(kernel).sizes
    )


def _is_foldable(buffer: Buffer, producers: Sequence[Kernel | ExternKernel]) -> bool:
    if not isinstance(buffer.size, int) or len({kernel.enclosing_loop for kernel in producers}) != 1:
        return False
    if isinstance(buffer, AliasBuffer) or not all(map(is_constant_kernel, producers)):
        return False
    read_bytes = total(get_byte_size(source) for kernel in producers for source in kernel.get_read_buffers())
    return is_nonnegative(MAX_FOLDED_BYTES + _MAX_GROWTH_FACTOR * read_bytes - get_byte_size(buffer))


def _evaluate_buffer(
    buffer: Buffer, producers: Sequence[Kernel | ExternKernel], compile_program: Callable[[Program], Executable]
) -> Weight:
    kernels = [dataclasses.replace(kernel, enclosing_loop=None) for kernel in producers]
    executable = compile_program(Program({}, [buffer], kernels))
    assert isinstance(buffer.size, int)
    call = Call({}, current_run.get(), Unpooled(HOST), [HOST.empty([buffer.size], buffer.dtype)])
    (array,) = executable([], call)
    return Weight(array)
