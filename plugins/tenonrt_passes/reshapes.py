"""Merges two consecutive reshapes (Reshape, Flatten, Squeeze, Unsqueeze) into one Reshape.

Requires that the first has no other use, and that the output shape can be stated without the intermediate one: at most
one of its dims is dynamic, and none is 0.
"""

import numpy as np

from tenonrt.editing import add_constant, bypass, replace_node
from tenonrt.matching import RESHAPES, producer
from tenonrt.plugin import Node, Rewrite


def merge_reshapes(rewrite: Rewrite, node: Node) -> bool:
    inner = producer(rewrite, node, 0, *RESHAPES, private=True)
    if inner is None:
        return False
    x = inner.input_types[0]
    output = node.output_types[0]
    if x is None or output is None:
        return False
    if x.shape == output.shape:
        return bypass(rewrite, node.source, inner.inputs[0])
    target_shape = [dim if isinstance(dim, int) else -1 for dim in output.shape]
    if 0 in target_shape or target_shape.count(-1) > 1 or x.size != output.size:
        return False
    shape = add_constant(rewrite, node.source.graph, np.array(target_shape, np.int64), f"{node.outputs[0].name}_shape")
    return replace_node(rewrite, node.source, "Reshape", [inner.inputs[0], shape])
