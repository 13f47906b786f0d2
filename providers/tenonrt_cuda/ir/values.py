"""Builders and predicates for loop IR values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TypeGuard

import numpy as np

from tenonrt.dims import Dim, Symbol
from tenonrt.plugin import DType
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, get_extent
from tenonrt_loops.ir.loop_ir import Apply, Buffer, IndexExpr, Literal, Load, Value
from tenonrt_loops.ir.ops import COMPARISON_OPS, ElementwiseOp

BOOL = np.dtype(bool)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)


def apply_op(op: ElementwiseOp, *operands: Value) -> Apply:
    """The result is boolean for a comparison, and otherwise has the dtype of the last operand."""
    dtype = BOOL if op in COMPARISON_OPS else operands[-1].dtype
    return Apply(dtype, operands, op=op)


def create_literal(value: float, dtype: DType) -> Literal:
    return Literal(dtype, value=dtype.type(value))


def create_index_expr(dim: Dim) -> IndexExpr:
    return IndexExpr(INT64, dim=dim)


def load_element(buffer: Buffer, offset: Dim) -> Load:
    return Load(buffer.dtype, buffer=buffer, offset=offset)


def is_direct_load(value: Value) -> TypeGuard[Load]:
    """Whether `value` is a load whose offset does not depend on data."""
    return isinstance(value, Load) and not value.operands


def is_cast_to_float16(value: Value) -> bool:
    """Whether `value` is a cast to float16 or bfloat16."""
    return isinstance(value, Apply) and value.op is ElementwiseOp.CAST and value.dtype in FLOAT16_DTYPES


def strip_widening_cast(value: Value) -> Value:
    """Returns the operand of a cast from a 16-bit float, and any other `value` unchanged."""
    is_widening = (
        isinstance(value, Apply) and value.op is ElementwiseOp.CAST and value.operands[0].dtype in FLOAT16_DTYPES
    )
    return value.operands[0] if is_widening else value


def convert_value(value: Value, dtype: DType) -> Value:
    """Casts `value` to `dtype`. A round trip through float32 cancels, and a 16-bit float widens to float32 first."""
    stored_value = strip_widening_cast(value)
    if stored_value.dtype == dtype:
        return stored_value
    if value.dtype in FLOAT16_DTYPES and dtype != FLOAT32:
        value = convert_value(value, FLOAT32)
    return value if value.dtype == dtype else Apply(dtype, (value,), op=ElementwiseOp.CAST)


def sum_values(values: Sequence[Value]) -> Value:
    return reduce(lambda left, right: Apply(left.dtype, (left, right), op=ElementwiseOp.ADD), values)


def compute_dense_offset(loops: Sequence[Symbol]) -> Dim:
    """Returns the offset into a row-major buffer with one axis for each of `loops`."""
    return compute_offset(loops, compute_dense_strides([get_extent(loop) for loop in loops]))
