import math

import numpy as np
import pytest

from tenonrt_tools.value_comparison import compare_values, compute_relative_error


@pytest.mark.parametrize(
    ("actual", "expected", "error", "detail"),
    [
        ([math.nan, -math.inf, 4.0], [math.nan, -math.inf, 2.0], 1, "at [2] got 4.0, expected 2.0"),
        ([5.0, math.nan], [1.0, 2.0], math.inf, "at [1] got nan, expected 2.0"),
        ([1.0], [math.inf], math.inf, "at [0] got 1.0, expected inf"),
        ([1.0], [0.0], math.inf, "at [0] got 1.0, expected 0.0"),
        ([1, 2], [1, 3], math.inf, "at [1] got 2, expected 3"),
        ([1, 2], [[1, 2]], math.inf, "got int64[2], expected int64[1, 2]"),
    ],
)
def test_a_mismatch_is_measured_and_located(actual, expected, error, detail):
    actual = np.array(actual)
    expected = np.array(expected)
    assert compute_relative_error(actual, expected) == compute_relative_error([actual], [expected]) == error
    assert compute_relative_error(expected, expected.copy()) == 0
    assert compare_values("y", [actual], [expected], None)["detail"].endswith(f"in element 0, {detail}")


@pytest.mark.parametrize(
    ("dtype", "tolerance", "agrees"), [(np.int8, None, False), (np.int8, 0.02, True), (np.int64, 0.02, False)]
)
def test_an_explicit_tolerance_applies_to_8_bit_integers_only(dtype, tolerance, agrees):
    assert compare_values("y", np.array([101], dtype), np.array([100], dtype), tolerance)["agrees"] == agrees
