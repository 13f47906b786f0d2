"""The context of a node. All calls of a function share its body, and each binds the body's values in its own scope."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from tenonrt._graph.traversal import find_captured_values
from tenonrt._ops.operator import OperatorSet


@dataclass(frozen=True)
class Scope:
    """The model's main graph, or one call of a function. A subgraph is in the scope of its node."""

    operators: OperatorSet
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], ir.Function]
    values: Mapping[ir.Value | None, ir.Value | None] = field(default_factory=dict)
    """Maps the values of the function's body to those of this call."""
    arguments: Mapping[str, tuple[ir.Attr, Scope]] = field(default_factory=dict)
    """The call's attributes, each with the scope in which it was written."""
    caller: str = ""
    """The description of the calling node, for errors."""
    outermost_caller: ir.Node | None = None
    """The node of the model whose expansion this scope is in, at any depth."""
    call_stack: tuple[tuple[str, str, str], ...] = ()
    """The functions that are being expanded, outermost first."""

    @classmethod
    def from_model(cls, model: ir.Model, operators: OperatorSet) -> Scope:
        return cls(operators, model.opset_imports, model.functions)

    def bind_nodes(self, nodes: Iterable[ir.Node]) -> list[ScopedNode]:
        return [ScopedNode(node, self) for node in nodes]

    def resolve_values(self, values: Iterable[ir.Value | None]) -> tuple[ir.Value, ...]:
        """Returns what `values` are bound to in this call. An omitted input stays None."""
        return tuple([self.values.get(value, value) for value in values] if self.values else values)  # type: ignore[misc, arg-type]

    def resolve_attributes(self, node: ir.Node) -> dict[str, tuple[ir.Attr, Scope]]:
        """Returns the attributes of `node` with their references resolved. An unbound reference is dropped."""
        resolved = {}
        for name, attribute in node.attributes.data.items():
            if not attribute.ref_attr_name:
                resolved[name] = attribute, self
            elif attribute.ref_attr_name in self.arguments:
                resolved[name] = self.arguments[attribute.ref_attr_name]
        return resolved

    def resolve_captured_values(self, subgraph: ir.Graph) -> list[ir.Value]:
        """Like `find_captured_values`, with the values and the graph attributes of this call."""
        return find_captured_values(subgraph, self._resolve_used_values)

    def _resolve_used_values(self, node: ir.Node) -> list[ir.Value]:
        values = list(self.resolve_values(node.inputs))
        for attribute, attribute_scope in self.resolve_attributes(node).values():
            if attribute.type == ir.AttributeType.GRAPH:
                values += attribute_scope.resolve_captured_values(attribute.value)
        return values


class ScopedNode(NamedTuple):
    source: ir.Node
    scope: Scope


def is_constant(value: ir.Value | None) -> bool:
    """Whether `value` is an initializer that no feed can override."""
    return value is not None and value.is_initializer() and not value.is_graph_input()
