"""Exports nodes as an ONNX model, for a provider that delegates them to another runtime."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from tenonrt import errors
from tenonrt._formats.onnx.serializer import to_proto
from tenonrt._graph.expansion import expand_node
from tenonrt._graph.node import Node
from tenonrt._graph.partition import Partition
from tenonrt._graph.scope import is_constant
from tenonrt._graph.traversal import graphs_in, values_defined
from tenonrt._ops.schema import OLDEST_OPSET, find_schema
from tenonrt._shapes.containers import OptionalType, SequenceType, ValueType
from tenonrt._shapes.types import TensorType


def partition_model(part: Partition) -> ir.Model:
    """Returns a model with the inputs and outputs of `part`, in their order. It shares the weights.

    Calls of the model's functions are inlined. Its opsets are the oldest that have all its nodes, and a dynamic
    dimension is named by its expression. `tenonrt.to_proto` and `tenonrt.save_model` serialize it.
    """
    return _export_nodes(part.nodes, part.inputs, part.outputs)


def node_model(node: Node) -> ir.Model:
    """Returns a model of `node` alone, with which `claim` can ask another runtime whether it supports it."""
    inputs = dict.fromkeys(value for value in node.inputs if value is not None and not is_constant(value))
    return _export_nodes([node], list(inputs), [value for value in node.outputs if value.name])


def _export_nodes(nodes: Sequence[Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    inlined = list(_inline_functions(nodes))
    types: dict[ir.Value | None, ValueType | None] = {}
    for node in [*inlined, *nodes]:
        types.update(zip(node.inputs, node.operand_types))
        types.update(zip(node.outputs, node.result_types))
    copier = _GraphCopier(types, _compute_opsets(inlined))
    input_copies = copier.define_values(inputs)
    node_copies = [copy for node in inlined for copy in copier.copy_and_upgrade(node)]
    return copier.build_model(input_copies, node_copies, outputs)


class _GraphCopier:
    """Copies nodes into a new graph. They may come from function bodies, which are shared and have their own opsets."""

    def __init__(self, types: Mapping[ir.Value | None, ValueType | None], opsets: dict[str, int]) -> None:
        self._types = types
        self._opsets = opsets
        self._copies: dict[ir.Value, ir.Value] = {}
        self._constants: list[ir.Value] = []

    def build_model(
        self, inputs: Sequence[ir.Value], nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]
    ) -> ir.Model:
        results = [self._copies[value] for value in outputs]
        graph = ir.Graph(inputs, results, nodes=nodes, opset_imports=self._opsets, name="partition")
        _make_names_unique(graph, self._constants)
        for value in self._constants:
            graph.register_initializer(value)
        opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        return ir.Model(graph, ir_version=max(8, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)))

    def define_values(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        for value in values:
            copy = self._copies[value] = ir.Value(name=value.name, type=value.type, shape=value.shape)
            value_type = self._types.get(value)
            if isinstance(value_type, TensorType):
                copy.shape = ir.Shape([dim if isinstance(dim, int) else str(dim) for dim in value_type.shape])
            copy.type = _to_ir_type(value_type) or copy.type
        return [self._copies[value] for value in values]

    def copy_and_upgrade(self, node: Node) -> list[ir.Node]:
        """Returns a copy of `node`, or equivalent nodes in the model's opsets."""
        if all(_is_valid_in_opsets(inner, self._opsets) for inner in _walk_with_subgraphs([node])):
            return [self._copy_node(node)]
        node_copier = _GraphCopier(self._types, _compute_opsets([node]))
        inputs = list(dict.fromkeys(value for value in node.inputs if value is not None))
        outputs = [value for value in node.outputs if value.name]
        original = node_copier.build_model(node_copier.define_values(inputs), [node_copier._copy_node(node)], outputs)
        graph = _convert_opset(original, self._opsets[""], node).graph
        nodes = list(graph)
        results = list(graph.outputs)
        ir.convenience.replace_all_uses_with(list(graph.inputs), [self._get_copy(value) for value in inputs])
        self._constants += graph.initializers.values()
        self._copies.update(zip(outputs, results))
        graph.initializers.clear()
        graph.outputs.clear()
        graph.remove(nodes)
        for inner in nodes:
            inner.name = None  # The graph that they are added to names them.
        return nodes

    def _copy_node(self, node: Node) -> ir.Node:
        attributes = [
            ir.Attr(name, attribute.type, self._copy_subgraph(node, name) if name in node.bodies else attribute.value)
            for name, (attribute, _) in node.raw_attributes.items()
        ]
        inputs = [None if value is None else self._get_copy(value) for value in node.inputs[: len(node.source.inputs)]]
        outputs = self.define_values(node.outputs)
        return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)

    def _copy_subgraph(self, node: Node, name: str) -> ir.Graph:
        body = node.bodies[name]
        body.is_inlined = True
        graph = body.graph
        inputs = self.define_values(graph.inputs)
        constants = self.define_values(list(graph.initializers.values()))
        for copy, value in zip(constants, graph.initializers.values()):
            copy.const_value = value.const_value
        nodes = [self._copy_node(inner) for inner in _inline_body(node, name)]
        outputs = [self._copies[value] for value in graph.outputs]
        return ir.Graph(inputs, outputs, nodes=nodes, initializers=constants, name=graph.name or name)

    def _get_copy(self, value: ir.Value) -> ir.Value:
        if value not in self._copies:
            self._constants += self.define_values([value])
            self._constants[-1].const_value = value.const_value
        return self._copies[value]


