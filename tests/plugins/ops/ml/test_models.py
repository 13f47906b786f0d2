"""Properties of ai.onnx.ml that the samples do not check: compilation, one-time parsing, and large batches."""

from unittest import mock

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt_ops.ml import trees
from tenonrt_testing import assert_matches, tensor, trials_of
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_testing.samples.trees import FEATURES, make_classifier_sample, make_random_forest, make_regressor_sample

PIPELINE = """
<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml": 3]>
pipeline (float[N, 3] x) => (int64[N] label, float[N, 3] scores, float[N, 1] amount,
    int64[N] svm_label, float[N, 2] margins)
    <int64[2] columns = {2, 0}> {
    imputed = ai.onnx.ml.Imputer<imputed_value_floats = [1.0, 2.0, 3.0], replaced_value_float = 0.0>(x)
    scaled = ai.onnx.ml.Scaler<offset = [1.0, 0.5, 0.0], scale = [2.0, 1.0, 0.5]>(imputed)
    selected = ai.onnx.ml.ArrayFeatureExtractor(scaled, columns)
    unit = ai.onnx.ml.Normalizer<norm = "L2">(selected)
    flags = ai.onnx.ml.Binarizer<threshold = 0.5>(x)
    hot = ai.onnx.ml.OneHotEncoder<cats_int64s = [1]>(flags)
    joined = ai.onnx.ml.FeatureVectorizer<inputdimensions = [2, 1]>(unit, hot)
    label, scores = ai.onnx.ml.LinearClassifier<
        coefficients = [1.0, 2.0, -1.0, -2.0, 1.0, 0.5, 0.0, -1.0, 1.0], intercepts = [0.0, 0.1, 0.2],
        classlabels_ints = [7, 8, 9], post_transform = "SOFTMAX">(joined)
    amount = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, -1.0], intercepts = [0.5]>(joined)
    svm_label, margins = ai.onnx.ml.SVMClassifier<
        coefficients = [1.0, -1.0], support_vectors = [1.0, 0.0, -1.0, 0.5], vectors_per_class = [1, 1], rho = [0.1],
        classlabels_ints = [3, 4], kernel_type = "RBF", kernel_params = [0.5, 0.0, 0.0]>(unit)
}
"""


def build_model_and_feeds(sample):
    variant = trials_of([sample])[0].variant
    return variant.build_model(symbolic=True), variant.build_feeds()


def test_numeric_pipeline_compiles_without_fallback():
    model = onnx.parser.parse_model(PIPELINE)
    options = tenonrt.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = tenonrt.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for row_count in (1, 37):
        feeds = {"x": np.random.default_rng(0).integers(-3, 4, (row_count, 3)).astype(np.float32)}
        assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds))


def test_forest_attributes_are_parsed_once():
    model, feeds = build_model_and_feeds(make_regressor_sample(tensor(2, FEATURES), make_random_forest("target", 1)))
    with mock.patch.object(trees, "read_id_based_forest", wraps=trees.read_id_based_forest) as read:
        session = tenonrt.InferenceSession(model.SerializeToString())
        for row_count in (2, 1):
            session.run(None, {"x0": feeds["x0"][:row_count]})
    assert read.call_count == 1


def test_forest_on_batch_of_several_blocks():
    model, feeds = build_model_and_feeds(
        make_classifier_sample(tensor(12345, FEATURES), make_random_forest("class", 3, votes=3), [4, 5, 6])
    )
    assert_matches(tenonrt.InferenceSession(model.SerializeToString()).run(None, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(("votes", "label"), [(5, 0), (6, 1)])
def test_tied_vote_selects_first_class(votes, label):
    """Each tree is one leaf, and each vote is 0.1, which float32 rounds up."""
    names = [
        "nodes_nodeids",
        "nodes_featureids",
        "nodes_truenodeids",
        "nodes_falsenodeids",
        "class_nodeids",
        "class_ids",
    ]
    forest = {name: [0] * votes for name in names}
    forest |= {"nodes_treeids": list(range(votes)), "class_treeids": list(range(votes))}
    forest |= {"nodes_modes": ["LEAF"] * votes, "nodes_values": [0.0] * votes, "class_weights": [0.1] * votes}
    model, feeds = build_model_and_feeds(make_classifier_sample(tensor(1, 1), forest, [0, 1]))
    assert tenonrt.InferenceSession(model.SerializeToString()).run(None, feeds)[0].tolist() == [label]
