"""Operators whose output is a view of the input, with another shape or axis order."""

from collections.abc import Sequence
from typing import Any

from tenonrt.dims import UnbackedSymbol, get_unbacked_symbols, product, substitute
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    TensorType,
    Unknown,
    assume_at_least,
    assume_equal,
    axis_index,
    axis_indices,
    broadcast_shapes,
    integers,
    operator,
    require_at_least,
    require_equal,
    unknown_dim,
)
from tenonrt_ops.operands import bind_dims, has_static_value, normalize_axes, read_dims, read_nonnegative_dims

_INVALID_SIZE = -2


def _reshape_to_output(xp: Namespace, x: Array, *operands: Array, results: Sequence[TensorType]) -> Array:
    """Implements an operator that only reshapes `x` to the shape that its shape rule infers."""
    return xp.reshape(x, results[0].shape)


def infer_reshape_shape(x: TensorType, shape: TensorType, *, allowzero: int = 0) -> TensorType:
    sizes = [_resolve_target_dim(x, axis, dim, allowzero) for axis, dim in enumerate(read_dims(shape))]
    if sizes.count(-1) > 1:
        raise InvalidArgument(f"only one size may be -1, but the shape is {sizes}")
    if -1 in sizes:
        other_dims = [dim for dim in sizes if dim != -1]
        is_computed = not get_unbacked_symbols(*other_dims) <= x.unbacked_symbols | shape.unbacked_symbols
        sizes[sizes.index(-1)] = unknown_dim() if is_computed else _infer_wildcard_dim(x, other_dims)
    require_equal(x.size, product(sizes), f"the element counts of {list(x.shape)} and of the new shape {sizes}")
    return TensorType(x.dtype, sizes)


def _resolve_target_dim(x: TensorType, axis: int, dim: Dim, allowzero: int) -> Dim:
    if isinstance(dim, UnbackedSymbol) and axis < x.ndim and substitute(x.shape[axis], {dim: 0}) == 0:
        return dim  # If it is 0, it copies a dim of 0.
    try:
        if x.shape[axis : axis + 1] == (dim,) or assume_at_least(dim, 0 if allowzero == 1 else 1):
            return dim
        if assume_equal(dim, -1):
            return -1
        if assume_equal(dim, 0) and axis < x.ndim:
            return x.shape[axis]
    except Unknown:
        return unknown_dim()
    raise InvalidArgument(
        f"the new shape has size {dim} on axis {axis}, which is invalid for the input shape {list(x.shape)}"
    )


def _infer_wildcard_dim(x: TensorType, other_dims: Sequence[Dim]) -> Dim:
    """Returns the dim that -1 stands for. Common dims cancel first, so that an empty batch causes no division by 0."""
    dividends = list(x.shape)
    divisors = []
    for dim in other_dims:
        if dim in dividends:
            dividends.remove(dim)
        else:
            divisors.append(dim)
    require_at_least(product(divisors), 1, "the product of the sizes other than -1")
    return product(dividends) // product(divisors)


@operator("Reshape", since=5, shape=infer_reshape_shape, arithmetic=False)
def reshape(xp: Namespace, x: Array, shape: Array, *, allowzero: int = 0, results: Sequence[TensorType]) -> Array:
    if not all(map(xp.is_bound, results[0].shape)):
        bind_dims(xp, _resolve_target_sizes(xp, x.shape, shape, allowzero), results[0].shape)
    return xp.reshape(x, results[0].shape)


def _resolve_target_sizes(xp: Namespace, input_shape: Shape, sizes: Array, allowzero: int) -> Array:
    """The dims that `infer_reshape_shape` gives, for a vector `sizes` that a run computes."""
    (rank,) = integers(sizes.shape)
    if allowzero != 1:
        copied_sizes = xp.constant([*input_shape, *[_INVALID_SIZE] * rank][:rank], "int64")
        sizes = xp.where(xp.equal(sizes, 0), copied_sizes, sizes)
    message = "a size in its shape is below -1, or is a 0 on an axis that the input lacks"
    sizes = sizes + xp.check_range(xp.cast(sizes < -1, "int64"), 0, message)
    is_wildcard = xp.equal(sizes, -1)
    wildcard_count = xp.check_range(xp.sum(xp.cast(is_wildcard, "int64"), [0]), 1, "only one size may be -1, not {0}")

    # Each 0 among the other sizes cancels a 0 of the input, as in `_infer_wildcard_dim`.
    input_zero_count, dividend = _factor_out_zeros(xp, xp.constant([*input_shape, 1], "int64"))
    zero_count, divisor = _factor_out_zeros(xp, xp.abs(sizes))
    is_ambiguous = xp.cast(zero_count > input_zero_count, "int64") * wildcard_count
    zero = xp.check_range(is_ambiguous, 0, "the product of the sizes other than -1 must be at least 1, but is 0")
    wildcard_size = xp.where(zero_count < input_zero_count, 0, xp.divide(dividend, xp.maximum(divisor, 1))) + zero
    return xp.where(is_wildcard, wildcard_size, sizes)


