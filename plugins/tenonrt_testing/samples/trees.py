"""The tree ensembles, on seeded random forests and on single stumps."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.float_outputs import expect_float32_result

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
FEATURES = 5
ROWS = np.random.default_rng(0).integers(-2, 3, (23, FEATURES)).tolist()
"""Whole numbers, like the thresholds, so that many comparisons are ties."""

BY_THE_ATTRIBUTES = "the attributes define this, and the reference leaves it out or fails"
TRANSFORM_APPLIES = "post_transform is 'the transform to apply to the score', however many targets there are"
MISSING_DECIDES = "nodes_missing_value_tracks_true says 'what to do in the presence of a NaN', for every mode"


def make_random_forest(
    prefix: str, targets: int, *, votes: int = 1, low: float = -1, high: float = 1, modes: list[str] = MODES
) -> dict[str, Any]:
    """Uneven trees with gaps in their ids. One is a lone leaf."""
    rng = np.random.default_rng(1)
    nodes: list[tuple[Any, ...]] = []
    leaf_weights: list[tuple[Any, ...]] = []

    def grow(tree: int, node: int, depth: int) -> None:
        if depth == 0 or (node > 1 and rng.random() < 0.25):
            nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
            leaf_weights.extend((tree, node, int(i), rng.uniform(low, high)) for i in rng.permutation(targets)[:votes])
            return
        feature, threshold, missing = rng.integers([0, -2, 0], [FEATURES, 3, 2]).tolist()
        nodes.append((tree, node, str(rng.choice(modes)), feature, float(threshold), missing, 2 * node, 2 * node + 1))
        grow(tree, 2 * node, depth - 1)
        grow(tree, 2 * node + 1, depth - 1)

    for tree, depth in enumerate([3, 0, 5, 1, 4, 4, 2]):
        grow(2 * tree, 1, depth)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids".split()
    forest = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*nodes))}
    return forest | {
        f"{prefix}_{n}": list(c) for n, c in zip(["treeids", "nodeids", "ids", "weights"], zip(*leaf_weights))
    }


def make_stump(prefix: str, ids: list[int], weights: list[float]) -> dict[str, Any]:
    """The first leaf for a feature of 0 or less, else the second."""
    return {
        **{"nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0, 0, 0]},
        **{"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_values": [0.0, 0.0, 0.0]},
        **{"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]},
        **{
            f"{prefix}_treeids": [0, 0],
            f"{prefix}_nodeids": [1, 2],
            f"{prefix}_ids": ids,
            f"{prefix}_weights": weights,
        },
    }


def make_regressor_sample(x: Any, forest: dict[str, Any], **changes: Any) -> Sample:
    attributes = {"n_targets": max(forest["target_ids"]) + 1} | forest | changes
    return Sample("ai.onnx.ml::TreeEnsembleRegressor", x, **{k: v for k, v in attributes.items() if v is not None})


def make_classifier_sample(x: Any, forest: dict[str, Any], labels: list[Any], **changes: Any) -> Sample:
    name = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    return Sample("ai.onnx.ml::TreeEnsembleClassifier", x, **(forest | {name: labels} | changes)).outputs(2)


def make_ensemble_sample(x: Any, dtype: Any = np.float32, **changes: Any) -> Sample:
    """Two trees that hold all seven modes between them, with two sets."""
    attributes = {
        **{"n_targets": 3, "tree_roots": [0, 5], "nodes_featureids": [0, 1, 2, 3, 4, 4, 0, 1]},
        "nodes_modes": np.array([0, 6, 1, 2, 4, 3, 5, 6], np.uint8),
        "nodes_splits": np.array([0, 0, 1, -1, 2, 0, 1, 0], dtype),
        "membership_values": np.array([-2, 1, 2, np.nan, -1, np.nan], dtype),
        **{"nodes_truenodeids": [1, 3, 4, 1, 3, 6, 6, 8], "nodes_trueleafs": [0, 0, 0, 1, 1, 0, 1, 1]},
        **{"nodes_falsenodeids": [2, 0, 5, 2, 4, 7, 7, 9], "nodes_falseleafs": [0, 1, 1, 1, 1, 0, 1, 1]},
        "leaf_targetids": [0, 1, 2, 0, 1, 2, 0, 1, 2, 0],
        "leaf_weights": np.array([3, 1, 4, 1, 5, 7, 2, 6, 5, 3], dtype) / 16,
    }
    return Sample("ai.onnx.ml::TreeEnsemble", x, **(attributes | changes)).over(dtype)


def trust_onnxruntime(*samples: Sample) -> list[Sample]:
    return [sample.trusting("onnxruntime", because=BY_THE_ATTRIBUTES) for sample in samples]


STUMP = make_stump("target", [0, 0], [0.25, 0.75])
SIDES = [[-1], [1]]
VOTES = np.array([3 + 3, 0, 0]) / 16
"""Those of `ensemble` for the row [-1, 0, 0, 0, 0]."""
PROBABILITIES = make_random_forest("target", 3, votes=3, low=0.02, high=0.06)

_OLDER = [
    *(make_regressor_sample(x, make_random_forest("target", 1)) for x in (ROWS, tensor(1, FEATURES + 2))),
    make_regressor_sample(ROWS, make_random_forest("target", 4, votes=2), base_values=[1.0, -2.0, 3.0, 0.5]),
    *trust_onnxruntime(
        *(
            make_regressor_sample(x, make_random_forest("target", 2))
            for x in (tensor(1, FEATURES), tensor(0, FEATURES))
        ),
        *(
            make_regressor_sample(
                ROWS, make_random_forest("target", n, votes=votes), aggregate_function=name, base_values=base
            )
            for name in AGGREGATES
            for n, votes, base in [(1, 1, [0.5]), (2, 2, [0.5, -2.0]), (6, 1, None)]
        ),
        *(make_regressor_sample(ROWS, PROBABILITIES, post_transform=name).within(1e-4, 1e-4) for name in TRANSFORMS),
        make_regressor_sample(ROWS, make_random_forest("target", 6), post_transform="SOFTMAX_ZERO"),
    ),
    make_regressor_sample(SIDES, STUMP, post_transform="LOGISTIC").gives(
        [[0.5621765], [0.6791787]], because=TRANSFORM_APPLIES
    ),
    *(
        make_regressor_sample(
            [[np.nan]], STUMP, nodes_modes=[mode, "LEAF", "LEAF"], nodes_missing_value_tracks_true=[track, 0, 0]
        ).gives([[0.25 if track else 0.75]], because=MISSING_DECIDES)
        for mode in MODES
        for track in (0, 1)
    ),
    *(
        make_regressor_sample(SIDES, STUMP, nodes_modes=[mode, "LEAF", "LEAF"], nodes_values=[np.nan, 0.0, 0.0]).over(
            np.float32
        )
        for mode in MODES
    ),
    make_regressor_sample(SIDES, STUMP, nodes_featureids=[1, 0, 0]).refused("features in its input must be at least 2"),
    make_regressor_sample(SIDES, STUMP, nodes_featureids=[-1, 0, 0]).refused("'nodes_featureids' holds -1"),
    make_regressor_sample(SIDES, STUMP, nodes_truenodeids=[0, 0, 0]).refused("cycle"),
    make_regressor_sample(SIDES, STUMP, nodes_truenodeids=[7, 0, 0]).refused("node 7, which tree 0 lacks"),
    make_regressor_sample(SIDES, STUMP, nodes_nodeids=[0, 1, 1]).refused("same tree id and node id"),
    make_regressor_sample(SIDES, STUMP, nodes_modes=["BRANCH", "LEAF", "LEAF"]).refused("holds 'BRANCH'"),
    make_regressor_sample(SIDES, STUMP, nodes_values=[0.0]).refused("'nodes_values' has 1 entries, but must have 3"),
    make_regressor_sample(SIDES, STUMP, target_ids=[0, 1]).refused("'target_ids' holds 1"),
    make_regressor_sample(SIDES, STUMP, n_targets=None).refused("'n_targets'"),
    make_regressor_sample(SIDES, STUMP, aggregate_function="MEAN").refused("aggregate_function is 'MEAN'"),
    make_regressor_sample(tensor(2, 2, 2), STUMP).refused(r"must be \[rows, features\]"),
    *(
        make_classifier_sample(
            ROWS, make_random_forest("class", 3, votes=3), labels, post_transform=name, base_values=[0.5, 0.0, -1.0]
        )
        for labels in ([9, 4, -7], ["x", "größe", ""])
        for name in TRANSFORMS[:3]
    ),
    make_classifier_sample(ROWS, make_random_forest("class", 4, low=0), [3, 2, 1, 0]),
    make_classifier_sample(ROWS, make_random_forest("class", 1, low=0, high=0.15), ["no", "yes"]),
    make_classifier_sample(ROWS, make_random_forest("class", 1), [5, 7], post_transform="LOGISTIC", base_values=[0.25]),
    *trust_onnxruntime(
        make_classifier_sample(tensor(0, FEATURES), make_random_forest("class", 3), [1, 2, 3]),
        make_classifier_sample(ROWS, make_random_forest("class", 1), [5, 7]),
        make_classifier_sample(SIDES, make_stump("class", [1, 1], [0.25, 0.75]), [5, 7]),
    ),
    *(
        sample.trusting("reference", because="Y is 'the top class for each point', which onnxruntime's is not here")
        for sample in (
            make_classifier_sample(ROWS, make_random_forest("class", 2, votes=2), [5, 7], base_values=[0.5, -0.5]),
            make_classifier_sample(SIDES, make_stump("class", [0, 0], [0.25, 0.75]), [5, 7], post_transform="LOGISTIC"),
        )
    ),
    make_classifier_sample(SIDES, make_stump("class", [0, 2], [0.25, 0.75]), [5, 7]).refused("'class_ids' holds 2"),
    make_classifier_sample(SIDES, make_stump("class", [0, 0], [0.2, 0.7]), [5, 7], classlabels_strings=["a"]).refused(
        "exactly one"
    ),
]

SAMPLES = [
    *map(expect_float32_result, _OLDER),
    *trust_onnxruntime(
        make_regressor_sample(extremes(24, FEATURES), make_random_forest("target", 2, modes=MODES[:-1])).over(
            "f4", "f8"
        )
    ),
    make_regressor_sample(
        [[1 + 1e-12], [1 + 3e-12]], STUMP, nodes_values=None, nodes_values_as_tensor=np.array([1 + 2e-12, 0, 0])
    )
    .over(np.float64)
    .gives(
        np.array([[0.25], [0.75]], np.float32),
        because="nodes_values_as_tensor holds the thresholds in double precision",
    ),
    *(make_ensemble_sample(ROWS, dtype) for dtype in (np.float32, np.float64, np.float16)),
    *trust_onnxruntime(
        *(make_ensemble_sample(ROWS, aggregate_function=number) for number in range(len(AGGREGATES))),
        make_ensemble_sample(ROWS, post_transform=3),
        make_ensemble_sample(ROWS, membership_values=np.array([0, np.nan, 2, 0, np.nan], np.float32)),
        make_ensemble_sample(tensor(0, FEATURES)),
    ),
    make_ensemble_sample(extremes(24, FEATURES), nodes_missing_value_tracks_true=[1, 1, 0, 1, 0, 0, 1, 0]),
    *(
        make_ensemble_sample([[-1, 0, 0, 0, 0]], post_transform=number).gives(
            expected[None].astype(np.float32), because="SOFTMAX is 1 and LOGISTIC 2"
        )
        for number, expected in [(1, np.exp(VOTES) / np.exp(VOTES).sum()), (2, 1 / (1 + np.exp(-VOTES)))]
    ),
    make_ensemble_sample(ROWS, tree_roots=[8]).refused("'tree_roots' holds 8"),
    make_ensemble_sample(ROWS, nodes_truenodeids=[1, 0, 4, 1, 3, 6, 6, 8]).refused("cycle"),
    make_ensemble_sample(ROWS, nodes_truenodeids=[1, 3, 4, 1, 3, 6, 6, 10]).refused("'nodes_truenodeids' holds 10"),
    make_ensemble_sample(ROWS, membership_values=np.array([1, np.nan], np.float32)).refused("has 1 sets, but 2 nodes"),
    make_ensemble_sample(ROWS, n_targets=2).refused("'leaf_targetids' holds 2"),
    make_ensemble_sample(ROWS, post_transform=5).refused("post_transform is 5"),
]
