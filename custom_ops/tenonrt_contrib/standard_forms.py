"""Operators that are a standard one under another name or signature. Most predate it."""

from typing import Annotated, Literal

from onnx_ir import DataType, Value

from tenonrt.plugin import Builder, require_equal
from tenonrt_contrib.primitives import emit_ints, require_input_shape, to_int64, to_scalar
from tenonrt_contrib.schema import Float, Formal, Int64, OptionalFloat, OptionalInt64, OptionalInts, expansion

_RANGE_DTYPES = "float32 float64 int16 int32 int64"
RangeBound = Annotated[Value, Formal(_RANGE_DTYPES, "T", scalar=True)]
OptionalRangeBound = Annotated[Value | None, Formal(_RANGE_DTYPES, "T", optional=True, scalar=True)]
Int16 = Annotated[Value, Formal("int16")]
_GRID_SAMPLE_MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


def _expand_identity(op: Builder, x: Value) -> Value:
    return op.Identity(x)


sample_op = expansion("SampleOp")(_expand_identity)
# onnxruntime saves its transfers in a model that it optimized for a GPU. Here the plan has its own.
memcpy_from_host = expansion("MemcpyFromHost", domain="")(_expand_identity)
memcpy_to_host = expansion("MemcpyToHost", domain="")(_expand_identity)


@expansion("ExpandDims")
def expand_dims(op: Builder, x: Value, axis: Annotated[Value, Formal("int32", scalar=True)]) -> Value:
    return op.Unsqueeze(x, op.Reshape(to_int64(op, axis), emit_ints(op, [1])))


@expansion("GatherND")
def gather_nd(op: Builder, x: Value, indices: Annotated[Value, Formal("int32 int64")]) -> Value:
    return op.GatherND(x, to_int64(op, indices))


@expansion("Pad")
def pad(
    op: Builder,
    x: Float,
    pads: Int64,
    value: OptionalFloat,
    *,
    mode: Literal["constant", "reflect", "edge"] = "constant",
) -> Value:
    return op.Pad(x, op.Reshape(pads, emit_ints(op, [-1])), value, mode=mode)


@expansion("Range")
def number_range(op: Builder, start: RangeBound, limit: RangeBound, delta: OptionalRangeBound) -> Value:
    step = op.constant(1, op.type_of(start).dtype) if delta is None else to_scalar(op, delta)
    return op.Range(to_scalar(op, start), to_scalar(op, limit), step)


@expansion("Trilu")
def trilu(op: Builder, x: Value, k: OptionalInt64, *, upper: int = 1) -> Value:
    return op.Trilu(x, k, upper=upper)


@expansion("Unique", outputs=3)
def unique(op: Builder, x: Value) -> list[Value]:
    require_input_shape(op, x, [None], "x")
    values, _, inverse_indices, counts = op.Unique(x, sorted=0, outputs=4)
    return [values, inverse_indices, counts]


@expansion("GridSample")
def grid_sample(
    op: Builder,
    x: Float,
    grid: Float,
    *,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    return op.GridSample(x, grid, mode=_GRID_SAMPLE_MODES[mode], padding_mode=padding_mode, align_corners=align_corners)


@expansion("MatMulInteger16")
def matmul_integer_16(op: Builder, a: Int16, b: Int16) -> Value:
    return op.MatMul(op.Cast(a, to=DataType.INT32), op.Cast(b, to=DataType.INT32))


@expansion("ConvTransposeWithDynamicPads")
def conv_transpose_with_dynamic_pads(
    op: Builder,
    x: Float,
    w: Float,
    pads: Int64,
    bias: OptionalFloat,
    *,
    kernel_shape: OptionalInts = None,
    strides: OptionalInts = None,
    dilations: OptionalInts = None,
    output_padding: OptionalInts = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Value:
    """The padding of a transposed convolution crops its output. `auto_pad` overrides `pads`."""
    rank = op.type_of(x).ndim
    require_equal(op.type_of(pads).size, 2 * (rank - 2), "the size of its input 'pads' and twice the spatial rank")
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    y = op.ConvTranspose(x, w, bias, output_padding=output_padding, auto_pad=auto_pad, group=group, **window)
    if auto_pad.startswith("SAME"):
        return y
    return op.Pad(y, op.Neg(pads), None, emit_ints(op, range(2, rank)))
