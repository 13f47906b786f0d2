"""Transcendental functions. In float32 they are polynomial or rational approximations.

Each has a relative error below 5e-7, and preserves NaN and the infinities. In float64 they call libm for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tenonrt_cpu.llvm.values import FLOAT32, FLOAT64, INT16, INT32, INT64, Val, call_external, get_llvm_type
from tenonrt_loops.ir.ops import ElementwiseOp


class _SigmoidalFit(NamedTuple):
    """`x * P(x²) / Q(x²)` for `|x| < limit`. Beyond `limit`, the function rounds to ±1."""

    limit: float
    numerator: Sequence[float]
    denominator: Sequence[float]


# Coefficients are in order of increasing power.
_EXP_COEFFICIENTS = (1.0, 1.0, 0.499999934, 0.166665206, 0.0416683879, 0.00836871545, 0.00138146021)
"""exp(r) for |r| <= ln(2) / 2."""
_EXP2_COEFFICIENTS = (1.0, 0.693146978, 0.240222421, 0.0555073376, 0.00967151361, 0.00132647246)
"""2**r for |r| <= 1 / 2."""
_EXPM1_COEFFICIENTS = [1 / math.factorial(power) for power in range(1, 10)]
"""The Taylor series of expm1(x) / x."""
_ATANH_COEFFICIENTS = [2 / power for power in range(1, 10, 2)]
"""The Taylor series of 2 * atanh(x) / x, in powers of x²."""
_SIN_COEFFICIENTS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
"""The Taylor series of sin(x) / x, in powers of x²."""
_SINH_COEFFICIENTS = [1 / math.factorial(power) for power in range(3, 12, 2)]
"""The Taylor series of sinh(x). It and the next three are the P of `x + x³ P(x²)`."""
_TAN_COEFFICIENTS = (0.333331568, 0.133388002, 0.0534112121, 0.0244303796, 0.00311953333, 0.00938562932)
"""tan(x) for |x| <= pi / 4."""
_ASIN_COEFFICIENTS = (0.166667525, 0.0749529765, 0.0454703741, 0.0241795263, 0.0421662863)
"""asin(x) for |x| <= 1 / 2."""
_ATAN_COEFFICIENTS = (
    -0.333331527,
    0.199937725,
    -0.142110524,
    0.10665993,
    -0.0755218928,
    0.0432115632,
    -0.0163677439,
    0.00292064605,
)
"""atan(x) for |x| <= 1."""
_POWER_LOG_COEFFICIENTS = [2 / power / math.log(2) for power in range(1, 14, 2)]
"""The Taylor series of 2 * atanh(x) / x / ln(2), in powers of x², to a relative error of 2e-12."""
_POWER_EXP_COEFFICIENTS = [math.log(2) ** power / math.factorial(power) for power in range(9)]
"""The Taylor series of 2**r, to 3e-10 for |r| <= 1 / 2."""
_ERF_FIT = _SigmoidalFit(
    3.85,
    (1.12837915, 0.187899932, 0.0524799927, 0.00367402308, 0.000285676361, 2.10825708e-06),
    (1.0, 0.499854853, 0.113129875, 0.0147850793, 0.00114552234, 3.87317612e-05),
)
_TANH_FIT = _SigmoidalFit(
    9.0,
    (0.999999979, 0.133810265, 0.00349558912, 2.06090977e-05, 1.33546809e-08),
    (1.0, 0.467143421, 0.025876986, 0.00032856364, 7.77656667e-07),
)

_AVX512_LANES = 16
_CURRENT_ROUNDING_MODE = 4
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
ROUNDING_MAGIC = 1.5 * 2**23  # Adding this leaves a float's nearest integer in the low bits of the sum.
_FLOAT64_MANTISSA_BITS = 52
_FLOAT64_ROUNDING_MAGIC = 1.5 * 2**52 + 1023  # It includes the exponent's bias.
_MAX_POWER_EXPONENT = 200.0  # 2 to this power overflows float32, and its reciprocal underflows.
_HYPERBOLIC_ASYMPTOTE = 4096.0  # Beyond it, x² ± 1 rounds to x².
_SQRT_HALF_BITS = 0x3F3504F3
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693359375  # It has nine bits, so that its product with any exponent is exact.
_MAX_REDUCIBLE_ANGLE = 1e6
_PI_HIGH = round(math.pi * 2**30) / 2**30  # Its multiples up to `_MAX_REDUCIBLE_ANGLE` are exact.
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)


def emit_transcendental(op: ElementwiseOp, x: Val) -> Val:
    if x.dtype == FLOAT32 and op in _VECTORIZED_EMITTERS:
        return _VECTORIZED_EMITTERS[op](x)
    return call_libm(op.value.replace("arc", "a"), x)


def emit_power(base: Val, exponent: Val) -> Val:
    """C's `pow`. A float32 power is computed in float64, so that a result that float32 can represent is exact."""
    if base.dtype != FLOAT32:
        return call_libm("pow", base, exponent)
    base, exponent = base.unify(exponent)
    magnitude = base.call_intrinsic("fabs")
    mantissa, base_exponent = _split_float(magnitude)
    m = mantissa.to(FLOAT64)
    ratio = (m - 1) / (m + 1)
    base_exponent = magnitude.eq(0).select(-math.inf, (magnitude < math.inf).select(base_exponent, magnitude))
    log2 = ratio.fma(_emit_polynomial(ratio * ratio, _POWER_LOG_COEFFICIENTS), base_exponent.to(FLOAT64))
    t = (log2 * exponent.to(FLOAT64)).max(-_MAX_POWER_EXPONENT).min(_MAX_POWER_EXPONENT)
    shifted = t + _FLOAT64_ROUNDING_MAGIC
    exp2_r = _emit_polynomial(t - (shifted - _FLOAT64_ROUNDING_MAGIC), _POWER_EXP_COEFFICIENTS)
    result = (exp2_r * (shifted.bitcast(INT64) << _FLOAT64_MANTISSA_BITS).bitcast(FLOAT64)).to(FLOAT32)

    is_one = exponent.eq(0) | base.eq(1) | (base.eq(-1) & exponent.eq(exponent))
    result = is_one.select(1, result)
    is_integer = exponent.call_intrinsic("rint").eq(exponent)
    is_odd = is_integer & ((exponent * 0.5).call_intrinsic("rint") * 2).ne(exponent)
    is_undefined = (base < 0) & (base > -math.inf) & ~is_integer
    return is_undefined.select(math.nan, is_odd.select(result.call_intrinsic("copysign", base), result))


