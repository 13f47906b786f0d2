"""Constraints that shape rules put on operands and attributes. Each raises `InvalidArgument` if it is violated."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tenonrt._shapes.guards import require_at_least, require_equal
from tenonrt._shapes.symbolic import Dim
from tenonrt._shapes.types import Shape, TensorType
from tenonrt.errors import InvalidArgument


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InvalidArgument(f"{name} is {value!r}, but must be one of {', '.join(map(str, choices))}")


def require_shape(x: TensorType | None, shape: Sequence[Dim | None], description: str) -> Shape:
    """Requires that `x`, unless omitted, has `shape`, in which None matches any dim. Returns the unified dims."""
    if x is None:
        return ()
    if x.ndim != len(shape):
        raise InvalidArgument(f"{description} must have rank {len(shape)}, not shape {list(x.shape)}")
    dims = list(x.shape)
    for axis, expected in enumerate(shape):
        if expected is not None:
            dims[axis] = require_equal(dims[axis], expected, f"axis {axis} of {description} and the size that it needs")
    return tuple(dims)


def exact_quotient(dividend: Dim, divisor: Dim, dividend_name: str, divisor_name: str) -> Dim:
    """Requires that `divisor` is positive and divides `dividend`. Returns the quotient."""
    if isinstance(divisor, int) and divisor < 1:
        raise InvalidArgument(f"{divisor_name} must be given and positive, but is {divisor}")
    require_at_least(divisor, 1, divisor_name)
    quotient = dividend // divisor
    require_equal(dividend, quotient * divisor, f"{dividend_name} and a multiple of {divisor_name} ({divisor})")
    return quotient
