"""Stores temporaries in 16 bits where the model does. That halves memory traffic, and enables tensor cores."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

from tenonrt.plugin import DType
from tenonrt_cuda.ir.attention import is_low_precision_attention
from tenonrt_cuda.ir.buffers import replace_buffers
from tenonrt_cuda.ir.values import FLOAT32, is_cast_to_float16
from tenonrt_loops import Program
from tenonrt_loops.analysis.attention import get_attention
from tenonrt_loops.ir.loop_ir import Buffer, Dot, ExternKernel, Kernel, Load


def narrow_temporaries(program: Program) -> Program:
    """Narrows the float32 temporaries that the model declares as 16-bit, then those that every consumer rounds."""
    excluded = set(program.outputs)
    for kernel in program.kernels:
        if isinstance(kernel, ExternKernel):
            excluded.update((kernel.buffer, *kernel.inputs))
    declared_dtypes = {kernel.buffer: kernel.buffer.float16_dtype for kernel in program.kernels}
    program = _narrow_buffers(program, declared_dtypes, excluded)
    return _narrow_buffers(program, _find_rounded_dtypes(program), excluded)


def _narrow_buffers(program: Program, dtypes: Mapping[Buffer, DType | None], excluded: set[Buffer]) -> Program:
    replacements = {}
    for kernel in program.kernels:
        buffer = kernel.buffer
        dtype = dtypes.get(buffer)
        if dtype is not None and buffer.dtype == FLOAT32 and buffer not in excluded:
            replacements[buffer] = Buffer(dtype, buffer.size)
    if not replacements:
        return program
    kernels = [
        replace_buffers(kernel, replacements) if isinstance(kernel, Kernel) else kernel for kernel in program.kernels
    ]
    return dataclasses.replace(program, kernels=kernels)


def _find_rounded_dtypes(program: Program) -> dict[Buffer, DType | None]:
    """Maps each loaded buffer to the 16-bit dtype to which all its consumers round it, or to None."""
    dtypes: dict[Buffer, DType | None] = {}
    for kernel in program.kernels:
        if not isinstance(kernel, Kernel):
            continue
        for load, dtype in _iterate_load_uses(kernel):
            # Compared as strings, because NumPy treats None as float64.
            is_consistent = str(dtypes.get(load.buffer, dtype)) == str(dtype)
            dtypes[load.buffer] = dtype if is_consistent else None
    return dtypes


def _iterate_load_uses(kernel: Kernel) -> Iterator[tuple[Load, DType | None]]:
    """Yields each use of a load, with the 16-bit dtype to which that use rounds it."""
    attention_dtype = get_attention(kernel).operands[1].dtype if is_low_precision_attention(kernel) else None
    if isinstance(kernel.value, Load):
        yield kernel.value, None
    for consumer in kernel.value.walk():
        dtype = None
        if is_cast_to_float16(consumer):
            dtype = consumer.dtype
        elif isinstance(consumer, Dot):
            dtype = attention_dtype
        for operand in consumer.operands:
            if isinstance(operand, Load):
                yield operand, dtype
