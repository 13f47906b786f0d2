"""Nodes that the specification forbids or omits, but that real models contain and onnxruntime runs."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as oracle_errors

import tenonrt
from tenonrt_testing import assert_matches
from tests.support.compiler import CPU, REFERENCE, build_model, create_compiled_session, generate_floats

parametrize_providers = pytest.mark.parametrize("provider", [CPU, REFERENCE])
IMAGE = {"x": 30 * generate_floats(2, 3, 6, 7)}
SLICE_BOUNDS = {"starts": np.array([1, -4]), "ends": np.array([99, -1]), "axes": np.array([3, 2])}


def build_image_model(node, opset=7):
    return build_model(f"(float[n,3,h,w] x) => (float[] y) {{ {node} }}", opset, **SLICE_BOUNDS)


@pytest.mark.parametrize(
    "node",
    [
        "ImageScaler<scale=0.5, bias=[1.0, -2.0, 3.0]>(x)",
        "Scale<scale=-1.5>(x)",
        "Affine<alpha=2.0, beta=0.25>(x)",
        "ScaledTanh<alpha=1.7, beta=0.06>(x)",
        "ParametricSoftplus<alpha=0.3, beta=5.0>(x)",
        "ThresholdedRelu<alpha=2.0>(x)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
        "Crop<border=[1, 2, 3, 0]>(x)",
        "Crop<border=[2, 1, 0, 0], scale=[4, 3]>(x)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, starts, ends, axes)",
    ],
)
def test_experimental_operator_matches_onnxruntime(node):
    model = build_image_model(f"y = {node}")
    expected = onnxruntime.InferenceSession(model).run(None, IMAGE)
    assert_matches(create_compiled_session(model).run(None, IMAGE), expected)
    assert_matches(tenonrt.InferenceSession(model, providers=[REFERENCE]).run(None, IMAGE), expected)


def test_experimental_operator_passes_through_version_converter():
    text = """(float[2,3,6,7] x) => (float[2,3,6,7] y) {
        s = ImageScaler<scale=2.0, bias=[1.0, 1.0, 1.0]>(x) y = AveragePool<kernel_shape=[1, 1]>(s) }"""
    assert_matches(create_compiled_session(build_model(text, opset=6)).run(None, IMAGE), [2 * IMAGE["x"] + 1])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ImageScaler<bias=[1.0, 2.0]>(x)", "length of bias"),
        ("Crop<border=[1, 1]>(x)", "must have 4 elements"),
        ("Crop<border=[0, 4, 0, 4]>(x)", "input's height"),
        ("Crop<border=[2, 0, 0, 0], scale=[1, 6]>(x)", "input's width"),
    ],
)
def test_invalid_experimental_node_is_rejected(node, message):
    with pytest.raises(tenonrt.errors.Error, match=message):
        tenonrt.InferenceSession(build_image_model(f"y = {node}")).run(None, IMAGE)


@parametrize_providers
@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize(
    ("op_type", "attributes", "opset"),
    [
        ("MaxPool", "", 21),
        ("MaxPool", ", ceil_mode=1", 21),
        ("MaxPool", ", pads=[0, 1, 0, 0]", 21),
        ("AveragePool", ', auto_pad="VALID"', 21),
        ("AveragePool", ", ceil_mode=1", 21),
        ("AveragePool", ", count_include_pad=1", 21),
        ("AveragePool", ", count_include_pad=1", 11),
        ("LpPool", "", 21),
    ],
)
def test_pooling_input_shorter_than_kernel_matches_onnxruntime(op_type, attributes, opset, stride, provider):
    node = f"{op_type}<kernel_shape=[2, 7], strides=[1, {stride}]{attributes}>"
    model = build_model(f"(float[1,2,3,n] x) => (float[] y) {{ p = {node}(x) y = Neg(p) }}", opset)
    session = tenonrt.InferenceSession(model, providers=[provider])
    oracle = onnxruntime.InferenceSession(model)
    for length in range(10, 0, -1):
        feeds = {"x": generate_floats(1, 2, 3, length)}
        try:
            expected = oracle.run(None, feeds)
        except (oracle_errors.Fail, oracle_errors.RuntimeException, oracle_errors.InvalidArgument):
            with pytest.raises(tenonrt.InvalidArgument, match=op_type):
                session.run(None, feeds)
        else:
            assert_matches(session.run(None, feeds), expected)


@pytest.mark.parametrize("onesided", [0, 1])
def test_stft_accepts_rank_2_signal(onesided):
    text = f"(float[b,n] x) => (float[] y) {{ y = STFT<onesided={onesided}>(x, step, window) }}"
    model = build_model(text, step=np.array(5), window=(16,))
    feeds = {"x": generate_floats(2, 100)}
    assert_matches(
        tenonrt.InferenceSession(model).run(None, feeds), onnxruntime.InferenceSession(model).run(None, feeds)
    )


def test_stft_phase_of_constant_signal_is_finite():
    """As in a vocoder's unvoiced frames. In float32, some of these bins cancel to 0 + 0i."""
    text = """(float[b,20] x) => (float[] y) {
        z = STFT(x, step, window) real, imaginary = Split<axis=3, num_outputs=2>(z)
        r = Div(imaginary, real) y = Atan(r) }"""
    window = np.float32(np.hanning(21)[:20])
    x = np.repeat(generate_floats(2000, 1), 20, axis=1)
    assert (np.fft.rfft(x * window) == 0).any()
    (phase,) = tenonrt.InferenceSession(build_model(text, step=np.array(5), window=window)).run(None, {"x": x})
    assert np.isfinite(phase).all()


def test_exported_atan2_matches_numpy_phase_for_negative_real_bins():
    text = """(float[b,20] x) => (float[] y) {
        z = STFT(x, step, window) real, imaginary = Split<axis=3, num_outputs=2>(z)
        r = Div(imaginary, real) a = Atan(r) above = Add(a, pi) below = Sub(a, pi)
        is_above = Greater(imaginary, zero) is_left = Less(real, zero)
        left = Where(is_above, above, below) y = Where(is_left, left, a) }"""
    window = np.float32(np.hanning(21)[:20])
    x = generate_floats(50, 20)
    constants = {"step": np.array(5), "pi": np.array(np.pi, np.float32), "zero": np.array(0, np.float32)}
    (phase,) = tenonrt.InferenceSession(build_model(text, window=window, **constants)).run(None, {"x": x})
    expected = np.angle(np.fft.rfft(x.astype(np.float64) * window))
    assert (expected[:, 0] == np.pi).any()
    np.testing.assert_allclose(phase.reshape(50, 11), expected, atol=1e-5)
