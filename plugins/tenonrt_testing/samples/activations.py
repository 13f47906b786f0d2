"""Activation functions."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.samples.arithmetic import erf, make_formula_samples, make_unary_samples

UNARY_ACTIVATIONS = "Relu LeakyRelu ThresholdedRelu Elu Selu Celu Sigmoid HardSigmoid Swish Softplus Mish".split()
WITH_ALPHA = "LeakyRelu ThresholdedRelu Elu Selu Celu HardSigmoid Swish".split()
GATED = ["SwiGLU", "GeGLU"]
FLOAT32_ORACLE_REASON = "onnxruntime computes it in float32, but the formula holds for every dtype"


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + erf(x / np.sqrt(2)))


def gelu_tanh(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


SAMPLES = [
    *(sample for op in UNARY_ACTIVATIONS for sample in make_unary_samples(op)),
    *(Sample(op, tensor(37), alpha=alpha) for op in WITH_ALPHA for alpha in (2.5, -0.5)),
    *(Sample(op, [-200, -30, 30, 200, 1e4]) for op in ["Sigmoid", "Softplus", "Mish", "Swish", "Elu"]),
    Sample("Softplus", [-20, -50]).over("float32").within(1e-5).gives(np.exp, because="ln(exp(x) + 1) tends to exp(x)"),
    Sample("Selu", tensor(37), alpha=2.0, gamma=3.0),
    Sample("HardSigmoid", tensor(37), alpha=0.5, beta=0.25),
    *(
        Sample("Shrink", x).trusting("reference", because=FLOAT32_ORACLE_REASON)
        for x in (tensor(37), tensor(), tensor(0))
    ),
    Sample("Shrink", extremes(12)).over("float32", "float16", "int8", "uint16"),
    Sample("Shrink", tensor(37, low=-9, high=9), lambd=2.0, bias=1.5).trusting(
        "reference", because=FLOAT32_ORACLE_REASON
    ),
    Sample("Shrink", np.array([2**60 + 3, -(2**60) - 3, 1], np.int64), lambd=1.0, bias=2.0).gives(
        [2**60 + 1, -(2**60) - 1, 0], because="y = x - bias if x > lambd, and x + bias if x < -lambd"
    ),
    *make_formula_samples("Gelu", gelu, "0.5 * x * (1 + erf(x / sqrt(2)))"),
    *make_formula_samples("Gelu", gelu_tanh, "the formula for approximate='tanh'", approximate="tanh"),
    *make_formula_samples("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), "x * max(0, min(1, x / 6 + 0.5))"),
    *make_formula_samples("Softsign", lambda x: x / (1 + abs(x)), "x / (1 + |x|)"),
    Sample("Gelu", tensor(3), approximate="fast").refused("approximate is"),
    *(Sample("PRelu", tensor(2, 3, 5), tensor(*shape)) for shape in [(), (5,), (3, 1), (2, 3, 5)]),
    Sample("PRelu", tensor(0, 2), tensor(2)),
    Sample("PRelu", extremes(12), [2]),
    Sample("PRelu", tensor(3, 3), tensor(2, 3)).refused("do not broadcast"),
    *(Sample(op, tensor(*shape), tensor(*shape, low=-1)) for op in GATED for shape in [(3, 19), (), (0, 2)]),
    *(Sample(op, tensor(2, 3), tensor(1, 3)).refused("axis 0 of B") for op in GATED),
    Sample("SwiGLU", tensor(19), tensor(19), alpha=0.5),
    Sample("GeGLU", tensor(19), tensor(19), approximate="tanh"),
    Sample("GeGLU", tensor(3), tensor(3), approximate="").refused("approximate is"),
    *(Sample("Clip", tensor(37), *bounds) for bounds in [(), (1,), (None, 1), (0, 2), (2, 1)]),
    *(Sample("Clip", x, 0, 1) for x in (extremes(12), tensor(), tensor(0))),
    *(
        Sample("Clip", extremes(12), *bounds)
        .over("float32", "float64")
        .trusting("onnxruntime", because="the bounds default to numeric_limits::lowest() and max()")
        for bounds in [(1,), (None, 1)]
    ),
    Sample("Clip", tensor(37), min=-1.0, max=0.5),
    Sample("Clip", tensor(3), [0, 1]).refused("element count"),
]
