"""Emits `saturate(rint(x / scale) + zero_point)` without a vector division, and with the same result in every bit."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tenonrt.plugin import DType
from tenonrt_cpu.codegen.transcendentals import ROUNDING_MAGIC
from tenonrt_cpu.llvm.values import FLOAT32, INT32, Val
from tenonrt_loops.ir.loop_ir import Apply, Literal, Value
from tenonrt_loops.ir.ops import ElementwiseOp

# Between these scales, nothing overflows, and no remainder that can change the result underflows.
_MIN_SCALE = 2.0**-60
_MAX_SCALE = 2.0**60
_EXTREME_SCALE_FACTOR = 2.0**100
_MAX_ZERO_POINT = 1 << 16


class Quantization(NamedTuple):
    """The float32 operands of `saturate(rint(scaled) + zero_point)`. `zero_point` is an integer of at most 16 bits."""

    scaled: Value
    zero_point: Value

    def find_per_tensor_scale(self) -> Value | None:
        """The divisor of `scaled`, if neither it nor the zero point depends on a loop."""
        match self.scaled:
            case Apply(op=ElementwiseOp.DIVIDE, operands=(_, scale)):
                return None if scale.free_indices or self.zero_point.free_indices else scale
        return None


def match_quantization(value: Value) -> Quantization | None:
    if not _is_narrow_integer(value.dtype):
        return None
    match value:
        case Apply(op=ElementwiseOp.CAST, operands=(source,)) if source.dtype == FLOAT32:
            return _match_rounding(source)
    return None


def _match_rounding(value: Value) -> Quantization | None:
    match value:
        case Apply(op=ElementwiseOp.RINT, operands=(scaled,)):
            return Quantization(scaled, Literal(FLOAT32, value=np.float32(0)))
        case Apply(op=ElementwiseOp.ADD, operands=(Apply(op=ElementwiseOp.RINT, operands=(scaled,)), zero_point)):
            return Quantization(scaled, zero_point) if _is_zero_point(zero_point) else None
    return None


def _is_zero_point(value: Value) -> bool:
    match value:
        case Literal():
            return bool(abs(value.value) <= _MAX_ZERO_POINT) and float(value.value).is_integer()
        case Apply(op=ElementwiseOp.CAST, operands=(source,)):
            return _is_narrow_integer(source.dtype)
    return False


def _is_narrow_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2


class Quantizer:
    """The constructor emits the arithmetic on the parameters, so it belongs outside the loop that calls `emit`."""

    def __init__(self, dtype: DType, zero_point: Val, scale: Val | None = None) -> None:
        """Without a `scale`, which is a scalar and needs a fused multiply-add, the input is already scaled."""
        limits = np.iinfo(dtype)
        self._dtype = dtype
        self._low = limits.min - zero_point
        self._high = limits.max - zero_point
        self._zero_point_bits = (zero_point + ROUNDING_MAGIC).bitcast(INT32)
        self._factor: Val | None = None
        self._divisor: _Divisor | None = None
        if scale is not None:
            self._factor, scale = _normalize_scale(scale)
            self._divisor = _Divisor(-scale, scale.coerce(1) / scale)
            self._low *= scale
            self._high *= scale

    def emit(self, x: Val) -> Val:
        """NaN gives 0."""
        if self._factor is not None:
            x *= self._factor
        clamped = self._low.max(x).min(self._high)
        if self._divisor is not None:
            clamped = self._divisor.emit_quotient(clamped)
        # The low 16 bits of `ROUNDING_MAGIC` are zero, so the truncation removes it from both terms.
        integers = (clamped + ROUNDING_MAGIC).bitcast(INT32) + self._zero_point_bits
        if self._dtype.kind == "i":  # NaN was clamped to the lowest integer.
            integers = x.eq(x).select(integers, 0)
        return integers.to(self._dtype)


class _Divisor(NamedTuple):
    negated: Val
    reciprocal: Val

    def emit_quotient(self, x: Val) -> Val:
        """It is correctly rounded (Brisebarre, Muller and Raina, 2004)."""
        estimate = x * self.reciprocal
        remainder = estimate.call_intrinsic("fma", self.negated, x)
        return remainder.call_intrinsic("fma", self.reciprocal, estimate)


def _normalize_scale(scale: Val) -> tuple[Val | None, Val]:
    """`x / scale` is `x * factor / divisor`, with `_MIN_SCALE <= divisor <= _MAX_SCALE`. A factor of 1 is None."""
    constant_scale = scale.get_constant()
    if constant_scale is not None and _MIN_SCALE <= constant_scale <= _MAX_SCALE:
        return None, scale
    magnitude = scale.call_intrinsic("fabs")
    power_of_two = (magnitude > _MAX_SCALE).select(1 / _EXTREME_SCALE_FACTOR, scale.coerce(1))
    power_of_two = (magnitude < _MIN_SCALE).select(_EXTREME_SCALE_FACTOR, power_of_two)
    # For a scale that is zero, infinite or NaN, the product with its reciprocal equals the quotient.
    is_regular = (magnitude > 0) & (magnitude < math.inf)
    factor = is_regular.select(power_of_two.call_intrinsic("copysign", scale), scale.coerce(1) / scale)
    return factor, is_regular.select(scale * factor, 1)
