"""Convolution, as a contraction of sliding windows with the filters."""

from collections.abc import Sequence

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    operator,
    require_at_least,
    require_choice,
    require_equal,
    require_shape,
)
from tenonrt_ops.nn.windows import WindowAttributes, extract_windows


def validate_filters(x: TensorType, w: TensorType, attributes: WindowAttributes) -> None:
    group = attributes.group
    kernel_shape = attributes.kernel_shape
    require_at_least(x.ndim, 3, "the input's rank")
    require_equal(x.ndim, w.ndim, "the ranks of the input and the filters")
    require_at_least(group, 1, "group")
    require_equal(w.shape[0] // group * group, w.shape[0], "the filters' first size and a multiple of group")
    if kernel_shape and len(kernel_shape) != w.ndim - 2:
        raise InvalidArgument(f"kernel_shape {kernel_shape} does not fit filters of shape {list(w.shape)}")
    for attribute_size, filter_size in zip(kernel_shape, w.shape[2:]):
        require_equal(attribute_size, filter_size, "kernel_shape and the filters' size")


def validate_bias(bias: TensorType | None, filter_count: Dim) -> None:
    if bias is not None:
        require_equal(bias.size, filter_count, "the bias's size and the filter count")


def _split_negative_pads(
    spatial_shape: Sequence[Dim], attributes: WindowAttributes
) -> tuple[WindowAttributes, list[tuple[int, Dim]]]:
    """As in onnxruntime, negative pads crop. Returns `attributes` without them, and each axis's `(start, size)`."""
    rank = len(spatial_shape)
    pads = attributes.pads or ()
    if len(pads) != 2 * rank or min(pads) >= 0 or attributes.auto_pad not in ("", "NOTSET"):
        return attributes, [(0, size) for size in spatial_shape]
    crops = [max(-pad, 0) for pad in pads]
    slices = []
    for size, begin, end in zip(spatial_shape, crops, crops[rank:]):
        require_at_least(size, begin + end, f"to be cropped by the pads {pads}, the input's size")
        slices.append((begin, size - begin - end))
    return attributes._replace(pads=[max(pad, 0) for pad in pads]), slices


def infer_conv_shape(
    x: TensorType, w: TensorType, bias: TensorType | None = None, *, prepared: WindowAttributes
) -> TensorType:
    validate_filters(x, w, prepared)
    require_equal(x.shape[1], w.shape[1] * prepared.group, "the input's channel count and the filters'")
    validate_bias(bias, w.shape[0])
    attributes, slices = _split_negative_pads(x.shape[2:], prepared)
    windows = attributes.compute_windows([size for _, size in slices], w.shape[2:])
    return TensorType(x.dtype, [x.shape[0], w.shape[0], *(window.output_size for window in windows)])


def apply_filters(xp: Namespace, patches: Array, w: Array, group: int, shape: Sequence[Dim]) -> Array:
    """Contracts `patches`, in the layout of `extract_windows`, with the filters `w`. `shape` is the output's."""
    filter_count, channels, *kernel = w.shape
    rank = len(kernel)
    # Both operands become [batch, group, filter, *output_shape, channel, *kernel].
    patches = xp.reshape(patches, [patches.shape[0], group, 1, channels, *patches.shape[2:]])
    patches = xp.transpose(patches, [0, 1, 2, *range(4, 4 + rank), 3, *range(4 + rank, patches.ndim)])
    w = xp.reshape(w, [1, group, filter_count // group, *[1] * rank, channels, *kernel])
    return xp.reshape(xp.contract(patches, w, 1 + rank), shape)


def add_bias(xp: Namespace, y: Array, bias: Array) -> Array:
    """Adds a per-channel `bias`, which may be None."""
    return y if bias is None else y + xp.reshape(bias, [y.shape[1], *[1] * (y.ndim - 2)])


@operator("Conv", shape=infer_conv_shape, prepare=WindowAttributes.from_attributes)
def conv(
    xp: Namespace, x: Array, w: Array, bias: Array = None, *, prepared: WindowAttributes, results: Sequence[TensorType]
) -> Array:
    attributes, slices = _split_negative_pads(x.shape[2:], prepared)
    for axis, (start, size) in enumerate(slices, 2):
        if size != x.shape[axis]:
            x = xp.slice(x, axis, start, size)
    patches = extract_windows(xp, x, attributes.compute_windows(x.shape[2:], w.shape[2:]), 0)
    return add_bias(xp, apply_filters(xp, patches, w, prepared.group, results[0].shape), bias)


def infer_causal_conv_shape(
    x: TensorType,
    w: TensorType,
    bias: TensorType | None = None,
    past_state: TensorType | None = None,
    *,
    activation: str,
    dilation: int = 1,
) -> list[TensorType]:
    require_choice("activation", activation, ["none", "silu", "swish"])
    require_at_least(dilation, 1, "dilation")
    batch, channels, _ = require_shape(x, [None, None, None], "the input")
    kernel_size = require_shape(w, [channels, 1, None], "the filters")[2]
    require_at_least(kernel_size, 1, "a kernel's size")
    validate_bias(bias, channels)
    state = TensorType(x.dtype, [batch, channels, (kernel_size - 1) * dilation])
    require_shape(past_state, state.shape, "past_state")
    return [TensorType(x.dtype, x.shape), state]


@operator("CausalConvWithState", since=27, shape=infer_causal_conv_shape)
def causal_conv_with_state(
    xp: Namespace,
    x: Array,
    w: Array,
    bias: Array = None,
    past_state: Array = None,
    *,
    activation: str,
    dilation: int = 1,
) -> list[Array]:
    _, channels, seq_length = x.shape
    kernel_size = w.shape[2]
    state_length = (kernel_size - 1) * dilation
    if past_state is None:
        padded = xp.pad(x, [0, 0, state_length], [0] * 3, xp.constant(0, x.dtype))
    else:
        padded = xp.concatenate([past_state, x], 2)
    patches = xp.windows(padded, 2, seq_length, kernel_size, 1, dilation)
    y = add_bias(xp, xp.contract(patches, xp.reshape(w, [1, channels, 1, kernel_size]), 1), bias)
    if activation != "none":
        y = y / (1 + xp.exp(-y))
    present_state = xp.slice(padded, 2, seq_length, state_length)
    return [y, present_state]
