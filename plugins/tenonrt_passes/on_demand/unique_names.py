"""Gives every node and value a unique name. The names of the model's inputs and outputs do not change.

An unnamed node joins the scope of its first named neighbour, as in `/encoder/layer.0/Add`, and a subgraph's nodes are
scoped under the node that holds it. An unnamed value is named after its producer.
"""

import onnx_ir as ir

from tenonrt.editing import is_used
from tenonrt.plugin import Rewrite, get_model_graphs, get_root_graphs, subgraphs_of


def assign_unique_names(rewrite: Rewrite) -> bool:
    from onnx_ir.passes.common import NameFixPass

    nodes = [node for graph in get_model_graphs(rewrite.model) for node in graph]
    # An optional output with no name is omitted, and naming it would request it.
    omitted = [value for node in nodes for value in node.outputs if not value.name and not is_used(value)]
    entities: list[ir.Node | ir.Value] = [*nodes, *(value for node in nodes for value in node.outputs)]
    old_names = [entity.name for entity in entities]
    for root in get_root_graphs(rewrite.model):
        _name_nodes(rewrite, root, "/")
    NameFixPass()(rewrite.model)
    for value in omitted:
        value.name = ""
    rewrite.notes += [
        f"renamed {old_name!r} to {entity.name!r}"
        for entity, old_name in zip(entities, old_names)
        if entity.name != old_name
    ]
    return bool(rewrite.notes)


def _name_nodes(rewrite: Rewrite, graph: ir.Graph, scope: str) -> None:
    for node in graph:
        if not node.name:
            neighbours = [other for other in (*node.predecessors(), *node.successors()) if other.graph is graph]
            scopes = (other.name.rpartition("/")[0] + "/" for other in neighbours if other.name and "/" in other.name)
            node.name = rewrite.make_unique_name(next(scopes, scope) + node.op_type)
        for value in node.outputs:
            if not value.name and is_used(value):
                value.name = rewrite.make_unique_name(f"{node.name}_output")
        for subgraph in subgraphs_of(node):
            _name_nodes(rewrite, subgraph, f"{node.name}/{subgraph.name or 'body'}/")
