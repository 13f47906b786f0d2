"""RoiAlign and MaxRoiPool, which pool over regions of interest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    operator,
    require_at_least,
    require_choice,
    require_shape,
)
from tenonrt_loops.ir.extern import MaxRoiPoolParams, RoiAlignParams
from tenonrt_loops.ir.ops import ReductionOp
from tenonrt_ops.index_arithmetic import select_last_axis
from tenonrt_ops.operands import require_rank


class _AxisSamples(NamedTuple):
    """A region's samples along one axis. The arrays broadcast to [neighbor, bin, sample]."""

    indices: Array
    weights: Array
    is_inside: Array


def _infer_pooled_type(x: TensorType, rois: TensorType, column_count: int, pooled_shape: Sequence[int]) -> TensorType:
    require_rank(x, 4, "X")
    require_shape(rois, [None, column_count], "rois")
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise InvalidArgument(f"the pooled shape must be a positive height and width, but is {list(pooled_shape)}")
    return TensorType(x.dtype, [rois.shape[0], x.shape[1], *pooled_shape])


def _check_regions(xp: Namespace, batch_indices: Array, batch_size: Dim, boxes: Array) -> Array:
    """Returns `batch_indices`. Raises if one is out of range, or if a corner in `boxes` is not finite."""
    region_count = boxes.shape[0]
    batch_indices = xp.check_range(batch_indices, batch_size - 1, "batch index {} is outside the range 0 to {}")
    region_numbers = xp.reshape(xp.arange(region_count), [region_count, 1]) + 1
    invalid_numbers = xp.max(xp.where(abs(boxes) < math.inf, 0, region_numbers), [1])
    message = "region {}, counting from 1, has a corner that is not finite"
    zeros = xp.check_range(xp.reshape(invalid_numbers, [region_count]), 0, message)
    return batch_indices + zeros  # The sum makes their reader depend on both checks.


def infer_roi_align_shape(
    x: TensorType,
    rois: TensorType,
    batch_indices: TensorType,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> TensorType:
    require_choice("mode", mode.lower(), ("avg", "max"))
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel")
    )
    require_at_least(sampling_ratio, 0, "its sampling_ratio")
    result = _infer_pooled_type(x, rois, 4, [output_height, output_width])
    require_shape(batch_indices, rois.shape[:1], "batch_indices")
    for size in x.shape[2:]:
        require_at_least(size, 1, "the input's height and width")
    return result


