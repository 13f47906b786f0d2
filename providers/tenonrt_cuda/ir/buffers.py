"""Use counts of a program's buffers, and the substitution of one buffer for another."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping

from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList
from tenonrt_cuda.ir.values import compute_dense_offset, convert_value, is_cast_to_float16, strip_widening_cast
from tenonrt_loops import Program
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Dot, ExternKernel, Kernel, Load, SoftmaxDot, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values


def count_producers(kernels: KernelList) -> Counter[Buffer]:
    """Counts the kernels that write each buffer."""
    return Counter(kernel.buffer for kernel in kernels)


def count_consumers(kernels: KernelList) -> Counter[Buffer]:
    """Counts the kernels that read each buffer."""
    return Counter(buffer for kernel in kernels for buffer in set(kernel.get_read_buffers()))


def find_single_use_buffers(program: Program) -> set[Buffer]:
    """Returns the temporaries that exactly one kernel writes and exactly one load reads."""
    producer_counts = count_producers(program.kernels)
    load_counts = Counter(buffer for kernel in program.kernels for buffer in kernel.get_read_buffers())
    single_use = {buffer for buffer, count in producer_counts.items() if count == 1 and load_counts[buffer] == 1}
    return single_use.difference(program.outputs)


def find_overwritten_buffers(program: Program) -> set[Buffer]:
    """Returns the buffers that a sequential loop writes. Two loads of one of their elements may differ."""
    return {kernel.buffer for kernel in program.kernels if kernel.enclosing_loop}


def is_dense(kernel: Kernel) -> bool:
    """Whether `kernel` fills its whole buffer, in the order of its loops."""
    return kernel.offset == compute_dense_offset(kernel.loops) and get_trip_count(kernel.loops) == kernel.buffer.size


def replace_buffers(kernel: Kernel, replacements: Mapping[Buffer, Buffer]) -> Kernel:
    """Substitutes buffers in the loads and the store of `kernel`. A 16-bit buffer may replace a float32 one."""

    def rewrite_value(value: Value) -> Value:
        if isinstance(value, Load) and value.buffer in replacements:
            buffer = replacements[value.buffer]
            return convert_value(dataclasses.replace(value, dtype=buffer.dtype, buffer=buffer), value.dtype)
        if isinstance(value, Dot):
            left, right = value.operands
            return dataclasses.replace(value, operands=(strip_widening_cast(left), strip_widening_cast(right)))
        if isinstance(value, SoftmaxDot):
            scores, values = value.operands
            return dataclasses.replace(value, operands=(scores, strip_widening_cast(values)))
        if is_cast_to_float16(value):
            return convert_value(value.operands[0], value.dtype)
        return value

    target = replacements.get(kernel.buffer, kernel.buffer)
    stored_value = convert_value(rewrite_values(kernel.value, rewrite_value), target.dtype)
    return dataclasses.replace(kernel, buffer=target, value=stored_value)


def replace_inputs(kernel: AnyKernel, replacements: Mapping[Buffer, Buffer]) -> AnyKernel:
    """Substitutes the buffers that `kernel` reads."""
    if replacements.keys().isdisjoint(kernel.get_read_buffers()):
        return kernel
    if isinstance(kernel, ExternKernel):
        return dataclasses.replace(kernel, inputs=tuple(replacements.get(buffer, buffer) for buffer in kernel.inputs))
    return replace_buffers(kernel, replacements)
