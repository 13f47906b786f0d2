"""The code for each elementwise operation of the loop IR, other than casts and runtime checks."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from tenonrt_cpu.codegen.transcendentals import call_libm, emit_power, emit_transcendental
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.ops import UNARY_FLOAT_OPS, ElementwiseOp

_LLVM_INTRINSIC_OPS = (ElementwiseOp.SQRT, ElementwiseOp.FLOOR, ElementwiseOp.CEIL, ElementwiseOp.RINT)


def _emit_maximum(a: Val, b: Val) -> Val:
    """It propagates a NaN in either operand."""
    return b.eq(b).select(a.max(b), b) if a.dtype.kind == "f" else a.max(b)


def _emit_minimum(a: Val, b: Val) -> Val:
    """It propagates a NaN in either operand."""
    return b.eq(b).select(a.min(b), b) if a.dtype.kind == "f" else a.min(b)


def _emit_abs(x: Val) -> Val:
    return x.call_intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x)


def _emit_fmod(a: Val, b: Val) -> Val:
    if a.dtype.kind == "f":
        return call_libm("fmod", a, b)
    if a.dtype.kind == "i":
        b = b.eq(-1).select(1, b)  # The processor traps on INT_MIN % -1.
    return a % b


def _emit_shift(shift: Callable[[Val, Val | int], Val], x: Val, count: Val) -> Val:
    """A `count` outside the bit width shifts every bit out, where LLVM's result would be poison."""
    bit_width = 8 * x.dtype.itemsize
    fully_shifted = shift(shift(x, bit_width - 1), 1)
    is_in_range = (count >= 0) & (count < bit_width)
    return is_in_range.select(shift(x, count & (bit_width - 1)), fully_shifted)


ELEMENTWISE_EMITTERS: dict[ElementwiseOp, Callable[..., Val]] = {
    ElementwiseOp.ADD: operator.add,
    ElementwiseOp.SUBTRACT: operator.sub,
    ElementwiseOp.MULTIPLY: operator.mul,
    ElementwiseOp.DIVIDE: operator.truediv,
    ElementwiseOp.NEGATIVE: operator.neg,
    ElementwiseOp.INVERT: operator.invert,
    ElementwiseOp.BITWISE_AND: operator.and_,
    ElementwiseOp.BITWISE_OR: operator.or_,
    ElementwiseOp.BITWISE_XOR: operator.xor,
    ElementwiseOp.LEFT_SHIFT: partial(_emit_shift, operator.lshift),
    ElementwiseOp.RIGHT_SHIFT: partial(_emit_shift, operator.rshift),
    ElementwiseOp.LESS: operator.lt,
    ElementwiseOp.LESS_EQUAL: operator.le,
    ElementwiseOp.EQUAL: Val.eq,
    ElementwiseOp.WHERE: Val.select,
    ElementwiseOp.MAXIMUM: _emit_maximum,
    ElementwiseOp.MINIMUM: _emit_minimum,
    ElementwiseOp.ABS: _emit_abs,
    ElementwiseOp.FMOD: _emit_fmod,
    ElementwiseOp.POWER: emit_power,
    **{op: partial(emit_transcendental, op) for op in UNARY_FLOAT_OPS},
    **{op: operator.methodcaller("call_intrinsic", op.value) for op in _LLVM_INTRINSIC_OPS},
}