@operator("RoiAlign", since=10, shape=infer_roi_align_shape)
def roi_align(
    xp: Namespace,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Array:
    is_half_pixel = coordinate_transformation_mode == "half_pixel"
    boxes = rois * spatial_scale - (0.5 if is_half_pixel else 0)
    batch_indices = _check_regions(xp, batch_indices, x.shape[0], boxes)
    op = ReductionOp.MAX if mode.lower() == "max" else ReductionOp.SUM
    params = RoiAlignParams(op, output_height, output_width, sampling_ratio, has_minimum_size=not is_half_pixel)
    result_type = TensorType(x.dtype, [rois.shape[0], output_height, output_width, x.shape[1]])
    pixels = xp.transpose(x, [0, 2, 3, 1])
    pooled = xp.call_extern_kernel(params, _align_regions, result_type, pixels, boxes, batch_indices)
    return xp.transpose(pooled, [0, 3, 1, 2])


def _align_regions(xp: Namespace, params: RoiAlignParams, pixels: Array, boxes: Array, batch_indices: Array) -> Array:
    np = xp.library
    pixels = np.ascontiguousarray(pixels)
    _, height, width, channel_count = pixels.shape
    starts = boxes[:, 1::-1]  # (y1, x1)
    ends = boxes[:, :1:-1]  # (y2, x2)
    roi_sizes = np.maximum(ends - starts, 1) if params.has_minimum_size else ends - starts
    y = np.zeros((len(boxes), params.output_height, params.output_width, channel_count), pixels.dtype)
    # Regions are processed one at a time: their sample counts differ, and one region fits in the cache.
    for pooled, batch_index, start, roi_size in zip(y, batch_indices, starts, roi_sizes):
        rows = _compute_axis_samples(np, start[0], roi_size[0], params.output_height, height, params.sampling_ratio)
        columns = _compute_axis_samples(np, start[1], roi_size[1], params.output_width, width, params.sampling_ratio)
        if rows.indices.size and columns.indices.size:
            pooled[...] = _pool_samples(np, pixels[batch_index], rows, columns, params.op)
    return y


def _compute_axis_samples(
    np: Any, start: Any, roi_size: Any, bin_count: int, size: int, sampling_ratio: int
) -> _AxisSamples:
    bin_size = roi_size / bin_count
    sample_count = sampling_ratio or max(math.ceil(bin_size), 0)
    offsets = (np.arange(sample_count, dtype=bin_size.dtype) + 0.5) * bin_size / sample_count
    coordinates = start + np.arange(bin_count, dtype=bin_size.dtype)[:, None] * bin_size + offsets
    clipped = coordinates.clip(0, size - 1)
    low = np.floor(clipped)
    indices = np.stack([low, np.minimum(low + 1, size - 1)]).astype(np.int64)
    weights = np.stack([1 - (clipped - low), clipped - low])
    return _AxisSamples(indices, weights, ((coordinates >= -1) & (coordinates <= size))[None])


def _pool_samples(np: Any, image: Array, rows: _AxisSamples, columns: _AxisSamples, op: ReductionOp) -> Array:
    """As in ONNX's node cases, mode "max" takes the largest weighted neighbor, not the largest interpolated sample."""
    # The axes are [neighbor, bin, sample] for rows, the same for columns, and then channels.
    rows = _AxisSamples(*(array.reshape(*array.shape, 1, 1, 1) for array in rows))
    terms = image[rows.indices, columns.indices] * (rows.weights * columns.weights)[..., None]
    terms = np.where((rows.is_inside & columns.is_inside)[..., None], terms, 0)
    if op is ReductionOp.MAX:
        return terms.max((0, 2, 3, 5))
    return terms.sum((0, 2, 3, 5)) / (terms.shape[2] * terms.shape[5])


def infer_max_roi_pool_shape(x: TensorType, rois: TensorType, *, pooled_shape: Sequence[int]) -> TensorType:
    return _infer_pooled_type(x, rois, 5, pooled_shape)


@operator("MaxRoiPool", shape=infer_max_roi_pool_shape)
def max_roi_pool(
    xp: Namespace,
    x: Array,
    rois: Array,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float,
    results: Sequence[TensorType],
) -> Array:
    region_count, channel_count, _, _ = results[0].shape
    output_height, output_width = pooled_shape
    boxes = xp.slice(rois, 1, 1, 4) * spatial_scale
    batch_column = select_last_axis(xp, rois, 0)
    batch_indices = xp.cast(xp.floor(xp.where(batch_column == batch_column, batch_column, -1)), "int64")
    batch_indices = _check_regions(xp, batch_indices, x.shape[0], boxes)
    magnitudes = xp.floor(abs(boxes) + 0.5)
    rounded = xp.where(boxes < 0, -magnitudes, magnitudes)
    left, top, right, bottom = (xp.reshape(xp.slice(rounded, 1, index, 1), [region_count, 1, 1]) for index in range(4))
    pooled = xp.call_extern_kernel(
        MaxRoiPoolParams(output_height, output_width),
        _pool_maxima,
        TensorType(x.dtype, [region_count, output_height, output_width, channel_count]),
        xp.transpose(x, [0, 2, 3, 1]),
        batch_indices,
        _compute_bin_ranges(xp, top, bottom, output_height, x.shape[2]),
        _compute_bin_ranges(xp, left, right, output_width, x.shape[3]),
    )
    return xp.transpose(pooled, [0, 3, 1, 2])


def _compute_bin_ranges(xp: Namespace, first: Array, last: Array, bin_count: int, size: Dim) -> Array:
    """Returns `[region, bin, 2]`: where each bin starts and ends on an input axis of `size`."""
    is_end = xp.arange(2)
    edge_indices = xp.cast(xp.reshape(xp.arange(bin_count), [bin_count, 1]) + is_end, first.dtype)
    edges = edge_indices * (xp.maximum(last - first + 1, 1) / bin_count)
    ranges = xp.cast(xp.where(is_end == 1, xp.ceil(edges), xp.floor(edges)) + first, "int64")
    return xp.clip(ranges, 0, xp.constant(size, "int64"))


def _pool_maxima(
    xp: Namespace, params: MaxRoiPoolParams, pixels: Array, batch_indices: Array, *ranges_by_axis: Array
) -> Array:
    np = xp.library
    y = np.zeros((len(batch_indices), params.output_height, params.output_width, pixels.shape[3]), pixels.dtype)
    for pooled, batch_index, row_ranges, column_ranges in zip(y, batch_indices, *ranges_by_axis):
        rows, row_masks = _compute_bin_masks(np, row_ranges)
        columns, column_masks = _compute_bin_masks(np, column_ranges)
        region = pixels[batch_index, rows, columns]
        row_maxima = np.where(row_masks[:, :, None, None], region, -np.inf).max(1, initial=-np.inf)
        maxima = np.where(column_masks[:, :, None], row_maxima[:, None], -np.inf).max(2, initial=-np.inf)
        pooled[...] = np.where((row_masks.any(1)[:, None] & column_masks.any(1))[..., None], maxima, 0)
    return y


def _compute_bin_masks(np: Any, ranges: Array) -> tuple[slice, Array]:
    """Returns the slice of one input axis that a region covers, and each bin's mask over that slice."""
    covered = slice(int(ranges.min()), int(ranges.max()))
    coordinates = np.arange(covered.start, covered.stop)
    return covered, (coordinates >= ranges[:, :1]) & (coordinates < ranges[:, 1:])
