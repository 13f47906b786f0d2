"""Moves transposes and reshapes to the integer side of a conversion, so that they do not split a QDQ group.

Requires 8-bit integers, an intermediate value with no other use, and per-tensor quantization for a reshape.
"""

from tenonrt.editing import add_node, replace_node
from tenonrt.matching import RESHAPES, permutation, producer
from tenonrt.plugin import Node, Rewrite
from tenonrt_passes.qdq.parameters import get_quantization_params

VIEW_OPERATORS = ("Transpose", *RESHAPES)


def propagate_view(rewrite: Rewrite, node: Node) -> bool:
    if node.op_type == "QuantizeLinear":
        view = producer(rewrite, node, 0, *VIEW_OPERATORS, private=True)
        return view is not None and _swap_nodes(rewrite, view, node)
    dequantize = producer(rewrite, node, 0, "DequantizeLinear", private=True)
    return dequantize is not None and _swap_nodes(rewrite, dequantize, node)


def _swap_nodes(rewrite: Rewrite, first: Node, second: Node) -> bool:
    view, conversion = (first, second) if first.op_type in VIEW_OPERATORS else (second, first)
    params = get_quantization_params(conversion)
    if params is None or view.output_types[0] is None:
        return False
    attributes = {view: view.attributes, conversion: dict(conversion.attributes)}
    if params.axis is not None:
        order = permutation(view) if view.op_type == "Transpose" else None
        if order is None:
            return False
        attributes[conversion]["axis"] = order[params.axis] if view is first else order.index(params.axis)
    inner = add_node(
        rewrite, second.source, second.op_type, [first.inputs[0], *second.inputs[1:]], **attributes[second]
    )
    return replace_node(rewrite, second.source, first.op_type, [inner, *first.inputs[1:]], **attributes[first])
