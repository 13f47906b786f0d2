"""The experimental operators that ONNX removed at opset 10. Older models use them, and onnxruntime runs them."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Builder, Formal, InvalidArgument, operator, require_at_least, require_equal, require_shape

Floats = Annotated[Value, Formal("float16 float32 float64")]
Indices = Annotated[Value, Formal("int32 int64", "Tind")]
OptionalIndices = Annotated[Value | None, Formal("int32 int64", "Tind", optional=True)]


def _multiply_by(op: Builder, x: Value, factor: float) -> Value:
    return op.Mul(x, op.CastLike(op.constant(factor, np.float32), x))


@operator("Scale", outputs=1)
def scale(op: Builder, x: Floats, *, scale: float = 1.0) -> Value:
    return _multiply_by(op, x, scale)


@operator("Affine", outputs=1)
def affine(op: Builder, x: Floats, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return op.Add(_multiply_by(op, x, alpha), op.constant(beta, op.type_of(x).dtype))


@operator("ScaledTanh", outputs=1)
def scaled_tanh(op: Builder, x: Floats, *, alpha: float, beta: float) -> Value:
    return _multiply_by(op, op.Tanh(_multiply_by(op, x, beta)), alpha)


@operator("ParametricSoftplus", outputs=1)
def parametric_softplus(op: Builder, x: Floats, *, alpha: float, beta: float) -> Value:
    return _multiply_by(op, op.Softplus(_multiply_by(op, x, beta)), alpha)


@operator("ImageScaler", outputs=1)
def image_scaler(op: Builder, x: Floats, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    channel_count = require_shape(op.type_of(x), [None] * 4, "the input")[1]
    scaled = _multiply_by(op, x, scale)
    if not bias:
        return scaled
    require_equal(len(bias), channel_count, "the length of bias and the input's channel count")
    return op.Add(scaled, op.constant(np.reshape(bias, (-1, 1, 1)), op.type_of(x).dtype))


@operator("Crop", outputs=1)
def crop(op: Builder, x: Floats, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is (left, top, right, bottom). `scale` is the result's (height, width), and overrides the last two."""
    height, width = require_shape(op.type_of(x), [None] * 4, "the input")[2:]
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise InvalidArgument(
            f"border {list(border)} must have 4 elements and scale {list(scale)} 2 or none, all non-negative"
        )
    left, top, right, bottom = border
    require_at_least(height, top + bottom, "for this border, the input's height")
    require_at_least(width, left + right, "for this border, the input's width")
    if scale:
        ends = [top + scale[0], left + scale[1]]
        require_at_least(height, ends[0], "for this border and scale, the input's height")
        require_at_least(width, ends[1], "for this border and scale, the input's width")
    else:
        ends = [-margin if margin else np.iinfo(np.int64).max for margin in (bottom, right)]
    return op.Slice(x, *(op.constant(values, np.int64) for values in ([top, left], ends, [2, 3])))


@operator("DynamicSlice", outputs=1)
def dynamic_slice(op: Builder, x: Value, starts: Indices, ends: Indices, axes: OptionalIndices) -> Value:
    return op.Slice(x, starts, ends, axes)


@operator("MeanVarianceNormalization", outputs=1)
def mean_variance_normalization(
    op: Builder, x: Floats, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """The version before opset 9, whose attributes differ from the standard operator's."""
    axes = [axis for axis in range(op.type_of(x).ndim) if across_channels or axis != 1]
    if normalize_variance:
        return op.MeanVarianceNormalization(x, axes=axes)
    return op.Sub(x, op.ReduceMean(x, op.constant(axes, np.int64)))
