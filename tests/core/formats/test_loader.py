"""Files that are missing, corrupt, invalid or old, or that have external data."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tenonrt
from tenonrt.errors import Error
from tenonrt.plugin import like_input, operator
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model

GRAPH = "g (float[n] x) => (float[n] y) { [first] a = Add(x, w)  [second] y = Mul(a, v) }"
FEEDS = {"x": generate_normal_floats(4)}
EXPECTED = [(generate_normal_floats(4) + generate_normal_floats(4)) * -generate_normal_floats(4)]


def build_model():
    return parse_model(GRAPH, w=generate_normal_floats(4), v=-generate_normal_floats(4))


def test_a_model_loads_from_a_string_a_path_or_bytes(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(build_model(), path)
    for source in (str(path), path, path.read_bytes()):
        assert_same(tenonrt.InferenceSession(source).run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize("name", ["absent.onnx", "."])
def test_a_path_that_is_not_a_file_is_named(tmp_path, name):
    with pytest.raises(tenonrt.NoSuchFile, match=tmp_path.name):
        create_session(tmp_path / name)


def test_a_file_truncated_anywhere_is_rejected():
    model = build_model()
    del model.opset_import[1:]
    data = model.SerializeToString()
    for size in range(len(data)):
        with pytest.raises(tenonrt.InvalidProtobuf, match="the given bytes"):
            create_session(data[:size])


def test_a_corrupt_file_loads_or_raises_a_tenonrt_error():
    data = build_model().SerializeToString()
    rng = random.Random(0)
    rejected_count = 0
    for offset in list(range(len(data))) * 4:
        corrupt_byte = rng.choice([0, 1, 8, 16, 255, rng.randrange(256)])
        try:
            create_session(data[:offset] + bytes([corrupt_byte]) + data[offset + 1 :])
        except Error:
            rejected_count += 1
    assert rejected_count > len(data)


@pytest.mark.parametrize(
    ("nodes", "pattern"),
    [
        ("[n] a = Add(x, y)  y = Neg(a)", r"cycle: Add 'n' reads 'y'"),
        ("[n] y = Add(x, ghost)", r"Add 'n' reads 'ghost'"),
        ("a = Neg(x)", r"Nothing defines the output 'y'"),
        ("y = Neg(x)  [n] y = Abs(x)", r"'y' is redeclared"),
        ("[n] y = Softmax <axes = 1> (x)", r"Softmax 'n': it has no attribute 'axes'"),
        ("[n] y = Softmax <axis = 1.0> (x)", r"Softmax 'n': its attribute 'axis' is FLOAT, but must be INT"),
        ("[n] y = Softmax <axis = 2> (x)", r"Softmax 'n': axis 2 is outside"),
        ("[n] y = Cast(x)", r"Cast 'n': its attribute 'to' is required"),
        ("[n] y = Add(x)", r"Add 'n': it has 1 inputs"),
        ('[n] y = Add(x, "")', r"Add 'n': its input 'B' is required"),
        ("s = Shape(x)  [n] y = Add(x, s)", r"Add 'n': its input 'B' is tensor\(int64\)"),
        ("t = Transpose(x)  [n] y = Add(x, t)", r"Add 'n': shapes \[2, 3\] and \[3, 2\] do not broadcast"),
    ],
)
@pytest.mark.parametrize("action", [create_session, tenonrt.check_model])
def test_an_invalid_graph_is_rejected_with_the_node_and_the_cause(action, nodes, pattern):
    with pytest.raises(tenonrt.InvalidGraph, match=pattern):
        action(parse_model(f"g (float[2, 3] x) => (y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    "fields",
    [{"raw_data": bytes(12)}, {"raw_data": bytes(20)}, {"float_data": [1, 2]}, {}, {"dims": [-4]}, {"data_type": 0}],
)
@pytest.mark.parametrize("in_constant", [False, True])
def test_a_tensor_whose_data_does_not_match_its_shape_is_rejected(fields, in_constant):
    model = parse_model(GRAPH, v=generate_normal_floats(4))
    tensor = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, "dims": [4]} | fields)
    if in_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    with pytest.raises(tenonrt.InvalidGraph, match="tensor 'w'"):
        create_session(model)


def test_an_unknown_operator_says_how_to_add_one():
    pattern = r"Mystery 'n' \(domain 'local', version 1\).*tenonrt.plugin.operator.*tenonrt_operators"
    with pytest.raises(tenonrt.NotImplemented, match=pattern):
        create_session("g (float[n] x) => (y) { i = NonZero(x)  [n] y = local.Mystery(i) }")


def test_an_attribute_that_is_newer_than_the_definition_is_rejected(monkeypatch):
    old = operator("Shape", since=1, shape=like_input)(lambda xp, x: x)
    plugins = tenonrt._plugins.registry.get_registry()
    monkeypatch.setattr(plugins, "operators", type(plugins.operators)({"old": [old]}))
    create_session("g (float[n] x) => (y) { y = Shape <start = 0> (x) }")
    with pytest.raises(tenonrt.NotImplemented, match=r"Shape.*version 21.*older than its attributes \['start'\]"):
        create_session("g (float[n] x) => (y) { y = Shape <start = 1> (x) }")


def test_common_specification_violations_are_tolerated():
    graph = """g (float[-1, 4] x) => (float[?, 4] y) <int64[9] a> {
        y = LayerNormalization(a, w)  a = Neg(x) }"""
    model = parse_model(graph, opset=14, w=generate_normal_floats(4))
    model.opset_import[0].domain = "ai.onnx"
    model.opset_import.add(domain="unused", version=99)
    x = generate_normal_floats(2, 4)
    expected = (x.mean(1, keepdims=True) - x) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * generate_normal_floats(4)
    assert_same(create_session(model).run(None, {"x": x}), [expected])


@pytest.mark.parametrize(
    ("opset", "nodes", "compute"),
    [
        (6, "y = Add <broadcast = 1, axis = 0> (x, w)", lambda x: x + generate_normal_floats(2)[:, None]),
        (4, "y = Reshape <shape = [3, 2]> (x)", lambda x: x.reshape(3, 2)),
        (6, "y = Dropout <is_test = 1> (x)", lambda x: x),
        (1, "y = Relu(x)", lambda x: x.clip(0)),
        (1, "y = Transpose(x)", lambda x: x.T),
    ],
)
def test_an_old_opset_is_converted(opset, nodes, compute):
    model = parse_model(
        f"g (float[2, 3] x, float[2] w) => (float[a, b] y) {{ {nodes} }}",
        opset,
        ir_version=3,
        w=generate_normal_floats(2),
    )
    session = create_session(model)
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert_same(session.run(None, {"x": generate_normal_floats(2, 3)}), [compute(generate_normal_floats(2, 3))])


def test_check_model_is_stricter_than_a_session():
    tenonrt.check_model(build_model())
    with pytest.raises(tenonrt.InvalidGraph, match=r"'y' is declared as tensor\(int64\), but is tensor\(float\)"):
        tenonrt.check_model(parse_model("g (float x) => (int64 y) { y = Neg(x) }"))
    with pytest.raises(tenonrt.InvalidGraph, match="'other', which is not imported"):
        tenonrt.check_model(parse_model("g (float x) => (y) { y = other.Neg(x) }"))


def test_check_model_detects_an_invalid_edit():
    model = tenonrt.load_model(build_model())
    model.graph[0].outputs[0].name = "x"
    with pytest.raises(tenonrt.InvalidGraph, match="2 values named 'x'"):
        tenonrt.check_model(model)
    model.graph.append(model.graph[0])
    with pytest.raises(tenonrt.InvalidGraph, match="Mul 'second' reads 'x', which nothing before it defines"):
        tenonrt.check_model(model)


def save_external_model(path, *locations, offset=0):
    """Writes a model whose two tensors refer to `locations`. Returns the bytes that the data file must hold."""
    model = build_model()
    data = b""
    for tensor, location in zip(model.graph.initializer, locations * 2):
        entries = {"location": location, "offset": len(data) + offset, "length": len(tensor.raw_data)}
        tensor.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in entries.items())
        data += tensor.raw_data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(model.SerializeToString())
    return data


def test_a_data_file_with_two_equivalent_paths_is_opened_once(tmp_path, monkeypatch):
    (tmp_path / "data").write_bytes(save_external_model(tmp_path / "model.onnx", "data", "./data"))
    opened_names = []
    original_open = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *args, **keywords: opened_names.append(path.name) or original_open(path, *args, **keywords),
    )
    tenonrt.load_model(tmp_path / "model.onnx")
    assert opened_names.count("data") == 1
    session = create_session(tmp_path / "model.onnx")
    os.truncate(tmp_path / "data", 0)
    assert_same(session.run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_links_of_the_hugging_face_cache_are_followed(tmp_path, link):
    blobs = tmp_path / "blobs"
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    data = save_external_model(blobs / "1f", "model.onnx_data")
    (blobs / "2e").write_bytes(data)
    snapshot.mkdir(parents=True)
    link(blobs / "1f", snapshot / "model.onnx")
    link(blobs / "2e", snapshot / "model.onnx_data")
    assert_same(create_session(snapshot / "model.onnx").run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize("location", ["../other", "sub/../../other", "{root}/other", "link", "up/other"])
@pytest.mark.parametrize("name", ["{root}/model/model.onnx", "model.onnx", "../model/model.onnx"])
def test_data_may_not_lie_outside_the_models_directory(tmp_path, monkeypatch, location, name):
    directory = tmp_path / "model"
    (tmp_path / "other").write_bytes(save_external_model(directory / "model.onnx", location.format(root=tmp_path)))
    (directory / "link").symlink_to(tmp_path / "other")
    (directory / "up").symlink_to(tmp_path)
    monkeypatch.chdir(directory)
    with pytest.raises(tenonrt.InvalidGraph, match="outside the model's directory"):
        create_session(Path(name.format(root=tmp_path)))


def test_a_missing_or_truncated_data_file_is_named(tmp_path):
    path = tmp_path / "model.onnx"
    data = save_external_model(path, "weights")
    with pytest.raises(tenonrt.NoSuchFile, match="weights' does not exist"):
        create_session(path)
    with pytest.raises(tenonrt.InvalidGraph, match="load it from its path"):
        create_session(path.read_bytes())
    (tmp_path / "weights").write_bytes(data[:-1])
    with pytest.raises(tenonrt.InvalidGraph, match="'v' needs 16 bytes from byte 16 of 'weights', which ends at 31"):
        create_session(path)
    save_external_model(path, "weights", offset=-4)
    with pytest.raises(tenonrt.InvalidGraph, match=r"offset.* -4"):
        create_session(path)


def test_a_constant_inside_a_function_may_be_external(tmp_path):
    body = '<domain: "local", opset_import: ["": 21]> F (x) => (y) { c = Constant <value_int = 0> ()  y = Add(x, c) }'
    model = parse_model("g (float[n] x) => (y) { y = local.F(x) }" + body)
    model.functions[0].node[0].attribute[0].CopyFrom(
        helper.make_attribute("value", onnx.numpy_helper.from_array(generate_normal_floats(4)))
    )
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", **external)
    assert (tmp_path / "data").stat().st_size == 16
    assert_same(create_session(tmp_path / "model.onnx").run(None, FEEDS), [2 * generate_normal_floats(4)])


@pytest.mark.full
def test_a_model_above_two_gibibytes_is_loaded_and_saved(tmp_path):
    size = (2 << 30) + 4096
    model = parse_model("g (int64[n] i) => (uint8[n] y) { y = Gather(w, i) }")
    tensor = model.graph.initializer.add(name="w", data_type=TensorProto.UINT8, dims=[size], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "data").open("wb") as file:
        file.seek(size - 1)
        file.write(b"\x07")
    create_session(
        tmp_path / "model.onnx", settings=tenonrt.SessionOptions(optimized_model_filepath=tmp_path / "saved.onnx")
    )
    assert_same(
        create_session(tmp_path / "saved.onnx", ["CPUExecutionProvider"]).run(None, {"i": [0, size - 1]}),
        [np.uint8([0, 7])],
    )
    (tmp_path / "saved.onnx.data").unlink()
