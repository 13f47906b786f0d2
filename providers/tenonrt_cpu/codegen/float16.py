"""Conversions of float16 and bfloat16.

Without a hardware instruction they use integer arithmetic, because LLVM's lowering would call compiler-rt.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from tenonrt.plugin import DType
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.values import FLOAT32, INT32, UINT16, UINT32, Val, get_llvm_type, is_16_bit_float

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FLOAT16_CONVERSION_FEATURES = frozenset(["f16c", "neon"])

# Bit patterns of float32.
_SIGN_MASK = 0x80000000
_MAGNITUDE_MASK = 0x7FFFFFFF
_INFINITY = 0x7F800000
_ONE_HALF = 0x3F000000
_MIN_NORMAL_FLOAT16 = 0x38800000
_FLOAT16_OVERFLOW_THRESHOLD = 0x477FF000
_EXPONENT_REBIAS = (127 - 15) << 23  # The difference between the exponent biases of float32 and float16.

# Bit patterns of the 16-bit types.
_FLOAT16_MIN_NORMAL = 0x0400
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_BFLOAT16_QUIET_BIT = 0x40

_EXTRA_MANTISSA_BITS = 13  # Of float32 over float16.


def emit_cast(x: Val, dtype: DType) -> Val:
    """`Val.to`, extended to the 16-bit floats. Those convert only to and from float32."""
    if x.dtype == dtype:
        return x
    if np.float16 in (x.dtype, dtype) and not _FLOAT16_CONVERSION_FEATURES.isdisjoint(x.ir_builder.module.features):
        return _emit_hardware_conversion(x, dtype)
    if is_16_bit_float(x.dtype):
        bits = x.bitcast(UINT16).to(UINT32)
        widened = _widen_float16(bits) if x.dtype == np.float16 else bits << 16
        return widened.bitcast(FLOAT32)
    if is_16_bit_float(dtype):
        bits = x.bitcast(UINT32)
        narrowed = _narrow_to_float16(bits) if dtype == np.float16 else _narrow_to_bfloat16(bits)
        return narrowed.to(UINT16).bitcast(dtype)
    return x.to(dtype)


def _emit_hardware_conversion(x: Val, dtype: DType) -> Val:
    ir_builder = x.ir_builder
    half_type = ir.get_vector_type(ir.HALF, x.lanes)
    result_type = get_llvm_type(dtype, x.lanes)
    if dtype == FLOAT32:
        raw = ir_builder.cast("fpext", ir_builder.cast("bitcast", x.raw, half_type), result_type)
    else:
        raw = ir_builder.cast("bitcast", ir_builder.cast("fptrunc", x.raw, half_type), result_type)
    return Val(ir_builder, raw, dtype, x.lanes)


def _widen_float16(bits: Val) -> Val:
    magnitude = bits & 0x7FFF
    if_denormal = (magnitude.bitcast(INT32).to(FLOAT32) * 2.0**-24).bitcast(UINT32)
    aligned = magnitude << _EXTRA_MANTISSA_BITS
    rebias = (magnitude >= _FLOAT16_INFINITY).select(magnitude.coerce(2 * _EXPONENT_REBIAS), _EXPONENT_REBIAS)
    if_normal = aligned + rebias
    return (magnitude < _FLOAT16_MIN_NORMAL).select(if_denormal, if_normal) | ((bits & 0x8000) << 16)


def _shift_right_rounding(bits: Val, count: int) -> Val:
    """Rounds to nearest, with ties to even."""
    just_below_half = (1 << (count - 1)) - 1
    return (bits + just_below_half + ((bits >> count) & 1)) >> count


def _narrow_to_float16(bits: Val) -> Val:
    magnitude = bits & _MAGNITUDE_MASK
    # At 0.5, the ULP of float32 is the smallest float16 denormal, so the addition does the rounding.
    if_denormal = (magnitude.bitcast(FLOAT32) + 0.5).bitcast(UINT32) - _ONE_HALF
    is_denormal = magnitude < _MIN_NORMAL_FLOAT16
    if_normal = _shift_right_rounding(magnitude - _EXPONENT_REBIAS, _EXTRA_MANTISSA_BITS)
    if_finite = is_denormal.select(if_denormal, if_normal)
    is_nan = magnitude > _INFINITY
    overflows = magnitude >= _FLOAT16_OVERFLOW_THRESHOLD
    result = is_nan.select(_FLOAT16_NAN, overflows.select(_FLOAT16_INFINITY, if_finite))
    return result | ((bits & _SIGN_MASK) >> 16)


def _narrow_to_bfloat16(bits: Val) -> Val:
    is_nan = (bits & _MAGNITUDE_MASK) > _INFINITY
    return is_nan.select((bits >> 16) | _BFLOAT16_QUIET_BIT, _shift_right_rounding(bits, 16))
