"""Matches the tanh form of GELU by expanding it as a polynomial, so that any order of its factors matches."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import product

from tenonrt_cuda.ir.values import is_cast_to_float16
from tenonrt_loops.ir.loop_ir import Apply, Literal, Value
from tenonrt_loops.ir.ops import ElementwiseOp

type _Polynomial = dict[tuple[int, int], float]
"""Maps the exponents of `x` and of the tanh to their coefficient."""

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_ARGUMENT: _Polynomial = {(1, 0): _TANH_SCALE, (3, 0): _TANH_SCALE * 0.044715}
_GELU: _Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_COEFFICIENT_TOLERANCE = 1e-6
_MAX_DEPTH = 8
"""It bounds the work for a shared subexpression, which is expanded once for each use."""


def match_tanh_gelu(root: Value) -> Value | None:
    """Returns `x` if `root` is the tanh form of `gelu(x)`, with an optional final cast to 16 bits."""
    if is_cast_to_float16(root):
        root = root.operands[0]
    tanhs = [value for value in root.walk() if isinstance(value, Apply) and value.op is ElementwiseOp.TANH]
    if len(tanhs) != 1:
        return None
    (tanh,) = tanhs
    (argument,) = tanh.operands
    for x in argument.walk():
        variables = {x: (1, 0), tanh: (0, 1)}
        if _is_close(_expand_value(argument, variables), _TANH_ARGUMENT):
            return x if _is_close(_expand_value(root, variables), _GELU) else None
    return None


def _expand_value(value: Value, variables: dict[Value, tuple[int, int]], depth: int = 0) -> _Polynomial | None:
    if value in variables:
        return {variables[value]: 1}
    if isinstance(value, Literal):
        return {(0, 0): float(value.value)}
    if not isinstance(value, Apply) or value.op not in (ElementwiseOp.ADD, ElementwiseOp.MULTIPLY):
        return None
    if depth == _MAX_DEPTH:
        return None
    left, right = (_expand_value(operand, variables, depth + 1) for operand in value.operands)
    if left is None or right is None:
        return None
    result: _Polynomial = defaultdict(float)
    if value.op is ElementwiseOp.ADD:
        for exponents, coefficient in (*left.items(), *right.items()):
            result[exponents] += coefficient
    else:
        for a, b in product(left, right):
            result[a[0] + b[0], a[1] + b[1]] += left[a] * right[b]
    return result


def _is_close(actual: _Polynomial | None, expected: _Polynomial) -> bool:
    if actual is None or actual.keys() != expected.keys():
        return False
    return all(math.isclose(actual[key], expected[key], rel_tol=_COEFFICIENT_TOLERANCE) for key in expected)
