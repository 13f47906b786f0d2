"""A 16-bit tensor has one value for all its consumers, and is not rounded where all of them are continuous."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tenonrt
from tests.support.compiler import (
    REFERENCE,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)

parametrize_float16 = pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)


def assert_equals_reference(source, feeds):
    expected = tenonrt.InferenceSession(source, providers=[REFERENCE]).run(None, feeds)
    for actual, reference in zip(create_compiled_session(source).run(None, feeds), expected, strict=True):
        assert_array_equal(actual.astype(np.float64), reference.astype(np.float64))
    return expected


@parametrize_float16
@pytest.mark.parametrize(
    "pooling",
    ["p = Pad(h, pads) m = MaxPool<kernel_shape=[3,3]>(p)", "m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(h)"],
)
def test_equal_finds_every_peak_of_a_heatmap(dtype, pooling):
    text = f"({dtype}[1,2,n,n] x) => (bool[] y) {{ h = Mul(x, x) {pooling} y = Equal(h, m) }}"
    source = build_model(text, opset=22, pads=np.array([0, 0, 1, 1] * 2))
    (peaks,) = assert_equals_reference(source, {"x": generate_floats(1, 2, 24, 24).astype(dtype)})
    assert peaks.sum() > 100


@pytest.mark.parametrize("is_inf_nodes", ["i = IsInf(s)", "w = Cast<to=1>(s) t = Transpose(w) i = IsInf(t)"])
def test_an_is_inf_guard_replaces_an_overflow(is_inf_nodes):
    text = f"(float16[n] x) => (float16[] y) {{ s = Add(x, x) {is_inf_nodes} y = Where(i, limit, s) }}"
    (y,) = create_compiled_session(build_model(text, limit=np.array(64000, np.float16))).run(
        None, {"x": np.float16([1, 60000])}
    )
    assert_array_equal(y, [2, 64000])


@parametrize_float16
@pytest.mark.parametrize(
    "consumer",
    [
        "y = Floor(s)",
        "y = Ceil(s)",
        "y = Round(s)",
        "y = Mod<fmod=1>(s, one)",
        "y = Cast<to=7>(s)",
        "y = GreaterOrEqual(s, thousand)",
        "y = ThresholdedRelu<alpha=1000.0>(s)",
        "y = ArgMax<axis=1>(s)",
        "y = Hardmax(s)",
        "v, y = TopK(s, k)",
        "p = Concat<axis=0>(s, s) d = Concat<axis=0>(x, x) r = Sub(s, thousand) q = Sub(p, d) y = Concat<axis=0>(q, r)",
    ],
)
def test_a_consumer_reads_the_rounded_sum(dtype, consumer):
    """The sums are within 0.4 of 1000, where an ulp is at least 0.5."""
    text = f"({dtype}[n,8] x) => (y) {{ s = Add(x, thousand) {consumer} }}"
    source = build_model(text, opset=24, one=np.array(1, dtype), thousand=np.array(1000, dtype), k=np.array([3]))
    assert_equals_reference(source, {"x": (0.4 * generate_floats(16, 8)).astype(dtype)})


@parametrize_float16
def test_an_output_is_rounded_for_its_other_consumers(dtype):
    text = f"({dtype}[n] x) => (s, y) {{ s = Add(x, thousand) y = Sub(s, thousand) }}"
    assert_equals_reference(build_model(text, thousand=np.array(1000, dtype)), {"x": generate_floats(40).astype(dtype)})


@pytest.mark.parametrize(
    "middle_nodes", ["t = Transpose(s)", "t = LeakyRelu(s)", "i = IsNaN(s) t = Where(i, thousand, s)"]
)
def test_continuous_consumers_read_float32(middle_nodes):
    text = f"(float16[n] x) => (y) {{ s = Add(x, thousand) {middle_nodes} y = Sub(t, thousand) }}"
    x = np.float16([0.125, -0.0625])
    assert_array_equal(
        create_compiled_session(build_model(text, thousand=np.array(1000, np.float16))).run(None, {"x": x})[0], x
    )


def test_guarded_attention_in_16_bits_stays_fused():
    text = """(float16[2,n,8] q, float16[2,8,n] k) => (y) {
        s = MatMul(q, k) p = Softmax(s) i = IsNaN(p) w = Where(i, zero, p) y = MatMul(w, q) }"""
    feeds = {"q": generate_floats(2, 9, 8).astype(np.float16), "k": generate_floats(2, 8, 9).astype(np.float16)}
    kernels = list_scheduled_kernels(build_model(text, zero=np.array(0, np.float16)), feeds)
    assert [op_types for schedule, op_types in kernels if schedule == "Attention"] == [{"MatMul", "Softmax", "Where"}]
