"""The filters that resizing and grid sampling share."""

from tenonrt.plugin import Array, Namespace

FILTER_RADII = {"linear": 1, "cubic": 2}
"""The radius of each filter's support."""


def compute_filter_weights(xp: Namespace, distances: Array, mode: str, cubic_coefficient: float) -> Array:
    """Evaluates the triangle filter or the Keys cubic filter at `distances`."""
    d = xp.minimum(xp.abs(distances), xp.constant(FILTER_RADII[mode], distances.dtype))
    if mode == "linear":
        return 1 - d
    a = cubic_coefficient
    return xp.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))


def to_interpolation_dtype(xp: Namespace, x: Array) -> Array:
    """Casts integers and booleans to a floating-point dtype with enough precision for them."""
    if x.dtype.kind in "fc":
        return x
    return xp.cast(x, "float32" if x.dtype.itemsize < 4 else "float64")
