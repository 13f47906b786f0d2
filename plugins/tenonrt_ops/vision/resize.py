"""Resize and Upsample, one axis at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    DType,
    Namespace,
    TensorType,
    Unknown,
    assume_at_least,
    assume_equal,
    elements,
    operator,
    require_at_least,
    require_choice,
    require_shape,
    type_name,
    unknown_dim,
)
from tenonrt_ops.index_arithmetic import (
    align_to_axis,
    apply_boundary_mode,
    fold_if_static,
    repeat_axes,
    select_last_axis,
)
from tenonrt_ops.operands import bind_dims, has_static_value, read_nonnegative_dims, resolve_axes
from tenonrt_ops.vision.interpolation import FILTER_RADII, compute_filter_weights, to_interpolation_dtype
from tenonrt_ops.vision.resize_geometry import (
    COORDINATE_TRANSFORMATION_MODES,
    NEAREST_MODES,
    AxisResize,
    compute_source_coordinates,
    is_present,
    plan_axis_resizes,
)

_CROP_AND_RESIZE = "tf_crop_and_resize"
_MAX_UNROLLED_TAPS = 4
_REPEATING_MODES = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (transform, nearest_mode)
    for transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for nearest_mode in ("round_prefer_floor", "round_prefer_ceil")
}
"""The pairs of coordinate transformation and `nearest_mode` for which an integer scale only repeats each element."""


@dataclass(frozen=True)
class _Sampler:
    mode: str
    transform: str
    nearest_mode: str
    cubic_coefficient: float = 0
    exclude_outside: int = 0
    antialias: int = 0
    roi: tuple[float, float] = (0, 1)

    def compute_coordinates(self, xp: Namespace, resize: AxisResize) -> Array:
        return compute_source_coordinates(xp, resize, self.transform, self.roi)


def _has_computed_sizes(sizes: Any, policy: str) -> bool:
    """Whether `sizes` is a vector of the output's dims, some of which only a run can tell."""
    return not has_static_value(sizes) and sizes is not None and policy == "stretch" and is_present(sizes)


def infer_resize_shape(
    x: TensorType,
    roi: TensorType | None = None,
    scales: Any = None,
    sizes: TensorType | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> TensorType:
    require_choice(
        f"mode for {type_name(x.dtype)}", mode, ["nearest"] if x.dtype.kind == "O" else ["nearest", *FILTER_RADII]
    )
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, COORDINATE_TRANSFORMATION_MODES)
    require_choice("nearest_mode", nearest_mode, NEAREST_MODES)
    axes = resolve_axes(axes, x.ndim)
    if coordinate_transformation_mode == _CROP_AND_RESIZE:
        require_shape(roi, [2 * len(axes)], "roi")
    try:
        targets: Any = sizes
        if _has_computed_sizes(sizes, keep_aspect_ratio_policy):
            targets = read_nonnegative_dims(targets)
        resizes = plan_axis_resizes(x.shape, axes, scales, targets, keep_aspect_ratio_policy)
        output_sizes = {resize.axis: resize.output_size for resize in resizes}
    except Unknown:
        output_sizes = {axis: unknown_dim() for axis in axes}
    for axis, output_size in output_sizes.items():
        if output_size != x.shape[axis]:
            require_at_least(
                x.shape[axis], dims.minimum(output_size, 1), f"to be resized to {output_size}, axis {axis}"
            )
    return TensorType(x.dtype, [output_sizes.get(axis, dim) for axis, dim in enumerate(x.shape)])


@operator("Resize", since=11, shape=infer_resize_shape)
def resize_11(
    xp: Namespace,
    x: Array,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    results: Sequence[TensorType],
) -> Array:
    axes = resolve_axes(axes, x.ndim)
    if _has_computed_sizes(sizes, keep_aspect_ratio_policy):
        output_sizes = [results[0].shape[axis] for axis in axes]
        bind_dims(xp, sizes, output_sizes)
        sizes = output_sizes
    resizes = plan_axis_resizes(x.shape, axes, scales, sizes, keep_aspect_ratio_policy)
    sampler = _Sampler(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, exclude_outside, antialias)
    if sampler.transform != _CROP_AND_RESIZE:
        return _resize_axes(xp, x, [(resize, sampler) for resize in resizes])
    bounds = [0] * len(resizes) + [1] * len(resizes) if roi is None else elements(roi)
    axis_rois = zip(bounds[: len(resizes)], bounds[len(resizes) :])
    steps = [(resize, replace(sampler, roi=axis_roi)) for resize, axis_roi in zip(resizes, axis_rois)]
    return _extrapolate(xp, _resize_axes(xp, x, steps), steps, extrapolation_value)


def _extrapolate(xp: Namespace, y: Array, steps: Sequence[tuple[AxisResize, _Sampler]], value: float) -> Array:
    """Replaces with `value` each element of `y` whose source coordinate lies outside the input."""
    fill = xp.constant("", object) if y.dtype.kind == "O" else xp.cast(xp.constant(value, np.float32), y.dtype)
    for resize, sampler in steps:
        coordinates = align_to_axis(xp, sampler.compute_coordinates(xp, resize), resize.axis, y.ndim)
        is_outside = (coordinates < 0) | (coordinates > xp.constant(resize.input_size - 1, np.float64))
        y = xp.where(is_outside, fill, y)
    return y


