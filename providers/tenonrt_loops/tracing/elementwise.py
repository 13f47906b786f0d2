"""The methods of the tracing namespace for constants, casts and elementwise functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenonrt.dims import Dim, Expr
from tenonrt.plugin import (
    DIVISION_FAULT,
    Array,
    DType,
    Namespace,
    Unknown,
    Weight,
    assume_at_least,
    broadcast_shapes,
    require_at_least,
    type_name,
)
from tenonrt_loops.ir.dtypes import BOOL, FLOAT16_DTYPES, FLOAT32, INT64, SUPPORTED_DTYPES
from tenonrt_loops.ir.ops import ARITHMETIC_SIGNATURES, COMPARISON_OPS, DIVISION_OPS, INDEX_CHECK_OPS, ElementwiseOp
from tenonrt_loops.ir.tensor_ir import Constant, DimVector, Elementwise, Fill, Iota, Region, Tensor
from tenonrt_loops.tracing.traced_array import TracedArray

_ARITHMETIC_OPS = {op.value: op for op in ARITHMETIC_SIGNATURES if op not in INDEX_CHECK_OPS}
"""By the names that `map` takes."""


class ElementwiseTracing(Namespace):
    source_node = ""
    """The node being traced."""
    region: Region | None = None
    """The innermost loop or branch being traced."""

    @property
    def library(self) -> Any:
        raise Unknown("its function needs the whole array library")

    def record(self, tensor: Tensor, static_value: NDArray[Any] | None = None) -> TracedArray:
        """Adds `tensor` to the current node and region. An empty tensor becomes a `Fill`, which needs no operands."""
        if tensor.dtype not in SUPPORTED_DTYPES:
            raise Unknown(f"{type_name(tensor.dtype)} is not compiled")
        if 0 in tensor.shape:
            tensor = Fill(tensor.shape, tensor.dtype, value=tensor.dtype.type(0))
        tensor.source_node = self.source_node
        tensor.region = self.region
        return TracedArray(self, tensor, static_value)

    def constant(self, value: Any, dtype: DTypeLike) -> Array:
        array = np.asarray(value)
        if array.dtype == object and any(isinstance(element, Expr) for element in array.flat):
            dims = self.record(DimVector((array.size,), INT64, values=tuple(array.flat)))
            return TracedArray(self, self.cast(self.reshape(dims, array.shape), dtype).tensor, array)
        array = array.astype(dtype, copy=False)
        if array.size == 1:
            return self.record(Fill(array.shape, array.dtype, value=array.flat[0]), array)
        return self.record(Constant(array.shape, array.dtype, weight=Weight(array)), array)

    def arange(self, count: Dim) -> Array:
        require_at_least(count, 0, "a count")
        return self.record(Iota((count,), INT64))

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        if not isinstance(x, TracedArray):
            return self.constant(x, dtype)
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if isinstance(x.tensor, Fill) and dtype.kind == "f":
            return self.broadcast_to(self.constant(x.tensor.value, dtype), x.shape)
        if FLOAT16_DTYPES & {x.dtype, dtype} and FLOAT32 not in (x.dtype, dtype):
            return self.cast(self._cast_to_intermediate_float32(x), dtype)
        return self.record(Elementwise(x.shape, dtype, (x.tensor,), op=ElementwiseOp.CAST))

    def bitcast(self, x: Array, dtype: DTypeLike) -> Array:
        dtype = np.dtype(dtype)
        if dtype.itemsize != x.dtype.itemsize:
            raise TypeError(f"cannot bitcast {x.dtype} to {dtype}, as they differ in size")
        if BOOL in (x.dtype, dtype):
            return self.cast(x, dtype)
        return self.record(Elementwise(x.shape, dtype, (x.tensor,), op=ElementwiseOp.BITCAST))

    def map(self, function: str, *operands: Array) -> Array:
        if function == "where":
            condition = self.cast(operands[0], bool)
            choices = self._unify_dtypes(operands[1:])
            return self._record_elementwise(ElementwiseOp.WHERE, choices[0].dtype, [condition, *choices])
        arrays = self._unify_dtypes(operands)
        dtype = arrays[0].dtype
        if function == "power":
            expanded = self._expand_power(*arrays)
            if expanded is not None:
                return expanded
        is_float_division = function == "true_divide" and dtype.kind == "f"
        op = ElementwiseOp.DIVIDE if is_float_division else _ARITHMETIC_OPS.get(function)
        if op is None or not ARITHMETIC_SIGNATURES[op].accepts(dtype):
            raise Unknown(f"{function} of {type_name(dtype)} is not compiled")
        error_message = DIVISION_FAULT if op in DIVISION_OPS and dtype.kind != "f" else None
        return self._record_elementwise(op, BOOL if op in COMPARISON_OPS else dtype, arrays, error_message)

    def check_range(self, x: Array, limit: Dim, message: str) -> Array:
        limits = self.broadcast_to(self.constant(limit, x.dtype), x.shape)
        return self._record_elementwise(ElementwiseOp.CHECK_RANGE, x.dtype, [x, limits], message)

    def _record_elementwise(
        self, op: ElementwiseOp, dtype: DType, arrays: Sequence[TracedArray], error_message: str | None = None
    ) -> TracedArray:
        shape = broadcast_shapes(*(array.shape for array in arrays))
        operands = tuple(self.broadcast_to(array, shape).tensor for array in arrays)
        return self.record(Elementwise(shape, dtype, operands, op=op, error_message=error_message))

    def _cast_to_intermediate_float32(self, x: TracedArray) -> TracedArray:
        """The first half of a cast to or from a 16-bit float. A float64 is rounded to odd, against double rounding."""
        nearest: TracedArray = self.cast(x, np.float32)
        if x.dtype != np.float64:
            return nearest
        nearest_bits = self.bitcast(nearest, np.int32)
        widened = self.cast(nearest, np.float64)
        truncated_bits = nearest_bits - self.cast(abs(widened) > abs(x), np.int32)
        is_inexact = self.cast((widened < x) | (widened > x), np.int32)
        return self.bitcast(truncated_bits | is_inexact, np.float32)

    def _unify_dtypes(self, operands: Sequence[Array]) -> list[TracedArray]:
        """Converts Python numbers to the dtype of the arrays, which must all have the same one."""
        dtypes: set[DType] = {operand.dtype for operand in operands if hasattr(operand, "dtype")}
        if len(dtypes) > 1:
            raise TypeError(f"operands are never promoted, but these are {sorted(map(str, dtypes))}")
        dtype = dtypes.pop() if dtypes else np.result_type(*operands)
        if dtype.kind != "f" and any(isinstance(operand, float) for operand in operands):
            raise TypeError(f"a Python float cannot be an operand with an array of {dtype}")
        for operand in operands:
            if isinstance(operand, Expr):
                _guard_dim_range(operand, dtype)
        return [self.cast(operand, dtype) for operand in operands]

    def _expand_power(self, base: TracedArray, exponent: TracedArray) -> TracedArray | None:
        """The power as multiplications, for an integer base or a small constant exponent."""
        if isinstance(exponent.tensor, Fill) and exponent.tensor.value in (1, 2, 3, 4):
            square = base * base
            powers = {1: base, 2: square, 3: square * base, 4: square * square}
            return self.broadcast_to(powers[int(exponent.tensor.value)], broadcast_shapes(base.shape, exponent.shape))
        return self._expand_integer_power(base, exponent) if base.dtype.kind in "iu" else None

    def _expand_integer_power(self, base: TracedArray, exponent: TracedArray) -> TracedArray:
        """Exponentiation by squaring, unrolled over every bit of the exponent."""
        power = self.constant(1, base.dtype)
        square = base
        remaining_bits = abs(exponent)
        for _ in range(8 * base.dtype.itemsize):
            power = self.where((remaining_bits & 1) == 1, power * square, power)
            square = square * square
            remaining_bits = remaining_bits >> 1
        return self.where((exponent < 0) & (abs(base) != 1), 0, power)


def _guard_dim_range(dim: Expr, dtype: DType) -> None:
    """A cast would wrap a `dim` that is outside a small or unsigned `dtype`, whereas NumPy compares it exactly."""
    if dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4):
        limits = np.iinfo(dtype)
        if not (assume_at_least(dim, limits.min) and assume_at_least(limits.max, dim)):
            raise Unknown(f"its function uses a dim that is outside the range of {dtype}")
