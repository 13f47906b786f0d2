"""Replaces the division of each element of a softmax by one reciprocal for each row."""

from __future__ import annotations

import dataclasses

from tenonrt_cpu.codegen.store_forwarding import is_equivalent
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Literal, Reduction, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp


def replace_softmax_divisions(kernel: Kernel) -> Kernel:
    """The denominator is between 1 and the row's length, so its reciprocal neither overflows nor underflows."""
    if not any(map(_is_softmax_denominator, kernel.find_reductions())):
        return kernel
    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, _rewrite_division))


def _rewrite_division(value: Value) -> Value:
    match value:
        case Apply(op=ElementwiseOp.DIVIDE, operands=(numerator, denominator)) if _is_softmax_denominator(denominator):
            one = Literal(value.dtype, value=value.dtype.type(1))
            reciprocal = Apply(value.dtype, (one, denominator), op=ElementwiseOp.DIVIDE)
            return Apply(value.dtype, (numerator, reciprocal), op=ElementwiseOp.MULTIPLY)
    return value


def _is_softmax_denominator(value: Value) -> bool:
    """Whether it is `sum(exp(x - max(x)))`, with both reductions over the same elements."""
    match value:
        case Reduction(op=ReductionOp.SUM, loops=(loop,), operands=(Apply(op=ElementwiseOp.EXP) as term,)):
            match term.operands[0]:
                case Apply(op=ElementwiseOp.SUBTRACT, operands=(x, Reduction(op=ReductionOp.MAX) as row_max)):
                    has_same_extent = [other.extent for other in row_max.loops] == [loop.extent]
                    return has_same_extent and is_equivalent(x, row_max.operands[0], loop, row_max.loops[0])
    return False
