"""GridSample and AffineGrid."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import and_, mul
from typing import NamedTuple

import numpy as np

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    TensorType,
    operator,
    require_at_least,
    require_choice,
    require_equal,
    require_shape,
    type_name,
)
from tenonrt_loops.weighted_gather import sum_weighted_rows
from tenonrt_ops.dtypes import make_zero
from tenonrt_ops.index_arithmetic import (
    align_to_axis,
    apply_boundary_mode,
    flatten_leading_axes,
    ravel_multi_index,
    select_last_axis,
)
from tenonrt_ops.operands import read_nonnegative_dims
from tenonrt_ops.vision.interpolation import FILTER_RADII, compute_filter_weights, to_interpolation_dtype

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_CUBIC_COEFFICIENT = -0.75
_MAX_COORDINATE = 2.0**40
"""Coordinates are clipped to this, so that infinite ones fall outside the input instead of giving NaN."""


class _Tap(NamedTuple):
    """One interpolation neighbor of each grid point, along one axis."""

    source_index: Array
    in_bounds: Array
    weight: Array


def infer_grid_sample_shape(x: TensorType, grid: TensorType, *, mode: str, padding_mode: str) -> TensorType:
    require_choice(f"mode for {type_name(x.dtype)}", mode, ["nearest"] if x.dtype.kind == "O" else _MODES)
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_at_least(x.ndim, 3, "the input's rank")
    require_equal(x.ndim, grid.ndim, "the ranks of the input and of the grid")
    require_shape(grid, [x.shape[0], *grid.shape[1:-1], x.ndim - 2], "grid")
    for size in x.shape[2:]:
        require_at_least(size, 1, "each spatial size of the input")
    return TensorType(x.dtype, [*x.shape[:2], *grid.shape[1:-1]])


def _get_boundary_mode(padding_mode: str, align_corners: int) -> str:
    if padding_mode != "reflection":
        return "edge"
    return "reflect" if align_corners else "symmetric"


@operator("GridSample", since=16, shape=infer_grid_sample_shape)
def grid_sample(xp: Namespace, x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int) -> Array:
    mode = _MODES[mode]
    batch, _, *spatial_shape = x.shape
    if mode != "nearest":
        x = to_interpolation_dtype(xp, x)
    if x.dtype in (np.float64, np.complex128):
        grid = xp.cast(grid, np.float64)
    boundary_mode = _get_boundary_mode(padding_mode, align_corners)
    taps_by_axis = []
    for axis, size in enumerate(spatial_shape):
        normalized = select_last_axis(xp, grid, len(spatial_shape) - 1 - axis)  # The grid lists the last axis first.
        coordinates = _denormalize(xp, normalized, size, align_corners)
        taps_by_axis.append(_compute_taps(xp, coordinates, size, mode, boundary_mode))
    pixels = flatten_leading_axes(xp, xp.transpose(x, [0, *range(2, x.ndim), 1]), x.ndim - 1)
    batch_indices = align_to_axis(xp, xp.arange(batch), 0, x.ndim - 1)

    def locate_neighbor(taps: Sequence[_Tap]) -> Array:
        """Returns its row of `pixels`, or -1 for a zero."""
        rows = ravel_multi_index(xp, [batch_indices, *(tap.source_index for tap in taps)], [batch, *spatial_shape])
        return xp.where(reduce(and_, (tap.in_bounds for tap in taps)), rows, -1) if padding_mode == "zeros" else rows

    neighbors = list(product(*taps_by_axis))
    indices = list(map(locate_neighbor, neighbors))
    if mode == "nearest":
        y = xp.take(pixels, indices[0], 0)
        if padding_mode == "zeros":
            y = xp.where(align_to_axis(xp, indices[0] >= 0, 0, x.ndim), y, make_zero(xp, x.dtype))
    else:
        weights = [xp.cast(reduce(mul, (tap.weight for tap in taps)), x.dtype) for taps in neighbors]
        y = sum_weighted_rows(xp, pixels, indices, weights)
    return xp.transpose(y, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def _denormalize(xp: Namespace, normalized: Array, size: Dim, align_corners: int) -> Array:
    extent = xp.constant(size, normalized.dtype)
    limit = xp.constant(_MAX_COORDINATE, normalized.dtype)
    shifted = xp.clip(normalized, 0 - limit, limit) + 1
    return shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2


def _compute_taps(xp: Namespace, coordinates: Array, size: Dim, mode: str, boundary_mode: str) -> list[_Tap]:
    def make_tap(index: Array, weight: Array) -> _Tap:
        source_index = apply_boundary_mode(xp, index, size, boundary_mode)
        return _Tap(source_index, xp.equal(source_index, index), weight)

    if mode == "nearest":
        return [make_tap(xp.cast(xp.map("rint", coordinates), np.int64), None)]
    floor = xp.floor(coordinates)
    taps = []
    for offset in range(1 - FILTER_RADII[mode], 1 + FILTER_RADII[mode]):
        index = xp.cast(floor, np.int64) + offset
        weight = compute_filter_weights(xp, coordinates - floor - offset, mode, _CUBIC_COEFFICIENT)
        taps.append(make_tap(index, weight))
    return taps


def infer_affine_grid_shape(theta: TensorType, size: TensorType) -> TensorType:
    sizes = read_nonnegative_dims(size)
    require_choice("number of sizes", len(sizes), (4, 5))
    batch, _, *spatial = sizes
    require_shape(theta, [batch, len(spatial), len(spatial) + 1], "theta")
    return TensorType(theta.dtype, [theta.shape[0], *spatial, len(spatial)])


@operator("AffineGrid", since=20, shape=infer_affine_grid_shape)
def affine_grid(
    xp: Namespace, theta: Array, size: Array, *, align_corners: int, results: Sequence[TensorType]
) -> Array:
    batch, *spatial, rank = results[0].shape
    theta = xp.reshape(theta, [batch, *[1] * len(spatial), rank, rank + 1])
    grid = select_last_axis(xp, theta, len(spatial))
    for axis, axis_size in enumerate(spatial, 1):
        doubled = xp.cast(2 * xp.arange(axis_size) + (0 if align_corners else 1), theta.dtype)
        interval_count = dims.maximum(axis_size - 1, 1) if align_corners else axis_size
        coordinates = doubled / xp.constant(interval_count, theta.dtype) - 1
        grid = grid + select_last_axis(xp, theta, len(spatial) - axis) * align_to_axis(xp, coordinates, axis, grid.ndim)
    return grid
