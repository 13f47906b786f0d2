"""Creates the nodes of internal operators. They are never serialized, so their parameters may be any object."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tenonrt.plugin import InvalidArgument, Node, Rewrite

DOMAIN = "tenonrt.internal"
_PARAMETERS_KEY = "parameters"


def add_internal_node(
    rewrite: Rewrite, before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], parameters: object
) -> ir.Value:
    """Inserts a node ahead of `before`, and returns its output."""
    assert before.graph is not None
    rewrite.model.opset_imports[DOMAIN] = 1
    name = rewrite.make_unique_name(before.name or op_type)
    output = ir.Value(name=rewrite.make_unique_name(f"{name}_output"))
    node = ir.node(op_type, inputs, domain=DOMAIN, outputs=[output], name=name)
    node.meta[_PARAMETERS_KEY] = parameters
    before.graph.insert_before(before, node)
    return output


def get_parameters(node: Node) -> Any:
    if _PARAMETERS_KEY not in node.source.meta:
        raise InvalidArgument("its operator is internal, so a model file cannot use it")
    return node.source.meta[_PARAMETERS_KEY]


def list_typed_nodes(rewrite: Rewrite) -> list[Node]:
    """Returns the nodes of the main graph whose shape rules have accepted their inputs."""
    nodes = map(rewrite.node, rewrite.model.graph)
    return [node for node in nodes if node.typed and None not in node.output_types]
