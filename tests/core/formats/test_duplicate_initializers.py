"""Of several initializers with one name the last is used, however each is encoded."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tenonrt
from tests.support.compiler import build_options
from tests.support.models import assert_same, create_onnxruntime_session, create_session, parse_model

DENSE_ENCODINGS = ["raw", "typed", "external"]
ENCODING_PAIRS = [*itertools.product(DENSE_ENCODINGS, [*DENSE_ENCODINGS, "sparse"]), ("sparse", "sparse")]
MAIN_GRAPH = "g (bool c) => (float[] y) { y = Neg(w) }"
SUBGRAPH = """g (bool c) => (float[] y) { y = If (c) <then_branch = a () => (float[] p) { p = Neg(w) },
    else_branch = b () => (float[] q) { q = Constant <value = float[1] {0}> () }> }"""
FEEDS = {"c": np.array(True)}


def add_initializer(graph, array, encoding, data_path):
    tensor = numpy_helper.from_array(array, "w")
    if encoding == "sparse":
        indices = numpy_helper.from_array(np.arange(array.size))
        graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, array.shape))
        return
    if encoding == "typed":
        tensor = helper.make_tensor("w", tensor.data_type, array.shape, array)
    if encoding == "external":
        data_path.write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, data_path.name)
        tensor.ClearField("raw_data")
    graph.initializer.append(tensor)


def save_duplicates(directory, text, arrays, encodings):
    model = parse_model(text)
    graph = model.graph if text == MAIN_GRAPH else model.graph.node[0].attribute[0].g
    for index, (array, encoding) in enumerate(zip(arrays, encodings)):
        add_initializer(graph, array, encoding, directory / f"data{index}")
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory / "model.onnx"


@pytest.mark.parametrize("text", [MAIN_GRAPH, SUBGRAPH], ids=["main graph", "subgraph"])
@pytest.mark.parametrize("encodings", ENCODING_PAIRS, ids="-".join)
@pytest.mark.parametrize(
    ("first", "last"),
    [
        (np.float32([1, 1]), np.float32([2, 3])),
        (np.ones(1000, np.float32), np.arange(1000, dtype=np.float32)),
        (np.ones(7, np.int64), np.float32([2, 3])),
    ],
    ids=["small", "large", "other type"],
)
def test_the_last_is_used(tmp_path, text, encodings, first, last):
    path = save_duplicates(tmp_path, text, [first, last], encodings)
    for level in (0, 99):
        assert_same(
            create_session(path, settings=build_options(graph_optimization_level=level)).run(None, FEEDS), [-last]
        )


@pytest.mark.parametrize("encodings", ENCODING_PAIRS[:-1], ids="-".join)
def test_onnxruntime_agrees_on_small_tensors_of_the_main_graph(tmp_path, encodings):
    path = save_duplicates(tmp_path, MAIN_GRAPH, [np.float32([1, 1]), np.float32([2, 3])], encodings)
    assert_same(create_session(path).run(None, FEEDS), create_onnxruntime_session(path).run(None, FEEDS))


def test_the_data_file_of_a_shadowed_initializer_is_not_read(tmp_path):
    path = save_duplicates(tmp_path, MAIN_GRAPH, np.float32([[1], [2], [3]]), ["external", "raw", "typed"])
    (tmp_path / "data0").unlink()
    assert_same(create_session(path).run(None, FEEDS), [np.float32([-3])])


def test_the_last_in_an_ort_file_is_used_though_it_holds_strings(tmp_path):
    graph = "g () => (float[1] y, string[1] z) { y = Identity(weight_a)  z = Identity(weight_b) }"
    model = parse_model(graph, weight_a=np.float32([1]), weight_b=np.array(["last"], object))
    tenonrt.save_model(tenonrt.load_model(model), tmp_path / "model.ort")
    renamed = (tmp_path / "model.ort").read_bytes().replace(b"weight_b", b"weight_a")
    assert_same(create_session(renamed).run(["z"], {}), [np.array(["last"], object)])


def test_the_last_is_the_default_of_an_input():
    model = parse_model("g (float[1] w) => (float[1] y) { y = Neg(w) }", w=np.float32([1]))
    add_initializer(model.graph, np.float32([2]), "typed", None)
    session = create_session(model)
    assert_same(session.run(None, {}), [np.float32([-2])])
    assert_same(session.run(None, {"w": np.float32([5])}), [np.float32([-5])])


def test_a_node_may_not_redefine_an_initializer():
    model = parse_model(
        "g () => (float[1] y) { w = Constant <value = float[1] {2}> ()  y = Neg(w) }", w=np.float32([1])
    )
    with pytest.raises(tenonrt.InvalidGraph, match="'w' is both an initializer and an output of a 'Constant' node"):
        create_session(model)
