"""Typed SSA values, so that a generator reads like the code that it emits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tenonrt.plugin import DType
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.ir_builder import IRBuilder

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
UINT32 = np.dtype(np.uint32)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

type Operand = Val | int | float


@cache
def get_llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    if dtype.kind == "f" and dtype.itemsize > 2:
        scalar = ir.FLOAT if dtype.itemsize == 4 else ir.DOUBLE
    else:
        scalar = ir.get_integer_type(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.get_vector_type(scalar, lanes)


def is_16_bit_float(dtype: DType) -> bool:
    """float16 and bfloat16 are held as i16. They can be moved and selected, and `codegen.float16` converts them."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def create_constant(ir_builder: IRBuilder, value: Any, dtype: DType, lanes: int = 1) -> Val:
    if is_16_bit_float(dtype):
        bits = np.array(value, dtype).view(UINT16)
        return create_constant(ir_builder, bits, UINT16, lanes).bitcast(dtype)
    number = float(value) if dtype.kind == "f" else int(value)
    return Val(ir_builder, get_llvm_type(dtype, lanes)(number), dtype, lanes)


def create_iota(ir_builder: IRBuilder, lanes: int, dtype: DType = INT64) -> Val:
    """The constant vector `0, 1, ..., lanes - 1`."""
    if lanes == 1:
        return create_constant(ir_builder, 0, dtype)
    return Val(ir_builder, get_llvm_type(dtype, lanes)(list(range(lanes))), dtype, lanes)


