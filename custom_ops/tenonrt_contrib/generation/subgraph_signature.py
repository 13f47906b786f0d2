"""Validates the declared inputs and outputs of a generation subgraph, and derives the types that its plan expects.

An input is identified by its position and dtype. Its name is not stable, since passes rename values that share one.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Dim, InvalidArgument, TensorType, from_ir, unknown_dim


def count_leading_int32(values: Iterable[Value]) -> int:
    return len(list(takewhile(lambda value: get_declared_dtype(value) == np.int32, values)))


def require_count(attribute: str, role: str, values: Sequence[Value], count: int, layout: str) -> None:
    """Requires that the subgraph `attribute` has `count` inputs or outputs (`role`), which `layout` describes."""
    if len(values) != count:
        raise InvalidArgument(f"its subgraph {attribute!r} has {len(values)} {role}, but must have {count}: {layout}")


def get_declared_dim(value: Value, axis: int) -> int | None:
    """Returns the size that the file declares for `axis`, or None if that is dynamic or undeclared."""
    shape = value.shape
    dim = shape[axis] if shape is not None and axis < len(shape) else None
    return dim if isinstance(dim, int) and dim > 0 else None


def get_declared_dtype(value: Value) -> np.dtype:
    dtype = from_ir(value.type)
    if not isinstance(dtype, np.dtype):
        raise InvalidArgument(f"its subgraph's input {value.name!r} must be declared as a tensor")
    return dtype


def make_input_type(value: Value, dims: Sequence[Dim | None], *, is_int32: bool = False) -> TensorType:
    """Returns the type of the subgraph input `value`: its static dims, and `dims` elsewhere. None is a new symbol."""
    dtype = get_declared_dtype(value)
    if is_int32 and dtype != np.int32:
        raise InvalidArgument(f"its subgraph's input {value.name!r} is {dtype}, but must be int32")
    if value.shape is not None and len(value.shape) != len(dims):
        raise InvalidArgument(f"its subgraph's input {value.name!r} has rank {len(value.shape)}, not {len(dims)}")
    fallback_dims = [unknown_dim() if dim is None else dim for dim in dims]
    return TensorType(dtype, [get_declared_dim(value, axis) or dim for axis, dim in enumerate(fallback_dims)])
