"""Support vector machines, in libsvm's layout. Their sums have heavy cancellation, so they are computed in float64."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, operator
from tenonrt_ops.attributes import (
    Attributes,
    HostArray,
    read_array,
    read_choice,
    read_matrix,
    read_prefix,
    read_typed_array,
)
from tenonrt_ops.ml import DOMAIN
from tenonrt_ops.ml.pairwise_coupling import couple_probabilities
from tenonrt_ops.ml.scores import (
    POST_TRANSFORMS,
    expand_binary_score,
    find_best_class,
    gather_labels,
    get_row_count,
    infer_classifier_types,
    to_matrix,
)


class Kernel(NamedTuple):
    vectors: HostArray  # [features, vectors]
    kernel_type: str = "LINEAR"
    gamma: float = 0
    coef0: float = 0
    degree: float = 0

    def evaluate(self, xp: Namespace, x: Array) -> Array:
        x = to_matrix(xp, x, np.float64)
        vectors = xp.constant(self.vectors, x.dtype)
        dot_products = xp.matmul(x, vectors)
        if self.kernel_type == "RBF":
            return xp.exp(-self.gamma * (xp.sum(x * x, [1]) + xp.sum(vectors * vectors, [0]) - 2 * dot_products))
        if self.kernel_type == "POLY":
            return xp.power(self.gamma * dot_products + self.coef0, xp.constant(self.degree, x.dtype))
        if self.kernel_type == "SIGMOID":
            return xp.tanh(self.gamma * dot_products + self.coef0)
        return dot_products


def _read_kernel(attributes: Attributes, vector_count: int) -> Kernel:
    kernel_type = read_choice(attributes, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    parameters = read_array(attributes, "kernel_params", np.float64, 3, 0).tolist()
    return Kernel(read_matrix(attributes, "support_vectors", np.float64, vector_count).T, kernel_type, *parameters)


class Regressor(NamedTuple):
    kernel: Kernel
    coefficients: HostArray
    rho: float


def _read_regressor(attributes: Attributes) -> Regressor:
    read_choice(attributes, "post_transform", POST_TRANSFORMS)
    count = attributes["n_supports"]
    rho = read_prefix(attributes, "rho", np.float64, 1).item()
    if not count:
        return Regressor(Kernel(read_matrix(attributes, "coefficients", np.float64, 1).T), np.ones((1, 1)), rho)
    return Regressor(
        _read_kernel(attributes, count), read_prefix(attributes, "coefficients", np.float64, count)[:, None], rho
    )


def infer_regressor_shape(x: TensorType, *, prepared: Regressor) -> TensorType:
    return TensorType(np.float32, [get_row_count(x, len(prepared.kernel.vectors)), 1])


@operator("SVMRegressor", domain=DOMAIN, shape=infer_regressor_shape, prepare=_read_regressor)
def svm_regressor(xp: Namespace, x: Array, *, prepared: Regressor, one_class: int, post_transform: str) -> Array:
    score = xp.matmul(prepared.kernel.evaluate(xp, x), xp.constant(prepared.coefficients, np.float64)) + prepared.rho
    if one_class:
        return 2 * xp.cast(score > 0, np.float32) - 1
    return POST_TRANSFORMS[post_transform](xp, score)


class OneVsOne:
    """One binary classifier per pair of classes. A positive margin is a vote for the first class of the pair."""

    def __init__(self, attributes: Attributes, vectors_per_class: list[int]) -> None:
        self.vectors_per_class = vectors_per_class
        self.class_count = len(vectors_per_class)
        self.first_classes, self.second_classes = np.triu_indices(self.class_count, 1)
        pair_count = len(self.first_classes)
        other_count = self.class_count - 1
        coefficients = read_prefix(attributes, "coefficients", np.float64, other_count * sum(vectors_per_class))
        self.coefficients = coefficients.reshape(other_count, -1).T
        self.rho = read_prefix(attributes, "rho", np.float64, pair_count)
        self.prob_a = read_array(attributes, "prob_a", np.float64, pair_count, 0)
        self.prob_b = read_array(attributes, "prob_b", np.float64, self.prob_a.size)
        # Each pair gives two ordered pairs (class, other class), which are indexed in row-major order.
        self.forward_indices = self.first_classes * other_count + self.second_classes - 1
        self.reverse_indices = self.second_classes * other_count + self.first_classes
        self.vote_order = np.argsort(np.concatenate([self.forward_indices, self.reverse_indices]))

    def compute_margins(self, xp: Namespace, kernel_values: Array) -> Array:
        sums_by_class = []
        for start, count in zip(accumulate(self.vectors_per_class, initial=0), self.vectors_per_class):
            class_values = xp.slice(kernel_values, 1, start, count)
            coefficients = xp.constant(self.coefficients[start : start + count], np.float64)
            sums_by_class.append(xp.matmul(class_values, coefficients))
        partial_sums = xp.concatenate(sums_by_class, 1)
        first_sums = xp.take(partial_sums, xp.constant(self.forward_indices, np.int64), 1)
        second_sums = xp.take(partial_sums, xp.constant(self.reverse_indices, np.int64), 1)
        return first_sums + second_sums + xp.constant(self.rho, np.float64)

    def count_votes(self, xp: Namespace, margins: Array) -> Array:
        first_votes = xp.cast(margins > 0, np.int32)
        votes = xp.take(xp.concatenate([first_votes, 1 - first_votes], 1), xp.constant(self.vote_order, np.int64), 1)
        shape = [margins.shape[0], self.class_count]
        return xp.reshape(xp.sum(xp.reshape(votes, [*shape, self.class_count - 1]), [2]), shape)

    def compute_probabilities(self, xp: Namespace, margins: Array) -> Array:
        """Applies Platt scaling to each pair, and then pairwise coupling."""
        logits = margins * xp.constant(self.prob_a, np.float64) + xp.constant(self.prob_b, np.float64)
        first_probabilities = xp.transpose(xp.clip(1 / (1 + xp.exp(logits)), 1e-7, 1 - 1e-7), [1, 0])
        pair_indices = np.zeros((self.class_count, self.class_count), np.int64)
        pair_indices[self.first_classes, self.second_classes] = range(len(self.rho))
        pair_probabilities = xp.take(first_probabilities, xp.constant(pair_indices + pair_indices.T, np.int64), 0)
        return xp.transpose(couple_probabilities(xp, pair_probabilities), [1, 0])


class Classifier(NamedTuple):
    labels: HostArray
    kernel: Kernel
    one_vs_one: OneVsOne | None  # None without support vectors: then each class has one row of coefficients
    rho: float = 0


def _read_classifier(attributes: Attributes) -> Classifier:
    read_choice(attributes, "post_transform", POST_TRANSFORMS)
    labels = read_typed_array(attributes, "classlabels_")
    counts = read_array(attributes, "vectors_per_class", np.int64, len(labels), 0).tolist()
    if not any(counts):
        kernel = Kernel(read_matrix(attributes, "coefficients", np.float64, len(labels)).T)
        return Classifier(labels, kernel, None, read_matrix(attributes, "rho", np.float64, 1).item(0))
    if min(counts) < 0 or len(counts) < 2:
        raise InvalidArgument(
            f"its attribute 'vectors_per_class' is {counts}, but must have two or more non-negative entries"
        )
    return Classifier(labels, _read_kernel(attributes, sum(counts)), OneVsOne(attributes, counts))


def infer_classifier_shape(x: TensorType, *, prepared: Classifier) -> list[TensorType]:
    labels, kernel, one_vs_one, _ = prepared
    score_count = len(labels) if one_vs_one is None or one_vs_one.prob_a.size else max(len(one_vs_one.rho), 2)
    return infer_classifier_types(get_row_count(x, len(kernel.vectors)), labels, score_count)


@operator("SVMClassifier", domain=DOMAIN, shape=infer_classifier_shape, prepare=_read_classifier)
def svm_classifier(xp: Namespace, x: Array, *, prepared: Classifier, post_transform: str) -> list[Array]:
    labels, kernel, one_vs_one, rho = prepared
    kernel_values = kernel.evaluate(xp, x)
    if one_vs_one is None:
        scores = kernel_values + rho
        ranking = scores
    else:
        scores = one_vs_one.compute_margins(xp, kernel_values)
        ranking = one_vs_one.count_votes(xp, scores)
        if one_vs_one.prob_a.size:
            scores = one_vs_one.compute_probabilities(xp, scores)
        elif len(labels) == 2:
            scores = expand_binary_score(xp, scores, post_transform == "PROBIT")
    return [gather_labels(xp, labels, find_best_class(xp, ranking)), POST_TRANSFORMS[post_transform](xp, scores)]
