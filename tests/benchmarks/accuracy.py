"""Measures a runtime's accuracy. `actual` and `oracle` are lists of runs, and each run is a list of outputs."""

import math
from dataclasses import dataclass

import numpy as np

from tenonrt_tools import value_comparison
from tenonrt_tools.value_comparison import TOLERANCE

QUANTIZED_ERROR_FACTOR = 1.25
"""How much further than the oracle a quantized model may be from the float model."""


def compute_relative_error(actual, expected):
    """Returns the relative L2 error. It is infinite for another shape or dtype, a NaN, or labels that differ."""
    has_nan = isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and np.isnan(expected).any()
    return math.inf if has_nan else value_comparison.compute_relative_error(actual, expected)


def compute_output_errors(actual, expected):
    """Returns each output's RMS error over the runs, which averages out the rounding noise of quantized models."""
    if list(map(len, actual)) != list(map(len, expected)):
        return [math.inf] * len(expected[0])
    errors = [
        list(map(compute_relative_error, actual_run, expected_run))
        for actual_run, expected_run in zip(actual, expected)
    ]
    return np.sqrt(np.mean(np.square(errors), axis=0)).tolist()


@dataclass(frozen=True)
class Accuracy:
    """The error and the limit of the output with the highest `error_ratio`."""

    error: float
    limit: float

    @property
    def error_ratio(self):
        return self.error / self.limit


def measure_float_accuracy(actual, oracle):
    errors = []
    for actual_run, oracle_run in zip(actual, oracle):
        errors += compute_output_errors([actual_run], [oracle_run])
    return Accuracy(max(errors), TOLERANCE)


def measure_quantized_accuracy(actual, oracle, unquantized):
    """Errors are relative to `unquantized`. An output that quantization does not affect has the float limit."""
    limits = [max(QUANTIZED_ERROR_FACTOR * error, TOLERANCE) for error in compute_output_errors(oracle, unquantized)]
    accuracies = map(Accuracy, compute_output_errors(actual, unquantized), limits)
    return max(accuracies, key=lambda accuracy: accuracy.error_ratio)
