"""Formats the loop IR's dtypes, literals and elementwise operations as C expressions over named operands."""

from __future__ import annotations

from typing import Any

import numpy as np

from tenonrt.dims import Dim
from tenonrt.plugin import DType
from tenonrt_cuda.ir.values import BOOL, FLOAT32
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.ops import UNARY_FLOAT_OPS, ElementwiseOp

_INTEGER_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_ARITHMETIC_OPERATORS = {ElementwiseOp.ADD: "+", ElementwiseOp.SUBTRACT: "-", ElementwiseOp.MULTIPLY: "*"}
_BINARY_OPERATORS = {
    ElementwiseOp.LESS: "<",
    ElementwiseOp.LESS_EQUAL: "<=",
    ElementwiseOp.EQUAL: "==",
    ElementwiseOp.DIVIDE: "/",
    ElementwiseOp.BITWISE_AND: "&",
    ElementwiseOp.BITWISE_OR: "|",
    ElementwiseOp.BITWISE_XOR: "^",
}

_LIBM_FUNCTIONS = {op: op.value.replace("arc", "a") for op in UNARY_FLOAT_OPS} | {
    ElementwiseOp.ABS: "fabs",
    ElementwiseOp.POWER: "pow",
    ElementwiseOp.FMOD: "fmod",
}


def get_c_type(dtype: DType) -> str:
    """A 16-bit float is represented by its bit pattern."""
    if dtype in FLOAT16_DTYPES:
        return "unsigned short"
    if dtype.kind in "iu":
        return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGER_TYPES[dtype.itemsize]}"
    return {1: "bool", 4: "float", 8: "double"}[dtype.itemsize]


def format_vector_type(element_type: str, lane_count: Dim) -> str:
    return f"Vector<{element_type}, {lane_count}>"


def _get_float_suffix(dtype: DType) -> str:
    """Returns the suffix of literals and libm functions of `dtype`."""
    return "f" if dtype == FLOAT32 else ""


def format_literal(value: Any, dtype: DType) -> str:
    if dtype.kind == "f" and dtype not in FLOAT16_DTYPES and np.isfinite(value):
        return f"({float(value).hex()}{_get_float_suffix(dtype)})"
    bits_dtype = np.dtype(f"u{dtype.itemsize}")
    bits = f"({get_c_type(bits_dtype)}){np.array(value, dtype).view(bits_dtype):#x}ULL"
    return f"bitcast<{get_c_type(dtype)}>({bits})" if dtype.kind == "f" else f"(({get_c_type(dtype)}){bits})"


def format_cast(x: str, source: DType, target: DType) -> str:
    """Has the semantics of `Namespace.cast`. A 16-bit float is cast only to or from float32."""
    if source == target:
        return x
    if source in FLOAT16_DTYPES:
        return f"from_float16({x})" if source == np.float16 else f"bitcast<float>((unsigned){x} << 16)"
    if target == np.float16:
        return f"to_float16({x})"
    if target in FLOAT16_DTYPES:  # bfloat16: a NaN stays quiet, and other values round to nearest even.
        bits = f"bitcast<unsigned>({x})"
        return f"({x} != {x} ? {bits} >> 16 | 0x40 : ({bits} + 0x7fff + ({bits} >> 16 & 1)) >> 16)"
    if source.kind == "f" and target.kind in "iu":
        return _format_saturating_cast(x, source, target)
    return f"({get_c_type(target)}){x}"


def _format_saturating_cast(x: str, source: DType, target: DType) -> str:
    """Casts a float to an integer. NaN becomes 0."""
    low = format_literal(np.iinfo(target).min, target)
    high = format_literal(np.iinfo(target).max, target)
    float_type = get_c_type(source)
    clamped = f"{x} <= ({float_type}){low} ? {low} : {x} >= ({float_type}){high} ? {high} : ({get_c_type(target)}){x}"
    return f"({x} != {x} ? 0 : {clamped})"


def format_function(op: ElementwiseOp, dtype: DType, *operands: str) -> str:
    """`dtype` is that of the last operand. The caller must have checked an integer divisor."""
    a = operands[0]
    b = operands[-1]
    if op is ElementwiseOp.WHERE:
        return "{} ? {} : {}".format(*operands)
    if op in _BINARY_OPERATORS:
        return f"{a} {_BINARY_OPERATORS[op]} {b}"
    if op in (ElementwiseOp.MAXIMUM, ElementwiseOp.MINIMUM):
        prefers_b = f"{b} {'>' if op is ElementwiseOp.MAXIMUM else '<'} {a}"
        return f"{prefers_b} || {b} != {b} ? {b} : {a}" if dtype.kind == "f" else f"{prefers_b} ? {b} : {a}"
    if dtype.kind != "f":
        return _format_integer_function(op, dtype, *operands)
    if op in _LIBM_FUNCTIONS:
        return f"{_LIBM_FUNCTIONS[op]}{_get_float_suffix(dtype)}({', '.join(operands)})"
    return f"-{a}" if op is ElementwiseOp.NEGATIVE else f"{a} {_ARITHMETIC_OPERATORS[op]} {b}"


def format_fma(dtype: DType, a: str, b: str, c: str) -> str:
    """`a * b + c`."""
    if dtype.kind == "f":
        return f"fma{_get_float_suffix(dtype)}({a}, {b}, {c})"
    unsigned_cast = _format_unsigned_cast(dtype)
    return f"{unsigned_cast}{a} * {unsigned_cast}{b} + {unsigned_cast}{c}"


def _format_unsigned_cast(dtype: DType) -> str:
    return f"({get_c_type(np.dtype(f'u{max(dtype.itemsize, 4)}'))})"


def _format_integer_function(op: ElementwiseOp, dtype: DType, a: str, b: str = "") -> str:
    """Signed overflow is undefined in C, so any operation that may wrap around uses unsigned arithmetic."""
    unsigned_cast = _format_unsigned_cast(dtype)
    width = 8 * dtype.itemsize
    if op in _ARITHMETIC_OPERATORS:
        return f"{unsigned_cast}{a} {_ARITHMETIC_OPERATORS[op]} {unsigned_cast}{b}"
    is_signed = dtype.kind == "i"
    in_range = f"(unsigned long long){b} < {width}"
    return {
        ElementwiseOp.NEGATIVE: f"0 - {unsigned_cast}{a}",
        ElementwiseOp.ABS: f"{a} < 0 ? 0 - {unsigned_cast}{a} : {unsigned_cast}{a}" if is_signed else a,
        ElementwiseOp.INVERT: f"!{a}" if dtype == BOOL else f"~{a}",
        ElementwiseOp.FMOD: f"{b} == -1 ? 0 : {a} % {b}" if is_signed else f"{a} % {b}",
        ElementwiseOp.LEFT_SHIFT: f"{in_range} ? {unsigned_cast}{a} << {b} : 0",
        ElementwiseOp.RIGHT_SHIFT: f"{in_range} ? {a} >> {b} : {a} >> {width - 1} >> 1",
    }[op]
