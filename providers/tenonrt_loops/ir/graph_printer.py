"""Formats an ONNX graph as text, with one line for each node and without the elements of any tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx_ir as ir

_PLAIN_NAME = re.compile(r"[\w./:-]+")
_MAX_LIST_LENGTH = 16


def format_onnx_graph(graph: ir.Graph) -> str:
    return "".join(f"{line}\n" for line in _format_graph(graph))


def _format_graph(graph: ir.Graph) -> list[str]:
    lines = [f"input {_format_typed_value(value)}" for value in graph.inputs]
    lines += [f"initializer {_format_typed_value(value)}" for value in graph.initializers.values()]
    for node in graph:
        lines += _format_node(node)
    return [*lines, f"return {_format_values(graph.outputs)}"]


def _format_node(node: ir.Node) -> list[str]:
    op_type = _format_name(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)
    line = f"{_format_values(node.outputs)} = {op_type}({_format_values(node.inputs)})"
    subgraph_lines = []
    for name, attribute in node.attributes.items():
        if isinstance(attribute.value, ir.Graph):
            subgraph_lines.append(f"  {_format_name(name)}:")
            subgraph_lines += [f"    {inner_line}" for inner_line in _format_graph(attribute.value)]
        else:
            line += f" {_format_name(name)}={_format_attribute(attribute.value)}"
    if node.name:
        line += f"  // {node.name!r}"
    return [line, *subgraph_lines]


def _format_attribute(value: object) -> str:
    if isinstance(value, int | float | str | bytes):
        return repr(value)
    if isinstance(value, list | tuple):
        if len(value) > _MAX_LIST_LENGTH:
            return f"[{len(value)} elements]"
        return f"[{', '.join(map(_format_attribute, value))}]"
    return "tensor" if isinstance(value, ir.TensorProtocol) else type(value).__name__


def _format_typed_value(value: ir.Value) -> str:
    type_name = value.type.dtype.name.lower() if isinstance(value.type, ir.TensorType) else type(value.type).__name__
    text = f"{_format_name(value.name)} : {type_name}"
    if value.shape is None:
        return text
    dims = [str(dim) if isinstance(dim, int) else _format_name(str(dim.value or "")) for dim in value.shape]
    return f"{text}[{', '.join(dims)}]"


def _format_values(values: Iterable[ir.Value | None]) -> str:
    return ", ".join(_format_name(None if value is None else value.name) for value in values)


def _format_name(name: str | None) -> str:
    """`_` stands for an omitted value or an unnamed dim. A name with unusual characters is quoted."""
    if not name:
        return "_"
    return name if _PLAIN_NAME.fullmatch(name) else repr(name)
