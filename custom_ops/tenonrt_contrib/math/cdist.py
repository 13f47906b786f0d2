"""CDist: the distance from each row of one matrix to each row of another."""

from typing import Annotated, Any

import numpy as np

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, require_equal
from tenonrt_contrib.schema import Formal, array_operator

Points = Annotated[TensorType, Formal("float32 float64", "T")]


def infer_cdist_shape(a: Points, b: Points, *, metric: str = "sqeuclidean") -> TensorType:
    if metric not in ("euclidean", "sqeuclidean"):
        raise InvalidArgument(f"its attribute 'metric' is {metric!r}, but must be 'euclidean' or 'sqeuclidean'")
    for points in (a, b):
        require_equal(points.ndim, 2, "an input's rank and 2")
    require_equal(a.shape[1], b.shape[1], "the inputs' numbers of columns")
    return TensorType(a.dtype, [a.shape[0], b.shape[0]])


@array_operator("CDist", shape=infer_cdist_shape)
def cdist(xp: Namespace, a: Array, b: Array, *, prepared: dict[str, Any]) -> Array:
    # In float64, since the terms cancel for nearby points, whose distances matter most.
    dtype = a.dtype
    a = xp.cast(a, np.float64)
    b = xp.transpose(xp.cast(b, np.float64), [1, 0])
    squared = xp.maximum(xp.sum(a * a, [1]) + xp.sum(b * b, [0]) - 2 * xp.matmul(a, b), 0)
    if prepared["metric"] != "euclidean":
        return xp.cast(squared, dtype)
    return _compute_float32_root(xp, squared) if dtype == np.float32 else xp.sqrt(squared)


def _compute_float32_root(xp: Namespace, squared: Array) -> Array:
    """A float32 root is cheaper than a float64 one. A scale keeps `squared` from overflowing or underflowing."""
    is_large = squared > 4
    scale = xp.where(is_large, 2.0**-128, xp.constant(2.0**124, np.float64))
    inverse_root_scale = xp.where(is_large, 2.0**64, xp.constant(2.0**-62, np.float32))
    return xp.sqrt(xp.cast(squared * scale, np.float32)) * inverse_root_scale
