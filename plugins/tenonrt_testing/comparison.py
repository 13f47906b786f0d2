"""Compares results of every kind: tensors, sequences, maps and optionals."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Tolerance(NamedTuple):
    relative: float
    absolute: float


EXACT = Tolerance(0, 0)
_FLOAT32_TOLERANCE = Tolerance(1e-5, 1e-5)
_FLOAT64_TOLERANCE = Tolerance(1e-9, 1e-9)
_TOLERANCES = {
    "float16": Tolerance(2e-3, 1e-3),
    "bfloat16": Tolerance(1.6e-2, 1e-3),
    "float32": _FLOAT32_TOLERANCE,
    "complex64": _FLOAT32_TOLERANCE,
    "float64": _FLOAT64_TOLERANCE,
    "complex128": _FLOAT64_TOLERANCE,
}


def assert_matches(
    actual: Any, expected: Any, tolerance: Tolerance | None = None, description: str = "the result"
) -> None:
    """Container types, dtypes and shapes must match. Only floats get `tolerance`, with a default for each dtype."""
    if isinstance(expected, np.ndarray | np.generic):
        _require(isinstance(actual, np.ndarray), f"{description} is a {type(actual).__name__}, not an array")
        _assert_same_tensor(actual, np.asarray(expected), tolerance, description)
    elif isinstance(expected, list | tuple):
        _require(isinstance(actual, list), f"{description} is a {type(actual).__name__}, not a list")
        _require(len(actual) == len(expected), f"{description} has {len(actual)} items, not {len(expected)}")
        for index, pair in enumerate(zip(actual, expected)):
            assert_matches(pair[0], pair[1], tolerance, f"{description}[{index}]")
    elif isinstance(expected, dict):
        _require(
            isinstance(actual, dict) and actual.keys() == expected.keys(), f"{description} is {actual}, not {expected}"
        )
        for key in expected:
            assert_matches(actual[key], expected[key], tolerance, f"{description}[{key!r}]")
    elif isinstance(expected, float):
        _assert_same_tensor(np.asarray(actual), np.asarray(expected), tolerance or _FLOAT32_TOLERANCE, description)
    else:
        _require(
            type(actual) is type(expected) and actual == expected, f"{description} is {actual!r}, not {expected!r}"
        )


def _assert_same_tensor(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: Tolerance | None, description: str
) -> None:
    if expected.dtype.kind in "UT":
        expected = expected.astype(object)
    _require(actual.dtype == expected.dtype, f"{description} has dtype {actual.dtype}, not {expected.dtype}")
    _require(actual.shape == expected.shape, f"{description} has shape {actual.shape}, not {expected.shape}")
    if "float" in actual.dtype.name or actual.dtype.kind == "c":
        wide_dtype = np.complex128 if actual.dtype.kind == "c" else np.float64
        relative, absolute = tolerance or _TOLERANCES.get(actual.dtype.name, EXACT)
        with np.errstate(all="ignore"):
            is_close = np.isclose(
                actual.astype(wide_dtype), expected.astype(wide_dtype), relative, absolute, equal_nan=True
            )
    else:
        is_close = actual == expected
    mismatches = [tuple(index) for index in np.argwhere(~np.asarray(is_close)).tolist()]
    examples = "; ".join(f"at {list(index)} {actual[index]!r} for {expected[index]!r}" for index in mismatches[:3])
    _require(not mismatches, f"{description} differs in {len(mismatches)} of {actual.size} elements: {examples}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
