"""Linear models."""

from typing import NamedTuple

import numpy as np

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, operator
from tenonrt_ops.attributes import Attributes, HostArray, read_array, read_choice, read_matrix, read_typed_array
from tenonrt_ops.ml import DOMAIN
from tenonrt_ops.ml.scores import (
    POST_TRANSFORMS,
    PROBABILITY_TRANSFORMS,
    expand_binary_score,
    find_best_class,
    gather_labels,
    get_row_count,
    infer_classifier_types,
    to_matrix,
)


class LinearModel(NamedTuple):
    weights: HostArray  # [features, targets]
    intercepts: HostArray
    post_transform: str

    def compute_scores(self, xp: Namespace, x: Array) -> Array:
        x = to_matrix(xp, x, np.float64 if x.dtype == np.float64 else np.float32)
        return xp.matmul(x, xp.constant(self.weights, x.dtype)) + xp.constant(self.intercepts, x.dtype)


def _read_model(attributes: Attributes, target_count: int) -> LinearModel:
    weights = read_matrix(attributes, "coefficients", np.float32, target_count).T
    intercepts = read_array(attributes, "intercepts", np.float32)
    if intercepts.size != target_count:  # onnxruntime ignores them too.
        intercepts = np.zeros(target_count, np.float32)
    return LinearModel(weights, intercepts, read_choice(attributes, "post_transform", POST_TRANSFORMS))


def infer_regressor_shape(x: TensorType, *, prepared: LinearModel) -> TensorType:
    feature_count, target_count = prepared.weights.shape
    return TensorType(np.float32, [get_row_count(x, feature_count), target_count])


@operator(
    "LinearRegressor",
    domain=DOMAIN,
    shape=infer_regressor_shape,
    prepare=lambda attributes: _read_model(attributes, attributes["targets"]),
)
def linear_regressor(xp: Namespace, x: Array, *, prepared: LinearModel) -> Array:
    return POST_TRANSFORMS[prepared.post_transform](xp, prepared.compute_scores(xp, x))


def _read_classifier(attributes: Attributes) -> tuple[LinearModel, HostArray]:
    labels = read_typed_array(attributes, "classlabels_")
    target_count = len(attributes["intercepts"] or labels)
    if target_count != len(labels) and (target_count, len(labels)) != (1, 2):
        raise InvalidArgument(f"it has {target_count} intercepts, but {len(labels)} class labels")
    return _read_model(attributes, target_count), labels


def infer_classifier_shape(x: TensorType, *, prepared: tuple[LinearModel, HostArray]) -> list[TensorType]:
    model, labels = prepared
    return infer_classifier_types(get_row_count(x, len(model.weights)), labels, len(labels))


@operator("LinearClassifier", domain=DOMAIN, shape=infer_classifier_shape, prepare=_read_classifier)
def linear_classifier(xp: Namespace, x: Array, *, prepared: tuple[LinearModel, HostArray]) -> list[Array]:
    model, labels = prepared
    scores = model.compute_scores(xp, x)
    if len(model.intercepts) == len(labels):
        class_indices = find_best_class(xp, scores)
    else:
        class_indices = scores > 0
        scores = expand_binary_score(xp, scores, model.post_transform in PROBABILITY_TRANSFORMS)
    return [gather_labels(xp, labels, class_indices), POST_TRANSFORMS[model.post_transform](xp, scores)]
