"""onnxruntime's Python tools, imported from its wheel, run on the stand-in."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tenonrt_tools.value_comparison import compute_relative_error
from tests.support.models import parse_model
from tests.support.plugin_installation import run_python

SCRIPT = Path(__file__).with_name("tools_script.py")
WRITTEN_BY_A_SESSION = ("preprocessed", "fused", "model_o1_cpu")
"""Their operators depend on the runtime's passes: only onnxruntime's rewrite Erf's pattern to Gelu."""
FEED_FORWARD_BLOCK = """g (float[batch, 8, 32] x) => (float[batch, 8, 32] y)
    <float root_two = {1.4142135}, float one = {1}, float half = {0.5}> {
    product = MatMul(x, w1)  hidden = Add(product, b1)
    scaled = Div(hidden, root_two)  erf = Erf(scaled)  gate = Add(erf, one)
    gated = Mul(hidden, gate)  activation = Mul(gated, half)
    y = MatMul(activation, w2)
}"""
NO_WHEEL_SCRIPT = """
import importlib, os, sys, tenonrt, tenonrt_compat
import onnx_ir  # tenonrt imports it lazily, and the next line removes its directory too.
sys.path[:] = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, "onnxruntime"))]
tenonrt_compat.install()
from onnxruntime.transformers.io_binding_helper import TypeHelper
for name in ("quantization", "tools.onnx_model_utils", "transformers.optimizer"):
    try:
        importlib.import_module(f"onnxruntime.{name}")
    except ImportError as error:
        print(error)
"""


def run_script(directory, *launcher):
    rng = np.random.default_rng(0)
    shapes = {"w1": (32, 64), "b1": (64,), "w2": (64, 32)}
    weights = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    model = parse_model(FEED_FORWARD_BLOCK, **weights)
    del model.opset_import[1:]
    directory.mkdir()
    onnx.save(model, directory / "model.onnx")
    return json.loads(run_python(*launcher, SCRIPT, cwd=directory).splitlines()[-1])


@pytest.mark.full
def test_one_script_optimizes_quantizes_and_evaluates_as_on_onnxruntime(tmp_path):
    actual = run_script(tmp_path / "actual", "-m", "tenonrt_compat")
    expected = run_script(tmp_path / "expected")
    assert expected["native_modules"] and not actual["native_modules"]
    assert {"dynamic", "static", "four_bit", "fused", "fixed"} <= actual["models"].keys() == expected["models"].keys()
    assert "BiasGelu" in actual["models"]["fused"]["operators"]
    assert actual["models"]["static"]["scales"]
    for name, actual_model in actual["models"].items():
        expected_model = expected["models"][name]
        if name not in WRITTEN_BY_A_SESSION:
            assert actual_model["operators"] == expected_model["operators"], name
        np.testing.assert_allclose(actual_model["scales"], expected_model["scales"], rtol=1e-5, err_msg=name)
        error = compute_relative_error(np.array(actual_model["output"]), np.array(expected_model["output"]))
        assert error < 1e-4, name


def test_without_the_wheel_the_error_says_what_to_install():
    messages = run_python("-c", NO_WHEEL_SCRIPT).splitlines()
    assert len(messages) == 3
    assert all("Run `pip install onnxruntime`" in message for message in messages)