def _convert_opset(model: ir.Model, opset: int, node: Node) -> ir.Model:
    try:
        return ir.from_proto(onnx.version_converter.convert_version(to_proto(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise errors.NotImplemented(f"{node} cannot share a model with nodes of opset {opset}: {error}") from None


def _inline_functions(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.function is None or node.operator:
            yield node
        else:
            yield from _inline_functions(
                node.expansion or [Node(*scoped_node) for scoped_node in expand_node(node) or ()]
            )


def _inline_body(node: Node, name: str) -> Iterator[Node]:
    body = node.bodies[name]
    return _inline_functions(Node(*scoped_node) for scoped_node in body.scope.bind_nodes(body.graph))


def _walk_with_subgraphs(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for name in node.bodies:
            yield from _walk_with_subgraphs(_inline_body(node, name))


def _compute_opsets(nodes: Iterable[Node]) -> dict[str, int]:
    opsets = {"": OLDEST_OPSET}
    for node in _walk_with_subgraphs(nodes):
        version = node.version if node.schema else node.scope.opsets.get(node.domain, 1)
        opsets[node.domain] = max(opsets.get(node.domain, 1), version)
    return opsets


def _is_valid_in_opsets(node: Node, opsets: Mapping[str, int]) -> bool:
    schema = find_schema(node.domain, node.op_type, opsets[node.domain])
    return schema is None or schema.since == node.version


def _to_ir_type(value_type: object) -> ir.TypeProtocol | None:
    if isinstance(value_type, SequenceType | OptionalType):
        element = _to_ir_type(value_type.element)
        return element and (ir.SequenceType if isinstance(value_type, SequenceType) else ir.OptionalType)(element)
    dtype = value_type.dtype if isinstance(value_type, TensorType) else value_type
    return ir.TensorType(ir.DataType.from_numpy(dtype)) if isinstance(dtype, np.dtype) else None


def _make_names_unique(main: ir.Graph, constants: Sequence[ir.Value]) -> None:
    """Names are unique only within inner function and subgraph."""
    values = [*(value for graph in graphs_in(main) for value in values_defined(graph)), *constants]
    used_names = {value.name for value in values}
    candidates = (f"value_{number}" for number in itertools.count())
    fresh_names = (name for name in candidates if name not in used_names)
    seen: set[str | None] = set()
    for value in values:
        if value.name and value.name in seen:
            value.name = next(fresh_names)
        seen.add(value.name)
