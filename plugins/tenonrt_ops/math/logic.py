"""Comparisons, boolean and bitwise operators, and selection."""

import math
from dataclasses import replace

from tenonrt.plugin import (
    Array,
    Namespace,
    TensorType,
    broadcast_shapes,
    like_broadcast,
    like_input,
    operator,
    require_choice,
)


def infer_comparison_shape(*operands: TensorType) -> TensorType:
    return TensorType(bool, broadcast_shapes(*(x.shape for x in operands)))


@operator("Equal", since=7, shape=infer_comparison_shape)
def equal(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.equal(a, b)


@operator("Less", since=7, shape=infer_comparison_shape)
def less(xp: Namespace, a: Array, b: Array) -> Array:
    return a < b


@operator("LessOrEqual", since=12, shape=infer_comparison_shape)
def less_or_equal(xp: Namespace, a: Array, b: Array) -> Array:
    return a <= b


@operator("Greater", since=7, shape=infer_comparison_shape)
def greater(xp: Namespace, a: Array, b: Array) -> Array:
    return a > b


@operator("GreaterOrEqual", since=12, shape=infer_comparison_shape)
def greater_or_equal(xp: Namespace, a: Array, b: Array) -> Array:
    return a >= b


@operator("IsNaN", since=9, shape=infer_comparison_shape)
def is_nan(xp: Namespace, x: Array) -> Array:
    return ~xp.equal(x, x)


@operator("IsInf", since=10, shape=infer_comparison_shape)
def is_inf(xp: Namespace, x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return (xp.equal(x, -math.inf) & bool(detect_negative)) | (xp.equal(x, math.inf) & bool(detect_positive))


@operator("And", since=7, shape=like_broadcast)
def and_(xp: Namespace, a: Array, b: Array) -> Array:
    return a & b


@operator("Or", since=7, shape=like_broadcast)
def or_(xp: Namespace, a: Array, b: Array) -> Array:
    return a | b


@operator("Xor", since=7, shape=like_broadcast)
def xor(xp: Namespace, a: Array, b: Array) -> Array:
    return a ^ b


@operator("Not", shape=like_input)
def not_(xp: Namespace, x: Array) -> Array:
    return ~x


bitwise_and = replace(and_, op_type="BitwiseAnd", since=18)
bitwise_or = replace(or_, op_type="BitwiseOr", since=18)
bitwise_xor = replace(xor, op_type="BitwiseXor", since=18)
bitwise_not = replace(not_, op_type="BitwiseNot", since=18)


def infer_bit_shift_shape(x: TensorType, shift: TensorType, *, direction: str) -> TensorType:
    require_choice("direction", direction, ("LEFT", "RIGHT"))
    return like_broadcast(x, shift)


@operator("BitShift", since=11, shape=infer_bit_shift_shape)
def bit_shift(xp: Namespace, x: Array, shift: Array, *, direction: str) -> Array:
    return x << shift if direction == "LEFT" else x >> shift


def infer_where_shape(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    return TensorType(a.dtype, broadcast_shapes(condition.shape, a.shape, b.shape))


@operator("Where", since=9, shape=infer_where_shape, arithmetic=False)
def where(xp: Namespace, condition: Array, a: Array, b: Array) -> Array:
    return xp.where(condition, a, b)
