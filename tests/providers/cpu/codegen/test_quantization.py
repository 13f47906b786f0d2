"""Quantization multiplies by a reciprocal, and must give the integers that a division gives."""

import numpy as np
import pytest

from tests.support.compiler import build_model, create_compiled_session

EXTREME_SCALES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-39, 1e-30, 2.0**-60, 2.0**60, 1e30, 3e38, -0.05]
SPECIAL_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 3e38, -3e38]
UNITS = [None, pytest.param("avx2", marks=pytest.mark.full), pytest.param("sse", marks=pytest.mark.full)]


def generate_values_near_ties(scales, zero_points, dtype):
    """For each scale, a row of the floats within two ulps of a tie, both inside and outside the range of `dtype`."""
    limits = np.iinfo(dtype)
    integers = np.random.default_rng(0).integers(limits.min - 3, limits.max + 3, (len(scales), 25))
    with np.errstate(all="ignore"):
        ties = ((integers - zero_points[:, None] + 0.5) * scales[:, None]).astype(np.float32)
    neighbors = [(ties.view(np.int32) + ulp_count).view(np.float32) for ulp_count in range(-2, 3)]
    return np.hstack([*neighbors, np.tile(np.float32(SPECIAL_VALUES), (len(scales), 1))])


def quantize_by_division(x, scales, zero_points):
    limits = np.iinfo(zero_points.dtype)
    with np.errstate(all="ignore"):
        unsaturated = np.rint(x / scales[:, None]) + zero_points[:, None]
        return np.nan_to_num(unsaturated.clip(limits.min, limits.max)).astype(zero_points.dtype)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_fed_scale_gives_exact_integers(dtype, unit):
    rng = np.random.default_rng(1)
    scales = np.float32([*EXTREME_SCALES, *(1 - np.arange(64) * 2.0**-24), *2.0 ** rng.uniform(-80, 80, 2000)])
    zero_points = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, len(scales), dtype, endpoint=True)
    x = generate_values_near_ties(scales, zero_points, dtype)
    signature = f"(float[m] x, float scale, {dtype} zero_point) => ({dtype}[m] y)"
    session = create_compiled_session(
        build_model(f"{signature} {{ y = QuantizeLinear(x, scale, zero_point) }}", 21), unit
    )
    actual = [
        session.run(None, {"x": row, "scale": np.array(scale), "zero_point": np.array(zero_point)})[0]
        for row, scale, zero_point in zip(x, scales, zero_points)
    ]
    np.testing.assert_array_equal(actual, quantize_by_division(x, scales, zero_points))


@pytest.mark.parametrize(("scale", "zero_point"), [(0.05, np.uint8(121)), (-0.3, np.int8(-7)), (1e-38, np.int8(0))])
def test_constant_scale_gives_exact_integers(scale, zero_point):
    scales = np.full(40, scale, np.float32)
    zero_points = np.full(40, zero_point)
    x = generate_values_near_ties(scales, zero_points, zero_point.dtype)
    text = f"(float[n, m] x) => ({zero_point.dtype}[n, m] y) {{ y = QuantizeLinear(x, scale, zero_point) }}"
    source = build_model(text, scale=np.array(scales[0]), zero_point=np.array(zero_point))
    (actual,) = create_compiled_session(source).run(None, {"x": x})
    np.testing.assert_array_equal(actual, quantize_by_division(x, scales, zero_points))
