"""Outlines the nodes under a name prefix, such as `/encoder/layer.0/`, into a local function.

Weights become the function's inputs, so scopes with equal nodes share one function. Requires that no path leaves a
scope and re-enters it.
"""

import re
from collections.abc import Callable, Sequence

import onnx_ir as ir

from tenonrt.editing import is_used
from tenonrt.plugin import InvalidArgument, Rewrite, graphs_in, subgraphs_of, values_defined, values_read

_FIRST_IR_WITH_FUNCTIONS = 8


def extract_functions(rewrite: Rewrite, *, scopes: str | Sequence[str], domain: str = "local") -> bool:
    """In each of `scopes`, a `*` matches within one level of a node's name, as in `/encoder/layer.*/`."""
    model = rewrite.model
    functions_by_body: dict[bytes, ir.Function] = {}
    patterns = [scopes] if isinstance(scopes, str) else scopes
    for pattern in patterns:
        for (graph, prefix), nodes in _find_scopes(model, pattern).items():
            _require_convex(graph, prefix, nodes)
            call, body = _outline_nodes(rewrite, graph, prefix, nodes)
            model.opset_imports.setdefault(domain, 1)
            body.opset_imports.update(model.opset_imports)
            function = ir.Function(domain, "", graph=body, attributes=())
            function = functions_by_body.setdefault(ir.serde.serialize_function(function).SerializeToString(), function)
            if not function.name:
                function.name = _make_function_name(model, prefix)
                model.functions[function.identifier()] = function
            call.domain = domain
            call.op_type = function.name
            graph.sort()
            rewrite.notes.append(f"made the {len(nodes)} nodes of {prefix!r} a call of {function.name}")
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    return bool(rewrite.notes)


def _find_scopes(model: ir.Model, pattern: str) -> dict[tuple[ir.Graph, str], list[ir.Node]]:
    expression = re.compile(re.escape(pattern).replace(r"\*", "[^/]*"))
    scopes: dict[tuple[ir.Graph, str], list[ir.Node]] = {}
    covered_graphs: set[ir.Graph] = set()
    for graph in graphs_in(model.graph):
        if graph in covered_graphs:  # It moves along with the node that holds it.
            continue
        for node in graph:
            match = expression.match(node.name or "")
            if match:
                scopes.setdefault((graph, match.group()), []).append(node)
                covered_graphs.update(inner for subgraph in subgraphs_of(node) for inner in graphs_in(subgraph))
    if not scopes:
        raise InvalidArgument(f"no node's name starts with {pattern!r}.")
    return scopes


def _require_convex(graph: ir.Graph, prefix: str, nodes: list[ir.Node]) -> None:
    """Raises if a path leaves `nodes` and re-enters them, since the call would then depend on itself."""
    members = set(nodes)
    # For each outside node that depends on a member, the first outside node on a path to it.
    exit_nodes: dict[ir.Node | None, ir.Node] = {}
    for node in graph:
        producers = [value.producer() for value in values_read(node) if value is not None]
        exit_node = next((exit_nodes[producer] for producer in producers if producer in exit_nodes), None)
        if node in members and exit_node is not None:
            raise InvalidArgument(
                f"{exit_node.op_type} {exit_node.name!r} lies between nodes of {prefix!r}, but not in that scope. "
                "Choose a wider scope, or name that node."
            )
        if node not in members and (exit_node is not None or not members.isdisjoint(producers)):
            exit_nodes[node] = exit_node or node


def _outline_nodes(rewrite: Rewrite, graph: ir.Graph, prefix: str, nodes: list[ir.Node]) -> tuple[ir.Node, ir.Graph]:
    """Moves `nodes` to a new graph and replaces them with a call node. Returns the call and that graph."""
    members = set(nodes)
    for node in nodes:
        for subgraph in subgraphs_of(node):
            members.update(subgraph.all_nodes())
    used = [value for node in nodes for value in values_read(node) if value is not None]
    formals = {value: ir.Value() for value in used if value.producer() not in members}
    produced = [value for node in nodes for value in node.outputs]
    call_outputs = {
        value: ir.Value(name=value.name, type=value.type, shape=value.shape)
        for value in produced
        if value.is_graph_output() or not members.issuperset(value.consumers())
    }
    name = rewrite.make_unique_name(prefix.rstrip("/"))
    call = ir.node("", list(formals), outputs=list(call_outputs.values()), name=name)
    graph.insert_before(nodes[0], call)

    _replace_uses(formals, lambda consumer: consumer in members)
    _replace_uses(call_outputs, lambda consumer: consumer not in members)
    for index, value in enumerate(graph.outputs):
        graph.outputs[index] = call_outputs.get(value, value)
    graph.remove(nodes)
    body = ir.Graph(list(formals.values()), list(call_outputs), nodes=nodes)
    _anonymize_graph(body)
    return call, body


def _replace_uses(replacements: dict[ir.Value, ir.Value], is_selected: Callable[[ir.Node], bool]) -> None:
    for old, new in replacements.items():
        for consumer, index in old.uses():
            if is_selected(consumer):
                consumer.replace_input_with(index, new)


def _anonymize_graph(body: ir.Graph) -> None:
    """Removes the names, metadata and shapes that would make equal scopes serialize differently."""
    for graph_index, graph in enumerate(graphs_in(body)):
        graph.name = f"graph_{graph_index}"
        for index, node in enumerate(graph):
            node.name = f"{node.op_type}_{graph_index}_{index}"
            node.doc_string = None
            node.metadata_props.clear()
        for index, value in enumerate(values_defined(graph)):
            value.name = f"value_{graph_index}_{index}" if value.name or is_used(value) else ""
            value.metadata_props.clear()
            if not value.is_initializer():
                value.shape = None
                if graph is body:
                    value.type = None


def _make_function_name(model: ir.Model, prefix: str) -> str:
    name = re.sub(r"\W+", "_", prefix).strip("_") or "scope"
    existing_names = {function.name for function in model.functions.values()}
    while name in existing_names:
        name += "_"
    return name
