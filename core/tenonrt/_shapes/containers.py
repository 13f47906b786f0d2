"""The types of values that are not tensors.

At run time a sequence is a list, a map is a dict, and an optional is its element or None. A container type has no
shapes. A component of it is None where it is unknown, as is the element type of an empty list.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tenonrt._shapes.types import DType, TensorType, type_name


@dataclass(frozen=True)
class SequenceType:
    """Its values are lists."""

    element: DType | ContainerType | None


@dataclass(frozen=True)
class OptionalType:
    """Its values are the element or None."""

    element: DType | ContainerType | None


@dataclass(frozen=True)
class MapType:
    """Its values are dicts."""

    key: DType | None
    value: DType | ContainerType | None


ContainerType = SequenceType | OptionalType | MapType
ValueType = TensorType | ContainerType


def without_shape(value_type: ValueType) -> DType | ContainerType:
    return value_type.dtype if isinstance(value_type, TensorType) else value_type


def spell(value_type: ValueType | DType | None) -> str:
    """Formats a type in ONNX's notation, such as `seq(map(int64,tensor(float)))`, with `?` for an unknown component."""
    match value_type:
        case None:
            return "?"
        case TensorType():
            return type_name(value_type.dtype)
        case SequenceType():
            return f"seq({spell(value_type.element)})"
        case OptionalType():
            return f"optional({spell(value_type.element)})"
        case MapType():
            key_name = spell(value_type.key).removeprefix("tensor(").removesuffix(")")
            return f"map({key_name},{spell(value_type.value)})"
    return type_name(value_type)


def type_of(value: Any) -> ValueType:
    """Returns the type of a run-time value."""
    if value is None:
        return OptionalType(None)
    if isinstance(value, list):
        return SequenceType(without_shape(type_of(value[0])) if value else None)
    return MapType(None, None) if isinstance(value, dict) else TensorType.from_array(value)