def call_libm(name: str, *operands: Val) -> Val:
    """Calls the C function `name`, or its float32 variant, for each lane."""
    first = operands[0]
    if first.dtype == FLOAT32:
        name += "f"
    result = first.splat(max(operand.lanes for operand in operands))
    for lane in range(result.lanes):
        arguments = [operand.extract(lane).raw for operand in operands]
        raw = call_external(first.ir_builder, name, get_llvm_type(first.dtype), *arguments)
        result = result.insert(lane, Val(first.ir_builder, raw, first.dtype))
    return result


def emit_one_plus_exp(x: Val) -> Val:
    """`1 + exp(x)` in float32. The sum absorbs the smallest results, so one factor of `2**(n - 1)` covers the range."""
    r, _, exponent = _reduce_exp_argument(x.max(-80.0).min(89.0), _EXPONENT_BIAS - 1)
    twice_exp_r = _emit_polynomial(r, [2 * coefficient for coefficient in _EXP_COEFFICIENTS])
    return twice_exp_r.fma((exponent << _MANTISSA_BITS).bitcast(FLOAT32), 1.0)


def emit_softmax_exp(x: Val) -> Val:
    """A faster `exp` for `x <= 0`, as in a softmax. Its absolute error is below 2e-7."""
    if x.dtype != FLOAT32:
        return call_libm("exp", x)
    x = x.max(-_EXPONENT_BIAS * math.log(2))
    magic = ROUNDING_MAGIC + _EXPONENT_BIAS
    shifted = x.fma(_LOG2_E, magic)
    exp2_r = _emit_polynomial(x.fma(_LOG2_E, magic - shifted), _EXP2_COEFFICIENTS)
    return exp2_r * (shifted.bitcast(INT32) << _MANTISSA_BITS).bitcast(FLOAT32)


