"""The predicates and accessors with which passes match patterns."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._graph.node import Node
from tenonrt._graph.rewriter import Rewrite
from tenonrt._graph.scope import is_constant
from tenonrt._shapes.types import TensorType

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def constant_of(value: ir.Value | None) -> NDArray[Any] | None:
    """Returns the array of a constant, which must not be modified, or None if `value` is not constant."""
    if value is None or value.const_value is None or not is_constant(value):
        return None
    return value.const_value.numpy()


def operand(node: Node, place: int) -> ir.Value | None:
    """Returns the input at index `place`, or None if it is omitted."""
    return node.inputs[place] if place < len(node.inputs) else None


def integers_of(node: Node, place: int, attribute: str, default: Sequence[int] | None = None) -> list[int] | None:
    """Returns integers that are `attribute` in older opsets, and the input at index `place` in newer ones.

    Returns None if the input is not constant, or if both are absent and there is no `default`.
    """
    if operand(node, place) is None:
        values = node.attributes.get(attribute) or default
        return None if values is None else list(values)
    array = constant_of(node.inputs[place])
    return None if array is None else array.ravel().tolist()


def is_private(value: ir.Value | None) -> bool:
    """Whether `value` has exactly one use, and is not a graph output."""
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


def producer(rewrite: Rewrite, node: Node, place: int, *op_types: str, private: bool = False) -> Node | None:
    """Returns the node whose first output is the input at index `place`, if it is one of the standard `op_types`.

    It must be in the same graph as `node`. With `private`, that input must have no other use.
    """
    value = operand(node, place)
    source = None if value is None else value.producer()
    if source is None or source.domain or source.op_type not in op_types or source.graph is not node.source.graph:
        return None
    if value is not source.outputs[0] or (private and not is_private(value)):
        return None
    return rewrite.node(source)


def permutation(transpose: Node) -> list[int] | None:
    """Returns the `perm` of a Transpose, or None if its input's rank is unknown or does not match."""
    output_type = transpose.output_types[0]
    if output_type is None:
        return None
    return list(transpose.attributes["perm"] or reversed(range(output_type.ndim)))


def dtype_of(rewrite: Rewrite, value: ir.Value | None) -> ir.DataType | None:
    """Returns the inferred dtype of a tensor, or else its declared dtype."""
    inferred_type = rewrite.type_of(value)
    if isinstance(inferred_type, TensorType):
        return ir.DataType.from_numpy(inferred_type.dtype)
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None
