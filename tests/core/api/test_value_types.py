"""Sequences, maps, optionals, strings, low-precision types and sparse tensors, as inputs and outputs."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tenonrt
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

ZIP = "g (float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (x) }"
VECTORIZE = """g (map(string, float) m) => (float[1, 2] y) {
    y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (m) }"""
OPTIONAL = """g (optional(float[n]) o) => (bool has, optional(float[n]) same) {
    has = OptionalHasElement(o)  same = Identity(o) }"""
SEQUENCE = "g (seq(float[n]) s) => (seq(float[n]) y) { y = Identity(s) }"
LOW_PRECISION_TYPES = [
    element_type for element_type in onnx.TensorProto.DataType.values() if element_type >= onnx.TensorProto.BFLOAT16
]


@pytest.mark.parametrize(
    "model",
    [
        ZIP,
        VECTORIZE,
        OPTIONAL,
        SEQUENCE,
        "g (float[n, ?, 3] x, string s, float[] any) => (float[] y, string t) { y = Transpose(x)  t = Identity(s) }",
        "g (float[-1, 2] x) => (int64[k] y) { y = Shape(x) }",
        "g (float[batch, 4] x, float[4] w) => (float[rows, cols] y) <float[4] w = {1, 2, 3, 4}> { y = Add(x, w) }",
    ],
)
def test_node_args_match_onnxruntime(model):
    session = create_session(model)
    oracle = create_onnxruntime_session(model)
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert list(map(str, getattr(session, method)())) == list(map(str, getattr(oracle, method)()))


def test_maps_are_fed_and_returned_as_dicts():
    assert create_session(ZIP).run(None, {"x": [[1, 2], [3, 4]]}) == [[{7: 1.0, 9: 2.0}, {7: 3.0, 9: 4.0}]]
    session = create_session(VECTORIZE)
    assert_same(session.run(None, {"m": {"b": 2}}), [np.float32([[0, 2]])])
    assert_same(session.run(None, {"m": {}}), [np.float32([[0, 0]])])


def test_a_map_with_an_undefined_key_type_is_rejected():
    model = parse_model(VECTORIZE)
    model.graph.input[0].type.map_type.key_type = 99
    with pytest.raises(tenonrt.InvalidGraph, match="map type 'key_type: 99"):
        create_session(model)


def test_an_optional_may_be_none_or_omitted():
    session = create_session(OPTIONAL)
    for feeds in ({"o": None}, {}):
        assert session.run(None, feeds) == [False, None]
        assert_same(session.run(None, {"o": generate_normal_floats(2)}), [np.array(True), generate_normal_floats(2)])


def test_an_empty_optional_has_no_element():
    session = create_session("g (optional(seq(float[])) o) => (y) { s = OptionalGetElement(o)  y = SequenceLength(s) }")
    with pytest.raises(tenonrt.InvalidArgument, match=r"OptionalGetElement.*empty"):
        session.run(None, {"o": None})
    assert_same(session.run(None, {"o": [generate_normal_floats(1)]}), [to_int64(1)])


def test_a_sequence_result_does_not_alias_its_feed():
    feed = [generate_normal_floats(2), generate_normal_floats(3)]
    (result,) = create_session(SEQUENCE).run(None, {"s": feed})
    assert_same(result, feed)
    assert result is not feed
    assert not any(map(np.shares_memory, result, feed))


@pytest.mark.parametrize(
    ("model", "feeds", "pattern"),
    [
        (
            SEQUENCE,
            {"s": generate_normal_floats(2)},
            r"'s' has type ndarray, but seq\(tensor\(float\)\) expects a list",
        ),
        (SEQUENCE, {"s": [to_int64([1])]}, r"'s' has type tensor\(int64\)"),
        (VECTORIZE, {"m": [1]}, r"'m' has type list, but map\(string,tensor\(float\)\) expects a dict"),
        (VECTORIZE, {"m": {1: 1.0}}, r"'m' has type int.*keys of tensor\(string\)"),
        (VECTORIZE, {"m": {"a": "b"}}, r"'m' has type str.*values of tensor\(float\)"),
        (OPTIONAL, {"o": generate_normal_floats(1, 1)}, r"'o' has rank 2"),
        (ZIP, {"x": None}, r"'x' has type NoneType"),
    ],
)
def test_a_feed_of_the_wrong_type_is_rejected(model, feeds, pattern):
    with pytest.raises(tenonrt.InvalidArgument, match=pattern):
        create_session(model).run(None, feeds)


def test_a_sequence_is_rejected_where_a_tensor_is_required():
    with pytest.raises(tenonrt.InvalidGraph, match=r"Relu.*is seq\(tensor\(float\)\), but must be"):
        create_session("g (seq(float[]) s) => (y) { y = Relu(s) }")


@pytest.mark.parametrize(
    "feed", [["a", "木"], np.array(["a", "木"]), np.array(["a", "木"], object), np.array([b"a", "木".encode()], object)]
)
def test_strings_are_returned_as_object_arrays_of_str(feed):
    model = parse_model("g (string[n] x) => (y) { y = Concat <axis = 0> (x, w) }", w=np.array(["é"], object))
    (y,) = create_session(model).run(None, {"x": feed})
    assert (y.dtype, y.tolist(), set(map(type, y))) == (object, ["a", "木", "é"], {str})


@pytest.mark.parametrize("element_type", LOW_PRECISION_TYPES, ids=onnx.TensorProto.DataType.Name)
def test_low_precision_types_are_fed_stored_saved_and_returned_as_ml_dtypes(element_type, tmp_path):
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    weight = np.resize(np.float32([1, 1, 0.5, 0, 1] if "e8m0" not in dtype.name else [1, 2, 4]), 9001).astype(dtype)
    model = parse_model("g (float[n] x) => (x, w) {}", opset=25, w=weight)
    model.graph.input[0].type.tensor_type.elem_type = element_type
    model.graph.output[0].CopyFrom(model.graph.input[0])
    tenonrt.save_model(tenonrt.load_model(model), tmp_path / "inline.onnx")
    tenonrt.save_model(tenonrt.load_model(model), tmp_path / "outside.onnx", external_data="data")
    for source in (model, tmp_path / "inline.onnx", tmp_path / "outside.onnx"):
        x, w = create_session(source).run(None, {"x": weight[:3]})
        assert x.dtype == w.dtype == getattr(ml_dtypes, dtype.name)
        assert (x.tobytes(), w.tobytes()) == (weight[:3].tobytes(), weight.tobytes())


def build_sparse_tensor(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(to_int64(indices)), [2, 3])


def build_sparse_model(indices, *, in_constant=False):
    model = parse_model("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    if in_constant:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=build_sparse_tensor(indices)))
    else:
        model.graph.sparse_initializer.append(build_sparse_tensor(indices))
    return model


@pytest.mark.parametrize("in_constant", [False, True])
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_is_read_as_dense(indices, in_constant):
    assert_matches_onnxruntime(
        build_sparse_model(indices, in_constant=in_constant), {"x": generate_normal_floats(2, 3)}
    )


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 1], [2, 0]], [1]])
def test_invalid_sparse_indices_are_rejected(indices):
    with pytest.raises(tenonrt.InvalidGraph, match=r"sparse tensor 'w' of shape \[2, 3\]"):
        create_session(build_sparse_model(indices))


@pytest.mark.parametrize(
    "model", [parse_model(ZIP), parse_model(VECTORIZE), parse_model(OPTIONAL), build_sparse_model([1, 5])]
)
def test_maps_and_sparse_tensors_survive_saving(model):
    saved = tenonrt.to_proto(tenonrt.load_model(model)).graph
    for field in ("input", "output", "sparse_initializer", "initializer"):
        assert list(getattr(saved, field)) == list(getattr(model.graph, field))
