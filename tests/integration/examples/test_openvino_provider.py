import logging

import numpy as np
import pytest

import tenonrt
from tests.benchmarks.accuracy import TOLERANCE, compute_relative_error
from tests.benchmarks.models import get_model_path
from tests.support.compiler import build_no_fallback_options
from tests.support.models import (
    assert_matches_onnxruntime,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
)
from tests.support.plugin_installation import EXAMPLES, activate_site, run_tests

NAME = "openvino-provider"
PROVIDER = "OpenVINOExecutionProvider"
SPLIT = parse_model(
    """g (float[n,3,8,8] x) => (y) {
        a = Conv <pads = [1,1,1,1]> (x, w)  b = Relu(a)  [odd] c = Erf(b)  d = Add(c, a)
        e = GlobalAveragePool(d)  f = Flatten(e)  y = Gemm(f, v)
    }""",
    w=generate_normal_floats(4, 3, 3, 3) / 4,
    v=generate_normal_floats(4, 5),
)


@pytest.fixture
def installed(example):
    with activate_site(example(NAME)):
        yield


def test_it_is_under_150_lines():
    assert len((EXAMPLES / NAME / "openvino_provider.py").read_text().splitlines()) < 150


@pytest.mark.parametrize("chosen", ["Conv-contract or Relu-node-cases", pytest.param("", marks=pytest.mark.full)])
def test_its_own_tests(example, chosen):
    run_tests(EXAMPLES / NAME, example(NAME), options=["-k", chosen])


def test_a_model_is_split_at_an_operator_that_it_refuses(installed, caplog):
    with caplog.at_level(logging.INFO, "tenonrt"):
        assert_matches_onnxruntime(
            SPLIT,
            {"x": generate_normal_floats(2, 3, 8, 8)},
            {"x": generate_normal_floats(5, 3, 8, 8)},
            providers=[PROVIDER],
        )
    assert f"{PROVIDER} refused Erf 'odd': its operator is not on the list" in caplog.messages
    runs = [message for message in caplog.messages if " runs " in message]
    assert runs == [f"{PROVIDER} runs 2 nodes", "CPUExecutionProvider runs 1 nodes", f"{PROVIDER} runs 4 nodes"]


def test_an_empty_batch_goes_to_another_provider(installed):
    assert create_session(SPLIT, [PROVIDER]).run(None, {"x": generate_normal_floats(0, 3, 8, 8)})[0].shape == (0, 5)


def test_it_computes_in_float32(installed):
    x = generate_normal_floats(16, 256)
    w = generate_normal_floats(256, 64)
    session = create_session(
        parse_model("g (float[n,256] x) => (y) { y = MatMul(x, w) }", w=w), [PROVIDER], build_no_fallback_options()
    )
    assert compute_relative_error(session.run(None, {"x": x})[0], (x.astype(float) @ w).astype(np.float32)) < 1e-6


def test_a_device_that_is_absent_is_named(installed):
    with pytest.raises(tenonrt.EPFail, match="OpenVINO has no device 'ABACUS'"):
        create_session(SPLIT, [(PROVIDER, {"device_type": "ABACUS"})])


@pytest.mark.full
def test_it_takes_all_of_resnet50(installed):
    path = get_model_path("resnet50")
    feeds = {"x": generate_normal_floats(1, 3, 224, 224)}
    (result,) = create_session(path, [PROVIDER], build_no_fallback_options()).run(None, feeds)
    assert compute_relative_error(result, create_onnxruntime_session(path).run(None, feeds)[0]) < TOLERANCE
