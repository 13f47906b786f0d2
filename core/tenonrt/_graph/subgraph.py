"""Graph attributes. An operator gets each as a `Subgraph`, so control flow needs no other support from the core."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import onnx_ir as ir

from tenonrt import errors
from tenonrt._graph.scope import Scope, is_constant
from tenonrt._ops.namespace import Namespace
from tenonrt._ops.subgraph import Subgraph
from tenonrt._shapes.containers import ValueType, type_of
from tenonrt._shapes.guards import use_shape_env

ValueTypes = Sequence[ValueType | None]


class Body:
    """A node's subgraph after closure conversion: the values that it captures are additional inputs."""

    def __init__(self, graph: ir.Graph, scope: Scope) -> None:
        self.graph = graph
        self.scope = scope
        self.captured = [value for value in scope.resolve_captured_values(graph) if not is_constant(value)]
        self.parameter_count = len(graph.inputs)
        self.inputs = [*graph.inputs, *self.captured]
        self.inferred_input_types: ValueTypes = [None] * len(graph.inputs)
        """The types of `graph.inputs` in the shape rule's latest call of `infer` or `declare_input_types`."""
        self.has_declared_input_types = False
        """Whether the shape rule called `declare_input_types`."""
        self.run: Callable[[Sequence[Any]], list[Any]] | None = None
        """The planner sets it when it plans the node."""
        self.is_inlined = False
        """Whether a provider has traced or exported it since the planner reset this, so that `run` is not needed."""
        # Shape inference sets these when it reaches the node.
        self.infer: Callable[[Body, ValueTypes], ValueTypes]
        self.apply: Callable[[Body, Namespace, Sequence[Any]], list[Any]]
        self.inline: Callable[[Body, Namespace, Sequence[Any]], list[Any]]


class BoundSubgraph(Subgraph):
    """A `Body` with the captured values of one call."""

    def __init__(self, body: Body, outer_values: Mapping[ir.Value, Any], xp: Namespace | None) -> None:
        """For a shape rule, `xp` is None and `outer_values` holds types."""
        self.graph = body.graph
        self._body = body
        self._xp = xp
        self._captured = [outer_values[value] for value in body.captured]

    def infer(self, *types: ValueType | None, always_runs: bool = False) -> list[ValueType | None]:
        self._check_input_count(len(types))
        if self._xp:
            captured_types = [type_of(value) for value in self._captured]
        else:
            captured_types = self._captured
            self._body.inferred_input_types = types
        with nullcontext() if always_runs else use_shape_env(None):
            return list(self._body.infer(self._body, [*types, *captured_types]))

    def declare_input_types(self, *types: ValueType | None) -> None:
        self._check_input_count(len(types))
        self._body.inferred_input_types = types
        self._body.has_declared_input_types = True

    def __call__(self, *values: Any) -> list[Any]:
        self._check_input_count(len(values))
        if self._xp and self._xp.inlines_subgraphs:
            self._body.is_inlined = True
            return self._body.inline(self._body, self._xp, [*values, *self._captured])
        if self._body.run is None:
            raise errors.NotImplemented("a subgraph can run only as part of a session's plan")
        return self._body.run([*values, *self._captured])

    def apply(self, xp: Namespace, *arrays: Any) -> list[Any]:
        self._check_input_count(len(arrays))
        captured_arrays = [xp.constant(x, x.dtype) for x in self._captured]
        return self._body.apply(self._body, xp, [*arrays, *captured_arrays])

    def _check_input_count(self, count: int) -> None:
        if count != self._body.parameter_count:
            raise errors.InvalidArgument(
                f"its subgraph {self.graph.name!r} has {len(self.graph.inputs)} inputs, but must have {count}"
            )
