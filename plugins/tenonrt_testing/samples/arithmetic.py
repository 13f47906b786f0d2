"""Elementwise arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

FLOATS = ["float32", "float64", "float16", "bfloat16"]
VARIADIC = ["Sum", "Mean", "Max", "Min"]
UNARY = (
    "Neg Abs Sign Reciprocal Floor Ceil Round Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh "
    "Asinh Acosh Atanh".split()
)
erf = np.vectorize(math.erf, otypes=[float])
INTEGER_POWER_REASON = "Pow: f(x) = x^exponent, and these are whole numbers that fit the dtype"


def make_unary_samples(op: str, **attributes: object) -> list[Sample]:
    return [Sample(op, x, **attributes) for x in (tensor(3, 37), tensor(), tensor(2, 0), extremes(12))]


def make_formula_samples(op: str, formula: Callable[[Any], Any], because: str, **attributes: object) -> list[Sample]:
    """`unary_samples` for an operator whose float64 the oracles compute in float32, or not at all."""
    samples = make_unary_samples(op, **attributes)
    by_formula = [sample.over("float64").gives(formula, because=because) for sample in samples]
    return by_formula + [sample.over("float32", "float16", "bfloat16") for sample in samples]


def make_binary_samples(op: str, low: float = -3, **attributes: object) -> list[Sample]:
    return [
        Sample(op, tensor(2, 1, 19), tensor(3, 1, low=low), **attributes).opsets(8),
        Sample(op, tensor(), tensor(low=low), **attributes),
        Sample(op, tensor(0, 3), tensor(1, 3, low=low), **attributes).opsets(8),
        Sample(op, tensor(2, 3), tensor(2, low=low), **attributes).refused("do not broadcast"),
    ]


SAMPLES = [
    *(sample for op in UNARY for sample in make_unary_samples(op)),
    *(sample for op in ["Add", "Sub", "Mul", *VARIADIC] for sample in make_binary_samples(op)),
    *(Sample(op, extremes(12, 1), extremes(12)).opsets(8) for op in ["Add", "Sub", "Mul", "Sum", "Max", "Min"]),
    *(Sample(op, tensor(5)) for op in VARIADIC),
    *(Sample(op, tensor(4, 5), tensor(5), tensor(4, 1)).opsets(8) for op in VARIADIC),
    *make_formula_samples("Erf", erf, "the error function"),
    Sample("Erf", [-9, -1, 0, 9]).over("int32", "int8").gives([-1, 0, 0, 1], because="the error function, truncated"),
    Sample("Round", [0.5, 1.5, 2.5, -0.5, -3.5, 8388609]),
    *(Sample(op, [1e-8, -1e-20, 1e-3]).over("float32", "float64").within(1e-6) for op in ["Expm1", "Log1p"]),
    *(Sample(op, [1e-8, -1e-20, 1e-3]).over("float32").within(1e-6) for op in ["Sinh", "Asinh", "Atanh", "Atan"]),
    *(Sample(op, [1e4, -98765.4, 3e9]) for op in ["Sin", "Cos"]),
    *make_binary_samples("Div", low=1),
    Sample("Div", [-11, 11, -11, 0], [3, -3, -3, -1]),
    Sample("Div", extremes(12, 1), [1, 2, 7]),
    Sample("Div", extremes(12, 1), extremes(12)).over(*FLOATS),
    Sample("Div", [1, 2], [1, 0]).over("int32", "uint8", "int64").refused("2 / 0 has no result"),
    Sample("Div", np.array([-(2**31)], np.int32), [-1]).refused("has no result"),
    *make_binary_samples("Mod", low=1, fmod=1),
    *(Sample("Mod", [[-7], [7], [0], [6]], [3, -3, -1], fmod=fmod) for fmod in (0, 1)),
    Sample("Mod", extremes(12, 1), [1, 2, 7]).opsets(28),
    *(Sample("Mod", extremes(12, 1), extremes(12), fmod=fmod).over(*FLOATS).opsets(28) for fmod in (0, 1)),
    Sample("Mod", np.array([-(2**63), 2**63 - 1], np.int64), [-1, 2**62 + 1]).gives(
        [0, 2**62 - 2], because="A - floor(A / B) * B"
    ),
    Sample("Mod", [1, 2], [1, 0]).over("int32", "uint8").refused("has no result"),
    Sample("Mod", [1], [1], fmod=2).refused("fmod is 2"),
    Sample("Pow", tensor(2, 1, 19, low=1), tensor(3, 1, low=0)),
    *(Sample("Pow", tensor(*shape), tensor(low=0)).over(*FLOATS) for shape in [(19,), (), (0, 2)]),
    *(Sample("Pow", tensor(19, low=1), exponent) for exponent in (0, 2, 3, 0.5, -1)),
    Sample("Pow", extremes(12, 1), extremes(12)).over("float32"),
    Sample("Pow", [1, -1, -1, 2], np.array([-5, -5, -(2**63), -1], np.int64)),
    Sample("Pow", [-1, -1], np.array([2**24 + 1, 2**32], np.int64)).gives([-1, 1], because=INTEGER_POWER_REASON),
    Sample("Pow", np.array([3, -7], np.int64), np.array([39, 21], np.uint8)).gives(
        [3**39, -(7**21)], because=INTEGER_POWER_REASON
    ),
    Sample("Pow", np.array([1.0000001], np.float32), np.array([1e8 + math.pi], np.float64)),
]
