"""Replaces an If with the nodes of the branch that it always takes. Requires a constant condition."""

import onnx_ir as ir

from tenonrt.editing import bypass, release
from tenonrt.matching import constant_of
from tenonrt.plugin import Node, Rewrite


def remove_constant_branch(rewrite: Rewrite, node: Node) -> bool:
    condition = constant_of(node.inputs[0])
    graph = node.source.graph
    if condition is None or condition.size != 1 or graph is None:
        return False
    branch: ir.Graph = node.source.attributes["then_branch" if condition.item() else "else_branch"].as_graph()
    outputs = list(branch.outputs)
    nodes = list(branch)
    initializers = list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value in initializers:
        graph.register_initializer(value)
    for inner in nodes:
        inner.name = rewrite.make_unique_name(
            inner.name or inner.op_type
        )  # Node names were unique only within the branch.
    graph.insert_before(node.source, nodes)
    bypass(rewrite, node.source, *outputs)
    release(rewrite, outputs)
    return True
