"""Conversions between dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tenonrt.plugin import (
    Array,
    DType,
    InvalidArgument,
    Namespace,
    Operator,
    TensorType,
    operator,
    require_choice,
    type_name,
)
from tenonrt_ops.dtypes import get_dtype

_ROUND_UP_THRESHOLDS = {"up": np.nextafter(0.5, 1), "nearest": 0.75, "down": 1}
"""For each `round_mode`, the smallest significand in [0.5, 1) that rounds up to the next power of two."""


def infer_cast_like_shape(x: TensorType, target: TensorType, *, round_mode: str = "up") -> TensorType:
    if target.dtype.kind == "c":
        raise InvalidArgument(f"nothing can be cast to {type_name(target.dtype)}")
    require_choice("round_mode", round_mode, _ROUND_UP_THRESHOLDS)
    return TensorType(target.dtype, x.shape)


def infer_cast_shape(x: TensorType, *, to: int, round_mode: str = "up") -> TensorType:
    return infer_cast_like_shape(x, TensorType(get_dtype(to), []), round_mode=round_mode)


def define_cast(op_type: str, shape: Callable[..., TensorType], since: int) -> Operator:
    @operator(op_type, since=since, shape=shape)
    def function(
        xp: Namespace, x: Array, *like: Array, saturate: int = 1, round_mode: str = "up", results: Sequence[TensorType]
    ) -> Array:
        dtype = results[0].dtype
        if dtype.kind == "O":
            return x if x.dtype == dtype else _format_numbers(xp, x)
        x = _to_builtin_dtype(xp, x, dtype)
        if dtype == ml_dtypes.float8_e8m0fnu:
            return _to_float8_e8m0(xp, xp.cast(x, np.float64), saturate, round_mode)
        if saturate and dtype.name.startswith("float8"):
            keep_infinity = since < 24 and "fnuz" in dtype.name
            return _saturate(xp, xp.cast(x, np.float64), dtype, keep_infinity)
        return xp.cast(x, dtype)

    return function


cast_6 = define_cast("Cast", infer_cast_shape, since=6)
cast_24 = define_cast("Cast", infer_cast_shape, since=24)
cast_like_15 = define_cast("CastLike", infer_cast_like_shape, since=15)
cast_like_24 = define_cast("CastLike", infer_cast_like_shape, since=24)


def _to_builtin_dtype(xp: Namespace, x: Array, target_dtype: DType) -> Array:
    """Converts `x` to one of NumPy's built-in numeric dtypes, which can be cast to every other dtype."""
    # An array of symbolic dims also has dtype object.
    if x.dtype == object and x.size and isinstance(x.flat[0], str):
        return _parse_numbers(xp.library, x, as_integers="int" in target_dtype.name)
    return xp.cast(x, np.int8) if x.dtype.kind == "V" else x


def _saturate(xp: Namespace, x: Array, dtype: DType, keep_infinity: bool) -> Array:
    largest = float(ml_dtypes.finfo(dtype).max)
    return xp.where(xp.equal(xp.abs(x), np.inf) & keep_infinity, x, xp.clip(x, -largest, largest))


def _to_float8_e8m0(xp: Namespace, x: Array, saturate: int, round_mode: str) -> Array:
    np = xp.library
    smallest = 2.0**-127
    largest = 2.0**127
    x = np.clip(np.abs(x), smallest, largest) if saturate else np.abs(x)
    significand, exponent = np.frexp(x)
    biased_exponent = exponent + np.where(significand >= _ROUND_UP_THRESHOLDS[round_mode], 127, 126)
    encoded = np.where((x >= smallest) & (x <= largest), biased_exponent, 255)  # 255 encodes NaN.
    return encoded.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def _format_numbers(xp: Namespace, x: Array) -> Array:
    """Formats floats with eight significant digits, as in onnxruntime and the specification's example."""
    np = xp.library
    if x.dtype.kind != "f":
        return x.astype(np.uint64 if x.dtype.kind == "u" else np.int64).astype(str)
    digits = np.strings.mod("%.8g", x).reshape(x.shape)
    return np.select([np.isnan(x), x == np.inf, x == -np.inf], ["NaN", "INF", "-INF"], digits)


def _parse_numbers(np: Any, text: Array, as_integers: bool) -> Array:
    try:
        floats = text.astype(np.float64)
        if not as_integers:
            return floats
        # Decimal strings are parsed again as integers, because float64 loses the low bits of a large one.
        digits = np.strings.lstrip(np.strings.strip(text.astype(str)), "+-")
        is_decimal = np.strings.isdecimal(digits)
        magnitudes = np.where(
            is_decimal, np.where(is_decimal, digits, "0").astype(np.uint64), np.abs(floats).astype(np.uint64)
        )
        return np.where(floats < 0, -magnitudes, magnitudes).view(np.int64)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument(f"a string is not a number that it can read: {error}") from None


def _get_bit_width(dtype: DType) -> int:
    return ir.DataType.from_numpy(dtype).bitwidth


def infer_bitcast_shape(x: TensorType, *, to: int) -> TensorType:
    dtype = get_dtype(to)
    if dtype.kind == "O" or _get_bit_width(dtype) != _get_bit_width(x.dtype):
        raise InvalidArgument(f"{type_name(dtype)} does not have the {_get_bit_width(x.dtype)} bits of its input")
    return TensorType(dtype, x.shape)


@operator("BitCast", since=26, shape=infer_bitcast_shape, arithmetic=False)
def bitcast(xp: Namespace, x: Array, *, results: Sequence[TensorType]) -> Array:
    dtype = results[0].dtype
    bit_width = _get_bit_width(dtype)
    if bit_width < 8:  # The upper bits of each byte are undefined.
        x = xp.bitcast(x, np.uint8) & ((1 << bit_width) - 1)
    # A bool is stored as 0 or 1, which generated code relies on.
    return xp.bitcast(x, np.uint8 if dtype.kind == "b" else dtype)
