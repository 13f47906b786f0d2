"""Dynamic quantization that is fused into its producer and into the GEMM that reads it, and sibling GEMMs."""

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tests.support.compiler import (
    REFERENCE,
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)

PRODUCERS = {
    "input": "p = Identity(x)",
    "elementwise": "p = Mul(x, x0)",
    "gemm": "m = MatMul(x, square) p = Add(m, offset)",
    "normalization": "p = LayerNormalization(x, x0, offset)",
    "softmax": "p = Softmax(x)",
    "attention": "t = Transpose(x) s = MatMul(x, t) a = Softmax(s) p = MatMul(a, x)",
}


def build_quantized_layer(producer, result="float[m,21] y"):
    k = 37
    text = f"""(float[m,{k}] x) => (float[m,{k}] p, float scale, uint8 zero_point, {result}) {{
        {PRODUCERS[producer]}
        q, scale, zero_point = DynamicQuantizeLinear(p)
        sums = MatMulInteger(q, w, zero_point)
        floats = Cast <to=1> (sums)
        scales = Mul(scale, weight_scales)
        y = Mul(floats, scales)
    }}"""
    weights = np.random.default_rng(0).integers(-64, 64, (k, 21), np.int8)  # onnxruntime saturates beyond these.
    offset = np.full(k, -3, np.float32)
    return build_model(text, w=weights, weight_scales=(21,), x0=(k,), square=(k, k), offset=offset)


def assert_quantization_is_exact(session, x):
    """The oracle takes the session's own `p`, so the producer's rounding does not matter."""
    p, *actual = session.run(None, {"x": x})
    oracle = tenonrt.InferenceSession(build_quantized_layer("input"), providers=[REFERENCE])
    for result, expected in zip(actual, oracle.run(None, {"x": p})[1:], strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("unit", [None, *(pytest.param(unit, marks=pytest.mark.full) for unit in ("avx2", "neon+dot"))])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_fused_quantization_is_exact(producer, unit):
    session = create_compiled_session(build_quantized_layer(producer), unit, threads=3)
    for row_count, factor in [(700, 9), (1, 1), (19, 0.1), (2, 0), (0, 1)]:  # A stale range would be too wide.
        assert_quantization_is_exact(session, generate_floats(row_count, 37) * np.float32(factor))


@pytest.mark.parametrize("producer", ["input", "elementwise"])
def test_the_range_of_special_values_follows_the_definition(producer, guard_pages):
    session = create_compiled_session(build_quantized_layer(producer), threads=2)
    for value in (np.nan, -np.nan, np.inf, -np.inf, 1e30, -1e30, -0.0):
        x = generate_floats(3, 37)
        x[-1, -1] = value
        assert_quantization_is_exact(session, guard_pages(x))


def test_quantization_agrees_with_onnxruntime():
    source = build_quantized_layer("elementwise", "int32[m,21] sums, uint8[m,37] q")
    feeds = {"x": generate_floats(300, 37)}
    expected = onnxruntime.InferenceSession(source).run(None, feeds)
    actual = create_compiled_session(source).run(None, feeds)
    for result, expected_result in zip(actual, expected):
        np.testing.assert_array_equal(result, expected_result)


@pytest.mark.parametrize("producer", ["elementwise", "gemm", "normalization"])
def test_quantization_has_no_step_of_its_own(producer):
    steps = list_scheduled_kernels(build_quantized_layer(producer), {"x": generate_floats(5, 37)})
    (_, producer_ops), (_, gemm_ops) = steps
    assert "DynamicQuantizeLinear" in producer_ops
    assert {"DynamicQuantizeLinear", "MatMulInteger", "Mul"} <= gemm_ops


def test_a_range_is_reset_in_each_iteration():
    text = """(float[4,m,40] x) => (float[4] scales) {
        scales = Scan <num_scan_inputs=1, body = body(float[m,40] row) => (float scale) {
            p = Relu(row)
            q, scale, zero_point = DynamicQuantizeLinear(p)
        }> (x)
    }"""
    x = generate_floats(4, 9, 40) * np.float32([8, 4, 2, 1]).reshape(4, 1, 1)
    assert_matches_reference(build_model(text), [{"x": x}])


@pytest.mark.full
def test_a_step_that_is_paused_keeps_its_range():
    """The producer takes several of the driver's time slices, and the extreme is in its first chunk."""
    text = "(float[m,2048] x) => (float scale) { p = MatMul(x, w) q, scale, zero_point = DynamicQuantizeLinear(p) }"
    x = np.ones((6000, 2048), np.float32)
    x[0] = 255
    session = create_compiled_session(build_model(text, w=np.eye(2048, dtype=np.float32)), threads=1)
    assert session.run(None, {"x": x}) == [1]


SIBLINGS = """(float[m,48] x) => (float[] a, float[] b, float[] c, float[] d) {
    a = MatMul(x, wa)
    b = MatMul(x, wb)
    product = MatMul(x, wc)
    c = Relu(product)
    later = MatMul(x, wd)
    d = Add(later, a)
}"""


def test_sibling_gemms_are_one_step_unless_one_reads_another(unit, guard_pages):
    source = build_model(SIBLINGS, wa=(48, 70), wb=(48, 70), wc=(48, 300), wd=(48, 70))
    runs = [{"x": generate_floats(row_count, 48)} for row_count in (1, 0, 450)]
    assert [name for name, _ in list_scheduled_kernels(source, runs[0])] == ["SiblingGemms", "TiledGemm"]
    assert_matches_reference(source, runs, unit, guard_pages)


@pytest.mark.parametrize("unit", [None, "avx2"])
def test_integer_siblings_share_their_quantization(unit):
    products = " ".join(f"{name} = MatMulInteger(q, w{name}, zero_point)" for name in "abc")
    text = f"""(float[m,96] x) => (int32[] a, int32[] b, int32[] c) {{
        q, scale, zero_point = DynamicQuantizeLinear(x) {products}
    }}"""
    rng = np.random.default_rng(0)
    shapes = {"wa": (96, 200), "wb": (96, 40), "wc": (96, 40)}
    source = build_model(text, **{name: rng.integers(-20, 21, shape, np.int8) for name, shape in shapes.items()})
    runs = [{"x": generate_floats(row_count, 96)} for row_count in (600, 1, 33)]
    assert [name for name, _ in list_scheduled_kernels(source, runs[0])] == ["RangeScan", "SiblingGemms"]
    assert_matches_reference(source, runs, unit)
