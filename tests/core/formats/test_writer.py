"""Saving the optimized model through `optimized_model_filepath`."""

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._formats.onnx import serializer
from tests.support.compiler import build_options
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    format_function,
    generate_normal_floats,
    parse_model,
)

DATA_FILE = "session.optimized_model_external_initializers_file_name"
GRAPH = """g (bool c, float[n, 20] x, string[1] s) => (float[n, 20] y, string[2] t) {
    folded = Neg(w)  p = MatMul(x, folded)  t = Concat <axis = 0> (s, word)
    y = If (c) <then_branch = a () => (float[n, 20] u) { u = local.F(p) },
                else_branch = b () => (float[n, 20] v) { v = MatMul(p, folded) }> }"""
FEEDS = {"c": np.array(True), "x": generate_normal_floats(2, 20), "s": np.array(["a"], object)}


def build_model():
    return parse_model(
        GRAPH + format_function("F (x) => (y) { y = Tanh(x) }"),
        w=generate_normal_floats(20, 20),
        word=np.array(["é"], object),
    )


def save_optimized(path, entries=()):
    return create_session(build_model(), settings=build_options(entries, optimized_model_filepath=path))


def assert_loads_with_same_results(path, session):
    onnx.checker.check_model(path, full_check=True)
    for other in (create_onnxruntime_session(path), create_session(path)):
        assert_same(other.run(None, FEEDS), session.run(None, FEEDS))


def test_the_optimized_model_is_written(tmp_path):
    assert_loads_with_same_results(tmp_path / "m.onnx", save_optimized(tmp_path / "m.onnx"))
    assert "Neg" not in [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_weights_go_to_the_named_file(tmp_path):
    assert_loads_with_same_results(tmp_path / "m.onnx", save_optimized(tmp_path / "m.onnx", {DATA_FILE: "weights"}))
    assert (tmp_path / "m.onnx").stat().st_size < (tmp_path / "weights").stat().st_size == 1600


def test_weights_too_large_for_protobuf_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(serializer, "INLINE_LIMIT", 1500)
    assert_loads_with_same_results(tmp_path / "m.onnx", save_optimized(tmp_path / "m.onnx"))
    assert (tmp_path / "m.onnx.data").stat().st_size == 1600


def test_a_write_that_fails_leaves_the_old_files(tmp_path, monkeypatch):
    def raise_disk_full(ir_model):
        raise OSError(28, "No space left on device")

    for name in ("m.onnx", "weights"):
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(serializer, "to_proto", raise_disk_full)
    with pytest.raises(tenonrt.Fail, match=r"m\.onnx': No space left"):
        save_optimized(tmp_path / "m.onnx", {DATA_FILE: "weights"})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


@pytest.mark.parametrize("name", ["../weights", "m.onnx"])
def test_a_data_location_that_could_not_be_loaded_is_rejected(tmp_path, name):
    with pytest.raises(tenonrt.InvalidArgument, match="in the model's directory"):
        save_optimized(tmp_path / "m.onnx", {DATA_FILE: name})


def test_a_file_of_an_old_version_is_saved_as_a_valid_one(tmp_path):
    old_model = parse_model(
        "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }",
        opset=6,
        ir_version=3,
        w=generate_normal_floats(2),
    )
    create_session(old_model, settings=build_options(optimized_model_filepath=tmp_path / "m.onnx"))
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert_same(
        create_onnxruntime_session(tmp_path / "m.onnx").run(None, {"x": generate_normal_floats(2)}),
        [2 * generate_normal_floats(2)],
    )
