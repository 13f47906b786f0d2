"""Checks that hold for every feed: each value is defined before its use, and each node matches its signature."""

from __future__ import annotations

import logging
from collections.abc import Sequence, Set

import onnx_ir as ir

from tenonrt._graph.expansion import walk_nested_nodes
from tenonrt._graph.resolved_node import describe_node
from tenonrt._graph.rewriter import Rewrite
from tenonrt._graph.shape_inference import TypedGraph
from tenonrt._graph.traversal import subgraphs_of
from tenonrt.errors import InvalidArgument, InvalidGraph, UndefinedValue


def sort_topologically(graph: ir.Graph) -> None:
    """Sorts the nodes if they are out of order. Raises `InvalidGraph` for a cycle or an undefined value."""
    if not find_use_before_definition(graph):
        return
    try:
        graph.sort()
    except ValueError:
        raise InvalidGraph(f"The graph has a cycle: {find_use_before_definition(graph)}.") from None
    if message := find_use_before_definition(graph):
        raise UndefinedValue(f"{message}.")


def find_use_before_definition(graph: ir.Graph, outer_scopes: Sequence[Set[ir.Value]] = ()) -> str | None:
    """Describes the first use of a value that is not yet defined, in `graph` or a subgraph. Returns None if none is."""
    defined = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        for value in node.inputs:
            if value is not None and value not in defined and not any(value in scope for scope in outer_scopes):
                return f"{describe_node(node)} reads {value.name!r}, which nothing before it defines"
        for subgraph in subgraphs_of(node):
            if message := find_use_before_definition(subgraph, [defined, *outer_scopes]):
                return f"In the subgraph {subgraph.name!r} of {describe_node(node)}: {message}"
        defined.update(node.outputs)
    for value in graph.outputs:
        if value not in defined:
            hint = ". A subgraph must pass an outer value through an Identity to return it" if outer_scopes else ""
            return f"Nothing defines the output {value.name!r}{hint}"
    return None


def validate_types(rewrite: Rewrite, log: logging.Logger | None = None) -> TypedGraph:
    """Returns the model's types. Raises `InvalidGraph` if a node is invalid for every feed.

    `log` gets one warning if any node has an ignored attribute.
    """
    ignored_attributes: set[str] = set()
    try:
        for node in walk_nested_nodes(rewrite.typed_graph.nodes):
            for name in node.ignored_attributes:
                ignored_attributes.add(f"{name!r} of {node.op_type}")
    except InvalidArgument as error:
        raise InvalidGraph(str(error)) from None
    if log and ignored_attributes:
        log.warning("Unknown attributes are ignored: %s.", ", ".join(sorted(ignored_attributes)))
    return rewrite.typed_graph
