"""A model under optimization, with types that are updated incrementally as passes edit it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt._graph.node import Node
from tenonrt._graph.scope import Scope
from tenonrt._graph.shape_inference import (
    InferenceCache,
    TypedGraph,
    get_constant_type,
    get_declared_type,
    get_named_type,
    infer_graph,
    make_axis_symbol,
)
from tenonrt._graph.subgraph_signatures import ORIGINAL_NAME
from tenonrt._graph.traversal import graphs_in, subgraphs_of, values_defined, values_read
from tenonrt._ops.operator import OperatorSet
from tenonrt._shapes.containers import SequenceType, ValueType
from tenonrt._shapes.guards import is_unknown, use_shape_env
from tenonrt._shapes.types import TensorType


class Rewrite:
    """The model that a pass edits, and its types. They rely on no guard, so they hold for every valid feed.

    With `trust_names`, input dims of the same name are one symbol, so the types hold only if those dims are equal.
    """

    def __init__(self, model: ir.Model, operators: OperatorSet, *, trust_names: bool = False) -> None:
        self.model = model
        self.operators = operators
        self.notes: list[str] = []
        """Log messages about the changes that the current pass has made."""
        self.findings: dict[str, Any] = {}
        """The results of analysis passes, by pass name."""
        self.current_pass = ""
        self.removed_nodes: dict[ir.Node, str] | None = None
        """If it is set to a dict, it records each removed node with the name of the pass that removed it."""
        self._trust_names = trust_names
        self._name_counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._node_cache: dict[ir.Node, tuple[list[ir.Value | None], list[TensorType | None], Node]] = {}
        """Each typed node, after the inputs and the input types that it was inferred from."""
        self._types: dict[ir.Value, TensorType | None] = {}
        self._sequence_types: dict[ir.Value, SequenceType] = {}
        """Without them, a loop that carries a sequence would leave its body and its other results untyped."""
        self._inference_cache = InferenceCache()

    @cached_property
    def typed_graph(self) -> TypedGraph:
        """The whole main graph as the last pass left it. It is inferred from scratch, so `node` is cheaper."""
        graph = self.model.graph
        input_types = {value: self._get_input_type(value) for value in graph.inputs}
        scoped_nodes = Scope.from_model(self.model, self.operators).bind_nodes(graph)
        with use_shape_env(None):  # A provider may optimize its partition during planning.
            typed_graph = infer_graph(scoped_nodes, input_types, inference_cache=self._inference_cache)
        self._types.update(typed_graph.types)
        self._record_sequence_types(typed_graph.containers.items())
        for node in typed_graph.nodes:
            inputs = values_read(node.source)
            self._node_cache[node.source] = inputs, list(map(self.type_of, inputs)), node
        return typed_graph

    def walk(self, graph: ir.Graph | None = None) -> Iterator[Node]:
        """Yields each node in order, after the nodes of its subgraphs. Nodes added during the walk are skipped."""
        for source in list(self.model.graph if graph is None else graph):
            for subgraph in subgraphs_of(source):
                self._set_subgraph_input_types(self.node(source), subgraph)
                yield from self.walk(subgraph)
            if source.graph is not None:
                yield self.node(source)

    def node(self, source: ir.Node) -> Node:
        """Returns the typed node for `source`. Its types are inferred again only if its input types have changed."""
        inputs = values_read(source)
        types = list(map(self.type_of, inputs))
        old_inputs, old_types, node = self._node_cache.get(source, ((), (), None))
        inputs_changed = old_inputs != inputs
        if node and not inputs_changed and old_types == types:
            return node
        types_changed = len(old_types) != len(types) or not all(map(_is_same_type, old_types, types))
        if node is None or types_changed or (inputs_changed and (node.expansion or node.bodies)):
            node = self._infer_node(source, inputs, types)
        elif inputs_changed:
            node.inputs = tuple(inputs)
        self._node_cache[source] = inputs, types, node
        return node

    def type_of(self, value: ir.Value | None) -> TensorType | None:
        """Returns None for a container, and for a tensor whose rank is known only at run time."""
        if value is None:
            return None
        if value not in self._types:
            producer = value.producer()
            if producer is not None:
                self._infer_with_ancestors(producer)
            else:
                value_type = self._get_input_type(value) if value.is_graph_input() else get_constant_type(value)
                self._types[value] = value_type if isinstance(value_type, TensorType) else None
        return self._types[value]

    def forget(self, target: ir.Node | ir.Value) -> None:
        """Invalidates the types of `target`. Call it after removing a node or a value, or editing a node."""
        if isinstance(target, ir.Value):
            self._types.pop(target, None)
            return
        self._node_cache.pop(target, None)
        if self.removed_nodes is not None and target.graph is None:
            self.removed_nodes[target] = self.current_pass
        for value in target.outputs:
            self._types.pop(value, None)

    def invalidate_types(self, *, keep_nodes: bool = False) -> None:
        """Invalidates `typed_graph` and, unless `keep_nodes` is true, every incremental result too."""
        vars(self).pop("typed_graph", None)
        if not keep_nodes:
            vars(self).pop("_used_names", None)
            self._node_cache = {}
            self._types = {}
            self._sequence_types = {}

    def make_unique_name(self, prefix: str) -> str:
        """Returns a name that no node or value of the model has."""
        while True:
            name = f"{prefix}_{next(self._name_counters[prefix])}"
            if name not in self._used_names:
                self._used_names.add(name)
                return name

    def rename_shadowing_values(self) -> None:
        """Gives every value in a subgraph a unique name, so that a pass can hoist it into an outer graph.

        Symbolic dims are named after values, so they need unique names too.
        """
        seen_names: set[str | None] = set()
        for graph in self._walk_graphs():
            for value in values_defined(graph):
                if value.name and value.name in seen_names and graph is not self.model.graph:
                    value.meta.setdefault(ORIGINAL_NAME, value.name)
                    value.name = self.make_unique_name(value.name)
                seen_names.add(value.name)

    @cached_property
    def _used_names(self) -> set[str | None]:
        names: set[str | None] = set()
        for graph in self._walk_graphs():
            names.update(node.name for node in graph)
            names.update(value.name for value in values_defined(graph))
        return names

    def _walk_graphs(self) -> Iterator[ir.Graph]:
        """Skips the top-level graph of each function, whose values get new names in each call."""
        yield from graphs_in(self.model.graph)
        for function in self.model.functions.values():
            yield from itertools.islice(graphs_in(function.graph), 1, None)

    def _get_input_type(self, value: ir.Value) -> ValueType | None:
        if value.graph is not self.model.graph:
            return None
        return get_named_type(value) if self._trust_names else get_declared_type(value)

    def _set_subgraph_input_types(self, node: Node, subgraph: ir.Graph) -> None:
        """The last types that a standard control-flow rule infers its body with hold in every iteration.

        Of the types that any other rule declares, only the dtypes and the ranks do.
        """
        if node.inference_error is not None:
            return
        for body in node.bodies.values():
            if body.graph is not subgraph or not (node.schema or body.has_declared_input_types):
                continue
            self._record_sequence_types(zip(subgraph.inputs, body.inferred_input_types))
            for value, input_type in zip(subgraph.inputs, body.inferred_input_types):
                if isinstance(input_type, TensorType):
                    shape = [
                        dim if node.schema and not is_unknown(dim) else make_axis_symbol(value, axis)
                        for axis, dim in enumerate(input_type.shape)
                    ]
                    self._types[value] = TensorType(input_type.dtype, shape)

    def _infer_with_ancestors(self, source: ir.Node) -> None:
        """Infers the untyped ancestors of `source` first, with an explicit stack, since a graph may be very deep."""
        stack = [source]
        while stack:
            untyped = [value for value in values_read(stack[-1]) if value is not None and value not in self._types]
            producer = next(filter(None, map(ir.Value.producer, untyped)), None)
            if producer is not None:
                stack.append(producer)
            else:
                self.forget(stack[-1])
                self.node(stack.pop())

    def _infer_node(
        self, source: ir.Node, inputs: Sequence[ir.Value | None], types: Sequence[TensorType | None]
    ) -> Node:
        input_types = {
            value: tensor or self._sequence_types.get(value)
            for value, tensor in zip(inputs, types)
            if value is not None
        }
        scoped_nodes = Scope.from_model(self.model, self.operators).bind_nodes([source])
        with use_shape_env(None):
            (node,) = infer_graph(scoped_nodes, input_types, lenient=True, inference_cache=self._inference_cache).nodes
        self._types.update(zip(node.outputs, node.output_types))
        self._record_sequence_types(zip(node.outputs, node.result_types))
        return node

    def _record_sequence_types(self, value_types: Iterable[tuple[ir.Value, ValueType | None]]) -> None:
        for value, value_type in value_types:
            if isinstance(value_type, SequenceType):
                self._sequence_types[value] = value_type


def _is_same_type(a: TensorType | None, b: TensorType | None) -> bool:
    if a is b:
        return True
    if not isinstance(a, TensorType) or not isinstance(b, TensorType) or a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.static_value is b.static_value:
        return True
    if a.static_value is None or b.static_value is None:
        return False
    return np.ravel(a.static_value).tolist() == np.ravel(b.static_value).tolist()
