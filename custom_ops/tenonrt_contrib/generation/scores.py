"""Arithmetic on float32 scores of shape `[rows, vocab_size]`."""

import numpy as np

from tenonrt.plugin import Array, Namespace

MASKED_SCORE = float(np.finfo(np.float32).min)
"""The score of a token that must not be generated."""
MAX_SORT_KEY = np.iinfo(np.int32).max
"""It is greater than the key of every score."""


def compute_log_softmax(xp: Namespace, logits: Array) -> Array:
    shifted = logits - xp.max(logits, [1])
    return shifted - xp.log(xp.sum(xp.exp(shifted), [1]))


def compute_softmax(xp: Namespace, logits: Array) -> Array:
    weights = xp.exp(logits - xp.max(logits, [1]))
    return weights / xp.sum(weights, [1])


def to_descending_keys(xp: Namespace, scores: Array) -> Array:
    """Returns int32 keys that ascend as `scores` descend. -0 equals +0, and NaN is the lowest score."""
    bits = xp.bitcast(scores, np.int32)
    magnitudes = bits & MAX_SORT_KEY
    keys = xp.where(bits < 0, magnitudes, 0 - magnitudes)
    return xp.where(xp.equal(scores, scores), keys, MAX_SORT_KEY - 1)
