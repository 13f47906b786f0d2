"""The internal operators that read a sequence from the tensors that it would be made of.

`x` and `split` are the inputs of a SplitToSequence. These operators need not explain an error, since a run that raises
one is repeated on the model's own sequence operators.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tenonrt.dims import Expr, ceil_div, get_unbacked_symbols, minimum, product, total
from tenonrt.plugin import (
    Array,
    Dim,
    DType,
    InvalidArgument,
    Namespace,
    Node,
    TensorType,
    Unknown,
    assume_equal,
    axis_index,
    elements,
    operator,
    require_at_least,
    require_equal,
    unknown_dim,
)
from tenonrt_ops.internal.nodes import DOMAIN, get_parameters
from tenonrt_ops.operands import has_static_value, replace_axis, require_scalar

_RANGE_FAULT = "a position or a size in a sequence gives {0}, which is outside [0, {1}]"
_MAX_INT64 = np.iinfo(np.int64).max


class SplitAttributes(NamedTuple):
    """Those of SplitToSequence."""

    axis: int
    keepdims: bool


class JoinAttributes(NamedTuple):
    """Those of ConcatFromSequence."""

    axis: int
    new_axis: bool


class EmptyTensorParameters(NamedTuple):
    dtype: DType
    dims: Sequence[int | tuple[int, int]]
    """Each is a size, or the index of an input and of its axis."""


def infer_empty_tensor_shape(*tensors: TensorType, node: Node) -> TensorType:
    dtype, dims = get_parameters(node)
    return TensorType(dtype, [dim if isinstance(dim, int) else tensors[dim[0]].shape[dim[1]] for dim in dims])


@operator("EmptyTensor", domain=DOMAIN, shape=infer_empty_tensor_shape, arithmetic=False)
def empty_tensor(xp: Namespace, *tensors: Array, results: Sequence[TensorType]) -> Array:
    return xp.broadcast_to(xp.constant(0, results[0].dtype), results[0].shape)


def infer_join_tensors_shape(*tensors: TensorType, node: Node) -> TensorType:
    """Unlike Concat, it checks the shape of an empty input too."""
    attributes: JoinAttributes = get_parameters(node)
    first = tensors[0]
    axis = axis_index(attributes.axis, first.ndim + 1 if attributes.new_axis else first.ndim)
    if any((x.dtype, x.ndim) != (first.dtype, first.ndim) for x in tensors):
        raise InvalidArgument("the tensors of a sequence differ in dtype or rank")
    shapes = [_insert_unit_axis(x.shape, axis) if attributes.new_axis else x.shape for x in tensors]
    joined_shape = list(shapes[0])
    for shape in shapes[1:]:
        for index, (joined, dim) in enumerate(zip(joined_shape, shape)):
            joined_shape[index] = joined + dim if index == axis else require_equal(joined, dim, "the joined sizes")
    return TensorType(first.dtype, joined_shape)


def _insert_unit_axis(shape: Sequence[Dim], axis: int) -> Sequence[Dim]:
    return [*shape[:axis], 1, *shape[axis:]]


@operator("JoinTensors", domain=DOMAIN, shape=infer_join_tensors_shape, arithmetic=False)
def join_tensors(xp: Namespace, *tensors: Array, node: Node, results: Sequence[TensorType]) -> Array:
    attributes: JoinAttributes = get_parameters(node)
    axis = axis_index(attributes.axis, results[0].ndim)
    parts = [xp.reshape(x, _insert_unit_axis(x.shape, axis)) if attributes.new_axis else x for x in tensors]
    return xp.concatenate(parts, axis)


def get_split_axis_size(x: Any, attributes: SplitAttributes) -> Dim:
    axis_size: Dim = x.shape[axis_index(attributes.axis, x.ndim)]
    return axis_size


def count_parts(axis_size: Dim, split: Any) -> Dim:
    """Raises `Unknown` for a scalar `split` that a run computes."""
    if split is None:
        return axis_size
    if split.ndim > 1:
        raise InvalidArgument(f"a split must have rank 0 or 1, but has rank {split.ndim}")
    if split.ndim == 1:
        return product(split.shape)
    (part_size,) = elements(split)
    require_at_least(part_size, 1, "a split")
    return ceil_div(axis_size, part_size)


def _compute_part_size_and_count(xp: Namespace, axis_size: Dim, split: Array) -> tuple[Array, Array]:
    """For a scalar `split`. Clamping it keeps the arithmetic from overflowing."""
    last_offset = xp.check_range(xp.cast(split, np.int64) - 1, _MAX_INT64 - 1, _RANGE_FAULT)
    last_offset = xp.minimum(last_offset, xp.constant(axis_size, np.int64))
    return last_offset + 1, xp.divide(last_offset + axis_size, last_offset + 1)


def infer_split_length_shape(x: TensorType, split: TensorType | None = None, *, node: Node) -> TensorType:
    try:
        count = count_parts(get_split_axis_size(x, get_parameters(node)), split)
    except Unknown:
        return TensorType(np.int64, [])
    return TensorType(np.int64, [], np.array(count, object if isinstance(count, Expr) else np.int64))


@operator("SplitLength", domain=DOMAIN, shape=infer_split_length_shape, arithmetic=False)
def split_length(xp: Namespace, x: Array, split: Array | None = None, *, node: Node) -> Array:
    axis_size = get_split_axis_size(x, get_parameters(node))
    try:
        return xp.constant(count_parts(axis_size, split), np.int64)
    except Unknown:
        return _compute_part_size_and_count(xp, axis_size, split)[1]


def _locate_static_part(axis_size: Dim, position: Any, split: Any) -> tuple[Dim, Dim] | None:
    """The start and the size of a part, if `position` is a constant and `split` has a static value."""
    if not (has_static_value(position) and has_static_value(split)):
        return None
    (index,) = elements(position)
    count = count_parts(axis_size, split)
    if isinstance(index, Expr) or get_unbacked_symbols(count):
        return None
    sizes = elements(split)
    if split.ndim == 1 and get_unbacked_symbols(axis_size, *sizes):
        return None
    require_at_least(count, -index if index < 0 else index + 1, "the length of a sequence")
    index = index + count if index < 0 else index
    if split.ndim == 0:
        return index * sizes[0], minimum(sizes[0], axis_size - index * sizes[0])
    require_equal(total(sizes), axis_size, "the sum of a split and the size of its axis")
    for size in sizes:
        require_at_least(size, 0, "a split")
    return total(sizes[:index]), sizes[index]


def _find_uniform_part_size(axis_size: Dim, split: Any) -> Dim | None:
    sizes: set[Dim] = set(elements(split)) if has_static_value(split) else set()
    if len(sizes) != 1 or get_unbacked_symbols(*sizes):
        return None
    (size,) = sizes
    require_at_least(size, 0, "a split")
    if split.ndim == 1 or size == 1:
        return size
    with suppress(Unknown):
        if not get_unbacked_symbols(axis_size) and assume_equal(axis_size % size, 0):
            return size
    return None


def _check_split_sizes(xp: Namespace, axis_size: Dim, split: Array) -> Array:
    """Returns the vector `split` as int64, with the runtime checks that its elements partition the axis."""
    sizes = xp.check_range(xp.cast(split, np.int64), axis_size, _RANGE_FAULT)
    return sizes + xp.check_range(xp.sum(sizes, [0]) - axis_size, 0, _RANGE_FAULT)


def _compute_part_bounds(xp: Namespace, axis_size: Dim, position: Array, split: Array) -> tuple[Array, Array]:
    """The start and the size of the part at the int64 scalar `position`."""
    if split.ndim == 1:
        sizes = _check_split_sizes(xp, axis_size, split)
        indices = xp.arange(split.shape[0])
        is_earlier = indices < xp.take(indices, position, 0)
        return xp.sum(sizes * xp.cast(is_earlier, np.int64), [0]), xp.take(sizes, position, 0)
    part_size, count = _compute_part_size_and_count(xp, axis_size, split)
    index = xp.check_range(xp.where(position < 0, position + count, position), axis_size, _RANGE_FAULT)
    later_part_count = xp.check_range(count - 1 - index, axis_size, _RANGE_FAULT)
    start = (count - 1 - later_part_count) * part_size
    return start, xp.minimum(part_size, axis_size - start)


def infer_split_element_shape(
    x: TensorType, position: TensorType, split: TensorType | None = None, *, node: Node
) -> TensorType:
    attributes: SplitAttributes = get_parameters(node)
    axis = axis_index(attributes.axis, x.ndim)
    require_scalar(position, "position")
    if split is None:
        return replace_axis(x, axis, 1) if attributes.keepdims else replace_axis(x, axis)
    if split.ndim > 1:
        raise InvalidArgument(f"a split must have rank 0 or 1, but has rank {split.ndim}")
    bounds = _locate_static_part(x.shape[axis], position, split)
    size = bounds[1] if bounds else _find_uniform_part_size(x.shape[axis], split)
    return replace_axis(x, axis, unknown_dim() if size is None else size)


@operator("SplitElement", domain=DOMAIN, shape=infer_split_element_shape, arithmetic=False)
def split_element(
    xp: Namespace, x: Array, position: Array, split: Array | None = None, *, node: Node, results: Sequence[TensorType]
) -> Array:
    axis = axis_index(get_parameters(node).axis, x.ndim)
    axis_size = x.shape[axis]
    index = xp.reshape(xp.cast(position, np.int64), [])
    if split is None:
        return xp.reshape(xp.take(x, index, axis), results[0].shape)
    bounds = _locate_static_part(axis_size, position, split)
    if bounds:
        return xp.slice(x, axis, *bounds)
    start, computed_size = _compute_part_bounds(xp, axis_size, index, split)
    size = _find_uniform_part_size(axis_size, split)
    if size is None:
        size = xp.bind_size(computed_size, axis_size, results[0].shape[axis])
    return xp.slice(x, axis, xp.bind_size(start, axis_size), size)


def _arrange_split_parts(shape: Sequence[Dim], node: Node) -> tuple[list[int], list[Dim]]:
    """The transpose and then the reshape that join the parts of a SplitToSequence without a `split`."""
    split_attributes, join_attributes = get_parameters(node)
    split_axis = axis_index(split_attributes.axis, len(shape))
    part_axes: list[int | None] = [None if axis == split_axis else axis for axis in range(len(shape))]
    if not split_attributes.keepdims:
        part_axes.remove(None)
    joined_shape = [1 if axis is None else shape[axis] for axis in part_axes]
    join_axis = axis_index(join_attributes.axis, len(part_axes) + 1 if join_attributes.new_axis else len(part_axes))
    if join_attributes.new_axis:
        joined_shape.insert(join_axis, shape[split_axis])
    else:
        joined_shape[join_axis] *= shape[split_axis]
    part_axes.insert(join_axis, split_axis)
    return [axis for axis in part_axes if axis is not None], joined_shape


def infer_join_split_shape(x: TensorType, split: TensorType | None = None, *, node: Node) -> TensorType:
    return TensorType(x.dtype, _arrange_split_parts(x.shape, node)[1] if split is None else x.shape)


@operator("JoinSplit", domain=DOMAIN, shape=infer_join_split_shape, arithmetic=False)
def join_split(xp: Namespace, x: Array, split: Array | None = None, *, node: Node) -> Array:
    """With a `split`, which is then a vector, the parts must be joined along the axis that was split."""
    split_attributes, _ = get_parameters(node)
    axis_size = get_split_axis_size(x, split_attributes)
    count = count_parts(axis_size, split)
    # A size binding runs its checks even if nothing uses its result.
    if get_unbacked_symbols(count):
        xp.bind_size(xp.check_range(xp.constant(count - 1, np.int64), count, _RANGE_FAULT), count)
    else:
        require_at_least(count, 1, "the length of a sequence")
    if split is not None:
        xp.bind_size(xp.sum(_check_split_sizes(xp, axis_size, split), [0]), axis_size)
        return x
    order, shape = _arrange_split_parts(x.shape, node)
    return xp.reshape(xp.transpose(x, order), shape)
