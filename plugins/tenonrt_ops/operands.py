"""Reads and validates the operands that shape rules depend on: scalars, shapes and lists of axes."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    Unknown,
    assume_at_least,
    assume_equal,
    axis_index,
    axis_indices,
    elements,
    integers,
    require_at_least,
    require_equal,
    require_shape,
    unknown_dim,
)

MAX_SHAPE_LENGTH = 64


def require_rank(x: TensorType, rank: int, name: str) -> None:
    require_shape(x, [None] * rank, name)


def require_scalar(x: TensorType | None, name: str) -> None:
    """Checks only the element count, because exporters write scalars of any rank. An omitted input is valid."""
    if x is not None:
        require_equal(x.size, 1, f"the element count of its input {name!r} and 1")


def is_empty(shape: Sequence[Dim]) -> bool:
    """Whether `shape` has a dim of 0, with guards. A data-dependent dim is assumed positive."""
    for dim in shape:
        with suppress(Unknown):
            if not assume_at_least(dim, 1):
                return True
    return False


def has_equal_dims(shape: Sequence[Dim], other: Sequence[Dim]) -> bool:
    """Whether two shapes are equal, with guards. Dims that cannot be compared before a run are assumed equal."""
    if len(shape) != len(other):
        return False
    for dim, other_dim in zip(shape, other):
        with suppress(Unknown):
            if not assume_equal(dim, other_dim):
                return False
    return True


def has_static_value(x: Any) -> bool:
    """Whether `elements` can read the attribute, array or type `x`."""
    return getattr(x, "static_value", x) is not None


def read_dim(x: TensorType, name: str, lower_bound: int = 0) -> Dim:
    """Returns the value of the scalar input `x` as a dim, or an unknown dim if the value is data-dependent."""
    require_scalar(x, name)
    try:
        (dim,) = elements(x)
    except Unknown:
        return unknown_dim()
    dim = int(dim) if isinstance(dim, float) else dim
    require_at_least(dim, lower_bound, f"its input {name!r}")
    return dim


def read_dims(operand: TensorType) -> list[Dim]:
    """Returns the elements of a shape input, with an unknown dim for each that only a run can tell."""
    if operand.ndim != 1:
        raise InvalidArgument(f"a shape must have rank 1, but has rank {operand.ndim}")
    if operand.partial_value:
        return [unknown_dim() if dim is None else dim for dim in operand.partial_value]
    if operand.static_value is None and isinstance(operand.shape[0], int) and operand.shape[0] <= MAX_SHAPE_LENGTH:
        return [unknown_dim() for _ in range(operand.shape[0])]
    return elements(operand)


def read_nonnegative_dims(operand: TensorType) -> list[Dim]:
    """Like `read_dims`, but rejects negative dims."""
    shape = read_dims(operand)
    for dim in shape:
        require_at_least(dim, 0, "a size")
    return shape


def bind_dims(xp: Namespace, sizes: Array, result_dims: Sequence[Dim]) -> None:
    """Binds each of `result_dims` that the shape rule left unknown to its element of the vector `sizes`."""
    for index, dim in enumerate(result_dims):
        if not xp.is_bound(dim):
            xp.bind_size(xp.slice(sizes, 0, index, 1), None, dim)


def normalize_axes(axes: Any, ndim: int) -> list[int]:
    """Like `axis_indices`, but an axis may be repeated."""
    return [axis_index(axis, ndim) for axis in integers(axes)]


def resolve_axes(axes: Any, ndim: int) -> list[int]:
    return list(range(ndim)) if axes is None else axis_indices(axes, ndim)


def replace_axis(x: TensorType, axis: int, *new_dims: Dim) -> TensorType:
    """Returns the type `x` with the dim at `axis` replaced by `new_dims`."""
    return TensorType(x.dtype, [*x.shape[:axis], *new_dims, *x.shape[axis + 1 :]])
