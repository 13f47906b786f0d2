"""Tree ensembles."""

import collections
import itertools
import random

import numpy as np
import onnx

from tests.support.compiler import build_model, generate_floats

ML_DOMAIN = "ai.onnx.ml"
ORDERING_MODES = ["LEQ", "LT", "GTE", "GT"]
BRANCH_MEMBER = 6
TREE_COUNT = 11
TARGET_COUNT = 3


def build_single_node_model(signature, op_type, opset, attributes):
    model = onnx.load_from_string(build_model(f"{signature} {{ y = Identity(x) }}"))
    model.graph.node[0].CopyFrom(onnx.helper.make_node(op_type, "x", "y", domain=ML_DOMAIN, **attributes))
    model.opset_import.add(domain=ML_DOMAIN, version=opset)
    return model.SerializeToString()


def generate_tree_attributes(max_leaf_count, modes, votes_per_leaf, feature_count, thresholds):
    """Random trees, of which the first two have `max_leaf_count` leaves."""
    rng = random.Random(max_leaf_count)
    attributes = collections.defaultdict(list)

    def add_subtree(tree, leaf_count, node_ids):
        node_id = next(node_ids)
        index = len(attributes["nodes_nodeids"])
        is_leaf = leaf_count == 1
        fields = {
            "treeids": tree,
            "nodeids": node_id,
            "truenodeids": 0,
            "falsenodeids": 0,
            "featureids": rng.randrange(feature_count),
            "values": rng.choice(thresholds),
            "modes": "LEAF" if is_leaf else f"BRANCH_{rng.choice(modes)}",
            "missing_value_tracks_true": rng.randrange(2),
        }
        for name, value in fields.items():
            attributes[f"nodes_{name}"].append(value)
        if is_leaf:
            for vote in range(votes_per_leaf):
                attributes["target_treeids"].append(tree)
                attributes["target_nodeids"].append(node_id)
                attributes["target_ids"].append((tree + vote) % TARGET_COUNT)
                attributes["target_weights"].append(rng.uniform(-1, 1))
        else:
            left_count = rng.randrange(1, leaf_count)
            attributes["nodes_truenodeids"][index] = add_subtree(tree, left_count, node_ids)
            attributes["nodes_falsenodeids"][index] = add_subtree(tree, leaf_count - left_count, node_ids)
        return node_id

    for tree in range(TREE_COUNT):
        add_subtree(tree, max_leaf_count if tree < 2 else rng.randint(1, max_leaf_count), itertools.count())
    return attributes


def build_forest_case(
    max_leaf_count, modes, dtype="float", votes_per_leaf=1, aggregate="SUM", feature_count=6, extra_threshold_count=0
):
    """The features take the values of the thresholds, which include the infinities and both zeros, and NaN."""
    thresholds = [0.0, -0.0, 0.1, 1.5, -2.25, 1e-45, 3e38, np.inf, -np.inf, *range(extra_threshold_count)]
    trees = generate_tree_attributes(max_leaf_count, modes, votes_per_leaf, feature_count, thresholds)
    attributes = {"n_targets": TARGET_COUNT, "aggregate_function": aggregate, **trees}
    column_count = feature_count + 1
    signature = f"({dtype}[n,{column_count}] x) => (float[n,{TARGET_COUNT}] y)"
    source = build_single_node_model(signature, "TreeEnsembleRegressor", 3, attributes)
    values = np.array([*thresholds, np.nan], {"float": np.float32, "double": np.float64}[dtype])
    row_counts = (0, 1, 64, 263, 331)
    return source, [{"x": np.random.default_rng(rows).choice(values, (rows, column_count))} for rows in row_counts]


def build_set_membership_case():
    """A chain of membership tests, in sets of every size up to 9, some of which NaN passes."""
    sets = [np.random.default_rng(size).permutation(12)[:size] for size in range(1, 10)]
    members = np.concatenate([[*set_members, np.nan] for set_members in sets]).astype(np.float32)
    to_tensor = onnx.numpy_helper.from_array
    branch_count = len(sets)
    attributes = {
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_featureids": [0, 1, 2] * 3,
        "nodes_splits": to_tensor(np.zeros(branch_count, np.float32)),
        "nodes_modes": to_tensor(np.full(branch_count, BRANCH_MEMBER, np.uint8)),
        "nodes_missing_value_tracks_true": [0, 0, 0, 1] * 2 + [0],
        "nodes_truenodeids": range(branch_count),
        "nodes_trueleafs": [1] * branch_count,
        "nodes_falsenodeids": range(1, branch_count + 1),
        "nodes_falseleafs": [0] * (branch_count - 1) + [1],
        "membership_values": to_tensor(members),
        "leaf_targetids": [0] * (branch_count + 1),
        "leaf_weights": to_tensor(generate_floats(branch_count + 1)),
    }
    source = build_single_node_model("(float[n,3] x) => (float[n,1] y)", "TreeEnsemble", 5, attributes)
    values = np.float32([*range(-1, 13), 2.5, np.nan])
    return source, [{"x": np.random.default_rng(0).choice(values, (999, 3))}]


CASES = {
    "forest-small": lambda: build_forest_case(32, ORDERING_MODES, aggregate="AVERAGE"),
    "forest-deep": lambda: build_forest_case(
        200, [*ORDERING_MODES, "EQ", "NEQ"], votes_per_leaf=2, aggregate="AVERAGE"
    ),
    "forest-many-thresholds": lambda: build_forest_case(
        256, ORDERING_MODES, votes_per_leaf=2, aggregate="MIN", feature_count=1, extra_threshold_count=2000
    ),
    "forest-wide": lambda: build_forest_case(99, ORDERING_MODES, "double", aggregate="MAX", feature_count=100),
    "forest-of-sets": build_set_membership_case,
    "forest-double": lambda: build_forest_case(9, [*ORDERING_MODES, "EQ"], "double"),
}
