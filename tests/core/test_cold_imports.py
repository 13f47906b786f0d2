"""A load with an empty cache imports no sympy, and onnx-ir's symbolic arithmetic still works afterwards."""

import os
import subprocess
import sys

import onnx
import pytest

MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
graph (float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }
"""
SCRIPT = """
import sys
import numpy as np
import tenonrt

finders = list(sys.meta_path)
session = tenonrt.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {"x": np.ones((3, 2), np.float32)})
assert "onnx_ir" in sys.modules
assert "sympy" not in sys.modules, "The load imported sympy. Has onnx-ir changed how it uses it?"
assert sys.meta_path == finders

import onnx_ir as ir

dim = ir.SymbolicDim("max(n, 2)") * 3 + 1
assert dim.evaluate({"n": 5}) == 16

import sympy

assert ir.SymbolicDim(sympy.Symbol("n") + 1).value == "n + 1"
"""
COMMAND_SCRIPT = """
import sys
from tenonrt_tools.cli import app

assert not app(standalone_mode=False)
assert "onnx_ir" in sys.modules
assert "sympy" not in sys.modules
"""
COLLECTOR_SCRIPT = """
import gc, weakref
from tenonrt._support.gc_tuning import skip_young_collections

{setup}
expected_state = gc.isenabled(), gc.get_freeze_count() > 1000
with skip_young_collections():
    cycle = type("Cycle", (), dict())
    reference = weakref.ref(cycle)
    del cycle
assert (gc.isenabled(), gc.get_freeze_count() > 1000) == expected_state
gc.collect()
assert reference() is None
"""


def test_sympy_is_imported_at_its_first_use(tmp_path):
    model_path = tmp_path / "model.onnx"
    onnx.save(onnx.parser.parse_model(MODEL), model_path)
    environment = os.environ | {"TENONRT_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", SCRIPT, model_path], env=environment, check=True)


@pytest.mark.parametrize(
    "command", [["compile", "-o", "model.tenon"], pytest.param(["inspect"], marks=pytest.mark.full)]
)
def test_the_command_line_imports_no_sympy(tmp_path, command):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", COMMAND_SCRIPT, *command, "model.onnx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("setup", ["pass", "gc.disable()", "gc.freeze()"])
def test_an_import_without_collections_keeps_the_collector_state(setup):
    subprocess.run([sys.executable, "-c", COLLECTOR_SCRIPT.format(setup=setup)], check=True)
