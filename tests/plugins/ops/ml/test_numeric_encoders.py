"""Encoders with numeric keys compile, to a table lookup or to a binary search."""

import numpy as np
import onnx
import pytest

import tenonrt
from tests.support.compiler import build_no_fallback_options
from tests.support.models import assert_matches_onnxruntime, create_session, parse_model

CPU = ["CPUExecutionProvider"]
INT64 = np.iinfo(np.int64)
KEYS = {
    "dense": np.array([5, -2, 3, 9]),
    "sparse": np.array([INT64.max, 7, INT64.min, -(10**12), 0, 8, 10**6]),
    "many": np.random.default_rng(0).permutation(300) ** 3,
    "float": np.array([0.5, np.nan, -np.inf, 0.0, 3e38], np.float32),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_numeric_label_encoder_compiles(name):
    keys = KEYS[name]
    is_float = keys.dtype.kind == "f"
    element_type = "float" if is_float else "int64"
    model = parse_model(f"g ({element_type}[n] x) => (int64[n] y) {{ y = ai.onnx.ml.LabelEncoder(x) }}")
    model.opset_import[2].version = 4
    attributes = {f"keys_{element_type}s": keys.tolist(), "values_int64s": list(range(10, 10 + len(keys)))}
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in attributes.items())
    extremes = np.array([-0.0, np.inf] if is_float else [INT64.min, INT64.max], keys.dtype)
    x = np.concatenate([keys, keys - 1, keys + 1, extremes])
    assert_matches_onnxruntime(model, {"x": x}, settings=build_no_fallback_options())


@pytest.mark.parametrize(("category", "text"), [(-4, "-4"), (3, "3"), (0, "0"), (np.nan, "nan")])
def test_a_compiled_one_hot_encoder_names_an_unknown_category(category, text):
    model = "g (float[n] x) => (float[n,2] y) { y = ai.onnx.ml.OneHotEncoder<cats_int64s=[5, 2], zeros=0>(x) }"
    session = create_session(model, CPU, build_no_fallback_options())
    assert session.run(None, {"x": np.float32([2, 5])})[0].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(tenonrt.InvalidArgument, match=f": {text} is not among its categories"):
        session.run(None, {"x": np.float32([2, category])})
