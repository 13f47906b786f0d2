"""Elementwise arithmetic."""

from functools import reduce
from typing import Any

import numpy as np

from tenonrt.plugin import (
    Array,
    Namespace,
    Operator,
    TensorType,
    Unknown,
    elements,
    like_broadcast,
    like_input,
    operator,
    require_choice,
)
from tenonrt_ops.dtypes import to_float


@operator("Add", since=7, shape=like_broadcast)
def add(xp: Namespace, a: Array, b: Array) -> Array:
    return a + b


@operator("Sub", since=7, shape=like_broadcast)
def sub(xp: Namespace, a: Array, b: Array) -> Array:
    return a - b


@operator("Mul", since=7, shape=like_broadcast)
def mul(xp: Namespace, a: Array, b: Array) -> Array:
    return a * b


@operator("Div", since=7, shape=like_broadcast)
def div(xp: Namespace, a: Array, b: Array) -> Array:
    return xp.divide(a, b)


def infer_mod_shape(a: TensorType, b: TensorType, *, fmod: int) -> TensorType:
    require_choice("fmod", fmod, (0, 1))
    return like_broadcast(a, b)


@operator("Mod", since=10, shape=infer_mod_shape)
def mod(xp: Namespace, a: Array, b: Array, *, fmod: int) -> Array:
    if a.dtype == object:  # Symbolic dims, which are divided only where floored and truncated remainders agree.
        return a - xp.divide(a, b) * b
    remainder = xp.fmod(a, b)
    if fmod or a.dtype.kind == "u":
        return remainder
    with_sign_of_b = xp.where(b < 0, -xp.abs(remainder), xp.abs(remainder))
    signs_differ = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    return xp.where(signs_differ, remainder + b, with_sign_of_b)


@operator("Pow", since=7, shape=like_broadcast)
def pow_(xp: Namespace, base: Array, exponent: Array) -> Array:
    dtype: Any = base.dtype
    if exponent.dtype != dtype and not _is_small_integer(exponent):
        dtype = np.float64 if "f" in (dtype.kind, exponent.dtype.kind) else np.int64
    return xp.power(xp.cast(base, dtype), xp.cast(exponent, dtype))


def _is_small_integer(x: Array) -> bool:
    """Returns whether `x` is a constant scalar that every dtype of Pow's base represents exactly."""
    try:
        return all(size == 1 for size in x.shape) and elements(x)[0] in range(-128, 128)
    except Unknown:
        return False


@operator("Sum", since=6, shape=like_broadcast)
def sum_(xp: Namespace, *operands: Array) -> Array:
    return sum(operands[1:], operands[0])


@operator("Mean", since=6, shape=like_broadcast)
def mean(xp: Namespace, *operands: Array) -> Array:
    return sum(operands[1:], operands[0]) / len(operands)


@operator("Max", since=6, shape=like_broadcast)
def max_(xp: Namespace, *operands: Array) -> Array:
    return reduce(xp.maximum, operands)


@operator("Min", since=6, shape=like_broadcast)
def min_(xp: Namespace, *operands: Array) -> Array:
    return reduce(xp.minimum, operands)


@operator("Neg", since=6, shape=like_input)
def neg(xp: Namespace, x: Array) -> Array:
    return -x


@operator("Abs", since=6, shape=like_input)
def abs_(xp: Namespace, x: Array) -> Array:
    return xp.abs(x)


@operator("Sign", since=9, shape=like_input)
def sign(xp: Namespace, x: Array) -> Array:
    capped = xp.where(x > 0, 1, x)
    return capped if x.dtype.kind == "u" else xp.where(x < 0, -1, capped)


@operator("Reciprocal", since=6, shape=like_input)
def reciprocal(xp: Namespace, x: Array) -> Array:
    return 1 / x


def define_unary_operator(op_type: str, function: str, since: int) -> Operator:
    return operator(op_type, since=since, shape=like_input)(lambda xp, x: xp.map(function, to_float(xp, x)))


floor = define_unary_operator("Floor", "floor", since=6)
ceil = define_unary_operator("Ceil", "ceil", since=6)
round_ = define_unary_operator("Round", "rint", since=11)
sqrt = define_unary_operator("Sqrt", "sqrt", since=6)
exp = define_unary_operator("Exp", "exp", since=6)
expm1 = define_unary_operator("Expm1", "expm1", since=29)
log = define_unary_operator("Log", "log", since=6)
log1p = define_unary_operator("Log1p", "log1p", since=29)
erf = define_unary_operator("Erf", "erf", since=9)
sin = define_unary_operator("Sin", "sin", since=7)
cos = define_unary_operator("Cos", "cos", since=7)
tan = define_unary_operator("Tan", "tan", since=7)
asin = define_unary_operator("Asin", "arcsin", since=7)
acos = define_unary_operator("Acos", "arccos", since=7)
atan = define_unary_operator("Atan", "arctan", since=7)
sinh = define_unary_operator("Sinh", "sinh", since=9)
cosh = define_unary_operator("Cosh", "cosh", since=9)
tanh = define_unary_operator("Tanh", "tanh", since=6)
asinh = define_unary_operator("Asinh", "arcsinh", since=9)
acosh = define_unary_operator("Acosh", "arccosh", since=9)
atanh = define_unary_operator("Atanh", "arctanh", since=9)
