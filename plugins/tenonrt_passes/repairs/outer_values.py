"""Adds an Identity for each outer value that a subgraph returns directly. Requires that it is defined earlier."""

from collections import ChainMap

import onnx_ir as ir

from tenonrt.editing import add_output_node
from tenonrt.plugin import Rewrite, get_root_graphs, subgraphs_of, values_defined


def copy_outer_values(rewrite: Rewrite) -> bool:
    for graph in get_root_graphs(rewrite.model):
        _repair_graph(rewrite, graph, ChainMap())
    return bool(rewrite.notes)


def _repair_graph(rewrite: Rewrite, graph: ir.Graph, outer_scope: ChainMap[str | None, ir.Value]) -> None:
    """Looks values up by name, since onnx-ir loads such an output as a separate value that has no producer."""
    scope = outer_scope.new_child({value.name: value for value in [*graph.inputs, *graph.initializers.values()]})
    for node in graph:
        for subgraph in subgraphs_of(node):
            _repair_graph(rewrite, subgraph, scope)
        scope.update((value.name, value) for value in node.outputs)
    local_values = set(values_defined(graph))
    for index, value in enumerate(graph.outputs):
        if value not in local_values and value.name in outer_scope:
            rewrite.notes.append(f"gave {graph.name!r} its own Identity of {value.name!r}")
            add_output_node(rewrite, graph, index, "Identity", outer_scope[value.name])
