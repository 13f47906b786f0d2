"""Arguments, feeds and files that no specification allows, but that onnxruntime accepts."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt_testing import assert_matches
from tests.support.compiler import CPU, REFERENCE, build_model

NEGATE = build_model("(float[n] x) => (float[n] y) { y = Neg(x) }")
FEEDS = {"x": np.float32([1, -2, 4])}


def assert_matches_onnxruntime(model, feeds):
    expected = onnxruntime.InferenceSession(model).run(None, feeds)
    assert_matches(tenonrt.InferenceSession(model, providers=[REFERENCE]).run(None, feeds), expected)


@pytest.mark.parametrize("arguments", [{"providers": [CPU], "provider_options": []}, {"provider_options": [{}]}])
def test_provider_options_may_be_empty_or_lack_providers(arguments):
    assert_matches(tenonrt.InferenceSession(NEGATE, **arguments).run(None, FEEDS), [-FEEDS["x"]])


def test_negative_thread_counts_select_the_default():
    options = tenonrt.SessionOptions(execution_mode=tenonrt.ExecutionMode.ORT_PARALLEL)
    options.intra_op_num_threads = -1
    options.add_session_config_entry("session.inter_op_num_threads", "-1")
    session = tenonrt.InferenceSession(NEGATE, options)
    assert_matches(session.run(None, FEEDS), [-FEEDS["x"]])
    resolved = session.get_session_options()
    assert (resolved.intra_op_num_threads, resolved.inter_op_num_threads) == (0, 0)


def test_only_1_turns_a_switch_on():
    options = tenonrt.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "true")
    options.add_session_config_entry("optimization.enable_gelu_approximation", "false")
    assert CPU in tenonrt.InferenceSession(NEGATE, options, [REFERENCE]).get_providers()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    assert tenonrt.InferenceSession(NEGATE, options, [REFERENCE]).get_providers() == [REFERENCE]


def test_void_feed_is_decoded_with_its_trailing_nuls():
    model = build_model("(string[n] x) => (string[n] y) { y = Identity(x) }")
    assert_matches_onnxruntime(model, {"x": np.array([b"ab", "é\0z".encode()], "V4")})


def test_external_tensor_of_length_0_is_read_by_its_shape(tmp_path):
    model = onnx.load_from_string(build_model("(float[3] x) => (float[3] y) { y = Add(x, w) }"))
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[3])
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "data.bin", "offset": "4", "length": "0"}.items():
        weight.external_data.add(key=key, value=value)
    np.arange(5, dtype=np.float32).tofile(tmp_path / "data.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_matches_onnxruntime(tmp_path / "model.onnx", FEEDS)


@pytest.mark.parametrize(
    ("node", "description"),
    [
        ("Neg<__origin=1>({0})", "'__origin' of Neg"),
        ("LayerNormalization<mode=1>({0}, x)", "'mode' of LayerNormalization"),
        ("SimplifiedLayerNormalization<mode=1>({0}, x)", "'mode' of SimplifiedLayerNormalization"),
        ("Constant<value_floats=[2.0], mode=1>()", "'mode' of Constant"),
    ],
)
def test_unknown_attribute_is_ignored_with_one_warning(node, description, caplog):
    body = f"a = {node.format('x')} b = {node.format('a')} y = Add(b, x)"
    model = build_model(f"(float[3] x) => (float[] y) {{ {body} }}")
    with caplog.at_level(logging.WARNING, "tenonrt"):
        assert_matches_onnxruntime(model, FEEDS)
    assert caplog.messages == [f"Unknown attributes are ignored: {description}."]
