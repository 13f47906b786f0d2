"""Checks a model against the limits on node count and nesting. Each function is measured once, without inlining it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx

from tenonrt import errors
from tenonrt._shapes.limits import MAX_LOOP_NESTING, MAX_NESTING, MAX_NODES

type _FunctionId = tuple[str, str, str]
_LOOP_OP_TYPES = ("Loop", "Scan", "SequenceMap")


class _GraphSize(NamedTuple):
    """Upper bounds on the size of a graph after its function calls are inlined."""

    node_count: int = 0
    graph_reference_count: int = 0
    """The references to a graph attribute of the caller, each of which becomes a copy of that graph."""
    depth: int = 0
    loop_depth: int = 0


_EMPTY = _GraphSize()


def check_model_size(model: onnx.ModelProto) -> None:
    _SizeChecker(model).measure_nodes(model.graph.node, 0)


class _SizeChecker:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._function_sizes: dict[_FunctionId, _GraphSize] = {}
        self._call_stack: list[_FunctionId] = []

    def measure_nodes(self, nodes: Sequence[onnx.NodeProto], depth: int) -> _GraphSize:
        _check_limits(_GraphSize(len(nodes), depth=depth))
        nested_sizes = [self._measure_nested(node, depth + 1) for node in nodes if node.attribute or self._functions]
        size = _combine_siblings(nested_sizes)
        size = size._replace(node_count=size.node_count + len(nodes))
        _check_limits(size)
        return size

    def _measure_nested(self, node: onnx.NodeProto, depth: int) -> _GraphSize:
        """Measures the subgraphs of `node` and the function that it calls, without `node` itself."""
        subgraphs = self._measure_attributes(node.attribute, depth)
        function_id = (node.domain, node.op_type, node.overload)
        if function_id not in self._functions or onnx.defs.has(node.op_type, node.domain):
            is_loop = node.op_type in _LOOP_OP_TYPES
            return subgraphs._replace(loop_depth=subgraphs.loop_depth + 1) if is_loop else subgraphs
        body = self._measure_function(function_id, depth)
        return _GraphSize(
            node_count=body.node_count + body.graph_reference_count * subgraphs.node_count,
            graph_reference_count=body.graph_reference_count * subgraphs.graph_reference_count,
            depth=body.depth + 1 + subgraphs.depth,
            loop_depth=body.loop_depth + subgraphs.loop_depth,
        )

    def _measure_attributes(self, attributes: Iterable[onnx.AttributeProto], depth: int) -> _GraphSize:
        sizes = []
        for attribute in attributes:
            if attribute.ref_attr_name:
                if attribute.type == attribute.GRAPH:
                    sizes.append(_GraphSize(graph_reference_count=1))
            elif attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                graphs = (attribute.g, *attribute.graphs)
                size = _combine_siblings([self.measure_nodes(graph.node, depth) for graph in graphs])
                sizes.append(size._replace(depth=size.depth + 1))
        return _combine_siblings(sizes)

    def _measure_function(self, function_id: _FunctionId, depth: int) -> _GraphSize:
        if function_id in self._call_stack:
            chain = " -> ".join(errors.quote_op_type(name) for _, name, _ in (*self._call_stack, function_id))
            raise errors.InvalidGraph(f"A function may not call itself, but does: {chain}.")
        if function_id not in self._function_sizes:
            function = self._functions[function_id]
            self._call_stack.append(function_id)
            body = self.measure_nodes(function.node, depth)
            defaults = self._measure_attributes(function.attribute_proto, depth)
            self._call_stack.pop()
            if defaults.graph_reference_count:
                raise errors.InvalidGraph(f"A default of the function {function.name!r} refers to an attribute.")
            self._function_sizes[function_id] = _GraphSize(
                node_count=body.node_count + body.graph_reference_count * defaults.node_count,
                graph_reference_count=body.graph_reference_count,
                depth=body.depth + defaults.depth,
                loop_depth=body.loop_depth + defaults.loop_depth,
            )
        return self._function_sizes[function_id]


def _combine_siblings(sizes: Sequence[_GraphSize]) -> _GraphSize:
    if not sizes:
        return _EMPTY
    node_counts, graph_reference_counts, depths, loop_depths = zip(*sizes)
    return _GraphSize(sum(node_counts), sum(graph_reference_counts), max(depths), max(loop_depths))


def _check_limits(size: _GraphSize) -> None:
    if size.node_count > MAX_NODES:
        violation = f"has over {MAX_NODES:,} nodes once its functions are expanded"
    elif size.depth > MAX_NESTING:
        violation = f"nests subgraphs and functions over {MAX_NESTING} deep"
    elif size.loop_depth > MAX_LOOP_NESTING:
        violation = f"nests loops over {MAX_LOOP_NESTING} deep"
    else:
        return
    raise errors.NotImplemented(f"The model {violation}, which is the limit. Split it into parts.")
