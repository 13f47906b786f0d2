"""Turns Constant nodes into initializers before deserialization. Exporters write thousands, and nodes load slower."""

from __future__ import annotations

import onnx


def lift_constants(graph: onnx.GraphProto) -> None:
    """An unusual Constant, or one whose output name is in use, stays a node and is validated as one."""
    used_names = {value.name for values in (graph.input, graph.output, graph.initializer) for value in values}
    lifted_indices = []
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant" and _is_tensor_constant(node) and node.output[0] not in used_names:
            tensor = graph.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = node.output[0]
            used_names.add(tensor.name)
            lifted_indices.append(index)
    for index in reversed(lifted_indices):
        del graph.node[index]


def _is_tensor_constant(node: onnx.NodeProto) -> bool:
    if node.domain or node.input or len(node.output) != 1 or len(node.attribute) != 1:
        return False
    output_name = node.output[0]
    if type(output_name) is not str or not output_name:
        return False
    attribute = node.attribute[0]
    return attribute.name == "value" and attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name
