"""GatherBlockQuantized: a gather from a block-quantized table. Only the gathered rows are dequantized."""

from typing import Annotated

from onnx_ir import DataType, Value

from tenonrt.dims import ceil_div
from tenonrt.plugin import (
    Array,
    Builder,
    InvalidArgument,
    Namespace,
    TensorType,
    axis_index,
    require_broadcastable,
    require_choice,
    require_equal,
)
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_float,
    emit_ints,
    require_input_shape,
    to_int64,
    unpack_bits,
    unsqueeze,
)
from tenonrt_contrib.schema import INTERNAL_DOMAIN, Formal, expansion, internal_operator

_INTEGERS = "uint8 uint4 int4"
_SMALL_FLOATS = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn"
_UNBOUNDED_BLOCK_SIZE = 1 << 62


def _infer_taken_shape(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    return TensorType(x.dtype, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


@internal_operator("Taken", shape=_infer_taken_shape)
def taken(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Array:
    """Gather for the types that the standard operator rejects: 4-bit integers, and floats of fewer than 16 bits."""
    return xp.take(x, indices, axis)


def _validate_block_parameters(
    op: Builder, data: Value, scales: Value, zero_points: Value | None, axis: int, block_size: int, pack_factor: int
) -> None:
    """`pack_factor` is the number of quantized values in each element on the last axis of `data`."""
    table = op.type_of(data)
    is_integer = table.dtype.name in _INTEGERS.split()
    is_single_block = block_size == 0 and not is_integer
    if not is_single_block and (block_size < 16 or block_size.bit_count() != 1):
        raise InvalidArgument(f"its attribute 'block_size' is {block_size}, but must be a power of 2, from 16 up")
    block_counts = [*table.shape[:-1], table.shape[-1] * pack_factor]
    block_counts[axis] = 1 if is_single_block else ceil_div(block_counts[axis], block_size)
    scales_shape = require_input_shape(op, scales, block_counts if is_integer else [None] * table.ndim, "scales")
    require_equal(scales_shape[axis], block_counts[axis], "the numbers of scales and of blocks")
    require_broadcastable(scales_shape, block_counts, "its input 'scales'")
    require_input_shape(op, zero_points, [*block_counts[:-1], ceil_div(block_counts[-1], pack_factor)], "zero_points")


@expansion("GatherBlockQuantized")
def gather_block_quantized(
    op: Builder,
    data: Annotated[Value, Formal(f"{_INTEGERS} {_SMALL_FLOATS}", "Q")],
    indices: Annotated[Value, Formal("int32 int64")],
    scales: Annotated[Value, Formal("float32 float16 bfloat16")],
    zero_points: Annotated[Value | None, Formal(_INTEGERS, "Q", optional=True)],
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    rank = op.type_of(data).ndim
    added_rank = op.type_of(indices).ndim - 1
    is_uint8 = op.type_of(data).dtype.name == "uint8"
    gather_axis = axis_index(gather_axis, rank)
    quantize_axis = axis_index(quantize_axis, rank)
    if not is_uint8:
        bits = 8  # Each element holds one value, so there is nothing to unpack.
    require_choice("its attribute 'bits'", bits, [2, 4, 8])
    if is_uint8 and (gather_axis != 0 or (bits < 8 and quantize_axis == 0)):
        raise InvalidArgument("for uint8, gather_axis must be 0, and for fewer than 8 bits quantize_axis must not be")
    _validate_block_parameters(op, data, scales, zero_points, quantize_axis, block_size, 8 // bits)

    row_count = emit_dim(op, data, gather_axis)
    block_length = emit_ints(op, block_size or _UNBOUNDED_BLOCK_SIZE)
    indices = to_int64(op, indices)
    indices = op.Where(op.Less(indices, emit_ints(op, 0)), op.Add(indices, row_count), indices)
    rows = op.Clip(indices, emit_ints(op, 0), op.Sub(row_count, emit_ints(op, 1)))

    def gather_as_float(x: Value, x_rows: Value, bits: int) -> Value:
        x_rows = op.Min(x_rows, op.Sub(emit_dim(op, x, gather_axis), emit_ints(op, 1)))  # Rows may share one scale.
        gathered = op.Taken(x, x_rows, domain=INTERNAL_DOMAIN, axis=gather_axis)
        return op.Cast(unpack_bits(op, gathered, rank + added_rank, bits), to=DataType.FLOAT)

    quantized = gather_as_float(data, rows, bits)

    def gather_block_parameter(x: Value, bits: int = 8) -> Value:
        """The scale or zero point for each element of `quantized`."""
        if gather_axis == quantize_axis:
            return gather_as_float(x, op.Div(rows, block_length), bits)
        axis = quantize_axis + added_rank if quantize_axis > gather_axis else quantize_axis
        gathered = gather_as_float(x, rows, bits)
        return op.Gather(gathered, op.Div(arange(op, emit_dim(op, quantized, axis)), block_length), axis=axis)

    if zero_points is not None:
        zero_point = gather_block_parameter(zero_points, bits)
    else:
        zero_point = emit_float(op, 1 << (bits - 1) if is_uint8 else 0, like=quantized)
    is_in_range = op.Equal(rows, indices)
    if gather_axis + 1 < rank:
        is_in_range = unsqueeze(op, is_in_range, *range(gather_axis + 1 - rank, 0))
    dequantized = op.Mul(op.Sub(quantized, zero_point), gather_block_parameter(scales))
    return op.CastLike(op.Where(is_in_range, dequantized, emit_float(op, 0, like=quantized)), scales)
