"""The tree ensemble operators. A node's `prepared` is an `Ensemble`, which holds everything that a kernel needs."""

from typing import NamedTuple

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, TensorType, operator, require_at_least
from tenonrt_ops.attributes import Attributes, HostArray, read_array, read_choice, read_typed_array
from tenonrt_ops.ml import DOMAIN
from tenonrt_ops.ml.forest import Forest
from tenonrt_ops.ml.scores import (
    POST_TRANSFORMS,
    PROBABILITY_TRANSFORMS,
    expand_binary_score,
    find_best_class,
    gather_labels,
    get_matrix_shape,
    infer_classifier_types,
    to_matrix,
)
from tenonrt_ops.ml.tree_formats import AGGREGATES, read_id_based_forest, read_indexed_forest, validate_target_count


class BinaryScore(NamedTuple):
    """Describes a binary classifier whose leaves all vote in one column, which is the second class's score."""

    column: int
    is_probability: bool
    """Whether the decision threshold is 0.5 instead of 0."""
    derives_both_scores: bool
    """Whether the output scores of both classes are derived from that column."""


class Ensemble(NamedTuple):
    forest: Forest
    base_values: HostArray  # float64 [targets]: added to the aggregated votes
    post_transform: str
    labels: HostArray = np.empty(0)
    binary: BinaryScore | None = None

    def get_row_count(self, x: TensorType) -> Dim:
        row_count, feature_count = get_matrix_shape(x)
        require_at_least(feature_count, self.forest.feature_count, "the number of features in its input")
        return row_count

    def compute_scores(self, xp: Namespace, x: Array) -> Array:
        # Integers are rounded to float32, as the libraries that train on them do.
        x = to_matrix(xp, x, np.float64 if x.dtype == np.float64 else np.float32)
        votes_type = TensorType(np.float64, [x.shape[0], self.forest.target_count])
        votes = xp.call_extern_kernel(
            self.forest, lambda xp, forest, x: forest.compute_scores(xp.library, x), votes_type, x
        )
        return votes + xp.constant(self.base_values, np.float64)


def _read_ensemble(attributes: Attributes) -> Ensemble:
    forest = read_indexed_forest(attributes)
    post_transform = read_choice(attributes, "post_transform", range(len(POST_TRANSFORMS)))
    return Ensemble(forest, np.zeros(forest.target_count), list(POST_TRANSFORMS)[post_transform])


def _read_regressor(attributes: Attributes) -> Ensemble:
    target_count = validate_target_count(attributes["n_targets"] or 0)
    forest = read_id_based_forest(
        attributes, "target", target_count, read_choice(attributes, "aggregate_function", AGGREGATES)
    )
    base_values = np.resize(read_array(attributes, "base_values", np.float64, target_count, 0), target_count)
    return Ensemble(forest, base_values, read_choice(attributes, "post_transform", POST_TRANSFORMS))


def _read_classifier(attributes: Attributes) -> Ensemble:
    labels = read_typed_array(attributes, "classlabels_")
    post_transform = read_choice(attributes, "post_transform", POST_TRANSFORMS)
    forest = read_id_based_forest(attributes, "class", len(labels), "SUM")
    base_values = read_array(attributes, "base_values", np.float64, len(labels), 0, 1 if len(labels) == 2 else 0)
    columns = set(attributes["class_ids"] or ())
    binary = None
    if len(labels) == 2 and len(columns) == 1:
        is_probability = post_transform in PROBABILITY_TRANSFORMS and bool((forest.weights >= 0).all())
        binary = BinaryScore(min(columns), is_probability, derives_both_scores=columns == {0} and len(base_values) < 2)
    return Ensemble(forest, np.resize(base_values, len(labels)), post_transform, labels, binary)


def infer_ensemble_shape(x: TensorType, *, prepared: Ensemble) -> TensorType:
    return TensorType(x.dtype, [prepared.get_row_count(x), prepared.forest.target_count])


def infer_regressor_shape(x: TensorType, *, prepared: Ensemble) -> TensorType:
    return TensorType(np.float32, infer_ensemble_shape(x, prepared=prepared).shape)


def infer_classifier_shape(x: TensorType, *, prepared: Ensemble) -> list[TensorType]:
    return infer_classifier_types(prepared.get_row_count(x), prepared.labels, len(prepared.labels))


def _regress(xp: Namespace, x: Array, *, prepared: Ensemble) -> Array:
    return POST_TRANSFORMS[prepared.post_transform](xp, prepared.compute_scores(xp, x))


tree_ensemble = operator("TreeEnsemble", domain=DOMAIN, since=5, shape=infer_ensemble_shape, prepare=_read_ensemble)(
    _regress
)
tree_ensemble_regressor = operator(
    "TreeEnsembleRegressor", domain=DOMAIN, shape=infer_regressor_shape, prepare=_read_regressor
)(_regress)


@operator("TreeEnsembleClassifier", domain=DOMAIN, shape=infer_classifier_shape, prepare=_read_classifier)
def tree_ensemble_classifier(xp: Namespace, x: Array, *, prepared: Ensemble) -> list[Array]:
    # Rounding first keeps a tied vote tied: in float64, five times float32(0.1) exceeds 0.5.
    scores = xp.cast(prepared.compute_scores(xp, x), np.float32)
    binary = prepared.binary
    if binary is None:
        class_indices = find_best_class(xp, scores)
    else:
        score = xp.slice(scores, 1, binary.column, 1)
        class_indices = score > (0.5 if binary.is_probability else 0)
        scores = expand_binary_score(xp, score, binary.is_probability) if binary.derives_both_scores else scores
    return [gather_labels(xp, prepared.labels, class_indices), POST_TRANSFORMS[prepared.post_transform](xp, scores)]
