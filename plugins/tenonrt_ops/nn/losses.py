"""The classification losses."""

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Namespace,
    TensorType,
    like_input,
    operator,
    require_at_least,
    require_choice,
    require_shape,
)
from tenonrt_ops.nn.normalization import compute_log_softmax


def infer_loss_shape(
    x: TensorType, labels: TensorType, weights: TensorType | None = None, *, reduction: str
) -> list[TensorType]:
    require_choice("reduction", reduction, ["none", "sum", "mean"])
    require_at_least(x.ndim, 2, "the input's rank")
    shape = require_shape(labels, [x.shape[0], *x.shape[2:]], "the labels")
    require_shape(weights, x.shape[1:2], "the weights")
    return [TensorType(x.dtype, shape if reduction == "none" else []), like_input(x)]


def _gather_labeled_class(xp: Namespace, x: Array, labels: Array) -> Array:
    """Returns `x[n, labels[n, d], d]` for each sample `n` and spatial position `d`."""
    batch, class_count = x.shape[:2]
    spatial_size = product(x.shape[2:])
    # The flat index would hide an out-of-range label, so a separate `take` checks the labels first.
    classes = xp.take(xp.arange(class_count), xp.reshape(labels, [batch, spatial_size]), 0)
    rows = xp.reshape(xp.arange(batch), [batch, 1]) * xp.constant(class_count, np.int64) + classes
    flat_indices = rows * xp.constant(spatial_size, np.int64) + xp.arange(spatial_size)
    return xp.reshape(xp.take(xp.reshape(x, [product(x.shape)]), flat_indices, 0), labels.shape)


@operator("NegativeLogLikelihoodLoss", since=12, shape=infer_loss_shape)
def negative_log_likelihood_loss(
    xp: Namespace, x: Array, labels: Array, weights: Array = None, *, ignore_index: int | None, reduction: str
) -> Array:
    labels = xp.cast(labels, np.int64)
    is_ignored = xp.constant(False, np.bool_) if ignore_index is None else xp.equal(labels, ignore_index)
    labels = xp.where(is_ignored, 0, labels)
    label_weights = (
        xp.broadcast_to(xp.constant(1, x.dtype), labels.shape) if weights is None else xp.take(weights, labels, 0)
    )
    losses = xp.where(is_ignored, 0, -_gather_labeled_class(xp, x, labels) * label_weights)
    if reduction == "none":
        return losses
    axes = range(labels.ndim)
    total = xp.sum(losses, axes)
    if reduction == "mean":
        total = total / xp.sum(xp.where(is_ignored, 0, label_weights), axes)
    return xp.reshape(total, [])


@operator("SoftmaxCrossEntropyLoss", since=12, shape=infer_loss_shape)
def softmax_cross_entropy_loss(
    xp: Namespace, x: Array, *operands: Array, ignore_index: int | None, reduction: str
) -> list[Array]:
    log_prob = compute_log_softmax(xp, x, [1])
    return [
        negative_log_likelihood_loss.function(xp, log_prob, *operands, ignore_index=ignore_index, reduction=reduction),
        log_prob,
    ]
