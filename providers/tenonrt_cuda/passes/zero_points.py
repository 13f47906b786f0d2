"""Factors the zero point out of int8 GEMMs, so that tensor cores can compute them."""

from __future__ import annotations

import dataclasses

from tenonrt_cuda.ir.kernel_list import replace_kernels
from tenonrt_cuda.ir.values import apply_op, compute_dense_offset, load_element
from tenonrt_loops import Program
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Kernel, Literal, Reduction
from tenonrt_loops.ir.loop_transforms import replace_value
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp


def remove_zero_points(program: Program) -> Program:
    """Applies the exact identity `dot(a - zero_point, w) = dot(a, w) - zero_point * sum(w)`.

    The column sums read only weights, so constant folding removes their kernel.
    """
    replacements = {}
    for kernel in program.kernels:
        if not isinstance(kernel, Kernel):
            continue
        dot = next((reduction for reduction in kernel.find_reductions() if len(reduction.operands) == 3), None)
        if dot is not None:
            replacements[kernel] = _subtract_column_sums(kernel, dot)
    return dataclasses.replace(program, kernels=replace_kernels(program.kernels, replacements))


def _subtract_column_sums(kernel: Kernel, dot: Reduction) -> list[Kernel]:
    left, weights, zero_point = dot.operands
    plain_dot = dataclasses.replace(dot, operands=(left, weights))
    if isinstance(zero_point, Literal) and zero_point.value == 0:
        return [replace_value(kernel, dot, plain_dot)]
    columns = tuple(loop for loop in kernel.loops if loop in weights.free_indices)
    offset = compute_dense_offset(columns)
    column_sums = Buffer(dot.dtype, get_trip_count(columns))
    widened_weights = Apply(dot.dtype, (weights,), op=ElementwiseOp.CAST)
    column_sum = Reduction(dot.dtype, (widened_weights,), op=ReductionOp.SUM, loops=dot.loops)
    sum_kernel = Kernel(columns, column_sums, offset, column_sum, kernel.source_nodes, kernel.enclosing_loop)
    correction = apply_op(ElementwiseOp.MULTIPLY, zero_point, load_element(column_sums, offset))
    return [sum_kernel, replace_value(kernel, dot, apply_op(ElementwiseOp.SUBTRACT, plain_dot, correction))]