def _factor_out_zeros(xp: Namespace, sizes: Array) -> tuple[Array, Array]:
    """Returns the count of zeros in the vector `sizes`, and the product of its other elements."""
    return xp.sum(xp.cast(xp.equal(sizes, 0), "int64"), [0]), xp.reduce("prod", xp.maximum(sizes, 1), [0])


def infer_flatten_shape(x: TensorType, *, axis: int) -> TensorType:
    axis = axis if axis == x.ndim else axis_index(axis, x.ndim)
    return TensorType(x.dtype, [product(x.shape[:axis]), product(x.shape[axis:])])


def infer_squeeze_shape(x: TensorType, axes: Any = None) -> TensorType:
    dropped = [] if axes is None else normalize_axes(axes, x.ndim)
    if not dropped:  # As in onnxruntime, empty `axes` are the same as absent ones.
        return TensorType(x.dtype, [dim for dim in x.shape if assume_at_least(dim, 2) or not assume_equal(dim, 1)])
    for axis in dropped:
        require_equal(x.shape[axis], 1, f"the size of axis {axis} and 1")
    return TensorType(x.dtype, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


def infer_unsqueeze_shape(x: TensorType, axes: Any) -> TensorType:
    sizes = list(x.shape)
    for axis in sorted(axis_indices(axes, x.ndim + len(integers(axes)))):
        sizes.insert(axis, 1)
    return TensorType(x.dtype, sizes)


flatten = operator("Flatten", shape=infer_flatten_shape, arithmetic=False)(_reshape_to_output)
squeeze = operator("Squeeze", shape=infer_squeeze_shape, arithmetic=False)(_reshape_to_output)
unsqueeze = operator("Unsqueeze", shape=infer_unsqueeze_shape, arithmetic=False)(_reshape_to_output)


@operator("Identity", shape=lambda x: x, arithmetic=False)
def identity(xp: Namespace, x: Array) -> Array:
    return x


def _resolve_perm(ndim: int, perm: Sequence[int] | None) -> list[int]:
    order = list(reversed(range(ndim)) if perm is None else perm)
    if sorted(order) != list(range(ndim)):
        raise InvalidArgument(f"perm {order} must list each axis of a tensor of rank {ndim} once")
    return order


def infer_transpose_shape(x: TensorType, *, perm: Sequence[int] | None) -> TensorType:
    return TensorType(x.dtype, [x.shape[axis] for axis in _resolve_perm(x.ndim, perm)])


@operator("Transpose", shape=infer_transpose_shape, arithmetic=False)
def transpose(xp: Namespace, x: Array, *, perm: Sequence[int] | None) -> Array:
    return xp.transpose(x, _resolve_perm(x.ndim, perm))


def infer_expand_shape(x: TensorType, shape: TensorType) -> TensorType:
    return TensorType(x.dtype, broadcast_shapes(x.shape, read_nonnegative_dims(shape)))


@operator("Expand", since=8, shape=infer_expand_shape, arithmetic=False)
def expand(xp: Namespace, x: Array, shape: Array, *, results: Sequence[TensorType]) -> Array:
    if not has_static_value(shape):
        _bind_expanded_dims(xp, x.shape, shape, results[0].shape)
    return xp.broadcast_to(x, results[0].shape)


def _bind_expanded_dims(xp: Namespace, input_shape: Shape, sizes: Array, result_shape: Shape) -> None:
    """Binds or checks the dims of `result_shape` that depend on the vector `sizes`."""
    (size_count,) = integers(sizes.shape)
    input_dims = [*[1] * size_count, *input_shape]
    for axis in range(-size_count, 0):
        input_dim = input_dims[axis]
        size = xp.slice(sizes, 0, size_count + axis, 1)
        expanded_size = xp.where(xp.equal(size, 1), xp.constant(input_dim, "int64"), size)
        if not xp.is_bound(result_shape[axis]):
            xp.bind_size(expanded_size, None, result_shape[axis])
        elif isinstance(input_dim, int) and input_dim != 1:
            require_equal(xp.bind_size(expanded_size, input_dim), input_dim, "a size other than 1 and the input's")
