"""Merges the nodes of a graph that have the same operator, attributes and inputs.

Requires nodes that are known to be pure, and that omit the same outputs. onnx-ir's pass checks neither, and does
not enter subgraphs.
"""

from collections.abc import Hashable

import onnx_ir as ir

from tenonrt.editing import bypass
from tenonrt.plugin import Rewrite, graphs_in

_LITERAL_ATTRIBUTE_TYPES = {"FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS"}


def merge_common_subexpressions(rewrite: Rewrite) -> bool:
    for graph in graphs_in(rewrite.model.graph):
        first_by_key: dict[Hashable, ir.Node] = {}
        variants_by_first: dict[ir.Node, dict[Hashable, ir.Node]] = {}
        for node in list(graph):
            output_mask = tuple(bool(value.name) for value in node.outputs)
            first = first_by_key.setdefault((node.op_identifier(), tuple(node.inputs), output_mask), node)
            if first is node:
                continue
            typed_node = rewrite.node(node)
            if not typed_node.pure:
                continue
            if first not in variants_by_first:  # Attributes can be large, so they are compared last.
                variants_by_first[first] = {_make_attributes_key(first): first}
            original = variants_by_first[first].setdefault(_make_attributes_key(node), node)
            if original is not node and original.graph is graph and bypass(rewrite, node, *original.outputs):
                rewrite.notes.append(f"merged {typed_node} into an equal node")
    return bool(rewrite.notes)


def _make_attributes_key(node: ir.Node) -> Hashable:
    return frozenset((name, _make_attribute_key(attribute)) for name, attribute in node.attributes.items())


def _make_attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        array = attribute.as_tensor().numpy()
        return array.dtype, array.shape, array.tobytes()
    # As numbers, 0.0 and -0.0 would be equal.
    return repr(attribute.value) if attribute.type.name in _LITERAL_ATTRIBUTE_TYPES else id(attribute)
