"""Compares an actual run-time value with the expected one."""

import math
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from tenonrt_tools.values import describe_type, is_float, to_builtin_dtype

TOLERANCE = 1e-4
_LOW_PRECISION_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}


class Comparison(TypedDict):
    name: str
    agrees: bool
    error: float | None
    """The relative error, or None if it is infinite."""
    limit: float
    detail: str
    """Describes the largest mismatch. It is empty if the values agree."""


def compare_values(name: str, actual: Any, expected: Any, tolerance: float | None) -> Comparison:
    """`tolerance` overrides the dtype's default, and also applies to 8-bit integers, which quantization rounds."""
    if tolerance is None:
        tolerance = _get_default_tolerance(expected)
    elif _is_8_bit_integer_tensor(expected) and describe_type(actual) == describe_type(expected):
        actual = actual.astype(np.float32)
        expected = expected.astype(np.float32)
    error = compute_relative_error(actual, expected)
    agrees = error <= tolerance
    detail = "" if agrees else _describe_largest_mismatch(actual, expected)
    if math.isfinite(error) and not agrees:
        detail = f"the relative error is {error:.1e}, over the limit of {tolerance:g}; {detail}"
    finite_error = error if math.isfinite(error) else None
    return Comparison(name=name, agrees=agrees, error=finite_error, limit=tolerance, detail=detail)


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns the relative L2 error. For a sequence, it is the maximum over the elements.

    It is infinite if the shapes or dtypes differ, if elements that are not floats differ, or if only one of the two
    values has a NaN or an infinity at some index.
    """
    if isinstance(expected, np.ndarray):
        if not isinstance(actual, np.ndarray) or actual.shape != expected.shape or actual.dtype != expected.dtype:
            return math.inf
        return _compute_tensor_error(actual, expected)
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return math.inf
        return compute_relative_error(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return math.inf
        return max(map(compute_relative_error, actual, expected), default=0.0)
    return 0.0 if actual is expected else math.inf


def _compute_tensor_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if np.array_equal(actual, expected):
        return 0.0
    if not is_float(expected.dtype):
        return math.inf
    wide_dtype = np.complex128 if expected.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        actual = actual.astype(wide_dtype)
        expected = expected.astype(wide_dtype)
        is_finite = np.isfinite(expected)
        if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
            return math.inf
        distance = np.linalg.norm(actual[is_finite] - expected[is_finite])
        if distance == 0:
            return 0.0
        error = float(distance / np.linalg.norm(expected[is_finite]))
    return math.inf if math.isnan(error) else error


def _get_default_tolerance(value: Any) -> float:
    """Returns the relative error that rounding to the dtype of `value` can cause."""
    if isinstance(value, list) and value:
        return _get_default_tolerance(value[0])
    if isinstance(value, np.ndarray):
        return _LOW_PRECISION_TOLERANCES.get(value.dtype.name, TOLERANCE)
    return TOLERANCE


def _is_8_bit_integer_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in (np.int8, np.uint8)


def _describe_largest_mismatch(actual: Any, expected: Any) -> str:
    if describe_type(actual) != describe_type(expected):
        return f"got {describe_type(actual)}, expected {describe_type(expected)}"
    if isinstance(expected, list):
        element_index = int(np.argmax(list(map(compute_relative_error, actual, expected))))
        mismatch = _describe_largest_mismatch(actual[element_index], expected[element_index])
        return f"in element {element_index}, {mismatch}"
    if isinstance(expected, dict):
        return f"got {actual!r:.200}, expected {expected!r:.200}"
    actual = to_builtin_dtype(actual)
    expected = to_builtin_dtype(expected)
    index = _find_largest_mismatch(actual, expected)
    return f"at {list(index)} got {_format_scalar(actual[index])}, expected {_format_scalar(expected[index])}"


def _find_largest_mismatch(actual: NDArray[Any], expected: NDArray[Any]) -> tuple[int, ...]:
    are_both_nan = (actual != actual) & (expected != expected)  # np.isnan rejects strings.
    is_mismatch = (actual != expected) & ~are_both_nan
    with np.errstate(all="ignore"):
        distance = np.where(is_mismatch, abs(actual - expected), 0) if is_float(actual.dtype) else is_mismatch
    return tuple(map(int, np.unravel_index(np.argmax(distance), actual.shape)))


def _format_scalar(scalar: Any) -> str:
    return repr(scalar) if isinstance(scalar, str) else str(scalar)
