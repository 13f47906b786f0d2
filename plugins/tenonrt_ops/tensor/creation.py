"""Operators that create a tensor from attributes or shapes."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenonrt import dims
from tenonrt.limits import MAX_ELEMENTS
from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    TensorType,
    Unknown,
    elements,
    operator,
    unknown_dim,
    with_contents,
)
from tenonrt_ops.operands import bind_dims, has_static_value, read_nonnegative_dims, require_scalar


def _materialize_static_value(xp: Namespace, *inputs: Array, results: Sequence[TensorType]) -> Array:
    """Implements an operator whose shape rule already computes the output's elements."""
    return xp.constant(results[0].static_value, results[0].dtype)


def infer_constant_shape(
    *,
    value: NDArray[Any] | None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> TensorType:
    alternatives: list[tuple[Any, DTypeLike | None]] = [
        (value, None),
        (value_float, np.float32),
        (value_floats, np.float32),
        (value_int, np.int64),
        (value_ints, np.int64),
        (value_string, object),
        (value_strings, object),
    ]
    values = [np.asarray(attribute, dtype) for attribute, dtype in alternatives if attribute is not None]
    if len(values) != 1:
        raise InvalidArgument(f"it must have one value attribute, but has {len(values)}")
    return TensorType.from_array(values[0])


def infer_shape_shape(x: TensorType, *, start: int = 0, end: int | None = None) -> TensorType:
    sizes = x.shape[start:end]
    return with_contents(TensorType(np.int64, [len(sizes)]), np.array(sizes, object))


def infer_size_shape(x: TensorType) -> TensorType:
    return with_contents(TensorType(np.int64, []), np.array(x.size, object))


constant = operator("Constant", shape=infer_constant_shape, ignores_unknown_attributes=True)(_materialize_static_value)
shape = operator("Shape", shape=infer_shape_shape, arithmetic=False)(_materialize_static_value)
size = operator("Size", shape=infer_size_shape, arithmetic=False)(_materialize_static_value)


def infer_constant_of_shape_shape(shape: TensorType, *, value: NDArray[Any] | None) -> TensorType:
    if value is not None and value.size != 1:
        raise InvalidArgument(f"its value must have one element, but has {value.size}")
    return TensorType(np.float32 if value is None else value.dtype, read_nonnegative_dims(shape))


@operator("ConstantOfShape", since=9, shape=infer_constant_of_shape_shape)
def constant_of_shape(
    xp: Namespace, shape: Array, *, value: NDArray[Any] | None, results: Sequence[TensorType]
) -> Array:
    bind_dims(xp, shape, results[0].shape)
    return xp.broadcast_to(xp.constant(0 if value is None else value.reshape(()), results[0].dtype), results[0].shape)


def infer_range_shape(*operands: TensorType) -> TensorType:
    for operand, name in zip(operands, ("start", "limit", "delta")):
        require_scalar(operand, name)
    try:
        ((start,), (limit,), (delta,)) = map(elements, operands)
        if not delta:
            raise InvalidArgument("its delta must not be 0")
    except Unknown:
        return TensorType(operands[0].dtype, [unknown_dim()])
    if operands[0].dtype.kind != "i":
        count = max((limit - start) / delta, 0)
        if not math.isfinite(count):
            raise InvalidArgument(f"the range from {start} to {limit} by {delta} has no end")
        return TensorType(operands[0].dtype, [math.ceil(count)])
    span = limit - start if delta > 0 else start - limit
    return TensorType(operands[0].dtype, [dims.maximum(dims.ceil_div(span, abs(delta)), 0)])


def _compute_range_length(xp: Namespace, *operands: Array) -> Array:
    """The length that `infer_range_shape` gives, for operands that a run computes."""
    is_float = operands[0].dtype.kind == "f"
    start, limit, delta = (xp.reshape(xp.cast(x, np.float64 if is_float else np.int64), []) for x in operands)
    zero = xp.check_range(xp.cast(xp.equal(delta, 0), np.int64), 0, "its delta must not be 0")
    if is_float:
        length = xp.ceil((limit - start) / delta)
        is_endless = xp.cast(~(length < math.inf) & ~xp.equal(delta, 0), np.int64)
        return xp.maximum(xp.cast(length, np.int64), zero + xp.check_range(is_endless, 0, "its range has no end"))
    low = xp.where(delta > 0, start, limit)
    high = xp.where(delta > 0, limit, start)
    stride = xp.maximum(xp.bitcast(xp.abs(delta), np.uint64), 1)
    last_index = xp.divide(xp.bitcast(high - low - 1, np.uint64), stride)  # The span may not fit in int64.
    last_index = xp.bitcast(xp.minimum(last_index, MAX_ELEMENTS), np.int64)
    return xp.where(low < high, last_index + 1, 0) + zero


@operator("Range", since=11, shape=infer_range_shape)
def range_(
    xp: Namespace, start: Array, limit: Array, delta: Array, *, stash_type: int = 1, results: Sequence[TensorType]
) -> Array:
    """16-bit floats are computed in float32, whatever `stash_type` says."""
    (length,) = results[0].shape
    if not all(map(has_static_value, (start, limit, delta))):
        length = xp.bind_size(_compute_range_length(xp, start, limit, delta), None, length)
    indices = xp.cast(xp.arange(length), start.dtype)
    with suppress(Unknown):  # A plain iota needs no kernel, however many consumers it has.
        if start.dtype.kind == "i" and elements(start) + elements(delta) == [0, 1]:
            return indices
    return xp.reshape(start, []) + indices * xp.reshape(delta, [])
