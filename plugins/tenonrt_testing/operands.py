"""The operands of a sample. Each generates its value for the dtype that the sample is run with."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import DType

_WORDS = ["", "a", "Ab", "tenon", "two words", "größe", "木"]


class UnrepresentableError(Exception):
    """The dtype cannot represent an operand's values, so the sample skips it."""


@dataclass(frozen=True)
class Operand:
    generate: Callable[[DType, np.random.Generator], Any]
    label: str
    is_literal: bool = False
    is_sequence: bool = False
    dtype: DType | None = None
    """The only dtype that it supports, if there is one."""


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def tensor(*shape: int, low: float = -3, high: float = 3) -> Operand:
    """Seeded random values from `low` to `high` inclusive, clipped to the dtype's range."""

    def generate(dtype: DType, rng: np.random.Generator) -> NDArray[Any]:
        if dtype.kind == "O":
            return np.array(rng.choice(_WORDS, shape), object)
        if dtype.kind == "c":
            return np.asarray(rng.uniform(low, high, shape) + 1j * rng.uniform(low, high, shape), dtype)
        minimum, maximum = _get_range(dtype)
        minimum = max(minimum, low)
        maximum = min(maximum, high)
        if not is_float(dtype):
            minimum = math.ceil(minimum)
            maximum = math.floor(maximum)
        if minimum > maximum:
            raise UnrepresentableError
        values = rng.uniform(minimum, maximum, shape) if is_float(dtype) else rng.integers(minimum, maximum + 1, shape)
        return np.asarray(values).astype(dtype)

    return Operand(generate, f"tensor({', '.join(map(str, shape))})")


def extremes(*shape: int) -> Operand:
    """The dtype's minimum and maximum, zeros, ones, NaN and infinities (up to 12 values), repeated to fill `shape`."""

    def generate(dtype: DType, rng: np.random.Generator) -> NDArray[Any]:
        if dtype.kind in "Oc":
            raise UnrepresentableError
        minimum, maximum = _get_range(dtype)
        if is_float(dtype):
            tiny = float(ml_dtypes.finfo(dtype).tiny)
            values = [np.nan, np.inf, -np.inf, 0.0, -0.0, maximum, minimum, tiny, 1, -1, 0.5, -2.5]
        else:
            values = [maximum, minimum, 0, 1, -1, maximum - 1, minimum + 1, 2, -2, maximum // 2 + 1, 7]
        return np.resize(_convert([value for value in values if _is_representable(dtype, value)], dtype), shape)

    return Operand(generate, f"extremes({', '.join(map(str, shape))})")


def literal(values: Any) -> Operand:
    """`values`, in each dtype that represents them. A NumPy array keeps its own dtype."""
    label = " ".join(repr(values).split())[:60]
    if isinstance(values, np.ndarray | np.generic):
        array = np.asarray(values, object if values.dtype.kind in "UT" else None)
        return Operand(lambda dtype, rng: array, label, is_literal=True, dtype=array.dtype)

    def generate(dtype: DType, rng: np.random.Generator) -> NDArray[Any]:
        if not all(_is_representable(dtype, value) for value in np.array(values, object).flat):
            raise UnrepresentableError
        return _convert(values, dtype)

    return Operand(generate, label, is_literal=True)


def sequence(*items: Any) -> Operand:
    """A sequence of tensors, each given as any other operand is."""
    elements = [to_operand(item) for item in items]
    return Operand(
        lambda dtype, rng: [part.generate(dtype, rng) for part in elements],
        f"sequence({', '.join(part.label for part in elements)})",
        is_sequence=True,
        dtype=elements[0].dtype if elements else None,
    )


def to_operand(item: Any) -> Operand:
    return item if isinstance(item, Operand) else literal(item)


def _get_range(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind == "b":
        return 0, 1
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def _is_representable(dtype: DType, value: Any) -> bool:
    if isinstance(value, str) or dtype.kind == "O":
        return isinstance(value, str) and dtype.kind == "O"
    if isinstance(value, complex) or dtype.kind == "c":
        return dtype.kind == "c"
    if isinstance(value, float) and not np.isfinite(value):
        return is_float(dtype) and bool(np.array_equal(_convert(value, dtype).astype(float), value, equal_nan=True))
    minimum, maximum = _get_range(dtype)
    return minimum <= value <= maximum and (is_float(dtype) or value == int(value))


def _convert(values: Any, dtype: DType) -> NDArray[Any]:
    staging = np.float64 if is_float(dtype) else np.int64 if dtype.kind == "V" else dtype
    with np.errstate(all="ignore"):
        return np.array(values, staging).astype(dtype)