def call_external(ir_builder: IRBuilder, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls an intrinsic or a C library function on raw values, and declares it at its first use."""
    module = ir_builder.module
    function = module.functions.get(name)
    if function is None:
        function = ir.Function(module, name, result_type, [argument.type for argument in arguments])
    return ir_builder.call(function, arguments)


def get_type_suffix(dtype: DType, lanes: int) -> str:
    """The type as the name of an overloaded intrinsic spells it, such as `v8f32`."""
    prefix = "" if lanes == 1 else f"v{lanes}"
    return prefix + get_llvm_type(dtype).intrinsic_name


def _define_arithmetic(float_op: str, signed_op: str, unsigned_op: str | None = None) -> Callable[[Val, Operand], Val]:
    opcodes = {"f": float_op, "i": signed_op}

    def emit(self: Val, other: Operand) -> Val:
        a, b = self.unify(other)
        opcode = opcodes.get(a.dtype.kind, unsigned_op or signed_op)
        return a.with_raw(a.ir_builder.binary(opcode, a.raw, b.raw))

    return emit


def _define_comparison(float_predicate: str, signed: str, unsigned: str) -> Callable[[Val, Operand], Val]:
    opcodes = {"f": f"fcmp {float_predicate}", "i": f"icmp {signed}"}

    def emit(self: Val, other: Operand) -> Val:
        a, b = self.unify(other)
        opcode = opcodes.get(a.dtype.kind, f"icmp {unsigned}")
        return Val(a.ir_builder, a.ir_builder.compare(opcode, a.raw, b.raw), BOOL, a.lanes)

    return emit


class Val:
    """A scalar or vector SSA value. In an operation, a Python number takes its dtype, and a scalar is splatted.

    Operators have LLVM's semantics: `/` and `%` truncate, and neither they nor the shifts check their operands.
    """

    def __init__(self, ir_builder: IRBuilder, raw: ir.Value, dtype: DType, lanes: int = 1) -> None:
        self.ir_builder = ir_builder
        self.raw = raw
        self.dtype = dtype
        self.lanes = lanes

    __add__ = __radd__ = _define_arithmetic("fadd", "add")
    __mul__ = __rmul__ = _define_arithmetic("fmul", "mul")
    __sub__ = _define_arithmetic("fsub", "sub")
    __truediv__ = _define_arithmetic("fdiv", "sdiv", "udiv")
    __floordiv__ = _define_arithmetic("", "udiv")  # For counts, which are never negative.
    __mod__ = _define_arithmetic("frem", "srem", "urem")
    __and__ = _define_arithmetic("", "and")
    __or__ = _define_arithmetic("", "or")
    __xor__ = _define_arithmetic("", "xor")
    __lshift__ = _define_arithmetic("", "shl")
    __rshift__ = _define_arithmetic("", "ashr", "lshr")
    __lt__ = _define_comparison("olt", "slt", "ult")
    __le__ = _define_comparison("ole", "sle", "ule")
    __gt__ = _define_comparison("ogt", "sgt", "ugt")
    __ge__ = _define_comparison("oge", "sge", "uge")
    eq = _define_comparison("oeq", "eq", "eq")
    ne = _define_comparison("une", "ne", "ne")

    def __rsub__(self, other: Operand) -> Val:
        return self.coerce(other) - self

    def __neg__(self) -> Val:
        return self.with_raw(self.ir_builder.unary("fneg", self.raw)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ (1 if self.dtype == BOOL else -1)

    def with_raw(self, raw: ir.Value) -> Val:
        """Wraps a raw value of the same type."""
        return Val(self.ir_builder, raw, self.dtype, self.lanes)

    def get_constant(self) -> Any:
        """The Python number of a scalar constant. None for any other value."""
        return self.raw.constant if self.lanes == 1 and isinstance(self.raw, ir.Constant) else None

    def unify(self, other: Operand) -> tuple[Val, Val]:
        """`self` and `other`, with one dtype and one lane count."""
        if not isinstance(other, Val):
            return self, create_constant(self.ir_builder, other, self.dtype, self.lanes)
        assert self.dtype == other.dtype, f"the operands have different dtypes: {self.dtype} and {other.dtype}"
        if self.lanes == other.lanes:
            return self, other
        return self.splat(other.lanes), other.splat(self.lanes)

    def coerce(self, other: Operand) -> Val:
        """`other`, as a value of this type."""
        return self.unify(other)[1]

    def splat(self, lanes: int) -> Val:
        """A scalar in each of `lanes` lanes. A vector is returned unchanged."""
        if self.lanes > 1 or lanes == 1:
            return self
        if isinstance(self.raw, ir.Constant) and not is_16_bit_float(self.dtype):
            return create_constant(self.ir_builder, self.raw.constant, self.dtype, lanes)
        undef = ir.Value(get_llvm_type(self.dtype, lanes), "undef")
        first_lane = self.ir_builder.insert_element(undef, self.raw, 0)
        return Val(self.ir_builder, self.ir_builder.shuffle_vector(first_lane, undef, [0] * lanes), self.dtype, lanes)

    def extract(self, lane: int) -> Val:
        if self.lanes == 1:
            return self
        return Val(self.ir_builder, self.ir_builder.extract_element(self.raw, lane), self.dtype)

    def insert(self, lane: int, scalar: Val) -> Val:
        if self.lanes == 1:
            return scalar
        return self.with_raw(self.ir_builder.insert_element(self.raw, scalar.raw, lane))

    def shuffle(self, indices: Sequence[int], second: Val | None = None) -> Val:
        """The lanes at `indices` of the concatenation of `self` and `second`."""
        if len(indices) == 1:
            return self.extract(indices[0])
        raw = self.ir_builder.shuffle_vector(self.raw, (second or self).raw, indices)
        return Val(self.ir_builder, raw, self.dtype, len(indices))

    def split_halves(self) -> tuple[Val, Val]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def select(self, if_true: Operand, if_false: Operand) -> Val:
        """With `self` as the condition. Two Python numbers give an int64."""
        if isinstance(if_true, Val):
            if_true, if_false = if_true.unify(if_false)
        else:
            if not isinstance(if_false, Val):
                if_false = create_constant(self.ir_builder, if_false, INT64)
            if_true = if_false.coerce(if_true)
        if_true = if_true.splat(self.lanes)
        if_false = if_false.splat(self.lanes)
        condition = self.splat(if_true.lanes)
        return if_true.with_raw(self.ir_builder.select(condition.raw, if_true.raw, if_false.raw))

    def min(self, other: Operand) -> Val:
        """It propagates a NaN in `self` and ignores one in `other`, which is one instruction on most processors."""
        return (self > other).select(other, self)

    def max(self, other: Operand) -> Val:
        """It treats NaN as `min` does."""
        return (self < other).select(other, self)

    def ceil_div(self, divisor: Val | int) -> Val:
        return (self + divisor - 1) // divisor

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """`self * factor + addend`, fused if the processor has the instruction."""
        if self.dtype.kind == "f":
            return self.call_intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def call_intrinsic(self, name: str, *others: Operand) -> Val:
        """`llvm.<name>(self, *others)`, for an intrinsic whose operands and result all have one type."""
        lanes = max([other.lanes for other in others if isinstance(other, Val)], default=1)
        first = self.splat(lanes)
        arguments = [first.raw, *(first.coerce(other).raw for other in others)]
        full_name = f"llvm.{name}.{get_type_suffix(first.dtype, first.lanes)}"
        return first.with_raw(call_external(self.ir_builder, full_name, first.raw.type, *arguments))

    def replace_if(self, condition: Val, emit_slow_path: Callable[[], Val]) -> Val:
        """This value, or the result of `emit_slow_path`, which runs in an unlikely branch on `condition`."""
        fast_block = self.ir_builder.block
        with self.ir_builder.if_then(condition.raw, likely=False):
            replacement = emit_slow_path()
            slow_block = self.ir_builder.block
        phi = self.ir_builder.phi(self.raw.type)
        phi.add_incoming(self.raw, fast_block)
        phi.add_incoming(replacement.raw, slow_block)
        return self.with_raw(phi)

    def any(self) -> Val:
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{get_type_suffix(BOOL, self.lanes)}"
        return Val(self.ir_builder, call_external(self.ir_builder, name, get_llvm_type(BOOL), self.raw), BOOL)

    def to_bitmask(self) -> Val:
        """An int64 with one bit for each lane of this condition."""
        packed = self.ir_builder.cast("bitcast", self.raw, ir.get_integer_type(self.lanes))
        return Val(self.ir_builder, self.ir_builder.cast("zext", packed, get_llvm_type(INT64)), INT64)

    def count_trailing_zeros(self) -> Val:
        return (~self & (self - 1)).call_intrinsic("ctpop")

    def bitcast(self, dtype: DType) -> Val:
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        raw = self.ir_builder.cast("bitcast", self.raw, get_llvm_type(dtype, lanes))
        return Val(self.ir_builder, raw, dtype, lanes)

    def to(self, dtype: DType) -> Val:
        """A numeric conversion with the semantics of `Namespace`'s cast, for types other than the 16-bit floats."""
        source = self.dtype
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if source.kind == "f" and dtype.kind != "f":
            return self._to_saturated_integer(dtype)
        if source.kind == "f":
            return self._convert("fpext" if dtype.itemsize > source.itemsize else "fptrunc", dtype)
        if dtype.kind == "f":
            return self._convert("sitofp" if source.kind == "i" else "uitofp", dtype)
        if dtype.itemsize < source.itemsize:
            return self._convert("trunc", dtype)
        return self._convert("sext" if source.kind == "i" else "zext", dtype)

    def _convert(self, opcode: str, dtype: DType) -> Val:
        raw = self.ir_builder.cast(opcode, self.raw, get_llvm_type(dtype, self.lanes))
        return Val(self.ir_builder, raw, dtype, self.lanes)

    def _to_saturated_integer(self, dtype: DType) -> Val:
        """Converts a float, with NaN as 0."""
        if dtype.itemsize < 4:  # LLVM scalarizes its saturating conversion to these types.
            limits = np.iinfo(dtype)
            is_number = self.eq(self)
            clamped = is_number.select(self.max(limits.min).min(limits.max), 0)
            return clamped._convert("fptosi", INT32).to(dtype)
        is_vector_to_int64 = self.dtype == FLOAT32 and dtype == INT64 and self.lanes > 1
        if is_vector_to_int64 and "avx512dq" not in self.ir_builder.module.features:
            # Most processors convert vectors only to int32.
            exceeds_int32 = ~(self.call_intrinsic("fabs") < 2.0**31)
            via_int32 = self._convert("fptosi", INT32).to(dtype)
            return via_int32.replace_if(exceeds_int32.any(), lambda: self.to(FLOAT64).to(dtype))
        name = "llvm.fptosi.sat" if dtype.kind == "i" else "llvm.fptoui.sat"
        name += f".{get_type_suffix(dtype, self.lanes)}.{get_type_suffix(self.dtype, self.lanes)}"
        raw = call_external(self.ir_builder, name, get_llvm_type(dtype, self.lanes), self.raw)
        return Val(self.ir_builder, raw, dtype, self.lanes)
