"""Splits a graph at data-dependent shapes. The next stage is planned once they are known, with new symbols."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tenonrt._graph.node import Node
from tenonrt._graph.scope import ScopedNode
from tenonrt._graph.shape_inference import TypedGraph
from tenonrt._graph.traversal import compute_backward_slice
from tenonrt._planning.partitioner import AssignedNode
from tenonrt._planning.specialization import InputTypes
from tenonrt._shapes.containers import ValueType
from tenonrt._shapes.types import TensorType


class Stage(NamedTuple):
    nodes: list[AssignedNode]
    outputs: list[ir.Value]
    """The next stage's inputs, or the graph's outputs if there is no next stage."""
    deferred_nodes: list[Node]
    """The nodes after the graph break."""


class GraphSlice(NamedTuple):
    """The arguments of a `Planner`."""

    nodes: list[ScopedNode]
    input_types: InputTypes
    outputs: Sequence[ir.Value]


def extract_first_stage(
    assigned: Sequence[AssignedNode], graph: TypedGraph, inputs: Collection[ir.Value], outputs: Sequence[ir.Value]
) -> Stage:
    nodes = [node for node, _ in assigned]
    stage_outputs = list(outputs)
    deferred_nodes: list[Node] = []
    if graph.data_dependent and any(provider is None for _, provider in assigned):
        computed = [value for node, provider in assigned if provider for value in node.outputs]
        # The next stage repeats the shape arithmetic that it needs, so that it stays symbolic there.
        available = {value for value in computed if not _has_symbolic_value(graph, value)}
        deferred_nodes = compute_backward_slice(nodes, outputs, available)
        if deferred_nodes:
            stage_outputs = _list_stage_inputs(deferred_nodes, outputs, available.union(inputs))
    required_nodes = set(compute_backward_slice(nodes, stage_outputs))
    return Stage([entry for entry in assigned if entry.node in required_nodes], stage_outputs, deferred_nodes)


def bisect_graph(
    graph: TypedGraph, input_types: InputTypes, outputs: Sequence[ir.Value]
) -> tuple[GraphSlice, GraphSlice] | None:
    """Returns two stages that serve any input, or None if only one node is more than shape arithmetic.

    A static value in `graph` may hold only under its guards, so the second stage computes those that it needs again.
    """
    nodes = compute_backward_slice(list(_inline_functions(graph.nodes)), outputs)
    computing_nodes = [node for node in nodes if not any(_has_static_value(graph, value) for value in node.outputs)]
    if len(computing_nodes) < 2:
        return None
    available = {value for node in computing_nodes[: len(computing_nodes) // 2] for value in node.outputs}
    second_nodes = compute_backward_slice(nodes, outputs, available)
    second_inputs = _list_stage_inputs(second_nodes, outputs, available.union(input_types))
    second_types = {value: input_types.get(value) or _get_expected_type(graph, value) for value in second_inputs}
    first_nodes = compute_backward_slice(nodes, second_inputs)
    return (
        GraphSlice(list_scoped_nodes(first_nodes), input_types, second_inputs),
        GraphSlice(list_scoped_nodes(second_nodes), second_types, outputs),
    )


def list_scoped_nodes(nodes: Iterable[Node]) -> list[ScopedNode]:
    return [ScopedNode(node.source, node.scope) for node in nodes]


def _inline_functions(nodes: Iterable[Node]) -> Iterator[Node]:
    """Other expansions depend on input types, so they hold for only one plan."""
    for node in nodes:
        if node.function and node.expansion is not None and not node.expander:
            yield from _inline_functions(node.expansion)
        else:
            yield node


def _list_stage_inputs(nodes: Sequence[Node], outputs: Sequence[ir.Value], available: set[ir.Value]) -> list[ir.Value]:
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *outputs])
    transferable = available.difference(value for node in nodes for value in node.outputs)
    return [value for value in used if value is not None and value in transferable]


def _get_expected_type(graph: TypedGraph, value: ir.Value) -> ValueType | None:
    value_type = graph.get_type(value)
    return TensorType(value_type.dtype, value_type.shape) if isinstance(value_type, TensorType) else value_type


def _has_static_value(graph: TypedGraph, value: ir.Value) -> bool:
    tensor_type = graph.types.get(value)
    return tensor_type is not None and tensor_type.static_value is not None


def _has_symbolic_value(graph: TypedGraph, value: ir.Value) -> bool:
    tensor_type = graph.types.get(value)
    return tensor_type is not None and tensor_type.static_value is not None and tensor_type.constant is None
