"""Graph traversals. Those over expansions need typed nodes, and are in `expansion`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Reversible, Sequence, Set
from operator import attrgetter
from typing import Protocol

import onnx_ir as ir

_GRAPH_ATTRIBUTE_TYPES = frozenset([ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS])


class DataflowNode(Protocol):
    """An `ir.Node` or a typed `Node`."""

    @property
    def inputs(self) -> Sequence[ir.Value | None]: ...

    @property
    def outputs(self) -> Sequence[ir.Value]: ...


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    """Returns the graphs in the attributes of `node`."""
    subgraphs: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.type in _GRAPH_ATTRIBUTE_TYPES and not attribute.is_ref():
            subgraphs += [attribute.value] if attribute.type is ir.AttributeType.GRAPH else attribute.value
    return subgraphs


def graphs_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yields `graph` and all its nested subgraphs, in preorder."""
    yield graph
    for node in graph:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph)


def get_root_graphs(model: ir.Model) -> list[ir.Graph]:
    """Returns the main graph and the bodies of the model's functions."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def get_model_graphs(model: ir.Model) -> list[ir.Graph]:
    """Returns the main graph, the function bodies, and the subgraphs of both."""
    return [graph for root in get_root_graphs(model) for graph in graphs_in(root)]


def values_defined(graph: ir.Graph) -> list[ir.Value]:
    """Returns the inputs, initializers and node outputs of `graph`, without those of its subgraphs."""
    outputs = [value for node in graph for value in node.outputs]
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs]))


def values_read(node: ir.Node) -> list[ir.Value | None]:
    """Returns the inputs of `node`, followed by the values that its subgraphs capture."""
    subgraphs = subgraphs_of(node)
    if not subgraphs:
        return list(node.inputs)
    captured = dict.fromkeys(value for subgraph in subgraphs for value in find_captured_values(subgraph))
    return [*node.inputs, *captured]


def find_captured_values(
    subgraph: ir.Graph, get_inputs: Callable[[ir.Node], Iterable[ir.Value | None]] = values_read
) -> list[ir.Value]:
    """Returns the values that `subgraph` uses but does not define, in order of first use."""
    used = dict.fromkeys(value for node in subgraph for value in get_inputs(node))
    defined = set(values_defined(subgraph))
    return [value for value in used if value is not None and value not in defined]


def find_external_inputs(nodes: Sequence[DataflowNode]) -> list[ir.Value]:
    """Returns the values that `nodes` use and none of them produces, in order of first use."""
    used = dict.fromkeys(value for node in nodes for value in node.inputs)
    produced = {value for node in nodes for value in node.outputs}
    return [value for value in used if value is not None and value not in produced]


def compute_backward_slice[NodeT: DataflowNode](
    nodes: Reversible[NodeT],
    targets: Iterable[ir.Value | None],
    available: Set[ir.Value] = frozenset(),
    get_inputs: Callable[[NodeT], Iterable[ir.Value | None]] = attrgetter("inputs"),
) -> list[NodeT]:
    """Returns the nodes that compute `targets` from the `available` values. Both lists are in topological order."""
    required = set(targets)
    selected = []
    for node in reversed(nodes):
        if any(value in required and value not in available for value in node.outputs):
            required.update(get_inputs(node))
            selected.append(node)
    return selected[::-1]


def nodes_needed(graph: ir.Graph, values: Iterable[ir.Value | None]) -> list[ir.Node]:
    """Returns the backward slice of `values` in `graph`, following captured values too."""
    return compute_backward_slice(graph, values, get_inputs=values_read)
