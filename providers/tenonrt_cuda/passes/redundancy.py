"""Eliminates redundant kernels: plain copies, and squares that only a sum reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tenonrt_cuda.ir.buffers import count_producers, find_overwritten_buffers, find_single_use_buffers, replace_inputs
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList, merge_source_nodes, replace_kernels
from tenonrt_cuda.ir.values import apply_op, is_direct_load
from tenonrt_loops import Program
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Dot, Kernel, Load, SoftmaxDot
from tenonrt_loops.ir.loop_transforms import replace_value
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp


def eliminate_copies(program: Program) -> Program:
    """Redirects the consumers of a temporary that is a plain copy to its source buffer."""
    producer_counts = count_producers(program.kernels)
    replacements: dict[Buffer, Buffer] = {}
    kernels: KernelList = []
    for original in program.kernels:
        kernel = replace_inputs(original, replacements)
        source = _find_copy_source(kernel)
        if source and producer_counts[kernel.buffer] == 1 and kernel.buffer not in program.outputs:
            replacements[kernel.buffer] = source
        else:
            kernels.append(kernel)
    return dataclasses.replace(program, kernels=kernels)


def _find_copy_source(kernel: AnyKernel) -> Buffer | None:
    if not isinstance(kernel, Kernel) or kernel.enclosing_loop is not None:
        return None
    load = kernel.value
    if not is_direct_load(load) or load.offset != kernel.offset:
        return None
    return load.buffer if get_trip_count(kernel.loops) == kernel.buffer.size == load.buffer.size else None


def inline_squares(program: Program) -> Program:
    """Inlines an elementwise square into the one sum that reads it, as in a normalization after a GEMM."""
    single_use = find_single_use_buffers(program)
    overwritten = find_overwritten_buffers(program)
    kernels = [kernel for kernel in program.kernels if isinstance(kernel, Kernel) and kernel.enclosing_loop is None]
    squares = {
        kernel.buffer: kernel
        for kernel in kernels
        if kernel.buffer in single_use and _is_square(kernel) and overwritten.isdisjoint(kernel.get_read_buffers())
    }
    replacements: dict[Kernel, KernelList] = {}
    for kernel in kernels:
        load = next((load for load in _iterate_summed_loads(kernel) if load.buffer in squares), None)
        if load is None:
            continue
        square = squares[load.buffer]
        element = dataclasses.replace(load, buffer=square.get_read_buffers()[0])
        inlined = replace_value(kernel, load, apply_op(ElementwiseOp.MULTIPLY, element, element))
        inlined.source_nodes = merge_source_nodes([square, kernel])
        replacements[square] = []
        replacements[kernel] = [inlined]
    return dataclasses.replace(program, kernels=replace_kernels(program.kernels, replacements))


def _iterate_summed_loads(kernel: Kernel) -> Iterator[Load]:
    for reduction in kernel.find_reductions():
        is_plain_sum = reduction.op is ReductionOp.SUM and not isinstance(reduction, Dot | SoftmaxDot)
        if is_plain_sum and isinstance(reduction.operands[0], Load):
            yield reduction.operands[0]


def _is_square(kernel: Kernel) -> bool:
    match kernel.value:
        case Apply(op=ElementwiseOp.MULTIPLY, operands=(left, right)) if is_direct_load(left):
            return left is right and left.offset == kernel.offset
    return False
