"""CropAndResize: TensorFlow's resampling of boxes, with corners given as fractions of the image."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, TensorType, elements, require_at_least, require_shape
from tenonrt_contrib.bounds_checks import check_bounds
from tenonrt_contrib.schema import FloatArray, Formal, expansion
from tenonrt_loops.weighted_gather import sum_weighted_rows

Int32Array = Annotated[Array, Formal("int32")]


class _Samples(NamedTuple):
    """Sampling coordinates along one axis of the image."""

    lower: Array
    upper: Array
    fraction: Array
    is_inside: Array

    def list_neighbors(self) -> list[tuple[Array, Array]]:
        """Returns the index and the weight of both neighbors."""
        return [(self.lower, 1 - self.fraction), (self.upper, self.fraction)]


def _compute_samples(xp: Namespace, rois: Array, axis: int, image_size: Dim, sample_count: Dim) -> _Samples:
    """`axis` is 0 for rows and 1 for columns. The arrays broadcast to [boxes, rows, columns, 1]."""
    shape = [sample_count, 1, 1] if axis == 0 else [sample_count, 1]
    start, end = (xp.reshape(xp.slice(rois, 1, column, 1), [rois.shape[0], 1, 1, 1]) for column in (axis, axis + 2))
    extent = xp.constant(image_size - 1, np.float32)
    last_index = xp.constant(sample_count - 1, np.float32)
    indices = xp.cast(xp.reshape(xp.arange(sample_count), shape), np.float32)
    coordinates = start * extent + indices * ((end - start) * extent / xp.maximum(last_index, 1))
    # The last sample is computed directly, so that rounding cannot move it off the image's edge.
    last_coordinate = xp.where(last_index == 0, 0.5 * (start + end), end) * extent
    coordinates = xp.where(indices == last_index, last_coordinate, coordinates)
    is_inside = (coordinates >= 0) & (coordinates <= extent)
    coordinates = xp.where(is_inside, coordinates, 0)
    lower = xp.floor(coordinates)
    return _Samples(xp.cast(lower, np.int64), xp.cast(xp.ceil(coordinates), np.int64), coordinates - lower, is_inside)


def _infer_crop_shape(x: TensorType, rois: TensorType, batch_indices: TensorType, crop_size: TensorType) -> TensorType:
    channel_count = require_shape(x, [None] * 4, "its first input")[1]
    box_count = require_shape(rois, [None, 4], "its input 'rois'")[0]
    require_shape(batch_indices, [box_count], "its input 'batch_indices'")
    require_shape(crop_size, [2], "its input 'crop_size'")
    sizes = elements(crop_size)
    for size in sizes:
        require_at_least(size, 1, "each element of crop_size")
    return TensorType(x.dtype, [box_count, channel_count, *sizes])


@expansion("CropAndResize", shape=_infer_crop_shape)
def crop_and_resize(
    xp: Namespace,
    x: FloatArray,
    rois: FloatArray,
    batch_indices: Int32Array,
    crop_size: Int32Array,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
    results: Sequence[TensorType],
) -> Array:
    image_count, channel_count, height, width = x.shape
    box_count, _, crop_height, crop_width = results[0].shape
    rows = _compute_samples(xp, rois, 0, height, crop_height)
    columns = _compute_samples(xp, rois, 1, width, crop_width)
    images = xp.reshape(check_bounds(xp, batch_indices, image_count - 1, "a batch index"), [box_count, 1, 1, 1])
    pixels = xp.reshape(xp.transpose(x, [0, 2, 3, 1]), [image_count * height * width, channel_count])

    def drop_channel_axis(array: Array) -> Array:
        return xp.reshape(array, [box_count, crop_height, crop_width])

    def locate_pixels(row: Array, column: Array) -> Array:
        return drop_channel_axis((images * height + row) * width + column)

    if mode == "nearest":
        nearest = (xp.where(axis.fraction < 0.5, axis.lower, axis.upper) for axis in (rows, columns))
        y = xp.take(pixels, locate_pixels(*nearest), 0)
    else:
        indices = []
        weights = []
        for row, row_weight in rows.list_neighbors():
            for column, column_weight in columns.list_neighbors():
                indices.append(locate_pixels(row, column))
                weights.append(xp.cast(drop_channel_axis(row_weight * column_weight), x.dtype))
        y = sum_weighted_rows(xp, pixels, indices, weights)
    return xp.transpose(xp.where(rows.is_inside & columns.is_inside, y, extrapolation_value), [0, 3, 1, 2])
