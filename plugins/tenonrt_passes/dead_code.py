"""Removes the nodes, initializers and functions that no output needs, and costly optional outputs that are unused.

onnx-ir's pass drops every unused optional output, although some decide whether a node is valid, as Attention's cache
does. It also leaves a removed subgraph among the consumers of outer values.
"""

import onnx_ir as ir

from tenonrt.editing import is_used, release, remove
from tenonrt.plugin import Rewrite, graphs_in

_TRIMMABLE_OPERATORS = {"Dropout", "LayerNormalization", "MaxPool", "SoftmaxCrossEntropyLoss", "Unique"}
"""The operators whose first output does not depend on whether the others are present."""


def remove_dead_code(rewrite: Rewrite) -> bool:
    for graph in reversed(list(graphs_in(rewrite.model.graph))):
        for node in list(graph):
            if node.graph is None:  # It was removed along with its last consumer.
                continue
            if not any(map(is_used, node.outputs)):
                rewrite.notes.append(f"removed {node.op_type} {node.name or node.outputs[0].name!r}")
                remove(rewrite, node)
            else:
                _trim_outputs(rewrite, node)
        unused = [value for value in graph.initializers.values() if not (is_used(value) or value.is_graph_input())]
        rewrite.notes += [f"removed the initializer {value.name!r}" for value in unused]
        release(rewrite, unused)
    if rewrite.model.functions and _remove_unused_functions(rewrite.model):
        rewrite.notes.append("removed the functions that nothing calls")
    return bool(rewrite.notes)


def _remove_unused_functions(model: ir.Model) -> bool:
    from onnx_ir.passes.common import RemoveUnusedFunctionsPass

    return RemoveUnusedFunctionsPass()(model).modified  # type: ignore[no-untyped-call]


def _trim_outputs(rewrite: Rewrite, node: ir.Node) -> None:
    optional_outputs = node.outputs[1:]
    if (
        optional_outputs
        and not node.domain
        and node.op_type in _TRIMMABLE_OPERATORS
        and not any(map(is_used, optional_outputs))
    ):
        rewrite.notes.append(f"kept only the first output of {rewrite.node(node)}")
        rewrite.forget(node)
        node.resize_outputs(1)
