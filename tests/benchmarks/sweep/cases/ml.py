"""The operators of classical machine learning."""

import numpy as np
from onnx import numpy_helper

from tests.benchmarks.sweep.case import ML_DOMAIN, Case
from tests.benchmarks.sweep.cases.text import WORDS
from tests.benchmarks.sweep.operands import (
    draw_choices,
    draw_floats,
    draw_integers,
    feed,
    transform_operand,
)

_FEATURE_COUNT = 32
_CLASSES = [0, 1, 2]
_TREE_DEPTH = 6


def list_cases(size):
    return [*_list_preprocessing_cases(size), *_list_linear_cases(size), *_list_tree_cases(size)]


def _make_case(op_type, /, *operands, **attributes):
    return Case(f"{ML_DOMAIN}.{op_type}", *operands, **attributes)


def _list_preprocessing_cases(size):
    table = draw_floats(size.samples, _FEATURE_COUNT)
    sparse_table = transform_operand(lambda x: np.where(x > 0.8, np.nan, x), table)
    per_feature = draw_floats(_FEATURE_COUNT)
    words = draw_choices(WORDS, size.samples)
    codes = draw_integers(size.samples, high=len(WORDS))
    indices = range(len(WORDS))
    return [
        _make_case("ArrayFeatureExtractor", table, [0, 3, 4, 9]),
        _make_case("Binarizer", table),
        _make_case("FeatureVectorizer", table, table, inputdimensions=[_FEATURE_COUNT] * 2),
        _make_case("Imputer", sparse_table, imputed_value_floats=per_feature, replaced_value_float=np.nan),
        _make_case("Normalizer", table, norm="L2"),
        _make_case("Scaler", table, offset=per_feature, scale=per_feature),
        _make_case("CategoryMapper", words, cats_strings=WORDS, cats_int64s=indices),
        _make_case("LabelEncoder", words, keys_strings=WORDS, values_int64s=indices),
        _make_case("LabelEncoder", codes, keys_int64s=indices, values_int64s=indices[::-1]).replace(variant="integers"),
        _make_case("OneHotEncoder", words, cats_strings=WORDS),
        _make_case("OneHotEncoder", codes, cats_int64s=indices).replace(variant="integers"),
        _make_case("CastMap", feed(dict.fromkeys(range(size.hidden), 1.5))),
        _make_case("DictVectorizer", feed(dict.fromkeys(WORDS[: size.tokens], 1.5)), string_vocabulary=WORDS),
        _make_case("ZipMap", draw_floats(size.samples, len(_CLASSES)), classlabels_int64s=_CLASSES),
    ]


def _list_linear_cases(size):
    table = draw_floats(size.samples, _FEATURE_COUNT)
    class_count = len(_CLASSES)
    vector_count = class_count * size.channels
    kernel = {
        "kernel_type": "RBF",
        "kernel_params": [0.05, 0.0, 3.0],
        "support_vectors": draw_floats(vector_count * _FEATURE_COUNT),
    }
    classifier = _make_case(
        "SVMClassifier",
        table,
        classlabels_ints=_CLASSES,
        vectors_per_class=[size.channels] * class_count,
        coefficients=draw_floats((class_count - 1) * vector_count),
        rho=draw_floats(class_count),
        **kernel,
    ).replace(output_count=2)
    calibration = {"prob_a": [-2.0] * class_count, "prob_b": [0.1] * class_count}
    return [
        _make_case("LinearRegressor", table, coefficients=draw_floats(_FEATURE_COUNT), intercepts=[0.5]),
        _make_case(
            "LinearClassifier",
            table,
            classlabels_ints=_CLASSES,
            coefficients=draw_floats(class_count * _FEATURE_COUNT),
            intercepts=draw_floats(class_count),
            post_transform="SOFTMAX",
        ).replace(output_count=2),
        _make_case(
            "SVMRegressor", table, n_supports=vector_count, coefficients=draw_floats(vector_count), rho=[0.5], **kernel
        ),
        classifier,
        classifier.replace(variant="probabilities", attributes=classifier.attributes | calibration),
    ]


def _list_tree_cases(size):
    """Each tree is complete, with its nodes in heap order: the children of node `i` are `2i + 1` and `2i + 2`."""
    table = draw_floats(size.samples, _FEATURE_COUNT)
    tree_count = size.channels
    branch_count = 2**_TREE_DEPTH - 1
    tree_ids, node_ids = np.divmod(np.arange(tree_count * (2 * branch_count + 1)), 2 * branch_count + 1)
    is_branch = node_ids < branch_count
    rng = np.random.default_rng(0)
    features = rng.integers(0, _FEATURE_COUNT, len(node_ids))
    thresholds = rng.uniform(-1, 1, len(node_ids)).astype(np.float32)
    leaf_weights = rng.random(np.sum(~is_branch), np.float32)
    leaf_classes = rng.choice(_CLASSES, len(leaf_weights))
    nodes = {
        "nodes_treeids": tree_ids,
        "nodes_nodeids": node_ids,
        "nodes_featureids": features,
        "nodes_values": thresholds,
        "nodes_modes": np.where(is_branch, "BRANCH_LEQ", "LEAF"),
        "nodes_truenodeids": np.where(is_branch, 2 * node_ids + 1, 0),
        "nodes_falsenodeids": np.where(is_branch, 2 * node_ids + 2, 0),
    }

    def describe_leaves(prefix, targets):
        fields = {
            "treeids": tree_ids[~is_branch],
            "nodeids": node_ids[~is_branch],
            "ids": targets,
            "weights": leaf_weights,
        }
        return {f"{prefix}_{name}": values for name, values in fields.items()}

    def describe_links(prefix, offset):
        """Version 5 numbers the branches and the leaves separately, across all trees."""
        children = 2 * node_ids[is_branch] + offset
        is_leaf = children >= branch_count
        leaf_ids = tree_ids[is_branch] * (branch_count + 1) + children - branch_count
        branch_ids = tree_ids[is_branch] * branch_count + children
        return {f"{prefix}leafs": is_leaf.astype(int), f"{prefix}nodeids": np.where(is_leaf, leaf_ids, branch_ids)}

    tables = {
        "tree_roots": np.arange(tree_count) * branch_count,
        "nodes_featureids": features[is_branch],
        "nodes_splits": numpy_helper.from_array(thresholds[is_branch]),
        "nodes_modes": numpy_helper.from_array(np.zeros(tree_count * branch_count, np.uint8)),
        "leaf_targetids": leaf_classes,
        "leaf_weights": numpy_helper.from_array(leaf_weights),
        **describe_links("nodes_true", 1),
        **describe_links("nodes_false", 2),
    }
    return [
        _make_case("TreeEnsembleRegressor", table, n_targets=1, **nodes, **describe_leaves("target", 0 * leaf_classes)),
        _make_case(
            "TreeEnsembleClassifier",
            table,
            classlabels_int64s=_CLASSES,
            **nodes,
            **describe_leaves("class", leaf_classes),
        ).replace(output_count=2),
        _make_case("TreeEnsemble", table, n_targets=len(_CLASSES), **tables).at_opset(5, ML_DOMAIN),
    ]