def _emit_polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Horner's scheme."""
    result = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _reduce_exp_argument(x: Val, bias: int) -> tuple[Val, Val, Val]:
    """Cody-Waite reduction to `x = r + n * ln(2)`. Returns `r`, `n`, and an int32 whose low bits are `n + bias`."""
    shifted = x.fma(_LOG2_E, ROUNDING_MAGIC + bias)
    n = shifted - (ROUNDING_MAGIC + bias)
    r = n.fma(_LN2_HIGH - math.log(2), n.fma(-_LN2_HIGH, x))
    return r, n, shifted.bitcast(INT32)


def _emit_exp(x: Val, halving_count: int = 0) -> Val:
    """`exp(r) * 2**(n - halving_count)`. A power in two factors reaches both ends of float32's range."""
    r, n, exponent_sum = _reduce_exp_argument(x.max(-104.0).min(90.0), 2 * _EXPONENT_BIAS - halving_count)
    exp_r = _emit_polynomial(r, _EXP_COEFFICIENTS)
    halves_into_registers = x.lanes >= _AVX512_LANES and x.lanes.bit_count() == 1
    if halves_into_registers and "avx512f" in x.ir_builder.module.features:
        return _emit_avx512_scale(exp_r, n - halving_count if halving_count else n)
    first_factor_bits = (exponent_sum << (_MANTISSA_BITS - 1)) & -(1 << _MANTISSA_BITS)
    half_scaled = exp_r * first_factor_bits.bitcast(FLOAT32)
    second_factor_bits = (exponent_sum << _MANTISSA_BITS) - first_factor_bits
    return half_scaled * second_factor_bits.bitcast(FLOAT32)


def _emit_avx512_scale(x: Val, exponent: Val) -> Val:
    """`x * 2**exponent`, in one `vscalefps` for each register."""
    if x.lanes > _AVX512_LANES:
        low, high = map(_emit_avx512_scale, x.split_halves(), exponent.split_halves())
        return low.shuffle(range(x.lanes), high)
    all_lanes = get_llvm_type(INT16)(-1)
    rounding_mode = get_llvm_type(INT32)(_CURRENT_ROUNDING_MODE)
    arguments = (x.raw, exponent.raw, x.raw, all_lanes, rounding_mode)
    return x.with_raw(call_external(x.ir_builder, "llvm.x86.avx512.mask.scalef.ps.512", x.raw.type, *arguments))


def _emit_expm1(x: Val) -> Val:
    series = x * _emit_polynomial(x, _EXPM1_COEFFICIENTS)
    return (x.call_intrinsic("fabs") < 0.7).select(series, _emit_exp(x) - 1)


def _emit_sigmoidal(fit: _SigmoidalFit, x: Val) -> Val:
    magnitude = x.call_intrinsic("fabs")
    square = magnitude * magnitude
    ratio = magnitude * _emit_polynomial(square, fit.numerator) / _emit_polynomial(square, fit.denominator)
    return (magnitude >= fit.limit).select(1.0, ratio.min(1.0)).call_intrinsic("copysign", x)


def _split_float(x: Val) -> tuple[Val, Val]:
    """Returns `m` near 1 and `n`, such that a positive finite `x` is `m * 2**n`."""
    is_denormal = x < 2.0**-126
    shifted_bits = is_denormal.select(x * 2.0**_MANTISSA_BITS, x).bitcast(INT32) - _SQRT_HALF_BITS
    n = (shifted_bits >> _MANTISSA_BITS).to(FLOAT32) - is_denormal.to(FLOAT32) * _MANTISSA_BITS
    m = ((shifted_bits & ((1 << _MANTISSA_BITS) - 1)) + _SQRT_HALF_BITS).bitcast(FLOAT32)
    return m, n


