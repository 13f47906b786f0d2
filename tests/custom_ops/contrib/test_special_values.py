"""Masked rows in the attention operators, and NaN or infinity beside a sparse operand."""

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tenonrt_testing import assert_matches
from tests.support.compiler import CPU, REFERENCE, build_model, generate_floats, list_scheduled_kernels

parametrize_providers = pytest.mark.parametrize("provider", [CPU, REFERENCE])
GQA_TEMPLATE = (
    'com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2{1}>({0}, {0}, {0}, "", "", n, t, "", "", "", bias)'
)


def build_attention_model(body, dtype="float", outputs="y"):
    inputs = f"{dtype}[1,12,16] x, int32[1] n, int32 t, {dtype}[1,1,12,12] bias"
    weights = {"w": np.tile(np.eye(16, dtype=np.float32), 3), "b": np.zeros(48, np.float32)}
    return build_model(f"({inputs}) => ({outputs}) {{ {body} }}", 23, **weights)


def create_left_padded_feeds(mask_value, dtype=np.float32):
    bias = np.zeros((1, 1, 12, 12), dtype)
    bias[..., :3] = mask_value
    return {
        "x": generate_floats(1, 12, 16).astype(dtype),
        "n": np.int32([11]),
        "t": np.array(12, np.int32),
        "bias": bias,
    }


def assert_matches_onnxruntime(source, feeds, provider):
    actual = tenonrt.InferenceSession(source, providers=[provider]).run(None, feeds)
    assert_matches(actual, onnxruntime.InferenceSession(source).run(None, feeds))
    return actual[0]


@parametrize_providers
@pytest.mark.parametrize("attributes", ["", ", local_window_size=2", ", smooth_softmax=1"])
@pytest.mark.parametrize("mask_value", [-np.inf, np.finfo(np.float32).min])
def test_two_gqa_layers_stay_finite_with_left_padding(mask_value, attributes, provider):
    first_layer = GQA_TEMPLATE.format("x", attributes)
    second_layer = GQA_TEMPLATE.format("c", attributes)
    body = f"a, k1, v1 = {first_layer} c = Add(x, a) y, k2, v2 = {second_layer}"
    y = assert_matches_onnxruntime(build_attention_model(body), create_left_padded_feeds(mask_value), provider)
    assert np.isfinite(y).all()


@parametrize_providers
def test_a_masked_row_in_float16_is_zero_as_in_float32(provider):
    """onnxruntime's float16 kernel gives NaN there, so its float32 kernel is the oracle."""
    body = f"y, k, v = {GQA_TEMPLATE.format('x', '')}"
    (expected,) = onnxruntime.InferenceSession(build_attention_model(body)).run(None, create_left_padded_feeds(-np.inf))
    session = tenonrt.InferenceSession(build_attention_model(body, "float16"), providers=[provider])
    assert_matches(session.run(None, create_left_padded_feeds(-np.inf, np.float16)), [expected.astype(np.float16)])


@parametrize_providers
def test_the_softmax_output_of_a_masked_row_is_zero(provider):
    source = build_attention_model(f"y, k, v, p = {GQA_TEMPLATE.format('x', ', qk_output=2')}", outputs="p")
    (weights,) = tenonrt.InferenceSession(source, providers=[provider]).run(None, create_left_padded_feeds(-np.inf))
    assert not weights[:, :, :3].any()
    np.testing.assert_allclose(weights[:, :, 3:].sum(-1), 1, rtol=1e-5)


def test_gqa_with_a_bias_stays_fused():
    source = build_attention_model(f"y, k, v = {GQA_TEMPLATE.format('x', '')}")
    assert "Attention" in [
        kernel_name for kernel_name, _ in list_scheduled_kernels(source, create_left_padded_feeds(-np.inf))
    ]


@parametrize_providers
@pytest.mark.parametrize(
    "node",
    [
        'com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", "", bias)',
        'com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, "", "", bias)',
        "Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, x, x, bias)",
    ],
)
def test_other_attention_operators_treat_masked_rows_as_onnxruntime_does(node, provider):
    feeds = create_left_padded_feeds(-np.inf)
    feeds["bias"][0, 0, 0] = -np.inf
    assert_matches_onnxruntime(build_attention_model(f"y = {node}"), feeds, provider)


@parametrize_providers
def test_an_absent_sparse_element_multiplies_nothing(provider):
    text = "(float[m,k] a, float[k,n] b) => (float[] y) { y = com.microsoft.SparseToDenseMatMul<alpha=2.0>(a, b) }"
    generator = np.random.default_rng(0)
    a = np.float32(generator.choice([0, 0, 0, 0, -2, 3, np.inf], (30, 4)))
    b = np.float32(generator.choice([0, 1, -4, 5, np.inf, -np.inf, np.nan], (4, 30)))
    with np.errstate(invalid="ignore"):
        expected = 2 * np.where(a[:, :, None] == 0, 0, a[:, :, None] * b).sum(1)
    actual = tenonrt.InferenceSession(build_model(text), providers=[provider]).run(None, {"a": a, "b": b})
    assert_matches(actual, [expected])
