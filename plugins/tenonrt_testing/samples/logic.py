"""Comparisons, boolean and bitwise operators, and selection."""

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.samples.arithmetic import make_binary_samples, make_unary_samples

COMPARISONS = ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
BINARY = [*COMPARISONS, "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"]
DIRECTIONS = ["LEFT", "RIGHT"]

SAMPLES = [
    *(sample for op in BINARY for sample in make_binary_samples(op)),
    *(Sample(op, extremes(12, 1), extremes(12)) for op in BINARY),
    *(sample for op in ["Not", "BitwiseNot", "IsNaN", "IsInf"] for sample in make_unary_samples(op)),
    *(Sample("IsInf", extremes(12), detect_negative=a, detect_positive=b) for a, b in [(0, 0), (0, 1), (1, 0)]),
    *(sample for direction in DIRECTIONS for sample in make_binary_samples("BitShift", low=0, direction=direction)),
    *(Sample("BitShift", extremes(12, 1), extremes(12), direction=direction).opsets(28) for direction in DIRECTIONS),
    *(
        Sample("BitShift", extremes(12, 1), [7, 8, 16, 31, 32, 63, 64], direction=direction).opsets(28)
        for direction in DIRECTIONS
    ),
    Sample("BitShift", [1], [1], direction="UP").refused("direction is 'UP'"),
    Sample("Where", tensor(2, 1, 5), tensor(3, 1), tensor(5)),
    Sample("Where", True, tensor(), tensor()),
    Sample("Where", tensor(0, 1), tensor(3), tensor()),
    Sample("Where", [[True], [False]], extremes(12), tensor(12)),
    Sample("Where", tensor(2), tensor(3), tensor(3)).refused("do not broadcast"),
]
