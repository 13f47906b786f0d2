"""Col2Im, which adds sliding blocks back into an image."""

import math
from collections.abc import Sequence

from tenonrt.dims import product, total
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    TensorType,
    exact_quotient,
    integers,
    operator,
    require_equal,
)
from tenonrt_ops.nn.overlap_add import OutputAxis, interleave, overlap_add
from tenonrt_ops.nn.windows import OptionalInts, Window, WindowAttributes
from tenonrt_ops.operands import read_nonnegative_dims, require_rank


def infer_col2im_shape(
    x: TensorType,
    image_shape: TensorType,
    block_shape: TensorType,
    *,
    strides: OptionalInts,
    dilations: OptionalInts,
    pads: OptionalInts,
) -> TensorType:
    if x.dtype.kind == "O":
        raise InvalidArgument("it adds its input's elements, so they cannot be strings")
    require_rank(x, 3, "input")
    image_dims = read_nonnegative_dims(image_shape)
    block_dims = read_nonnegative_dims(block_shape)
    windows = WindowAttributes((), strides, dilations, pads).compute_windows(image_dims, block_dims)
    require_equal(
        x.shape[2], product(window.output_size for window in windows), "the input's last size and the number of blocks"
    )
    channels = exact_quotient(x.shape[1], product(block_dims), "the size of axis 1", "a block's size")
    return TensorType(x.dtype, [x.shape[0], channels, *image_dims])


@operator("Col2Im", since=18, shape=infer_col2im_shape)
def col2im(
    xp: Namespace,
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    strides: OptionalInts,
    dilations: OptionalInts,
    pads: OptionalInts,
    results: Sequence[TensorType],
) -> Array:
    image_dims = results[0].shape[2:]
    block_dims = integers(block_shape)
    rank = len(block_dims)
    windows = WindowAttributes((), strides, dilations, pads).compute_windows(image_dims, block_dims)
    if all(map(_has_evenly_spaced_taps, windows, image_dims)):
        return _sum_shifted_taps(xp, x, windows, results[0].shape)
    y = xp.reshape(x, [*results[0].shape[:2], *block_dims, *(window.output_size for window in windows)])
    # The axes become [batch, channel, block, tap, block, tap, ...].
    y = xp.transpose(y, [0, 1, *interleave(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))])
    for axis, (window, size) in enumerate(zip(windows, image_dims), 2):
        y = overlap_add(xp, y, axis, OutputAxis(window.stride, window.dilation, window.pad_begin, size))
    return y


def _has_evenly_spaced_taps(window: Window, image_size: Dim) -> bool:
    """Whether the taps of each output element along this axis are a positive constant apart in the input."""
    if not isinstance(image_size, int) or not isinstance(window.output_size, int):
        return False
    return window.stride == 1 and image_size > 0 and window.output_size > window.dilation


def _sum_shifted_taps(xp: Namespace, x: Array, windows: Sequence[Window], shape: Shape) -> Array:
    """For strides of 1. Tap `k` of output `i` is in block `i + pad_begin - k * dilation`, so all taps are one view.

    Where that block does not exist, the view has another element of the same channel, which is masked.
    """
    kernel_sizes = [window.kernel_size for window in windows]
    block_counts = [window.output_size for window in windows]
    rank = len(windows)
    channel_size = product([*kernel_sizes, *block_counts])
    block_strides = [_multiply_static_dims(block_counts[axis + 1 :]) for axis in range(rank)]
    first_offset = total(window.pad_begin * stride for window, stride in zip(windows, block_strides))
    remaining_size = channel_size - first_offset
    taps = xp.slice(xp.reshape(x, [*shape[:2], channel_size]), 2, first_offset, remaining_size)
    # The axes become [batch, channel, tap, output, tap, output, ...].
    for axis, (window, size) in enumerate(zip(windows, shape[2:])):
        tap_stride = _multiply_static_dims([*kernel_sizes[axis + 1 :], *block_counts])
        tap_stride -= window.dilation * block_strides[axis]
        for count, stride in ((window.kernel_size, tap_stride), (size, block_strides[axis])):
            remaining_size -= (count - 1) * stride
            taps = xp.windows(taps, taps.ndim - 1, count, remaining_size, stride, 1)
    taps = xp.reshape(xp.slice(taps, taps.ndim - 1, 0, 1), taps.shape[:-1])

    zero = xp.constant(0, x.dtype)
    for axis, (window, size) in enumerate(zip(windows, shape[2:])):
        tap_offsets = xp.reshape(xp.arange(window.kernel_size), [window.kernel_size, 1]) * window.dilation
        blocks = xp.arange(size) + xp.constant(window.pad_begin, "int64") - tap_offsets
        has_block = (blocks >= 0) & (blocks < window.output_size)
        taps = xp.where(xp.reshape(has_block, [*has_block.shape, *[1, 1] * (rank - 1 - axis)]), taps, zero)
    return xp.reshape(xp.sum(taps, range(2, taps.ndim, 2)), shape)


def _multiply_static_dims(sizes: Sequence[Dim]) -> int:
    return math.prod(integers(sizes))