def _emit_log(x: Val) -> Val:
    """With `x = m * 2**n` and `m` near 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    m, n = _split_float(x)
    ratio = (m - 1) / (m + 1)
    result = n.fma(math.log(2), ratio * _emit_polynomial(ratio * ratio, _ATANH_COEFFICIENTS))
    special_result = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special_result)


def _emit_log1p(x: Val) -> Val:
    """`log(1 + x)`, with a first-order correction for the rounding error of the sum."""
    rounded_sum = x + 1
    correction = (x - (rounded_sum - 1)) / rounded_sum
    return rounded_sum.eq(1).select(x, _emit_log(rounded_sum) + correction.eq(correction).select(correction, 0))


def _emit_sinusoid(libm_name: str, phase: float, x: Val) -> Val:
    """`sin(x + phase * pi)`. The range reduction is in float64, and a vector with a huge angle goes to libm."""
    x64 = x.to(FLOAT64)
    quotient = x64.fma(1 / math.pi, phase) if phase else x64 * (1 / math.pi)
    n = quotient.call_intrinsic("rint")
    r = (n - phase).fma(-_PI_LOW, (n - phase).fma(-_PI_HIGH, x64)).to(FLOAT32)
    sin_r_bits = (r * _emit_polynomial(r * r, _SIN_COEFFICIENTS)).bitcast(INT32)
    sign_if_n_is_odd = (n.to(FLOAT32) + ROUNDING_MAGIC).bitcast(INT32) << 31
    result = (sin_r_bits ^ sign_if_n_is_odd).bitcast(FLOAT32)
    has_huge_angle = (x.call_intrinsic("fabs") > _MAX_REDUCIBLE_ANGLE).any()
    return result.replace_if(has_huge_angle, partial(call_libm, libm_name, x))


def _emit_odd_polynomial(x: Val, coefficients: Sequence[float], square: Val | None = None) -> Val:
    """`x + x³ P(x²)`, whose leading term is exact. `square` is x², if the caller has it."""
    square = x * x if square is None else square
    return (square * _emit_polynomial(square, coefficients)).fma(x, x)


def _emit_tan(x: Val) -> Val:
    """`tan(r + n * pi / 2)`, with the range reduction of `_emit_sinusoid`."""
    x64 = x.to(FLOAT64)
    n = (x64 * (2 / math.pi)).call_intrinsic("rint")
    r = n.fma(-_PI_LOW / 2, n.fma(-_PI_HIGH / 2, x64)).to(FLOAT32)
    tan_r = _emit_odd_polynomial(r, _TAN_COEFFICIENTS)
    is_n_odd = ((n.to(FLOAT32) + ROUNDING_MAGIC).bitcast(INT32) & 1).ne(0)
    result = x.eq(0).select(x, is_n_odd.select(x.coerce(-1) / tan_r, tan_r))
    has_huge_angle = (x.call_intrinsic("fabs") > _MAX_REDUCIBLE_ANGLE).any()
    return result.replace_if(has_huge_angle, partial(call_libm, "tan", x))


def _emit_atan(x: Val) -> Val:
    magnitude = x.call_intrinsic("fabs")
    is_steep = magnitude > 1
    angle = _emit_odd_polynomial(is_steep.select(x.coerce(1) / magnitude, magnitude), _ATAN_COEFFICIENTS)
    return is_steep.select(math.pi / 2 - angle, angle).call_intrinsic("copysign", x)


def _reduce_asin_argument(x: Val) -> tuple[Val, Val]:
    """Returns whether `|x| > 1 / 2`, and then `acos(|x|)`, or else `asin(|x|)`."""
    magnitude = x.call_intrinsic("fabs")
    is_large = magnitude > 0.5
    square = is_large.select((1 - magnitude) * 0.5, magnitude * magnitude)
    angle = _emit_odd_polynomial(is_large.select(square.call_intrinsic("sqrt"), magnitude), _ASIN_COEFFICIENTS, square)
    return is_large, is_large.select(2 * angle, angle)


def _emit_asin(x: Val) -> Val:
    is_large, angle = _reduce_asin_argument(x)
    return is_large.select(math.pi / 2 - angle, angle).call_intrinsic("copysign", x)


def _emit_acos(x: Val) -> Val:
    is_large, angle = _reduce_asin_argument(x)
    return is_large.select((x < 0).select(math.pi - angle, angle), math.pi / 2 - angle.call_intrinsic("copysign", x))


def _emit_sinh(x: Val) -> Val:
    magnitude = x.call_intrinsic("fabs")
    half_exp = _emit_exp(magnitude, halving_count=1)
    series = _emit_odd_polynomial(magnitude, _SINH_COEFFICIENTS)
    return (magnitude < 1).select(series, half_exp - x.coerce(0.25) / half_exp).call_intrinsic("copysign", x)


def _emit_cosh(x: Val) -> Val:
    half_exp = _emit_exp(x.call_intrinsic("fabs"), halving_count=1)
    return half_exp + x.coerce(0.25) / half_exp


def _emit_inverse_hyperbolic(magnitude: Val, log1p_argument: Val) -> Val:
    """`log1p(log1p_argument)`, or its asymptote `log(2 * magnitude)` where that argument could overflow."""
    is_large = magnitude > _HYPERBOLIC_ASYMPTOTE
    logarithm = _emit_log1p(is_large.select(magnitude - 1, log1p_argument))
    return is_large.select(logarithm + math.log(2), logarithm)


def _emit_asinh(x: Val) -> Val:
    magnitude = x.call_intrinsic("fabs")
    excess = x * x / (x.fma(x, 1).call_intrinsic("sqrt") + 1)
    return _emit_inverse_hyperbolic(magnitude, magnitude + excess).call_intrinsic("copysign", x)


def _emit_acosh(x: Val) -> Val:
    excess = x - 1
    root = excess.fma(excess, 2 * excess).call_intrinsic("sqrt")
    return (x < 1).select(math.nan, _emit_inverse_hyperbolic(x, excess + root))


def _emit_atanh(x: Val) -> Val:
    magnitude = x.call_intrinsic("fabs")
    return (_emit_log1p(2 * magnitude / (1 - magnitude)) * 0.5).call_intrinsic("copysign", x)


_VECTORIZED_EMITTERS: dict[ElementwiseOp, Callable[[Val], Val]] = {
    ElementwiseOp.EXP: _emit_exp,
    ElementwiseOp.EXPM1: _emit_expm1,
    ElementwiseOp.LOG: _emit_log,
    ElementwiseOp.LOG1P: _emit_log1p,
    ElementwiseOp.ERF: partial(_emit_sigmoidal, _ERF_FIT),
    ElementwiseOp.TANH: partial(_emit_sigmoidal, _TANH_FIT),
    ElementwiseOp.SIN: partial(_emit_sinusoid, "sin", 0),
    ElementwiseOp.COS: partial(_emit_sinusoid, "cos", 0.5),
    ElementwiseOp.TAN: _emit_tan,
    ElementwiseOp.ARCSIN: _emit_asin,
    ElementwiseOp.ARCCOS: _emit_acos,
    ElementwiseOp.ARCTAN: _emit_atan,
    ElementwiseOp.SINH: _emit_sinh,
    ElementwiseOp.COSH: _emit_cosh,
    ElementwiseOp.ARCSINH: _emit_asinh,
    ElementwiseOp.ARCCOSH: _emit_acosh,
    ElementwiseOp.ARCTANH: _emit_atanh,
}
