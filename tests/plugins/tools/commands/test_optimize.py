import os
from pathlib import Path

import numpy as np
import pytest

from tests.plugins.tools.cli_runner import run_for_error, run_for_json, run_for_lines, write_model


@pytest.mark.parametrize("name", ["small.onnx", "small.ort"])
def test_the_optimized_model_has_fewer_nodes_and_the_same_outputs(name):
    write_model()
    report = run_for_json(f"optimize model.onnx {name}")
    assert report["after"] == run_for_json(f"inspect {name}")["operators"] == {"Gemm": 1, "Relu": 1}
    assert report["changes"]["EliminateIdentity"] == ["rewrote Identity 'copy'"]
    assert run_for_json(f"run {name} -i x=[[1,2,3,4]]") == {"y": [[6, 7.5, 9]]}


def test_passes_can_be_added_and_disabled_and_dims_made_static():
    write_model()
    float16_option = """--pass 'FloatConversion={"keep_io_types": false}'"""
    lines = run_for_lines(f"optimize model.onnx fp16.onnx --disable MatMulAddFusion --dim batch=2 {float16_option}")
    assert "Wrote fp16.onnx: 4 nodes became 3." in lines
    assert run_for_json("inspect fp16.onnx")["outputs"] == [{"name": "y", "type": "tensor(float16)", "shape": [2, 3]}]


def test_a_repair_pass_runs_before_validation():
    write_model("""g (bool c, float[1] x) => (float[1] y) {
        y = If(c) <then_branch = a () => (float[1] x) {}, else_branch = b () => (float[1] z) { z = Neg(x) }>
    }""")
    assert "Identity" in run_for_error("optimize model.onnx repaired.onnx", 3)
    run_for_lines("optimize model.onnx repaired.onnx --first OuterValueRepair")
    assert run_for_json("run repaired.onnx -i c=true -i x=[2]") == {"y": [2]}


def test_weights_can_be_written_to_an_external_data_file():
    write_model("g (float[1024] x) => (float[1024] y) { y = Add(x, w) }", w=np.ones(1024, np.float32))
    run_for_lines("optimize model.onnx small.onnx --external-data weights.bin")
    assert Path("small.onnx").stat().st_size < 4096 <= Path("weights.bin").stat().st_size


@pytest.mark.parametrize("target", ["again.onnx --external-data weights.bin", "weights.bin"])
def test_the_external_data_file_of_the_input_is_never_overwritten(target):
    write_model("g (float[1024] x) => (float[1024] y) { y = Add(x, w) }", w=np.ones(1024, np.float32))
    run_for_lines("optimize model.onnx small.onnx --external-data weights.bin")
    original_bytes = Path("weights.bin").read_bytes()
    assert "would destroy the weights of" in run_for_error(f"optimize small.onnx {target} --pass FloatConversion")
    assert Path("weights.bin").read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("./model.onnx", "would change the input 'model.onnx'"),
        ("out.onnx --external-data model.onnx", "would change the input 'model.onnx'"),
        ("out.onnx --pass Polish", "There is no pass 'Polish'"),
        ("out.onnx --disable Polish", "There is no pass 'Polish'"),
        ("out.onnx --pass FloatConversion=float16", "must be a JSON object"),
        ("""out.onnx --pass 'FloatConversion={"bits": 16}'""", "takes ['dtype'"),
        ("out.onnx --dim length=2", "length"),
    ],
)
def test_an_invalid_option_writes_nothing(options, cause):
    write_model()
    original_bytes = Path("model.onnx").read_bytes()
    assert cause in run_for_error(f"optimize model.onnx {options}")
    assert (os.listdir(), Path("model.onnx").read_bytes()) == (["model.onnx"], original_bytes)
