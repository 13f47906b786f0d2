"""Maps each node of the optimized model to the nodes of the original model that it computes."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from tenonrt._graph.node import Node
from tenonrt._graph.resolved_node import describe_node
from tenonrt._graph.traversal import graphs_in, values_defined


class SourceNode(NamedTuple):
    """A node of the original model."""

    name: str
    """The node's name, or else that of its first output."""
    op_type: str

    @classmethod
    def from_node(cls, node: ir.Node) -> SourceNode:
        return cls(node.name or next((value.name for value in node.outputs if value.name), ""), node.op_type)


class _Producer(NamedTuple):
    position: int
    source_node: SourceNode
    input_names: list[str | None]


class Provenance:
    """Passes preserve value names, so a node covers the original nodes from its outputs back to the surviving names."""

    def __init__(self, original: ir.Model) -> None:
        self._producers: dict[str | None, _Producer] = {}
        for position, node in enumerate(original.graph.all_nodes()):
            input_names = [value.name for value in node.inputs if value is not None and not _is_leaf(value)]
            producer = _Producer(position, SourceNode.from_node(node), input_names)
            for value in node.outputs:
                self._producers.setdefault(value.name, producer)
        self._source_nodes: dict[str, list[SourceNode]] = {}

    def record_optimized_model(self, optimized: ir.Model) -> None:
        covered_names = {value.name for graph in graphs_in(optimized.graph) for value in values_defined(graph)}
        for node in optimized.graph.all_nodes():
            source_nodes = self._collect_source_nodes(node, covered_names)
            self._source_nodes[describe_node(node)] = source_nodes or [SourceNode.from_node(node)]

    def _collect_source_nodes(self, node: ir.Node, covered_names: set[str | None]) -> list[SourceNode]:
        """Walks the original graph back from the outputs of `node`, and adds the names it passes to `covered_names`."""
        nodes_by_position = {}
        worklist = [value.name for value in node.outputs if value.name]
        while worklist:
            producer = self._producers.get(worklist.pop())
            if producer is not None:
                nodes_by_position[producer.position] = producer.source_node
                new_names = [name for name in producer.input_names if name and name not in covered_names]
                worklist += new_names
                covered_names.update(new_names)
        return [nodes_by_position[position] for position in sorted(nodes_by_position)]

    def get_source_nodes(self, node: Node) -> list[SourceNode]:
        """A node of an expansion has the source nodes of the node that was expanded."""
        return self._source_nodes.get(describe_node(node.model_node)) or [SourceNode.from_node(node.source)]


def _is_leaf(value: ir.Value) -> bool:
    """A node with no inputs, such as a Constant, is not attributed to its consumers."""
    producer = value.producer()
    return producer is None or not producer.inputs
