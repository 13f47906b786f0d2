"""Deformable convolution: each kernel tap samples the input at its own offset, with linear interpolation."""

import itertools
from collections.abc import Sequence

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import Array, Namespace, TensorType, exact_quotient, operator, require_shape
from tenonrt_loops.weighted_gather import sum_weighted_rows
from tenonrt_ops.index_arithmetic import align_to_axis
from tenonrt_ops.nn.convolution import add_bias, apply_filters, infer_conv_shape
from tenonrt_ops.nn.windows import Window, WindowAttributes


def infer_deform_conv_shape(
    x: TensorType,
    w: TensorType,
    offsets: TensorType,
    bias: TensorType | None = None,
    mask: TensorType | None = None,
    *,
    prepared: WindowAttributes,
    offset_group: int,
) -> TensorType:
    y = infer_conv_shape(x, w, bias, prepared=prepared)
    exact_quotient(x.shape[1], offset_group, "the channel count", "offset_group")
    tap_count = offset_group * product(w.shape[2:])
    require_shape(offsets, [y.shape[0], tap_count * (x.ndim - 2), *y.shape[2:]], "the offsets")
    require_shape(mask, [y.shape[0], tap_count, *y.shape[2:]], "the mask")
    return y


def _compute_sample_coordinates(
    xp: Namespace, offsets: Array, windows: Sequence[Window], offset_group: int
) -> list[Array]:
    """Returns one array of shape [batch, offset_group, *kernel_shape, *output_shape] per spatial axis."""
    rank = len(windows)
    leading_dims = [offsets.shape[0], offset_group, *(window.kernel_size for window in windows)]
    output_shape = [window.output_size for window in windows]
    offsets = xp.reshape(offsets, [*leading_dims, rank, *output_shape])
    coordinates = []
    for axis, window in enumerate(windows):
        taps = align_to_axis(xp, xp.arange(window.kernel_size) * window.dilation, 0, 2 * rank - axis)
        starts = align_to_axis(xp, xp.arange(window.output_size) * window.stride, 0, rank - axis)
        regular_grid = xp.cast(taps + starts - xp.constant(window.pad_begin, np.int64), offsets.dtype)
        axis_offsets = xp.reshape(xp.slice(offsets, len(leading_dims), axis, 1), [*leading_dims, *output_shape])
        coordinates.append(regular_grid + axis_offsets)
    return coordinates


def _interpolate(xp: Namespace, x: Array, coordinates: Sequence[Array], mask: Array, offset_group: int) -> Array:
    """Samples `x` at `coordinates`, with zeros outside it, times `mask`. A new last axis holds a group's channels."""
    batch, channels, *spatial_shape = x.shape
    shape = coordinates[0].shape
    group_channels = channels // offset_group
    pixel_count = batch * offset_group * product(spatial_shape)
    pixels = xp.transpose(xp.reshape(x, [batch * offset_group, group_channels, product(spatial_shape)]), [0, 2, 1])
    image_indices = xp.reshape(xp.arange(batch * offset_group), [batch, offset_group, *[1] * (len(shape) - 2)])
    indices = []
    weights = []
    for corner in itertools.product((0, 1), repeat=len(spatial_shape)):
        pixel_index = image_indices
        weight = xp.constant(1, x.dtype)
        in_bounds = xp.constant(True, np.bool_)
        for coordinate, size, step in zip(coordinates, spatial_shape, corner):
            neighbor = xp.floor(coordinate) + step
            in_bounds = in_bounds & (neighbor >= 0) & (neighbor < xp.constant(size, x.dtype))
            pixel_index = pixel_index * xp.constant(size, np.int64) + xp.cast(neighbor, np.int64)
            weight = weight * (1 - xp.abs(coordinate - neighbor))
        indices.append(xp.where(in_bounds, pixel_index, -1))
        weight = xp.where(in_bounds, weight, 0)
        weights.append(weight if mask is None else weight * xp.reshape(mask, shape))
    return sum_weighted_rows(xp, xp.reshape(pixels, [pixel_count, group_channels]), indices, weights)


@operator("DeformConv", since=19, shape=infer_deform_conv_shape, prepare=WindowAttributes.from_attributes)
def deform_conv(
    xp: Namespace,
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    prepared: WindowAttributes,
    offset_group: int,
    results: Sequence[TensorType],
) -> Array:
    rank = x.ndim - 2
    shape = results[0].shape
    windows = prepared.compute_windows(x.shape[2:], w.shape[2:])
    coordinates = _compute_sample_coordinates(xp, offsets, windows, offset_group)
    patches = _interpolate(xp, x, coordinates, mask, offset_group)
    patches = xp.transpose(patches, [0, 1, 2 + 2 * rank, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
    patches = xp.reshape(patches, [*x.shape[:2], *shape[2:], *w.shape[2:]])
    return add_bias(xp, apply_filters(xp, patches, w, prepared.group, shape), bias)
