"""Gives a Reshape a constant shape, if the dims that the graph computes for it follow from its input's shape.

Exporters preserve a dynamic dim with Shape, Gather, Unsqueeze and Concat. Reshape can express the same with a 0, or
with a -1 if that is the only dynamic dim and no other is 0.
"""

import math

import numpy as np

from tenonrt.editing import add_constant, replace_node
from tenonrt.plugin import Dim, Node, Rewrite, TensorType, elements


def fold_shape(rewrite: Rewrite, node: Node) -> bool:
    if len(node.inputs) < 2 or node.output_types[0] is None:
        return False
    x, shape = node.input_types
    if x is None or shape is None or shape.static_value is None or shape.constant is not None:
        return False
    dims = elements(shape)
    allowzero = node.attributes.get("allowzero") == 1
    target_shape = _express_with_zeros(x, dims, allowzero) or _express_with_inferred_dim(x, dims)
    if target_shape is None:
        return False
    constant = add_constant(
        rewrite, node.source.graph, np.array(target_shape, np.int64), f"{node.outputs[0].name}_shape"
    )
    return replace_node(rewrite, node.source, "Reshape", [node.inputs[0], constant])


def _express_with_zeros(x: TensorType, dims: list[Dim], allowzero: int) -> list[int] | None:
    target_shape = []
    for axis, dim in enumerate(dims):
        if x.shape[axis : axis + 1] == (dim,) and not isinstance(dim, int):
            target_shape.append(0)
        elif isinstance(dim, int) and (dim != 0 or not allowzero):
            target_shape.append(dim)
        else:
            return None
    return target_shape


def _express_with_inferred_dim(x: TensorType, dims: list[Dim]) -> list[int] | None:
    static_dims = [dim for dim in dims if isinstance(dim, int) and dim > 0]
    other_dims = [dim for dim in dims if dim not in static_dims]
    if len(other_dims) != 1 or other_dims[0] * math.prod(static_dims) != x.size:
        return None
    return [dim if isinstance(dim, int) else -1 for dim in dims]
