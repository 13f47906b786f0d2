"""A handler for the class that onnxruntime raises catches tenonrt's error, and tenonrt's own handlers are unchanged."""

import pickle
from importlib import import_module

import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt import errors
from tests.plugins.compat.api_comparison import COMPAT_PACKAGE
from tests.support.models import parse_model

STAND_IN = import_module(f"{COMPAT_PACKAGE}.capi.onnxruntime_pybind11_state")
OWN_CLASS_NAMES = ["Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NotImplemented", "RuntimeException"]
VECTOR = np.ones(3, np.float32)
CASES = {
    "mixed types": ("(float[2] a, int64[2] b) => (float[2] y) { y = Add(a, b) }", {}, "InvalidGraph"),
    "unsupported type": ("(int64[2] a) => (int64[2] y) { y = Sigmoid(a) }", {}, "InvalidGraph"),
    "static shapes": ("(float[2] a, float[3] b) => (float[?] y) { y = Add(a, b) }", {}, "InvalidGraph"),
    "undefined value": ("(float[2] a) => (float[2] y) { y = Add(a, absent) }", {}, "InvalidGraph"),
    "undefined output": ("(float[2] a) => (float[2] y) { z = Relu(a) }", {}, "InvalidGraph"),
    "cycle": ("(float[2] a) => (float[2] y) { y = Add(a, z)  z = Relu(y) }", {}, "InvalidGraph"),
    "standard operator": ("(float[2] a) => (float[2] y) { y = Absent(a) }", {}, "NotImplemented"),
    "custom operator": ("(float[2] a) => (float[2] y) { y = com.microsoft.Absent(a) }", {}, "NotImplemented"),
    "empty model": (None, {}, "InvalidProtobuf"),
    "feed shape": ("(float[2] a) => (float[2] y) { y = Relu(a) }", {"a": VECTOR}, "InvalidArgument"),
    "dynamic shapes": (
        "(float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }",
        {"a": VECTOR, "b": VECTOR[:2]},
        "InvalidArgument",
    ),
    "reshape": (
        "(float[n] a, int64[2] b) => (float[?, ?] y) { y = Reshape(a, b) }",
        {"a": VECTOR, "b": np.int64([2, 2])},
        "InvalidArgument",
    ),
    "index": (
        "(float[n] a, int64[1] b) => (float[1] y) { y = Gather(a, b) }",
        {"a": VECTOR, "b": np.int64([9])},
        "InvalidArgument",
    ),
    "divisor": (
        "(int64[1] a, int64[1] b) => (int64[1] y) { y = Div(a, b) }",
        {"a": np.int64([1]), "b": np.int64([0])},
        "InvalidArgument",
    ),
}


def capture_error(runtime, case_name, provider="CPUExecutionProvider"):
    text, feeds, _ = CASES[case_name]
    model = parse_model(f"g {text}") if text else onnx.ModelProto()
    with pytest.raises(Exception) as raised:
        runtime.InferenceSession(model.SerializeToString(), providers=[provider]).run(None, feeds)
    return raised.value


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])
@pytest.mark.parametrize("case_name", CASES)
def test_an_error_matches_onnxruntimes_class_and_exactly_one_own_class(case_name, provider):
    expected_name = type(capture_error(onnxruntime, case_name)).__name__
    error = pickle.loads(pickle.dumps(capture_error(tenonrt, case_name, provider)))
    assert isinstance(error, getattr(STAND_IN, expected_name))
    assert [name for name in OWN_CLASS_NAMES if isinstance(error, getattr(tenonrt, name))] == [CASES[case_name][2]]


def test_an_invalid_feed_is_not_a_fail():
    assert not isinstance(capture_error(tenonrt, "feed shape"), STAND_IN.Fail)


def test_an_invalid_operand_of_a_bound_run_is_a_binding_error():
    text, feeds, _ = CASES["dynamic shapes"]
    session = tenonrt.InferenceSession(parse_model(f"g {text}").SerializeToString())
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y")
    with pytest.raises(errors.BindingError, match="do not broadcast"):
        session.run_with_iobinding(binding)
