"""The namespace that computes on small arrays of symbolic dims, so that shape arithmetic is resolved before a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tenonrt._ops.namespace import Array
from tenonrt._ops.numpy_namespace import NumpyNamespace
from tenonrt._shapes.guards import assume_at_least, assume_equal
from tenonrt._shapes.symbolic import Dim, Expr, is_nonnegative, maximum, minimum
from tenonrt.errors import Unknown


def _divide(a: Dim, b: Dim) -> Dim:
    if not (assume_at_least(a, 0) and assume_at_least(b, 1)):
        raise Unknown("a division of dims that may be negative")
    return a // b


def _equal(a: Dim, b: Dim) -> bool:
    # No guard: a model that compares dims expects both results, and each would need its own plan.
    if a != b and not (is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1)):
        raise Unknown("a comparison of symbolic dims")
    return assume_equal(a, b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "divide": _divide,
    "equal": _equal,
    "maximum": maximum,
    "minimum": minimum,
    "where": lambda condition, a, b: a if condition else b,
}


class ShapeNamespace(NumpyNamespace):
    """Its integer arrays have dtype object. An operation with no symbolic equivalent raises."""

    def constant(self, value: Any, dtype: DTypeLike) -> Array:
        return self.cast(np.asarray(value, object), dtype)

    def arange(self, count: Any) -> Array:
        return super().arange(count).astype(object)

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        x = np.asarray(x, object)
        if np.dtype(dtype) in (np.int64, np.int32, object):
            return x
        if any(isinstance(element, Expr) for element in x.flat):
            raise Unknown("a cast of a symbolic dim to a type other than int32 or int64")
        return x.astype(dtype)

    def map(self, function: str, *operands: Array) -> Array:
        return np.asarray(np.frompyfunc(_FUNCTIONS[function], len(operands), 1)(*operands), object)

    def reduce(self, op: str, x: Array, axes: Sequence[int]) -> Array:
        if op == "sum":
            return np.sum(x, tuple(axes), keepdims=True)
        if op == "prod":
            return np.prod(x, tuple(axes), keepdims=True)
        raise Unknown(f"a {op} reduction of symbolic dims")


SHAPE_NAMESPACE = ShapeNamespace()
