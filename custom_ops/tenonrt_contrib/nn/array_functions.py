"""Activations and normalizations on arrays, for the operators that are written on a `Namespace`."""

from tenonrt.plugin import Array, Namespace


def compute_sigmoid(xp: Namespace, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def compute_softplus(xp: Namespace, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.map("log1p", xp.exp(-xp.abs(x)))


def normalize_rms(xp: Namespace, x: Array, epsilon: float) -> Array:
    """Divides `x` by its root mean square along the last axis."""
    return x * (1 / xp.sqrt(xp.mean(x * x, [-1]) + epsilon))
