"""Any value of the main graph can be fetched by name, even if passes or fusion would remove it."""

import onnx
import pytest

import tenonrt
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
)

GRAPH = """g (float[n,2,4,4] x) => (y) {
    k = Neg(w)  conv = Conv(x, k)  normal = BatchNormalization(conv, one, b, b, one)  same = Identity(normal)
    transposed = Transpose <perm = [0, 2, 3, 1]> (same)  positive = Relu(transposed)  twin = Relu(transposed)
    back = Transpose <perm = [0, 3, 1, 2]> (positive)  size = Shape(back)
    dead = Exp(twin)  y = Reshape(back, size) }"""
FEEDS = {"x": generate_normal_floats(2, 2, 4, 4)}


def build_model():
    return parse_model(
        GRAPH, w=generate_normal_floats(3, 2, 1, 1), b=generate_normal_floats(3), one=abs(generate_normal_floats(3)) + 1
    )


def compute_expected(names):
    model = build_model()
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names))
    return create_onnxruntime_session(model).run(names, FEEDS)


@pytest.mark.parametrize("from_file", [False, True])
def test_each_value_equals_the_same_value_as_an_output(tmp_path, from_file):
    onnx.save(build_model(), tmp_path / "m.onnx")
    session = create_session(tmp_path / "m.onnx" if from_file else build_model())
    for name in [node.output[0] for node in build_model().graph.node]:
        assert_same(session.run([name], FEEDS), compute_expected([name]))
    assert_same(session.run(["x", "w"], FEEDS), [FEEDS["x"], generate_normal_floats(3, 2, 1, 1)])
    assert [item.name for item in session.get_outputs()] == ["y"]


def test_values_inside_a_fused_kernel_can_be_fetched():
    session = create_session(build_model(), ["CPUExecutionProvider"])
    names = ["twin", "y", "conv", "positive", "conv"]
    for _ in range(2):
        results = session.run(names, FEEDS)
        assert_same(results, compute_expected(names))
        assert len(set(map(id, results))) == len(names)


def test_a_binding_can_fetch_an_intermediate_value():
    session = create_session(build_model())
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_output("conv")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), compute_expected(["conv"]))


def test_a_fetch_does_not_recompile_the_other_runs(recorder):
    session = create_session(build_model(), ["Recorder"])
    for names in (["conv"], None, ["conv"]):
        session.run(names, FEEDS)
    assert recorder.compiled_op_types[1:] == [["Conv"]]


def test_a_fetch_uses_an_overridden_initializer():
    session = create_session(
        parse_model("g (float[2] x, float[2] w) => (y) { k = Neg(w) y = Add(x, k) }", w=generate_normal_floats(2))
    )
    assert_same(session.run(["k"], {"x": generate_normal_floats(2)}), [-generate_normal_floats(2)])
    assert_same(
        session.run(["k"], {"x": generate_normal_floats(2), "w": -generate_normal_floats(2)}),
        [generate_normal_floats(2)],
    )


def test_a_value_of_a_subgraph_is_rejected():
    graph = """g (bool c, float x) => (y) {
        y = If (c) <then_branch = a () => (u) { u = Neg(x) }, else_branch = b () => (v) { v = Abs(x) }> }"""
    with pytest.raises(tenonrt.InvalidArgument, match="no output 'u', and its main graph"):
        create_session(graph).run(["u"], {"c": generate_normal_floats() > 0, "x": generate_normal_floats()})


@pytest.mark.parametrize("changed", ["m.onnx", "data"])
def test_a_modified_file_is_rejected(tmp_path, changed):
    onnx.save(build_model(), tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    session = create_session(tmp_path / "m.onnx")
    (tmp_path / changed).write_bytes(bytes(1000))
    with pytest.raises(tenonrt.Fail, match=f"{changed}' has changed"):
        session.run(["conv"], FEEDS)
    assert_same(session.run(None, FEEDS), compute_expected(["y"]))


def test_a_relative_path_survives_a_change_of_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_model(), "m.onnx")
    session = create_session(tmp_path.joinpath("m.onnx").relative_to(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    assert_same(session.run(["conv"], FEEDS), compute_expected(["conv"]))
