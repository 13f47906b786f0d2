"""Operators on optionals. At run time an optional is its element, or None."""

from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    OptionalType,
    TensorType,
    ValueType,
    from_ir,
    operator,
    without_shape,
)


def infer_optional_shape(x: ValueType | None = None, *, type: ir.TypeAndShape | None) -> OptionalType:
    if x is not None:
        return OptionalType(without_shape(x))
    if type is None:
        raise InvalidArgument("it needs an input or the attribute 'type'")
    return OptionalType(from_ir(type.type))


@operator("Optional", since=15, shape=infer_optional_shape, arithmetic=False)
def optional(xp: Namespace, x: Any = None) -> Any:
    return x


@operator("OptionalHasElement", since=15, shape=lambda x=None: TensorType(np.bool_, []), arithmetic=False)
def optional_has_element(xp: Namespace, x: Any = None) -> Array:
    return xp.constant(x is not None, np.bool_)


def infer_element_shape(x: ValueType) -> ValueType | None:
    if isinstance(x, OptionalType):
        return None if isinstance(x.element, np.dtype) else x.element
    return x


@operator("OptionalGetElement", since=15, shape=infer_element_shape, arithmetic=False)
def optional_get_element(xp: Namespace, x: Any) -> Any:
    if x is None:
        raise InvalidArgument("its optional is empty. Check it with OptionalHasElement first")
    return x