def infer_upsample_shape(x: TensorType, scales: Any, *, mode: str) -> TensorType:
    require_choice("mode", mode, ("nearest", "linear"))
    return infer_resize_shape(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _upsample(xp: Namespace, x: Array, scales: Any, *, mode: str) -> Array:
    """These versions specify no coordinate transformation or rounding, so this follows their examples and runtimes."""
    resizes = plan_axis_resizes(x.shape, range(x.ndim), scales, None, "stretch")
    samplers = [_Sampler(mode, "asymmetric", "floor" if scale >= 1 else "ceil") for scale in elements(scales)]
    return _resize_axes(xp, x, list(zip(resizes, samplers)))


upsample = operator("Upsample", since=7, shape=infer_upsample_shape)(_upsample)
resize_10 = operator("Resize", since=10, shape=infer_upsample_shape)(_upsample)


def _resize_axes(xp: Namespace, x: Array, steps: Sequence[tuple[AxisResize, _Sampler]]) -> Array:
    """The last axis needs a gather for each element, so it is resized where the tensor is smallest."""
    shrinking = [step for step in steps if dims.is_nonnegative(step[0].input_size - step[0].output_size)]
    growing = [step for step in steps if step not in shrinking]
    y = x
    for resize, sampler in [*shrinking, *reversed(growing)]:
        if not _is_identity(resize, sampler):
            y = (
                _resize_nearest(xp, y, resize, sampler)
                if sampler.mode == "nearest"
                else _resize_with_filter(xp, y, resize, sampler)
            )
    return y if y.dtype == x.dtype else xp.map("rint", y)


def _is_identity(resize: AxisResize, sampler: _Sampler) -> bool:
    """Returns whether the scale is 1. `sizes` often has constants for batch and channel dims that are symbolic."""
    if sampler.roi != (0, 1):
        return False
    return resize.numerator == resize.denominator or (
        resize.axis < 2 and assume_equal(resize.numerator, resize.denominator)
    )


def _resize_nearest(xp: Namespace, x: Array, resize: AxisResize, sampler: _Sampler) -> Array:
    factor = resize.numerator // resize.denominator
    is_integer_scale = isinstance(factor, int) and factor * resize.denominator == resize.numerator
    if is_integer_scale and (sampler.transform, sampler.nearest_mode) in _REPEATING_MODES:
        return repeat_axes(xp, x, [factor if axis == resize.axis else 1 for axis in range(x.ndim)], tile=False)

    def compute_source_indices(xp: Namespace) -> list[Array]:
        rounded = NEAREST_MODES[sampler.nearest_mode](xp, sampler.compute_coordinates(xp, resize))
        return [apply_boundary_mode(xp, xp.cast(rounded, np.int64), resize.input_size, "edge")]

    (source_indices,) = fold_if_static(xp, resize.dims, compute_source_indices)
    return xp.take(x, source_indices, resize.axis)


def _resize_with_filter(xp: Namespace, x: Array, resize: AxisResize, sampler: _Sampler) -> Array:
    x = to_interpolation_dtype(xp, x)
    axis = resize.axis
    indices, weights = fold_if_static(xp, resize.dims, lambda xp: _compute_taps(xp, resize, sampler, x.dtype))

    def gather_weighted(indices: Array, weights: Array) -> Array:
        samples = xp.take(x, indices, axis)
        return samples * align_to_axis(xp, weights, axis, samples.ndim)

    tap_count = indices.shape[1]
    if isinstance(tap_count, int) and tap_count <= _MAX_UNROLLED_TAPS:
        terms = (
            gather_weighted(select_last_axis(xp, indices, tap), select_last_axis(xp, weights, tap))
            for tap in range(tap_count)
        )
        return reduce(add, terms)
    sums = xp.sum(gather_weighted(indices, weights), [axis + 1])
    return xp.reshape(sums, [*x.shape[:axis], resize.output_size, *x.shape[axis + 1 :]])


def _compute_taps(xp: Namespace, resize: AxisResize, sampler: _Sampler, dtype: DType) -> list[Array]:
    """Returns the input indices and the weights of the filter taps, both of shape [output_size, tap_count]."""
    radius: Dim = FILTER_RADII[sampler.mode]
    # Antialiasing widens the filter, and applies only when downsampling.
    is_antialiased = sampler.antialias and not assume_at_least(resize.numerator, resize.denominator)
    if is_antialiased:
        radius = dims.maximum(dims.ceil_div(radius * resize.denominator, resize.numerator), 1)
    centers = align_to_axis(xp, sampler.compute_coordinates(xp, resize), 0, 2)
    coordinates = xp.floor(centers) + xp.cast(xp.arange(2 * radius) - xp.constant(radius - 1, np.int64), np.float64)
    distances = coordinates - centers
    if is_antialiased:
        distances = distances * xp.constant(resize.numerator, np.float64) / xp.constant(resize.denominator, np.float64)
    weights = compute_filter_weights(xp, distances, sampler.mode, sampler.cubic_coefficient)
    unclamped_indices = xp.cast(coordinates, np.int64)
    indices = apply_boundary_mode(xp, unclamped_indices, resize.input_size, "edge")
    if sampler.exclude_outside:
        weights = weights * xp.cast(xp.equal(indices, unclamped_indices), np.float64)
    if sampler.exclude_outside or is_antialiased:
        weight_sums = xp.sum(weights, [1])
        weights = xp.where(xp.abs(weight_sums) > 0, weights / weight_sums, weights)
    return [indices, xp.cast(weights, dtype)]
