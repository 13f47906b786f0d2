"""Short sequences of standard operators that the expansions share."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Value

from tenonrt.plugin import Builder, Dim, Shape, require_equal, require_shape


def require_input_shape(op: Builder, x: Value | None, shape: Sequence[Dim | None], name: str) -> Shape:
    """Returns the shape of the node's input `name`, or () if it is omitted. None in `shape` matches any dim."""
    return () if x is None else require_shape(op.type_of(x), shape, f"its input {name!r}")


def flatten_input(op: Builder, x: Value, size: Dim, name: str) -> Value:
    """Returns the node's input `name` as a vector. It may have any shape with `size` elements."""
    require_equal(op.type_of(x).size, size, f"the size of its input {name!r} and the size that it needs")
    return op.Reshape(x, emit_ints(op, [-1]))


def emit_ints(op: Builder, values: int | Sequence[int]) -> Value:
    return op.constant(values, np.int64)


def emit_float(op: Builder, value: float, *, like: Value) -> Value:
    return op.CastLike(op.constant(value, np.float64), like)


def to_int64(op: Builder, x: Value) -> Value:
    return op.Cast(x, to=DataType.INT64)


def upcast(op: Builder, x: Value) -> Value:
    """Casts a node input that is narrower than float32 to float32, so that intermediate results are not rounded."""
    return op.Cast(x, to=DataType.FLOAT) if op.type_of(x).dtype.itemsize < 4 else x


def add_optional(op: Builder, x: Value, term: Value | None) -> Value:
    return x if term is None else op.Add(x, term)


def to_scalar(op: Builder, x: Value) -> Value:
    return op.Reshape(x, emit_ints(op, []))


def unsqueeze(op: Builder, x: Value, *axes: int) -> Value:
    return op.Unsqueeze(x, emit_ints(op, axes))


def emit_dim(op: Builder, x: Value, axis: int) -> Value:
    """`x.shape[axis]` as a scalar int64 value."""
    return op.Gather(op.Shape(x), emit_ints(op, axis))


def arange(op: Builder, stop: Value, start: Value | None = None) -> Value:
    return op.Range(start or emit_ints(op, 0), stop, emit_ints(op, 1))


def slice_axis(op: Builder, x: Value, axis: int, start: int | Value, stop: int | Value) -> Value:
    """`x[start:stop]` along `axis`."""
    ends = (emit_ints(op, [end]) if isinstance(end, int) else unsqueeze(op, end, 0) for end in (start, stop))
    return op.Slice(x, *ends, emit_ints(op, [axis]))


def unpack_bits(op: Builder, x: Value, rank: int, bits: int) -> Value:
    """Splits each byte on the last axis of `x` into `bits`-wide integers, least significant first."""
    if bits == 8:
        return x
    shifted = op.BitShift(unsqueeze(op, x, -1), op.constant(range(0, 8, bits), np.uint8), direction="RIGHT")
    unpacked = op.BitwiseAnd(shifted, op.constant((1 << bits) - 1, np.uint8))
    return op.Reshape(unpacked, emit_ints(op, [0] * (rank - 1) + [-1]))
