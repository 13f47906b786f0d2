"""Widening dot product instructions: VNNI, SDOT, SMMLA, the bfloat16 dot products, and PMADDUBSW.

Each sums the products of the adjacent low-precision elements in one lane. Each has a portable form, which LLVM turns
into one instruction if it recognizes the pattern (as for PMADDWD). Otherwise the intrinsic is called by name.
"""

from __future__ import annotations

import numpy as np

from tenonrt.plugin import DType
from tenonrt_cpu.codegen.float16 import BFLOAT16, emit_cast
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.values import INT8, INT16, INT32, UINT8, Val, call_external

_DOT_INTRINSICS = {
    (UINT8, 16): ("avx512vnni", "x86.avx512.vpdpbusd.512"),
    (UINT8, 8): ("avxvnni", "x86.avx512.vpdpbusd.256"),
    (INT8, 4): ("dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
    (BFLOAT16, 16): ("avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    (BFLOAT16, 4): ("bf16", "aarch64.neon.bfdot.v4f32.v8bf16"),
}
"""The required feature and the intrinsic, by the left operand's element type and the accumulator's lane count."""
_PMADDUBSW_INTRINSICS = {64: ("avx512bw", "x86.avx512.pmaddubs.w.512"), 32: ("avx2", "x86.avx2.pmadd.ub.sw")}
"""The same, by the count of bytes in an operand."""


def emit_dot_accumulate(accumulator: Val, a: Val, b: Val, element_dtype: DType) -> Val:
    """Adds to each lane of `accumulator` the dot product of the elements that are packed in that lane of `a` and `b`.

    `element_dtype` is the type of `a`'s elements. Those of `b` have the same type, except that bytes are signed.
    """
    ir_builder = accumulator.ir_builder
    a = a.bitcast(element_dtype)
    b = b.bitcast(INT8 if element_dtype == UINT8 else element_dtype)
    feature, intrinsic = _DOT_INTRINSICS.get((element_dtype, accumulator.lanes), (None, None))
    if feature not in ir_builder.module.features:
        products = emit_cast(a, accumulator.dtype) * emit_cast(b, accumulator.dtype)
        return accumulator + _sum_adjacent_lanes(products, a.lanes // accumulator.lanes)
    operands = [a.raw, b.raw]
    if element_dtype == BFLOAT16:
        operand_type = ir.get_vector_type(ir.BFLOAT, a.lanes)
        operands = [ir_builder.cast("bitcast", operand, operand_type) for operand in operands]
    raw = call_external(ir_builder, f"llvm.{intrinsic}", accumulator.raw.type, accumulator.raw, *operands)
    return accumulator.with_raw(raw)


def emit_smmla(accumulator: Val, rows: Val, columns: Val) -> Val:
    """Adds to a row-major 2 × 2 `accumulator` the products of two `rows` and two `columns`, each of 8 int8."""
    rows = rows.bitcast(INT8)
    columns = columns.bitcast(INT8)
    ir_builder = accumulator.ir_builder
    if "i8mm" in ir_builder.module.features:
        operands = (accumulator.raw, rows.raw, columns.raw)
        raw = call_external(ir_builder, "llvm.aarch64.neon.smmla.v4i32.v16i8", accumulator.raw.type, *operands)
        return accumulator.with_raw(raw)
    a = rows.shuffle([*range(8), *range(8), *range(8, 16), *range(8, 16)])
    b = columns.shuffle([*range(16), *range(16)])
    return accumulator + _sum_adjacent_lanes(a.to(INT32) * b.to(INT32), 8)


def emit_pmaddubsw(a: Val, b: Val) -> Val:
    """Multiplies the uint8 of `a` by the int8 of `b`, and sums adjacent pairs into int16 with saturation."""
    a = a.bitcast(UINT8)
    b = b.bitcast(INT8)
    feature, intrinsic = _PMADDUBSW_INTRINSICS[a.lanes]
    if feature in a.ir_builder.module.features:
        as_int16 = a.bitcast(INT16)
        return as_int16.with_raw(call_external(a.ir_builder, f"llvm.{intrinsic}", as_int16.raw.type, a.raw, b.raw))
    sums = _sum_adjacent_lanes(a.to(INT32) * b.to(INT32), 2)
    return sums.call_intrinsic("smax", np.iinfo(INT16).min).call_intrinsic("smin", np.iinfo(INT16).max).to(INT16)


def emit_widening_pair_sum(int16_vector: Val) -> Val:
    """Sums adjacent pairs into int32."""
    return _sum_adjacent_lanes(int16_vector.to(INT32), 2)


def _sum_adjacent_lanes(vector: Val, group_size: int) -> Val:
    first, *rest = (vector.shuffle(range(offset, vector.lanes, group_size)) for offset in range(group_size))
    return sum(rest, first)
