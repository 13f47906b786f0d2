"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Unknown,
    assume_at_least,
    require_at_least,
    require_choice,
)

OptionalInts = Sequence[int] | None
_MAX_UNCLIPPED_KERNEL_SIZE = 8
"""Clipping a kernel this small would save little, and needs a guard."""


@dataclass(frozen=True)
class Window:
    """A sliding window along one spatial axis."""

    kernel_size: Dim
    stride: int
    dilation: int
    pad_begin: Dim
    pad_end: Dim
    output_size: Dim
    overhang: Dim
    """How far the last window extends past the padding, in ceil mode or if the input is shorter than a window."""


class AxisAttributes(NamedTuple):
    """The window attributes of one spatial axis, before `auto_pad` computes any padding."""

    kernel_size: Dim
    stride: int
    dilation: int
    pad_begin: int
    pad_end: int


class WindowAttributes(NamedTuple):
    """The attributes that define a node's windows. `prepare=WindowAttributes.from_attributes` makes it `prepared`."""

    kernel_shape: Sequence[int] = ()
    strides: OptionalInts = None
    dilations: OptionalInts = None
    pads: OptionalInts = None
    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    group: int = 1
    output_padding: OptionalInts = None
    output_shape: OptionalInts = None

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        return cls(**{name: attributes[name] for name in cls._fields if attributes.get(name) is not None})

    def split_by_axis(self, rank: int, kernel_shape: Sequence[Dim]) -> list[AxisAttributes]:
        """Validates the attributes against `rank` spatial axes, and returns those of each axis."""
        strides = self.strides or [1] * rank
        dilations = self.dilations or [1] * rank
        pads = self.pads or [0] * 2 * rank
        if rank < 1 or (len(kernel_shape), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
            raise InvalidArgument(f"the kernel, strides, dilations and pads must fit the input's {rank} spatial axes")
        if min(*strides, *dilations) < 1 or min(pads) < 0:
            raise InvalidArgument(
                f"strides {strides} and dilations {dilations} must be positive, and pads {pads} 0 or more"
            )
        require_choice("auto_pad", self.auto_pad or "NOTSET", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
        for kernel_size in kernel_shape:
            require_at_least(kernel_size, 1, "a kernel's size")
        if self.auto_pad == "VALID":
            pads = [0] * 2 * rank
        return list(map(AxisAttributes, kernel_shape, strides, dilations, pads[:rank], pads[rank:]))

    def compute_windows(self, spatial_shape: Sequence[Dim], kernel_shape: Sequence[Dim] | None = None) -> list[Window]:
        """Returns one window per spatial axis. A convolution passes its filters' `kernel_shape`; pooling does not."""
        is_pooling = kernel_shape is None
        axes = self.split_by_axis(len(spatial_shape), self.kernel_shape if kernel_shape is None else kernel_shape)
        return [
            _compute_window(size, axis, self.auto_pad, self.ceil_mode == 1, is_pooling)
            for size, axis in zip(spatial_shape, axes)
        ]


def _compute_window(input_size: Dim, axis: AxisAttributes, auto_pad: str, ceil_mode: int, is_pooling: bool) -> Window:
    kernel_size, stride, dilation, pad_begin, pad_end = axis
    dilated_size = (kernel_size - 1) * dilation + 1
    if auto_pad.startswith("SAME"):
        output_size = dims.ceil_div(input_size, stride)
        padding = dims.maximum((output_size - 1) * stride + dilated_size - input_size, 0)
        same_begin = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        return Window(kernel_size, stride, dilation, same_begin, padding - same_begin, output_size, overhang=0)
    # The largest offset at which a window lies entirely within the padded input.
    max_offset = input_size + pad_begin + pad_end - dilated_size
    if not ceil_mode or auto_pad == "VALID":
        # If one element plus the padding fills a window, only an empty input is too short, and that is an error.
        may_be_short = is_pooling and not dims.is_nonnegative(pad_begin + pad_end + 1 - dilated_size)
        if may_be_short and not _is_assumed_nonnegative(max_offset):
            return _fit_window_to_short_input(input_size, axis, max_offset)
        require_at_least(max_offset + dilated_size, dilated_size, "the padded input's size")
        return Window(*axis, output_size=max_offset // stride + 1, overhang=0)
    # A last window that would start in the end padding is dropped.
    output_size = dims.minimum(dims.ceil_div(max_offset, stride) + 1, dims.ceil_div(input_size + pad_begin, stride))
    require_at_least(output_size, 1 - dims.minimum(input_size, 1) if is_pooling else 1, "the number of windows")
    last_index = output_size - 1 if _is_assumed_nonnegative(output_size - 1) else dims.maximum(output_size - 1, 0)
    return Window(*axis, output_size=output_size, overhang=dims.maximum(last_index * stride - max_offset, 0))


def _is_assumed_nonnegative(dim: Dim) -> bool:
    try:
        return assume_at_least(dim, 0)
    except Unknown:
        return False


def _fit_window_to_short_input(input_size: Dim, axis: AxisAttributes, max_offset: Dim) -> Window:
    """Handles pooling whose padded input may be shorter than one window, so that `max_offset` is negative.

    onnx's shape inference and onnxruntime round `max_offset / stride` toward zero: one partial window, or none.
    """
    require_at_least(input_size, 1, "the input's size")
    require_at_least(max_offset, 1 - 2 * axis.stride, "the padded input's size minus the window's")
    output_size = dims.maximum(max_offset, dims.minimum(max_offset + axis.stride - 1, 0)) // axis.stride + 1
    return Window(*axis, output_size=output_size, overhang=dims.maximum(-max_offset, 0))


def extract_pooling_windows(xp: Namespace, x: Array, windows: Sequence[Window], identity: Array) -> Array:
    """Like `extract_windows`, but may omit kernel elements that are padding in every window."""
    return extract_windows(xp, x, list(map(_clip_to_input, windows, x.shape[2:])), identity)


def _clip_to_input(window: Window, input_size: Dim) -> Window:
    """Makes the cost of a kernel that is larger than the input independent of the kernel's size."""
    dilation = window.dilation
    assert isinstance(window.kernel_size, int)
    if window.kernel_size <= _MAX_UNCLIPPED_KERNEL_SIZE:
        return window
    if _is_assumed_nonnegative(input_size - (window.kernel_size - 1) * dilation - 1):
        return window
    last_start = dims.maximum(window.output_size - 1, 0) * window.stride
    first = dims.minimum(dims.maximum(window.pad_begin - last_start, 0) // dilation, window.kernel_size - 1)
    stop = dims.minimum(dims.ceil_div(window.pad_begin + input_size, dilation), window.kernel_size)
    kernel_size = dims.maximum(stop - first, 1)
    pad_begin = window.pad_begin - first * dilation
    pad_end = dims.maximum(last_start + (kernel_size - 1) * dilation + 1 - pad_begin - input_size, 0)
    return Window(kernel_size, window.stride, dilation, pad_begin, pad_end, window.output_size, overhang=0)


def extract_windows(xp: Namespace, x: Array, windows: Sequence[Window], pad_value: Array) -> Array:
    """Maps [batch, channels, *spatial_shape] to [batch, channels, *output_shape, *kernel_shape]."""
    before = [window.pad_begin for window in windows]
    after = [window.pad_end + window.overhang for window in windows]
    if any(amount != 0 for amount in before + after):
        x = xp.pad(x, [0, 0, *before], [0, 0, *after], xp.constant(pad_value, x.dtype))
    for axis, window in enumerate(windows, 2):
        x = xp.windows(x, axis, window.output_size, window.kernel_size, window.stride, window.dilation)
    return x
