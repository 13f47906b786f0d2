"""The accuracy of the vectorized elementwise functions, casts and sums."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session

REFERENCE_FUNCTIONS = {"Exp": np.exp, "Erf": scipy.special.erf, "Tanh": np.tanh, "Expm1": np.expm1}
REFERENCE_FUNCTIONS |= {"Log": np.log, "Log1p": np.log1p, "Sin": np.sin, "Cos": np.cos, "Sigmoid": scipy.special.expit}
SATURATING_OPS = ["Exp", "Expm1", "Erf", "Tanh", "Sigmoid"]
REFERENCE_FUNCTIONS |= {"Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh}
REFERENCE_FUNCTIONS |= {"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan}
REFERENCE_FUNCTIONS |= {"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh}
INTEGER_TYPES = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
ONNX_FLOAT_NAMES = {"float32": "float", "float64": "double"}


def run_unary_op(op_type, x, unit=None):
    source = build_model(f"(float[n] x) => (float[n] y) {{ y = {op_type}(x) }}", opset=29)
    return create_compiled_session(source, unit).run(None, {"x": x})[0]


def list_extreme_values(dtype):
    if dtype == "bool":
        return np.array([True, False])
    if dtype in INTEGER_TYPES:
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min + 1, 0, 1, 2, 7, 100, limits.max - 1, limits.max], dtype)
    return np.array([np.nan, np.inf, -np.inf, 0, -0.9, 2.5, -129.5, 255.9, 3e9, -3e9, 2e19], dtype)


@pytest.mark.parametrize("op_type", REFERENCE_FUNCTIONS)
def test_the_stated_error_bound_holds(op_type):
    every_1009th_float = np.arange(0, 2**32, 1009).astype(np.uint32).view(np.float32)
    x = every_1009th_float[np.isfinite(every_1009th_float)]
    with np.errstate(all="ignore"):
        expected = REFERENCE_FUNCTIONS[op_type](x.astype(np.float64))
    expected[abs(expected) > np.finfo(np.float32).max] *= np.inf
    if op_type == "Sigmoid":  # Its formula overflows here, a little before its value would round to 0.
        expected[x < -np.log(np.finfo(np.float32).max)] = 0
    np.testing.assert_allclose(
        run_unary_op(op_type, x), expected, rtol=5e-7, atol=2 * np.finfo(np.float32).smallest_subnormal
    )


@pytest.mark.parametrize("op_type", REFERENCE_FUNCTIONS)
def test_nan_and_the_limits_are_exact(op_type, unit):
    huge_values = [1e30, -1e30] if op_type in SATURATING_OPS else []
    x = np.array([np.nan, np.inf, -np.inf, 0, *huge_values], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run_unary_op(op_type, x, unit), REFERENCE_FUNCTIONS[op_type](x))


def run_power(bases, exponents, unit=None):
    """Returns the compiled power of each pair, and the float64 power rounded to float32."""
    x, y = (grid.ravel() for grid in np.meshgrid(np.float32(bases), np.float32(exponents)))
    source = build_model("(float[n] x, float[n] y) => (float[n] z) { z = Pow(x, y) }")
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.float64), y.astype(np.float64)).astype(np.float32)
    return create_compiled_session(source, unit).run(None, {"x": x, "y": y})[0], expected


def test_a_power_is_within_one_ulp():
    bases = np.concatenate([np.arange(1, 0x7F800000, 1_000_003).astype(np.uint32).view(np.float32), np.r_[0.5:2:999j]])
    actual, expected = run_power(bases, np.r_[-3:3:101j, -250:250:101j])
    np.testing.assert_array_max_ulp(actual, expected, 1)


def test_a_power_has_the_special_values_of_c(unit):
    bases = np.array([np.nan, 0, 2.0**-148, 0.25, 1, 4, np.inf])
    exponents = np.array([np.nan, 0, 1e-45, 0.5, 1, 3, 2**24 - 1, 2**30, np.inf])
    actual, expected = run_power([*bases, *-bases], [*exponents, *-exponents], unit)
    np.testing.assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


def test_an_integer_power_that_float32_can_represent_is_exact():
    actual, expected = run_power(range(-300, 300), range(24))
    is_representable = abs(expected) < 2**24
    np.testing.assert_array_equal(actual[is_representable], expected[is_representable])


@pytest.mark.parametrize("source", ["bool", *INTEGER_TYPES, *ONNX_FLOAT_NAMES])
def test_every_cast_agrees_with_the_reference(source):
    targets = {"bool": 9, "int8": 3, "int16": 5, "int32": 6, "int64": 7, "uint8": 2, "uint32": 12, "uint64": 13}
    targets |= {"float": 1, "double": 11}
    outputs = ", ".join(f"{name}[n] as_{name}" for name in targets)
    casts = " ".join(f"as_{name} = Cast <to={type_code}> (x)" for name, type_code in targets.items())
    assert_matches_reference(
        build_model(f"({ONNX_FLOAT_NAMES.get(source, source)}[n] x) => ({outputs}) {{ {casts} }}"),
        [{"x": list_extreme_values(source)}],
    )


def test_a_long_sum_keeps_its_precision():
    session = create_compiled_session(build_model("(float[n] x) => (float y) { y = ReduceSum <keepdims=0> (x) }"))
    (total,) = session.run(None, {"x": np.full(20_000_001, 0.1, np.float32)})
    assert total == pytest.approx(2_000_000.1, rel=1e-4)


FLOAT16_TYPES = {"float16": (10, np.float16), "bfloat16": (16, ml_dtypes.bfloat16)}


def run_cast(x, source, target, type_code):
    text = f"({source}[n] x) => ({target}[n] y) {{ y = Cast <to={type_code}> (x) }}"
    return create_compiled_session(build_model(text)).run(None, {"x": x})[0]


@pytest.mark.parametrize("name", FLOAT16_TYPES)
def test_16_bit_floats_convert_exactly(name):
    type_code, dtype = FLOAT16_TYPES[name]
    all_values = np.arange(2**16).astype(np.uint16).view(dtype)
    np.testing.assert_array_equal(run_cast(all_values, name, "float", 1), all_values.astype(np.float32))
    ties_and_neighbours = (np.arange(2**20)[:, None] * 2**12 + [-1, 0, 1]).astype(np.uint32).view(np.float32).ravel()
    with np.errstate(all="ignore"):
        expected = ties_and_neighbours.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(run_cast(ties_and_neighbours, "float", name, type_code).astype(np.float32), expected)


def test_a_double_is_rounded_once():
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, -1 - 3 * 2**-11 + 2**-40, 1e300, -1e-300, np.inf, np.nan])
    np.testing.assert_array_equal(
        run_cast(x, "double", "float16", 10), [1 + 2**-10, 1, -1 - 2**-10, np.inf, 0, np.inf, np.nan]
    )


def test_only_a_cast_node_must_round():
    text = """(float16[n] x, float[n] z) => (float16[n] kept, float[n] rounded) <float16 big = {26624}> {
        s = Add(x, big) kept = Sub(s, big)  h = Cast <to=10> (z) rounded = Cast <to=1> (h) }"""  # The bits of 2048.
    kept, rounded = create_compiled_session(build_model(text)).run(
        None, {"x": np.float16([0.5]), "z": np.float32([2048.5])}
    )
    assert (kept, rounded) == (0.5, 2048)
