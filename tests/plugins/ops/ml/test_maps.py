"""The operators with map inputs or outputs, which the samples cannot express."""

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper

import tenonrt
from tenonrt.errors import Error
from tenonrt_testing import assert_matches
from tenonrt_testing.oracles import run_onnxruntime

FLOAT = TensorProto.FLOAT
DOUBLE = TensorProto.DOUBLE
INT64 = TensorProto.INT64
STRING = TensorProto.STRING
FLOAT_TENSOR = helper.make_tensor_type_proto(FLOAT, None)


def make_map_type(key, value):
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


def build_ml_model(op_type, input_type, **attributes):
    node = helper.make_node(op_type, ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    graph = helper.make_graph([node], "g", [helper.make_value_info("x", input_type)], [ValueInfoProto(name="y")])
    opsets = [helper.make_opsetid("ai.onnx.ml", 3), helper.make_opsetid("", 21)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_model(model, x):
    return tenonrt.InferenceSession(model.SerializeToString()).run(None, {"x": x})


def assert_matches_onnxruntime(model, x):
    assert_matches(run_model(model, x), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [9, -1, 4]}, {"classlabels_strings": ["b", "größe", ""]}])
@pytest.mark.parametrize("shape", [(3,), (0, 3), (4, 3)])
def test_zip_map(labels, shape):
    assert_matches_onnxruntime(
        build_ml_model("ZipMap", FLOAT_TENSOR, **labels), np.random.default_rng(0).random(shape, np.float32)
    )


@pytest.mark.parametrize(
    ("key", "value", "x"),
    [
        (STRING, FLOAT, {"c": 0.1, "a": -4.0, "unknown": 7.0}),
        (INT64, FLOAT, {7: 0.5, 8: 1.0, -1: 2.0}),
    ],
)
def test_dict_vectorizer(key, value, x):
    vocabulary = {"string_vocabulary": ["a", "c", "b"]} if key == STRING else {"int64_vocabulary": [-1, 3, 7]}
    assert_matches_onnxruntime(build_ml_model("DictVectorizer", make_map_type(key, value), **vocabulary), x)


@pytest.mark.parametrize(
    ("key", "value", "x", "expected"),
    [
        (STRING, FLOAT, {}, np.zeros((1, 3), np.float32)),
        (STRING, INT64, {"c": 1 << 60}, np.array([[0, 1 << 60, 0]])),
        (STRING, DOUBLE, {"b": 0.1}, np.array([[0, 0, 0.1]])),
        (INT64, DOUBLE, {3: 0.1}, np.array([[0, 0.1, 0]])),
        (INT64, STRING, {7: "seven"}, np.array([["", "", "seven"]], object)),
    ],
)
def test_dict_vectorizer_keeps_values_that_onnxruntime_cannot_be_fed(key, value, x, expected):
    vocabulary = {"string_vocabulary": ["a", "c", "b"]} if key == STRING else {"int64_vocabulary": [-1, 3, 7]}
    [y] = run_model(build_ml_model("DictVectorizer", make_map_type(key, value), **vocabulary), x)
    np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("map_attributes", [{}, {"map_form": "SPARSE", "max_map": 6}])
def test_cast_map(cast_to, map_attributes):
    assert_matches_onnxruntime(
        build_ml_model("CastMap", make_map_type(INT64, FLOAT), cast_to=cast_to, **map_attributes),
        {4: 0.1, 0: -2.75, 1: 1e6},
    )


@pytest.mark.parametrize(
    ("cast_to", "expected"),
    [("TO_FLOAT", np.float32([[-3, 12]])), ("TO_INT64", np.int64([[-3, 12]])), ("TO_STRING", np.array([["-3", "12"]]))],
)
def test_cast_map_reads_strings(cast_to, expected):
    assert_matches(
        run_model(build_ml_model("CastMap", make_map_type(INT64, STRING), cast_to=cast_to), {5: "12", 2: "-3"}),
        [expected],
    )


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (
            build_ml_model("ZipMap", FLOAT_TENSOR, classlabels_int64s=[1, 2]),
            np.zeros((1, 3), np.float32),
            "are 3 and 2",
        ),
        (build_ml_model("ZipMap", FLOAT_TENSOR), np.zeros((1, 3), np.float32), "exactly one of"),
        (
            build_ml_model("DictVectorizer", make_map_type(INT64, FLOAT), string_vocabulary=["a"]),
            {1: 1.0},
            "its keys are",
        ),
        (build_ml_model("DictVectorizer", make_map_type(INT64, FLOAT)), {1: 1.0}, "int64_vocabulary"),
        (build_ml_model("CastMap", make_map_type(INT64, FLOAT), map_form="SPARSE", max_map=2), {2: 1.0}, "from 0 to 1"),
        (build_ml_model("CastMap", make_map_type(INT64, FLOAT), cast_to="TO_BOOL"), {2: 1.0}, "cast_to is 'TO_BOOL'"),
        (build_ml_model("CastMap", make_map_type(INT64, STRING)), {2: "two"}, "cannot be parsed as float32.*'two'"),
    ],
)
def test_invalid_node_or_input_is_rejected(model, x, message):
    with pytest.raises(Error, match=message):
        run_model(model, x)
