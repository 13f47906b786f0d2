"""Converts the values of a column to an input's dtype, or raises `CellError` for the first that cannot be converted."""

from __future__ import annotations

import re
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from tenonrt.plugin import DType
from tenonrt_tools.batch.errors import CellError
from tenonrt_tools.batch.text_normalization import normalize_texts

_NULL_LITERALS = pa.array(pa.csv.ConvertOptions().null_values)
_TO_ASCII = str.maketrans("−－＋．，０１２３４５６７８９", "--+.,0123456789")  # NFKC would also turn 2² into 22.


def _is_string(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


_STRING_SOURCE_PREDICATES = (_is_string, pa.types.is_integer, pa.types.is_null, pa.types.is_binary)
_NUMBER_SOURCE_PREDICATES = (
    _is_string,
    pa.types.is_floating,
    pa.types.is_integer,
    pa.types.is_boolean,
    pa.types.is_decimal,
    pa.types.is_null,
)


@dataclass(frozen=True)
class ColumnConverter:
    decimal_separator: str
    fill_value: float | None
    normalizes_text: bool

    def convert_values(self, values: pa.Array, dtype: DType) -> tuple[NDArray[Any], int]:
        """Returns the converted array, and the number of missing values."""
        if dtype.kind == "O":
            return self._convert_to_strings(values)
        if not any(predicate(values.type) for predicate in _NUMBER_SOURCE_PREDICATES):
            raise CellError(0, f"the column has the type {values.type}, but the input takes numbers")
        if dtype.kind in "iub":
            return self._convert_to_integers(values, dtype)
        return self._convert_to_floats(values, dtype)

    def _convert_to_strings(self, values: pa.Array) -> tuple[NDArray[Any], int]:
        if not any(predicate(values.type) for predicate in _STRING_SOURCE_PREDICATES):
            raise CellError(0, f"the column has the type {values.type}, but the input takes text")
        texts = _cast_checked(values, pa.large_string(), values, "is not UTF-8 text")
        if self.normalizes_text:
            texts = normalize_texts(texts)
        return texts.fill_null("").to_numpy(zero_copy_only=False), values.null_count

    def _convert_to_floats(self, values: pa.Array, dtype: DType) -> tuple[NDArray[Any], int]:
        numbers = self._parse_numbers(values, pa.float64()) if _is_string(values.type) else values
        if not pa.types.is_floating(numbers.type):
            numbers = numbers.cast(pa.float64(), safe=False)
        unrounded = numbers.to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            array = unrounded.astype(dtype, copy=False)
        is_finite = np.isfinite(array)
        if is_finite.all():
            return array, 0
        is_missing = np.isnan(unrounded)
        has_overflowed = ~(is_finite | is_missing | _find_explicit_infinities(values, unrounded))
        if has_overflowed.any():
            row_index = has_overflowed.argmax()
            raise CellError(row_index, f"{values[row_index].as_py()!r} is too large for {dtype}")
        missing_count = int(is_missing.sum())
        if self.fill_value is None or not missing_count:
            return array, missing_count
        with np.errstate(over="ignore"):
            fill_value = dtype.type(self.fill_value)
        if np.isfinite(self.fill_value) and not np.isfinite(fill_value):
            raise self._make_fill_error(is_missing.argmax(), dtype)
        return np.where(is_missing, fill_value, array), missing_count

    def _convert_to_integers(self, values: pa.Array, dtype: DType) -> tuple[NDArray[Any], int]:
        """`dtype` may also be bool."""
        arrow_type = pa.uint8() if dtype.kind == "b" else pa.from_numpy_dtype(dtype)
        numbers = self._parse_numbers(values, arrow_type) if _is_string(values.type) else values
        if pa.types.is_floating(numbers.type):
            numbers = numbers.cast(pa.float64())
            numbers = pc.if_else(pc.is_nan(numbers), None, numbers)
        numbers = _cast_checked(numbers, arrow_type, values, f"is not an integer that {dtype} can hold")
        missing_count = numbers.null_count
        if missing_count:
            numbers = self._fill_missing_integers(numbers, dtype)
        array = numbers.to_numpy()
        if dtype.kind == "b" and (array > 1).any():
            row_index = (array > 1).argmax()
            raise CellError(row_index, f"{values[row_index].as_py()!r} is neither true nor false")
        return array.astype(dtype, copy=False), missing_count

    def _fill_missing_integers(self, numbers: pa.Array, dtype: DType) -> pa.Array:
        row_index = pc.index(numbers.is_null(), True).as_py()
        if self.fill_value is None:
            raise CellError(row_index, f"the value is missing, and {dtype} has no NaN. Pass --fill with a replacement")
        try:
            return numbers.fill_null(pa.scalar(self.fill_value).cast(numbers.type))
        except pa.ArrowInvalid:
            raise self._make_fill_error(row_index, dtype) from None

    def _make_fill_error(self, row_index: int | np.integer[Any], dtype: DType) -> CellError:
        return CellError(row_index, f"the value is missing, and {dtype} cannot hold --fill {self.fill_value}")

    def _parse_numbers(self, texts: pa.Array, arrow_type: pa.DataType) -> pa.Array:
        """Tries a direct cast first, and applies each slower normalization only if the previous cast fails."""
        if self.decimal_separator == ".":
            numbers = _try_cast(texts, arrow_type)
            if numbers is not None:
                return numbers
        literals = self._normalize_literals(texts)
        numbers = _try_cast(literals, arrow_type)
        if numbers is not None:
            return numbers
        literals = _replace_boolean_literals(literals)
        if not pa.types.is_integer(arrow_type):
            return _cast_checked(literals, arrow_type, texts, "is not a number")
        # A data frame writes 3 as 3.0 in a column that has missing values.
        literals = pc.replace_substring_regex(literals, r"^\+?(-?\d+)(\.0*)?$", r"\1")
        return _cast_checked(literals, arrow_type, texts, f"is not an integer that {arrow_type} can hold")

    def _normalize_literals(self, texts: pa.Array) -> pa.Array:
        """Strips whitespace, and replaces full-width characters, null literals and decimal commas."""
        literals = pc.utf8_trim_whitespace(texts.cast(pa.string()))
        if pc.string_is_ascii(literals).false_count:
            literals = pa.array([text and text.translate(_TO_ASCII) for text in literals.to_pylist()], pa.string())
        literals = pc.if_else(pc.is_in(literals, _NULL_LITERALS), None, literals)
        if self.decimal_separator == ",":
            literals = pc.replace_substring(literals, ".", "?")  # It may be a thousands separator, so must not parse.
            literals = pc.replace_substring(literals, ",", ".")
        return literals


def _replace_boolean_literals(literals: pa.Array) -> pa.Array:
    lowercase_literals = pc.ascii_lower(literals)
    literals = pc.if_else(pc.equal(lowercase_literals, "false"), "0", literals)
    return pc.if_else(pc.equal(lowercase_literals, "true"), "1", literals)


def _find_explicit_infinities(values: pa.Array, numbers: NDArray[Any]) -> NDArray[np.bool_]:
    """`numbers` are the parsed `values`. Arrow also parses 1e999 as infinity, which is an overflow."""
    is_infinite = np.isinf(numbers)
    if not _is_string(values.type) or not is_infinite.any():
        return is_infinite
    is_infinity_literal = pc.match_substring(values.cast(pa.string()), "inf", ignore_case=True)
    return is_infinity_literal.fill_null(False).to_numpy(zero_copy_only=False)


def _has_hexadecimal(texts: pa.Array) -> bool:
    """Arrow parses hexadecimal as a bit pattern, so 0xFF would be -1 in int8."""
    strings = texts.cast(pa.string())
    return any(pc.starts_with(strings, prefix).true_count for prefix in ("0x", "0X"))


def _try_cast(values: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    if _is_string(values.type) and pa.types.is_integer(arrow_type) and _has_hexadecimal(values):
        return None
    try:
        return values.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def _cast_checked(values: pa.Array, arrow_type: pa.DataType, original_values: pa.Array, message: str) -> pa.Array:
    """If the cast fails, bisects for the first invalid row, and reports its entry of `original_values`."""
    result = _try_cast(values, arrow_type)
    if result is not None:
        return result

    def is_prefix_invalid(last_index: int) -> bool:
        return _try_cast(values[: last_index + 1], arrow_type) is None

    row_index = bisect_left(range(len(values)), True, key=is_prefix_invalid)
    cell = original_values[row_index].as_py()
    raise CellError(row_index, f"{cell!r:.80} {message}{_get_parse_hint(cell)}")


def _get_parse_hint(cell: object) -> str:
    if not isinstance(cell, str):
        return ""
    literal = cell.strip().lower()
    if re.fullmatch(r"0x[\da-f]+", literal):
        return ". Write it in decimal: hexadecimal is not supported"
    if re.fullmatch(r"[-+\d\s,.']*[,.'\s]\d+(e[-+]?\d+)?", literal):
        return ". Is --decimal correct? Thousands separators are not supported"
    return ""
