"""Slice, Concat and Split."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    TensorType,
    Unknown,
    assume_at_least,
    axis_index,
    axis_indices,
    elements,
    integers,
    operator,
    require_at_least,
    require_equal,
    unknown_dim,
)
from tenonrt_ops.dtypes import make_zero
from tenonrt_ops.index_arithmetic import select_first_axis
from tenonrt_ops.operands import MAX_SHAPE_LENGTH, has_equal_dims, has_static_value, is_empty, replace_axis

_MAX_STEP = 1 << 48
"""A larger step selects the same single element, and would overflow the arithmetic on dims."""


def _resolve_axes_and_steps(
    ndim: int, start_count: int, end_count: int, axes: Any, steps: Any
) -> list[tuple[int, int]]:
    axes = axis_indices(list(range(start_count)) if axes is None else axes, ndim)
    steps = [1] * len(axes) if steps is None else integers(steps)
    if not start_count == end_count == len(axes) == len(steps) or 0 in steps:
        raise InvalidArgument(
            f"its {start_count} starts, {end_count} ends, axes {axes} and steps {steps} must have equal lengths, "
            "with no step 0"
        )
    return [(axis, max(-_MAX_STEP, min(step, _MAX_STEP))) for axis, step in zip(axes, steps)]


def _resolve_slices(x: Any, starts: Any, ends: Any, axes: Any, steps: Any) -> list[tuple[int, Dim, Dim, int]]:
    """Returns `(axis, start, count, step)` for each sliced axis."""
    starts = elements(starts)
    ends = elements(ends)
    axes_and_steps = _resolve_axes_and_steps(x.ndim, len(starts), len(ends), axes, steps)
    slices = []
    for (axis, step), start, end in zip(axes_and_steps, starts, ends):
        size = x.shape[axis]
        if step > 0:
            start = _clamp_index(start, size, 0, size)
            distance = _clamp_index(end, size, 0, size) - start
        else:
            start = _clamp_index(start, size, 0, size - 1)
            distance = start - _clamp_index(end, size, -1, size - 1)
        slices.append((axis, start, dims.ceil_div(dims.maximum(distance, 0), abs(step)), step))
    return slices


def _clamp_index(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """Adds `size` to a negative `index`, and clamps the result to [`low`, `high`]."""
    if isinstance(index, int) and index < -(1 << 62):
        return dims.minimum(low, high)
    if dims.get_unbacked_symbols(index) and not dims.is_nonnegative(index):  # No guard can fix its sign.
        negative_flag = dims.minimum(dims.maximum(-index, 0), 1)
        return dims.minimum(dims.maximum(index + negative_flag * size, low), high)
    # The start of x[-n:] is non-negative only if n is 0, so the guard assumes that it is negative.
    is_negative = assume_at_least(-1, index) if dims.is_nonnegative(-index) else not assume_at_least(index, 0)
    if not is_negative:
        return high if isinstance(index, int) and index > 1 << 62 else dims.minimum(index, high)
    return dims.minimum(dims.maximum(index + size, low), high)


def _bind_slices(
    xp: Namespace, x: Array, starts: Array, ends: Array, axes: Any, steps: Any, result_shape: Sequence[Dim]
) -> list[tuple[int, Dim, Dim, int]]:
    """`_resolve_slices` for `starts` or `ends` that a run computes."""
    start_count, end_count = integers([dims.product(starts.shape), dims.product(ends.shape)])
    axes_and_steps = _resolve_axes_and_steps(x.ndim, start_count, end_count, axes, steps)

    def read_index(indices: Array, index: int, size: Dim, low: Dim, high: Dim) -> Array:
        value = select_first_axis(xp, xp.reshape(xp.cast(indices, "int64"), [start_count]), index)
        return xp.clip(xp.where(value < 0, value + size, value), low, high)

    slices = []
    for index, (axis, step) in enumerate(axes_and_steps):
        size = x.shape[axis]
        if step > 0:
            start = read_index(starts, index, size, 0, size)
            distance = read_index(ends, index, size, 0, size) - start
        else:
            start = read_index(starts, index, size, 0, size - 1)
            distance = start - read_index(ends, index, size, -1, size - 1)
        count = xp.divide(xp.maximum(distance, 0) + (abs(step) - 1), abs(step))
        slices.append(
            (axis, xp.bind_size(xp.maximum(start, 0), size), xp.bind_size(count, size, result_shape[axis]), step)
        )
    return slices


def infer_slice_shape(x: TensorType, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> TensorType:
    try:
        counts = {axis: count for axis, _, count, _ in _resolve_slices(x, starts, ends, axes, steps)}
    except Unknown:
        if axes is None and isinstance(starts.size, int):
            axes = list(range(min(starts.size, x.ndim)))
        has_static_axes = axes is not None and getattr(axes, "constant", axes) is not None
        counts = {axis: unknown_dim() for axis in (axis_indices(axes, x.ndim) if has_static_axes else range(x.ndim))}
    return TensorType(x.dtype, [counts.get(axis, dim) for axis, dim in enumerate(x.shape)])


@operator("Slice", shape=infer_slice_shape, arithmetic=False)
def slice_(
    xp: Namespace,
    x: Array,
    starts: Any,
    ends: Any,
    axes: Any = None,
    steps: Any = None,
    *,
    results: Sequence[TensorType],
) -> Array:
    if has_static_value(starts) and has_static_value(ends):
        slices = _resolve_slices(x, starts, ends, axes, steps)
    else:
        slices = _bind_slices(xp, x, starts, ends, axes, steps, results[0].shape)
    for axis, start, count, step in slices:
        x = xp.slice(x, axis, start, count, step)
    return x


def _remove_axis(shape: Shape, axis: int) -> Shape:
    axis %= max(len(shape), 1)
    return shape[:axis] + shape[axis + 1 :]


def _conform_unbacked_inputs(shapes: Sequence[Shape], axis: int) -> Sequence[Shape] | None:
    """Gives each input of Concat the dims of one with a positive length. Unless its own length is 0, it must have them.

    Returns None unless those dims differ in unbacked symbols, and such a reference is known.
    """
    if len(set(map(len, shapes))) > 1:
        return None
    axis = axis_index(axis, len(shapes[0]))
    distinct_dims = {_remove_axis(shape, axis) for shape in shapes}
    if len(distinct_dims) == 1 or not any(dims.get_unbacked_symbols(*shape) for shape in distinct_dims):
        return None
    candidates = [shape for shape in shapes if dims.is_nonnegative(shape[axis] - 1)] or [
        shape for shape in shapes if not dims.get_unbacked_symbols(shape[axis]) and not is_empty([shape[axis]])
    ]
    if not candidates:
        return None
    reference = min(candidates, key=lambda shape: len(dims.get_unbacked_symbols(*shape)))
    for shape in shapes:
        is_checked = dims.minimum(shape[axis], 1)
        for index, (expected, dim) in enumerate(zip(reference, shape)):
            if index != axis:
                require_equal(expected * is_checked, dim * is_checked, f"the inputs' sizes on axis {index}")
    return [(*reference[:axis], shape[axis], *reference[axis + 1 :]) for shape in shapes]


def _conform_empty_inputs(shapes: Sequence[Shape], axis: int) -> Sequence[Shape]:
    """Gives each empty input of Concat the other inputs' dims, since onnxruntime does not check its shape.

    One that would add uninitialized elements to the output keeps its shape, and so is refused.
    """
    common_dims = _remove_axis(shapes[0], axis)
    if all(has_equal_dims(_remove_axis(shape, axis), common_dims) for shape in shapes[1:]):
        return shapes
    reference = next((shape for shape in shapes if not is_empty(shape)), shapes[0])
    axis = axis_index(axis, len(reference))
    conformed_shapes = []
    for shape in shapes:
        length = shape[axis] if axis < len(shape) else 0
        conformed = (*reference[:axis], length, *reference[axis + 1 :])
        conformed_shapes.append(conformed if is_empty(shape) and is_empty(conformed) else shape)
    return conformed_shapes


def infer_concat_shape(*inputs: TensorType, axis: int) -> TensorType:
    shapes = [x.shape for x in inputs]
    first, *others = _conform_unbacked_inputs(shapes, axis) or _conform_empty_inputs(shapes, axis)
    axis = axis_index(axis, len(first))
    shape = list(first)
    for other in others:
        require_equal(len(shape), len(other), "the inputs' ranks")
        for index, dim in enumerate(other):
            if index != axis:
                shape[index] = require_equal(shape[index], dim, f"the inputs' sizes on axis {index}")
    shape[axis] = dims.abbreviate_dim(dims.total(part[axis] for part in (first, *others)))
    return TensorType(inputs[0].dtype, shape, partial_value=_concatenate_known_elements(inputs, shape))


def _concatenate_known_elements(inputs: Sequence[TensorType], shape: Sequence[Dim]) -> tuple[Dim | None, ...]:
    """Keeps the known dims of a shape that is assembled from those and computed ones."""
    if inputs[0].dtype != "int64" or len(shape) != 1 or not isinstance(shape[0], int) or shape[0] > MAX_SHAPE_LENGTH:
        return ()
    values: list[Dim | None] = []
    for x in inputs:
        if not isinstance(x.size, int):
            return ()
        values += elements(x) if has_static_value(x) else x.partial_value or [None] * x.size
    return tuple(values) if 0 < values.count(None) < len(values) else ()


@operator("Concat", since=4, shape=infer_concat_shape, arithmetic=False)
def concat(xp: Namespace, *inputs: Array, axis: int, results: Sequence[TensorType]) -> Array:
    input_shapes = [x.shape for x in inputs]
    checked_shapes = _conform_unbacked_inputs(input_shapes, axis)
    if checked_shapes:
        return xp.concatenate([_slice_to_shape(xp, x, shape) for x, shape in zip(inputs, checked_shapes)], axis)
    shapes = _conform_empty_inputs(input_shapes, axis)
    parts = [
        x if x.shape == shape else xp.broadcast_to(make_zero(xp, results[0].dtype), shape)
        for x, shape in zip(inputs, shapes)
    ]
    return xp.concatenate(parts, axis_index(axis, len(shapes[0])))


def _slice_to_shape(xp: Namespace, x: Array, shape: Shape) -> Array:
    for axis, dim in enumerate(shape):
        x = xp.slice(x, axis, 0, dim)
    return x


def infer_split_shape(
    x: TensorType, split: Any = None, *, axis: int, output_count: int, num_outputs: int | None = None
) -> list[TensorType]:
    axis = axis_index(axis, x.ndim)
    if isinstance(split, TensorType) and split.static_value is None:
        return [replace_axis(x, axis, unknown_dim()) for _ in range(output_count)]
    sizes = [] if split is None else elements(split)
    if not sizes and num_outputs is None:
        sizes = [x.shape[axis] // output_count] * output_count
    elif not sizes:
        require_equal(num_outputs or 0, output_count, "num_outputs and the number of outputs")
        chunk_size = dims.ceil_div(x.shape[axis], output_count)
        sizes = [chunk_size] * (output_count - 1) + [x.shape[axis] - chunk_size * (output_count - 1)]
    require_equal(len(sizes), output_count, "the numbers of parts and of outputs")
    require_equal(dims.total(sizes), x.shape[axis], f"the sum of the parts {sizes} and the size of axis {axis}")
    for size in sizes:
        require_at_least(size, 0, "a part's size")
    return [replace_axis(x, axis, size) for size in sizes]


@operator("Split", since=2, shape=infer_split_shape, arithmetic=False)
def split(xp: Namespace, x: Array, *operands: Array, axis: int, results: Sequence[TensorType]) -> list[Array]:
    axis = axis_index(axis, x.ndim)
    sizes = [result.shape[axis] for result in results]
    return [xp.slice(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]
