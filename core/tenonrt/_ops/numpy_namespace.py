"""The namespace that computes on NumPy arrays, for shape inference, constant folding and the reference provider."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from tenonrt._ops.namespace import DIVISION_FAULT, INDEX_FAULT, Array, Namespace, reduction_identity
from tenonrt._shapes.symbolic import product
from tenonrt._shapes.types import DType, is_low_precision_float
from tenonrt.errors import InvalidArgument

_REDUCTION_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class NumpyNamespace(Namespace):
    """It creates arrays only through `library`, so a subclass can substitute another library with NumPy's API."""

    @property
    def library(self) -> Any:
        return np

    def constant(self, value: Any, dtype: DTypeLike) -> Array:
        return self.library.asarray(value).astype(dtype, copy=False)

    def arange(self, count: Any) -> Array:
        return self.library.arange(count, dtype=np.int64)

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        x = self.library.asarray(x)
        if np.dtype(dtype).kind in "iu" and (x.dtype.kind == "f" or is_low_precision_float(x.dtype)):
            return _cast_saturating(x.astype(np.float64), np.dtype(dtype))
        return x.astype(dtype, copy=False)

    def bitcast(self, x: Array, dtype: DTypeLike) -> Array:
        return self.library.asarray(x).view(dtype)

    def map(self, function: str, *operands: Array) -> Array:
        return (_CUSTOM_FUNCTIONS.get(function) or getattr(np, function))(*operands)

    def reshape(self, x: Array, shape: Sequence[Any]) -> Array:
        return x.reshape(shape)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return np.transpose(x, order)

    def broadcast_to(self, x: Array, shape: Sequence[Any]) -> Array:
        return np.broadcast_to(x, shape)

    def slice(self, x: Array, axis: int, start: Any, count: Any, step: int = 1) -> Array:
        leading_axes = (slice(None),) * axis
        return x[*leading_axes, start::step][*leading_axes, :count]

    def windows(self, x: Array, axis: int, count: Any, size: Any, stride: int, dilation: int) -> Array:
        # An axis of one element gets stride 0, since its unused stride may overflow.
        shape = [*x.shape, size]
        strides = [*x.strides, x.strides[axis] * dilation if size > 1 else 0]
        shape[axis] = count
        strides[axis] = strides[axis] * stride if count > 1 else 0
        return self.as_strided(x, shape, strides)

    def as_strided(self, x: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        return as_strided(x, shape, strides, writeable=False)

    def pad(self, x: Array, before: Sequence[Any], after: Sequence[Any], value: Array) -> Array:
        padded = self.library.full([sum(sizes) for sizes in zip(before, x.shape, after)], value, x.dtype)
        padded[tuple(slice(start, start + size) for start, size in zip(before, x.shape))] = x
        return padded

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        indices = self.library.asarray(indices, np.int64)
        size = x.shape[axis]
        out_of_range = indices[(indices < -size) | (indices >= size)]
        if out_of_range.size:
            raise InvalidArgument(INDEX_FAULT.format(out_of_range[0], size, axis=axis))
        return self.library.asarray(np.take(x, indices, axis), x.dtype)

    def check_range(self, x: Array, limit: Any, error_message: str) -> Array:
        out_of_range = x[(x < 0) | (x > limit)]
        if out_of_range.size:
            raise InvalidArgument(error_message.format(out_of_range[0], limit))
        return x

    def reduce(self, op: str, x: Array, axes: Sequence[int]) -> Array:
        # NumPy uses pairwise summation only along a contiguous axis, so float sums accumulate in float64.
        accumulator_dtype = np.float64 if op == "sum" and x.dtype.kind == "f" else x.dtype
        initial = 1 if op == "prod" else reduction_identity(op, x.dtype)
        result = _REDUCTION_UFUNCS[op].reduce(x, tuple(axes), accumulator_dtype, keepdims=True, initial=initial)
        return np.asarray(result, x.dtype)

    def accumulate(self, op: str, x: Array) -> Array:
        initial = np.full((1, *x.shape[1:]), reduction_identity(op, x.dtype))
        return _REDUCTION_UFUNCS[op].accumulate(np.concatenate([initial, x]), 0, x.dtype)

    def iterate(self, count: Any, states: Sequence[Array], step: Callable[..., Sequence[Array]]) -> list[Array]:
        histories = [self.library.empty((count + 1, *state.shape), state.dtype) for state in states]
        for index in range(count + 1):
            for history, state in zip(histories, states, strict=True):
                history[index] = state
            if index < count:
                states = step(index, *states)
        return histories

    def contract(self, a: Array, b: Array, contracted_rank: int) -> Array:
        free_axes = range(a.ndim - contracted_rank)
        batch_axes = [axis for axis in free_axes if a.shape[axis] == b.shape[axis]]
        row_axes = [axis for axis in free_axes if axis not in batch_axes and b.shape[axis] == 1]
        column_axes = [axis for axis in free_axes if axis not in batch_axes and axis not in row_axes]
        contracted_axes = list(range(a.ndim - contracted_rank, a.ndim))
        left = _merge_axes(a, batch_axes, row_axes + column_axes, contracted_axes)
        right = _merge_axes(b, batch_axes, contracted_axes, row_axes + column_axes)
        order = batch_axes + row_axes + column_axes
        shape = [b.shape[axis] if axis in column_axes else a.shape[axis] for axis in order]
        return (left @ right).reshape(shape).transpose([order.index(axis) for axis in free_axes])


def _merge_axes(x: Array, *groups: list[int]) -> Array:
    """Returns `x` with one axis for each group of axes."""
    shape = [product(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(shape)


def _cast_saturating(x: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    truncated = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), np.where(x <= limits.min, limits.min, truncated))


def _check_division(a: Array, b: Array, is_invalid: Array) -> None:
    a, b, is_invalid = np.broadcast_arrays(a, b, is_invalid)
    if is_invalid.any():
        raise InvalidArgument(DIVISION_FAULT.format(a[is_invalid][0], b[is_invalid][0]))


def _divide(a: Array, b: Array) -> Array:
    dtype = np.result_type(a, b)
    if dtype.kind not in "iu":
        return np.divide(a, b)
    _check_division(a, b, (b == 0) | ((a == np.iinfo(dtype).min) & (b == -1)))
    return (a - np.fmod(a, b)) // b


def _fmod(a: Array, b: Array) -> Array:
    if np.result_type(a, b).kind in "iu":
        _check_division(a, b, b == 0)
    return np.fmod(a, b)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # A negative power of an integer is a fraction, which truncates to 0 unless the base is 1 or -1.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, result)


def _erf(x: Array) -> Array:
    """NumPy has no erf. A memoryview yields Python floats, which `math.erf` takes faster than NumPy's scalars."""
    values = memoryview(np.ravel(x).astype(np.float64, copy=False))
    return np.fromiter(map(math.erf, values), x.dtype, x.size).reshape(x.shape)


_CUSTOM_FUNCTIONS: dict[str, Callable[..., Array]] = {"divide": _divide, "fmod": _fmod, "power": _power, "erf": _erf}
NUMPY = NumpyNamespace()
