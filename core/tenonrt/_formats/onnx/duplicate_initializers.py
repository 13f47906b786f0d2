"""Initializers whose names are not unique in their graph. ONNX forbids them, but real files have them."""

from __future__ import annotations

import onnx

from tenonrt.errors import InvalidGraph


def remove_shadowed_initializers(graph: onnx.GraphProto) -> None:
    """Keeps the last initializer of each name. Sparse initializers follow the dense ones, as they do in a file."""
    later_names = set()
    for index in reversed(range(len(graph.sparse_initializer))):
        name = graph.sparse_initializer[index].values.name
        if name in later_names:
            del graph.sparse_initializer[index]
        later_names.add(name)
    for index in reversed(range(len(graph.initializer))):
        name = graph.initializer[index].name
        if name in later_names:
            del graph.initializer[index]
        later_names.add(name)


def check_initializers_not_redefined(graph: onnx.GraphProto) -> None:
    initializer_names = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        for name in initializer_names.intersection(node.output):
            raise InvalidGraph(
                f"{name!r} is both an initializer and an output of a {node.op_type!r} node. Rename one of them."
            ) from None
