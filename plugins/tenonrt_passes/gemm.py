"""Fuses a MatMul and an Add into a Gemm.

Requires two float32 or float64 matrices, a MatMul output with no other use, and an addend that provably broadcasts to
that output's shape. A MatMul of higher rank is not fused, since a Gemm would need reshapes around it.
"""

import numpy as np

from tenonrt.editing import replace_node
from tenonrt.matching import producer
from tenonrt.plugin import Node, Rewrite, TensorType

_FIRST_OPSET_WITH_BROADCASTING = 7


def fuse_gemm(rewrite: Rewrite, add: Node) -> bool:
    for index in (0, 1):
        matmul = producer(rewrite, add, index, "MatMul", private=True)
        if (
            matmul is not None
            and add.version >= _FIRST_OPSET_WITH_BROADCASTING
            and _can_fuse(matmul, add.input_types[1 - index])
        ):
            return replace_node(rewrite, add.source, "Gemm", [*matmul.inputs, add.inputs[1 - index]])
    return False


def _can_fuse(matmul: Node, addend: TensorType | None) -> bool:
    output = matmul.output_types[0]
    if output is None or addend is None or not all(x is not None and x.ndim == 2 for x in matmul.input_types):
        return False
    is_broadcastable = addend.ndim <= 2 and all(
        addend_dim in (1, output_dim) for addend_dim, output_dim in zip(reversed(addend.shape), reversed(output.shape))
    )
    return is_broadcastable and output.dtype == addend.dtype and output.dtype in (np.float32, np.float64)
