"""Converts parsed JSON or an array to an input's type. Floats are rounded; any other lossy conversion is an error."""

import json
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt.plugin import DType, MapType, OptionalType, SequenceType, from_ir, spell
from tenonrt_tools.errors import CommandError
from tenonrt_tools.values import NON_FINITE_LITERALS, is_float

_MAX_RANK = 32  # The limit of NumPy's iterators.
_JSON_CLASSES_BY_DTYPE_KIND: dict[str, tuple[type, ...]] = {"O": (str,), "b": (int, float, bool)}


def convert_feed(data: Any, graph_input: ir.Value) -> Any:
    value_type = from_ir(graph_input.type)
    try:
        return _convert_value(data, value_type, graph_input.shape)
    except ValueError as error:
        raise CommandError(f"The feed for {graph_input.name!r} is not a valid {spell(value_type)}: {error}.") from None


def _convert_value(data: Any, value_type: Any, shape: ir.Shape | None) -> Any:
    match value_type:
        case OptionalType():
            return None if data is None else _convert_value(data, value_type.element, shape)
        case SequenceType():
            if not isinstance(data, list) and np.ndim(data) == 0:
                raise ValueError("it must be a list")
            return [_convert_value(element, value_type.element, shape) for element in data]
        case MapType():
            if not isinstance(data, dict):
                raise ValueError("it must be a JSON object")
            return {_convert_map_key(key, value_type): _convert_map_value(data[key], value_type) for key in data}
        case np.dtype():
            return _convert_tensor(data, value_type, shape)
    return data


def _convert_map_key(text: str, map_type: MapType) -> str | int:
    if map_type.key == np.dtype(object):
        return text
    if not text.removeprefix("-").isdecimal() or str(int(text)) != text:
        raise ValueError(f"the key {text!r} is not a canonical decimal integer")
    return int(text)


def _convert_map_value(data: Any, map_type: MapType) -> Any:
    value = _convert_value(data, map_type.value, None)
    return value.tolist() if isinstance(value, np.ndarray) else value


def _convert_tensor(data: Any, dtype: DType, shape: ir.Shape | None) -> NDArray[Any]:
    array = np.asarray(data) if isinstance(data, np.ndarray | np.generic) else _to_object_array(data, dtype, shape)
    if dtype.kind == "O":
        if array.dtype.kind not in "OSUT":
            raise ValueError(f"its dtype is {array.dtype}")
        return array
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biufO":
        raise ValueError(f"its dtype is {'string' if array.dtype.kind in 'SUT' else array.dtype}")
    return _cast_checked(array, dtype)


def _to_object_array(data: Any, dtype: DType, shape: ir.Shape | None) -> NDArray[Any]:
    """Converts nested JSON lists, and validates that each element has a JSON type that suits `dtype`."""
    array = np.array(data, object)
    if array.ndim > _MAX_RANK:
        raise ValueError("its lists are nested too deeply")
    allowed_classes = _JSON_CLASSES_BY_DTYPE_KIND.get(dtype.kind, (int, float))
    for index, element in np.ndenumerate(array):
        if type(element) is str and element in NON_FINITE_LITERALS and is_float(dtype):
            array[index] = float(element)
        elif type(element) is list:
            raise ValueError("its rows differ in length")
        elif type(element) not in allowed_classes:
            description = f"the string {element!r:.60}" if type(element) is str else f"{json.dumps(element):.60}"
            raise ValueError(f"it has {description} at {list(index)}")
    if not array.size and shape is not None:  # Nested lists cannot express the axes after the first empty one.
        trailing_dims = [dim if isinstance(dim, int) and dim > 0 else 1 for dim in shape[array.ndim :]]
        return array.reshape(*array.shape, *trailing_dims)
    return array


def _cast_checked(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Raises if a float overflows to infinity, or if an element of any other type changes."""
    with np.errstate(all="ignore"):
        try:
            source = array.astype(np.float64) if is_float(dtype) else array
            result = source.astype(dtype)
        except (OverflowError, TypeError):
            raise ValueError("it has a number that is out of range") from None
        is_lossy = np.isfinite(source) & ~np.isfinite(result) if is_float(dtype) else result.astype(object) != array
    if np.any(is_lossy):
        index = np.argwhere(is_lossy)[0].tolist()
        raise ValueError(f"it has {array[tuple(index)]} at {index}, which that type cannot hold")
    return result
