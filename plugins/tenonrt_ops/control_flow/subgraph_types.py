"""Type inference for subgraphs, shared by If, Loop, Scan and SequenceMap."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Subgraph,
    TensorType,
    ValueType,
    axis_index,
    from_ir,
    is_unknown,
    spell,
    unknown_dim,
)


def join_types(a: ValueType | None, b: ValueType | None) -> ValueType | None:
    """Returns the most specific type that covers both `a` and `b`, or None if there is none."""
    if not (isinstance(a, TensorType) and isinstance(b, TensorType)):
        return a if a == b else None
    if a.dtype != b.dtype:
        raise InvalidArgument(f"one of its values is {spell(a)} on one path, but {spell(b)} on another")
    if a.ndim != b.ndim:
        return None
    return TensorType(a.dtype, [a_dim if a_dim == b_dim else unknown_dim() for a_dim, b_dim in zip(a.shape, b.shape)])


def validate_output_count(body: Subgraph, expected: int) -> None:
    if len(body.graph.outputs) != expected:
        name = body.graph.name
        actual = len(body.graph.outputs)
        raise InvalidArgument(f"its subgraph {name!r} has {actual} outputs, but must have {expected}")


def infer_loop_carried_types(
    step: Callable[[Sequence[ValueType | None]], list[ValueType | None]], state: Sequence[ValueType | None]
) -> tuple[list[ValueType | None], list[ValueType | None]]:
    """Joins the `state` types with those that `step` infers, to a fixed point. Also returns the scan output types."""
    state = [join_types(value_type, value_type) for value_type in state]
    while True:
        outputs = step(state)
        joined = list(map(join_types, state, outputs))
        if list(map(_mask_unknown_dims, joined)) == list(map(_mask_unknown_dims, state)):
            return state, outputs[len(state) :]
        state = joined


def _mask_unknown_dims(value_type: ValueType | None) -> Any:
    """Returns a key that compares equal for types that differ only in the identity of their unknown dims."""
    if not isinstance(value_type, TensorType):
        return value_type
    return [None if is_unknown(dim) else dim for dim in value_type.shape]


def infer_stacked_type(element_type: ValueType | None, count: Dim, axis: int = 0) -> TensorType | None:
    if not isinstance(element_type, TensorType):
        return None
    axis = axis_index(axis, element_type.ndim + 1)
    return TensorType(element_type.dtype, [*element_type.shape[:axis], count, *element_type.shape[axis:]])


def make_empty_scan_output(
    xp: Namespace, body: Subgraph, output_index: int, element_type: ValueType | None, axis: int = 0
) -> Array:
    """Returns a scan output of zero iterations. If `element_type` is not known, the model's declared type is used."""
    if not isinstance(element_type, TensorType):
        value = body.graph.outputs[output_index]
        dtype = from_ir(value.type)
        if not isinstance(dtype, np.dtype):
            raise InvalidArgument(f"its body never ran, and its output {value.name!r} has no inferred or declared type")
        element_type = TensorType(dtype, [dim if isinstance(dim, int) else 0 for dim in value.shape or ()])
    stacked = infer_stacked_type(element_type, 0, axis)
    assert stacked is not None
    return xp.library.empty([max(dim, 0) if isinstance(dim, int) else 0 for dim in stacked.shape], stacked.dtype)
