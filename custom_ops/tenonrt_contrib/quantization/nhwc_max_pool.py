"""NhwcMaxPool, which onnxruntime places between channels-last quantized convolutions."""

from collections.abc import Sequence
from typing import Annotated

from onnx_ir import Value

from tenonrt.plugin import Builder
from tenonrt_contrib.primitives import require_input_shape
from tenonrt_contrib.schema import Formal, OptionalInts, expansion


@expansion("NhwcMaxPool")
def nhwc_max_pool(
    op: Builder,
    x: Annotated[Value, Formal("uint8 int8")],
    *,
    kernel_shape: Sequence[int],
    strides: OptionalInts = None,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Value:
    rank = len(kernel_shape) + 2
    require_input_shape(op, x, [None] * rank, "x")
    channel_axis = rank - 1
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    y = op.MaxPool(
        op.Transpose(x, perm=[0, channel_axis, *range(1, channel_axis)]),
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        **window,
    )
    return op.Transpose(y, perm=[0, *range(2, rank), 1])
