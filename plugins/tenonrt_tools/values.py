"""Describes and serializes run-time values: tensors, sequences, maps and absent optionals."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

NON_FINITE_LITERALS = ("NaN", "Infinity", "-Infinity")
"""JSON has no non-finite numbers, so they are written as these strings."""


def is_float(dtype: np.dtype[Any]) -> bool:
    """Includes complex types, and the low-precision floats of ml_dtypes."""
    return "float" in dtype.name or dtype.kind == "c"


def describe_type(value: Any) -> str:
    """Returns a tensor's dtype and shape, as in `float32[1, 3]`, or a container's type and length."""
    if value is None:
        return "absent"
    if isinstance(value, np.ndarray):
        dtype_name = "string" if value.dtype.kind in "OSUT" else value.dtype
        return f"{dtype_name}{list(value.shape)}"
    container_name = "map" if isinstance(value, dict) else "sequence"
    return f"{container_name} of {len(value)}"


def describe_types(values: dict[str, Any]) -> dict[str, str]:
    return {name: describe_type(value) for name, value in values.items()}


def to_json_value(value: Any) -> Any:
    match value:
        case np.ndarray() if value.dtype == np.float32:
            # Converting through the shortest decimal representation keeps 0.1 from becoming 0.10000000149.
            return to_json_value(value.astype(str).astype(np.float64))
        case np.ndarray():
            return to_json_value(to_builtin_dtype(value).tolist())
        case list() | tuple():
            return list(map(to_json_value, value))
        case dict():
            return {key: to_json_value(element) for key, element in value.items()}
        case complex():
            return to_json_value([value.real, value.imag])
        case float() if math.isnan(value):
            return "NaN"
        case float() if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
    return value


def to_builtin_dtype(array: NDArray[Any]) -> NDArray[Any]:
    """Widens an ml_dtypes array, such as bfloat16 or int4, to a NumPy dtype that holds it exactly."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)
