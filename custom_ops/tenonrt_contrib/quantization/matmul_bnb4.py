"""MatMulBnb4: a matmul with weights in one of the 4-bit formats of bitsandbytes."""

from typing import Annotated, Literal

import numpy as np
from onnx_ir import Value

from tenonrt.dims import ceil_div
from tenonrt.plugin import FP4_CODEBOOK, NF4_CODEBOOK, Builder, require_at_least
from tenonrt_contrib.primitives import emit_ints, slice_axis, to_int64, unsqueeze, upcast
from tenonrt_contrib.schema import Formal, NarrowFloat, expansion


@expansion("MatMulBnb4")
def matmul_bnb4(
    op: Builder,
    a: NarrowFloat,
    b: Annotated[Value, Formal("uint8")],
    absmax: NarrowFloat,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """`b` is the flattened [N, K] matrix, high nibble first. A block may span rows."""
    require_at_least(min(K, N, block_size), 1, "each of K, N and block_size")
    weight_count = N * K
    block_count = ceil_div(weight_count, block_size)
    require_at_least(op.type_of(b).size, ceil_div(weight_count, 2), "for this N and K, the size of its input 'b'")
    require_at_least(op.type_of(absmax).size, block_count, "for these blocks, the size of its input 'absmax'")

    def flatten_weights(x: Value) -> Value:
        return slice_axis(op, op.Reshape(x, emit_ints(op, [-1])), 0, 0, weight_count)

    shifted = op.BitShift(unsqueeze(op, b, -1), op.constant([4, 0], np.uint8), direction="RIGHT")
    codes = to_int64(op, flatten_weights(op.BitwiseAnd(shifted, op.constant(15, np.uint8))))
    values = op.Gather(op.constant(NF4_CODEBOOK if quant_type else FP4_CODEBOOK, np.float32), codes)
    block_scales = op.Reshape(upcast(op, absmax), emit_ints(op, [-1, 1]))
    scales = flatten_weights(op.Expand(block_scales, emit_ints(op, [min(block_size, weight_count)])))
    weights = op.Reshape(op.Mul(values, scales), emit_ints(op, [N, K]))
    return op.CastLike(op.MatMul(upcast(op, a), op.Transpose(weights) if transB else weights), a)
