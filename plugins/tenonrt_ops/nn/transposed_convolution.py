"""Transposed convolution, by polyphase decomposition where the kernel allows it, and otherwise by overlap-add."""

from collections.abc import Sequence

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    operator,
    require_at_least,
    require_equal,
)
from tenonrt_ops.index_arithmetic import flip
from tenonrt_ops.nn.convolution import add_bias, validate_bias, validate_filters
from tenonrt_ops.nn.overlap_add import OutputAxis, interleave, overlap_add, pad_or_crop
from tenonrt_ops.nn.windows import Window, WindowAttributes, extract_windows


def _compute_output_axes(
    input_shape: Sequence[Dim], kernel_shape: Sequence[Dim], attributes: WindowAttributes
) -> list[OutputAxis]:
    rank = len(input_shape)
    output_padding = attributes.output_padding or [0] * rank
    output_shape = attributes.output_shape
    if len(output_padding) != rank or len(output_shape or input_shape) not in (rank, rank + 2):
        raise InvalidArgument(f"output_padding and output_shape must fit the input's {rank} spatial axes")
    output_axes = []
    for axis, axis_attributes in enumerate(attributes.split_by_axis(rank, kernel_shape)):
        kernel_size, stride, dilation, pad_begin, pad_end = axis_attributes
        if not 0 <= output_padding[axis] < max(stride, dilation):
            raise InvalidArgument(
                f"output_padding {output_padding} must be 0 or more, and below the stride or dilation"
            )
        full_size = (input_shape[axis] - 1) * stride + (kernel_size - 1) * dilation + 1 + output_padding[axis]
        if output_shape or attributes.auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else input_shape[axis] * stride
            total_padding = dims.maximum(full_size - size, 0)
            half = total_padding // 2
            auto_begin = half if attributes.auto_pad == "SAME_UPPER" else total_padding - half
            output_axes.append(OutputAxis(stride, dilation, auto_begin, size))
        else:
            output_axes.append(OutputAxis(stride, dilation, pad_begin, full_size - pad_begin - pad_end))
        require_at_least(output_axes[-1].size, 0, "each size of the output")
    return output_axes


def infer_conv_transpose_shape(
    x: TensorType, w: TensorType, bias: TensorType | None = None, *, prepared: WindowAttributes
) -> TensorType:
    validate_filters(x, w, prepared)
    require_equal(x.shape[1], w.shape[0], "the input's channel count and the filters'")
    validate_bias(bias, w.shape[1] * prepared.group)
    output_axes = _compute_output_axes(x.shape[2:], w.shape[2:], prepared)
    return TensorType(
        x.dtype, [x.shape[0], w.shape[1] * prepared.group, *(output_axis.size for output_axis in output_axes)]
    )


def _convolve_polyphase(xp: Namespace, x: Array, w: Array, group: int, output_axes: Sequence[OutputAxis]) -> Array:
    """Runs one ordinary convolution per phase of the stride. Each kernel size must be a multiple of its stride.

    Output `i * stride + phase` is the sum over `t` of input `i - t` times tap `t * stride + phase`.
    """
    batch, channels, *input_shape = x.shape
    _, filter_count, *kernel_shape = w.shape
    rank = len(output_axes)
    strides = [output_axis.stride for output_axis in output_axes]
    tap_counts = [kernel_size // stride for kernel_size, stride in zip(kernel_shape, strides)]
    phase_shape = [size + tap_count - 1 for size, tap_count in zip(input_shape, tap_counts)]
    windows = [
        Window(count, stride=1, dilation=1, pad_begin=count - 1, pad_end=count - 1, output_size=size, overhang=0)
        for count, size in zip(tap_counts, phase_shape)
    ]

    # Both operands become [batch, group, filter, input, phase, input, phase, ..., channel, *taps].
    patches = extract_windows(xp, x, windows, 0)
    patches = xp.reshape(
        patches, [batch, group, channels // group, 1, *interleave(phase_shape, [1] * rank), *tap_counts]
    )
    patches = xp.transpose(patches, [0, 1, *range(3, 4 + 2 * rank), 2, *range(4 + 2 * rank, patches.ndim)])
    w = xp.reshape(w, [group, channels // group, filter_count, *interleave(tap_counts, strides)])
    tap_axes = range(3, 3 + 2 * rank, 2)
    for axis in tap_axes:
        w = flip(xp, w, axis)
    w = xp.transpose(w, [0, 2, *(axis + 1 for axis in tap_axes), 1, *tap_axes])
    w = xp.reshape(w, [1, group, filter_count, *interleave([1] * rank, strides), channels // group, *tap_counts])

    full_shape = [size * stride for size, stride in zip(phase_shape, strides)]
    y = xp.reshape(xp.contract(patches, w, 1 + rank), [batch, group * filter_count, *full_shape])
    for axis, output_axis in enumerate(output_axes, 2):
        y = pad_or_crop(xp, y, axis, -output_axis.pad_begin, output_axis.size)
    return y


def _convolve_overlap_add(xp: Namespace, x: Array, w: Array, group: int, output_axes: Sequence[OutputAxis]) -> Array:
    batch, _, *input_shape = x.shape
    channels, filter_count, *kernel_shape = w.shape
    ones = [1] * len(output_axes)
    # Both operands become [batch, group, filter, input, tap, input, tap, ..., channel].
    x = xp.reshape(x, [batch, group, channels // group, 1, *interleave(input_shape, ones)])
    w = xp.reshape(w, [1, group, channels // group, filter_count, *interleave(ones, kernel_shape)])
    channels_last = [0, 1, *range(3, x.ndim), 2]
    y = xp.contract(xp.transpose(x, channels_last), xp.transpose(w, channels_last), 1)
    y = xp.reshape(y, [batch, group * filter_count, *y.shape[3:]])
    for axis, output_axis in enumerate(output_axes, 2):
        y = overlap_add(xp, y, axis, output_axis)
    return y


@operator("ConvTranspose", shape=infer_conv_transpose_shape, prepare=WindowAttributes.from_attributes)
def conv_transpose(xp: Namespace, x: Array, w: Array, bias: Array = None, *, prepared: WindowAttributes) -> Array:
    kernel_shape = w.shape[2:]
    output_axes = _compute_output_axes(x.shape[2:], kernel_shape, prepared)
    if all(axis.dilation == 1 and size % axis.stride == 0 for size, axis in zip(kernel_shape, output_axes)):
        y = _convolve_polyphase(xp, x, w, prepared.group, output_axes)
    else:
        y = _convolve_overlap_add(xp, x, w, prepared.group, output_axes)
    return add_bias(xp, y, bias)
