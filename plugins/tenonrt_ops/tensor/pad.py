"""Pad and CenterCropPad."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tenonrt import dims
from tenonrt.limits import MAX_ELEMENTS
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    TensorType,
    Unknown,
    assume_at_least,
    elements,
    integers,
    operator,
    require_at_least,
    require_choice,
    require_equal,
    unknown_dim,
)
from tenonrt_ops.dtypes import make_zero
from tenonrt_ops.index_arithmetic import apply_boundary_mode, fold_if_static
from tenonrt_ops.operands import (
    has_static_value,
    normalize_axes,
    read_dim,
    read_dims,
    read_nonnegative_dims,
    replace_axis,
    require_scalar,
    resolve_axes,
)

AxisPads = dict[int, tuple[Dim, Dim]]
"""Maps an axis to its padding before and after. A negative amount crops."""


def _read_pads(ndim: int, pads: Any, axes: Any) -> AxisPads:
    return _pair_amounts(ndim, elements(pads), axes)


def _find_unpadded_axes(ndim: int, pads: TensorType, axes: Any) -> set[int]:
    """The axes that are known to have no padding, although `pads` or `axes` is not static."""
    try:
        amounts = read_dims(TensorType(pads.dtype, [pads.size], partial_value=pads.partial_value))
        return set(range(ndim)).difference(_pair_amounts(ndim, amounts, axes))
    except Unknown:
        return set()


def _pair_amounts(ndim: int, amounts: Sequence[Dim], axes: Any) -> AxisPads:
    axes = list(range(ndim)) if axes is None else normalize_axes(axes, ndim)
    if len(amounts) != 2 * len(axes):
        raise InvalidArgument(f"pads {amounts} must hold two numbers for each of the axes {axes}")
    pairs = zip(amounts[: len(axes)], amounts[len(axes) :])
    pairs_by_axis = dict(zip(axes, pairs))  # As in onnxruntime, the last pair of a repeated axis applies.
    return {axis: pair for axis, pair in pairs_by_axis.items() if pair != (0, 0)}


def _get_cropped_size(size: Dim, before: Dim, after: Dim) -> Dim:
    return size + dims.minimum(before, 0) + dims.minimum(after, 0)


def infer_pad_shape(
    x: TensorType, pads: Any, constant_value: TensorType | None = None, axes: Any = None, *, mode: str
) -> TensorType:
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    if mode == "constant":
        require_scalar(constant_value, "constant_value")
    try:
        axis_pads = _read_pads(x.ndim, pads, axes)
    except Unknown:
        unpadded_axes = _find_unpadded_axes(x.ndim, pads, axes)
        return TensorType(
            x.dtype, [dim if axis in unpadded_axes else unknown_dim() for axis, dim in enumerate(x.shape)]
        )
    sizes = list(x.shape)
    for axis, (before, after) in axis_pads.items():
        sizes[axis] += before + after
        require_at_least(sizes[axis], 0, f"the padded size of axis {axis}")
        if mode != "constant":
            min_size = dims.minimum(dims.maximum(dims.maximum(before, after), 0), 1)
            require_at_least(
                _get_cropped_size(x.shape[axis], before, after),
                min_size,
                f"in mode {mode}, the cropped size of axis {axis}",
            )
    return TensorType(x.dtype, sizes)


def _pad_with_constant(xp: Namespace, x: Array, axis_pads: AxisPads, constant_value: Array) -> Array:
    pairs = [axis_pads.get(axis, (0, 0)) for axis in range(x.ndim)]
    before = [dims.maximum(begin, 0) for begin, _ in pairs]
    after = [dims.maximum(end, 0) for _, end in pairs]
    padded = xp.pad(x, before, after, constant_value) if any(amount != 0 for amount in before + after) else x
    for axis, (begin, end) in axis_pads.items():
        if (begin, end) != (before[axis], after[axis]):
            padded = xp.slice(padded, axis, before[axis] - begin, x.shape[axis] + begin + end)
    return padded


def _pad_from_input(xp: Namespace, x: Array, axis: int, before: Dim, after: Dim, mode: str) -> Array:
    """Pads one axis in mode edge, reflect or wrap: by concatenating slices where possible, otherwise by a gather."""
    size = x.shape[axis]
    if isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0:
        if mode == "edge":
            left = xp.broadcast_to(xp.slice(x, axis, 0, 1), replace_axis(x, axis, before).shape)
            right = xp.broadcast_to(xp.slice(x, axis, size - 1, 1), replace_axis(x, axis, after).shape)
            return xp.concatenate([left, x, right], axis)
        if mode == "reflect" and assume_at_least(size, max(before, after) + 1):
            left = xp.slice(x, axis, before, before, -1)
            right = xp.slice(x, axis, size - 2, after, -1)
            return xp.concatenate([left, x, right], axis)
        if mode == "wrap" and assume_at_least(size, max(before, after)):
            left = xp.slice(x, axis, size - before, before, 1)
            right = xp.slice(x, axis, 0, after, 1)
            return xp.concatenate([left, x, right], axis)

    def compute_source_indices(xp: Namespace) -> list[Array]:
        indices = xp.arange(size + before + after) - xp.constant(dims.maximum(before, 0), np.int64)
        indices = apply_boundary_mode(xp, indices, _get_cropped_size(size, before, after), mode)
        return [indices - xp.constant(dims.minimum(before, 0), np.int64)]

    (source_indices,) = fold_if_static(xp, [size, before, after], compute_source_indices)
    return xp.take(x, source_indices, axis)


@operator("Pad", since=2, shape=infer_pad_shape, arithmetic=False)
def pad(
    xp: Namespace,
    x: Array,
    pads: Any,
    constant_value: Array = None,
    axes: Any = None,
    *,
    mode: str,
    value: float | None = None,
    results: Sequence[TensorType],
) -> Array:
    result_shape = results[0].shape
    if has_static_value(pads):
        axis_pads = _read_pads(x.ndim, pads, axes)
    else:
        x, axis_pads = _crop_and_bind_pads(xp, x, pads, axes, mode, result_shape)
    if mode != "constant":
        for axis, (before, after) in axis_pads.items():
            x = _pad_from_input(xp, x, axis, before, after, mode)
        return x
    if constant_value is None:
        constant_value = make_zero(xp, results[0].dtype) if value is None else xp.constant(value, x.dtype)
    constant_value = xp.reshape(constant_value, [])
    if has_static_value(pads):
        return _pad_with_constant(xp, x, axis_pads, constant_value)
    pairs = [axis_pads.get(axis, (0, 0)) for axis in range(x.ndim)]
    padded = xp.pad(x, [before for before, _ in pairs], [dims.maximum(after, 0) for _, after in pairs], constant_value)
    for axis in axis_pads:  # The sizes are equal already, but are not the same symbols.
        padded = xp.slice(padded, axis, 0, result_shape[axis])
    return padded


def _crop_and_bind_pads(
    xp: Namespace, x: Array, pads: Array, axes: Any, mode: str, result_shape: Shape
) -> tuple[Array, AxisPads]:
    """For `pads` that a run computes. Returns `x` less what they crop, and the non-negative pads that remain."""
    (amount_count,) = integers([dims.product(pads.shape)])
    pads = xp.reshape(xp.cast(pads, np.int64), [amount_count])
    # The bound keeps the sums below from wrapping around.
    is_huge = xp.cast((pads > MAX_ELEMENTS) | (pads < -MAX_ELEMENTS), np.int64)
    pads = pads + xp.check_range(is_huge, 0, "a pad exceeds the largest size of a tensor")
    axis_pads: AxisPads = {}
    for axis, indices in _pair_amounts(x.ndim, range(amount_count), axes).items():
        if xp.is_bound(result_shape[axis]):
            continue
        before, after = (xp.slice(pads, 0, index, 1) for index in indices)
        size = xp.constant(x.shape[axis], np.int64)
        padded_size = size + before + after
        is_invalid = padded_size < 0
        message = f"the padded size of axis {axis} must be at least 0"
        if mode != "constant":
            cropped_size = size + xp.minimum(before, 0) + xp.minimum(after, 0)
            is_invalid = is_invalid | (cropped_size < xp.clip(xp.maximum(before, after), 0, 1))
            message += f", and in mode {mode}, its cropped size at least 1"
        padded_size = padded_size + xp.check_range(xp.cast(is_invalid, np.int64), 0, message)
        result_size = xp.bind_size(padded_size, None, result_shape[axis])
        leading_size = xp.minimum(xp.maximum(before, 0), padded_size)
        start = xp.minimum(xp.maximum(-before, 0), size)
        kept_size = xp.bind_size(xp.minimum(size - start, padded_size - leading_size), x.shape[axis])
        x = xp.slice(x, axis, xp.bind_size(start, x.shape[axis]), kept_size)
        leading_pad = xp.bind_size(leading_size, None)
        axis_pads[axis] = leading_pad, result_size - leading_pad - kept_size
    return x, axis_pads


def infer_center_crop_pad_shape(x: TensorType, shape: TensorType, *, axes: Sequence[int] | None) -> TensorType:
    sizes = read_nonnegative_dims(shape) if shape.ndim else [read_dim(shape, "shape")]
    axes = resolve_axes(axes, x.ndim)
    if len(sizes) == 1:  # The schema's function body, which onnxruntime runs, broadcasts it.
        sizes *= len(axes)
    require_equal(len(sizes), len(axes), "the numbers of sizes and of axes")
    targets = dict(zip(axes, sizes))
    return TensorType(x.dtype, [targets.get(axis, dim) for axis, dim in enumerate(x.shape)])


@operator("CenterCropPad", since=18, shape=infer_center_crop_pad_shape, arithmetic=False)
def center_crop_pad(xp: Namespace, x: Array, shape: Array, *, results: Sequence[TensorType]) -> Array:
    axis_pads: AxisPads = {}
    for axis, (size, target) in enumerate(zip(x.shape, results[0].shape)):
        before = (target - size) // 2 if assume_at_least(target, size) else -((size - target) // 2)
        axis_pads[axis] = (before, target - size - before)
    return _pad_with_constant(xp, x, axis_pads, make_zero(xp, results[0].dtype))
