"""Queries on a loaded model, and on the log of its passes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

_QUANTIZED_OP_TYPE = re.compile("[Qq]uantize|^Q[A-Z]|Integer|NBits|Bnb4")


def iterate_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yields every node of `model`, including those of its subgraphs and functions."""
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        yield from function.graph.all_nodes()


def is_quantized(model: ir.Model) -> bool:
    """Quantized weights count too, since a runtime may quantize the activations that multiply them."""
    return any(_QUANTIZED_OP_TYPE.search(node.op_type) for node in iterate_nodes(model))


def get_node_name(node: ir.Node) -> str:
    """Returns the name that a profile uses: the node's own, or else its first named output's."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def format_operator_name(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def count_operators(model: ir.Model) -> dict[str, int]:
    """Returns each operator's node count, in descending order."""
    counts = Counter(format_operator_name(node.domain, node.op_type) for node in iterate_nodes(model))
    return dict(counts.most_common())


def group_changes_by_pass(changes: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    descriptions: dict[str, list[str]] = {}
    for pass_name, description in changes:
        descriptions.setdefault(pass_name, []).append(description)
    return descriptions
