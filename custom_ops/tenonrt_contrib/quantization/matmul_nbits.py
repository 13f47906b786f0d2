"""MatMulNBits: a matmul with weights of 2, 4 or 8 bits, which are quantized in blocks along the K axis."""

from typing import Annotated, Any

import numpy as np

from tenonrt import errors
from tenonrt.dims import ceil_div, product
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    assume_at_least,
    require_at_least,
    require_equal,
)
from tenonrt_contrib.schema import Formal, array_operator
from tenonrt_loops.ir.extern import BlockDequantizeParams, BlockQuantizedGemmParams

INT8_ACCURACY_LEVEL = 4
_FLOATS = "float32 float16 bfloat16"
Float = Annotated[TensorType, Formal(_FLOATS, "T")]


def infer_matmul_nbits_shape(
    a: Float,
    b: Annotated[TensorType, Formal("uint8")],
    scales: Float,
    zero_points: Annotated[TensorType | None, Formal(f"uint8 {_FLOATS}", optional=True)],
    g_idx: Annotated[TensorType | None, Formal("int32", optional=True)],
    bias: Annotated[TensorType | None, Formal(_FLOATS, "T", optional=True)],
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> TensorType:
    """`accuracy_level` permits less precision than float32, but never requires it. 4 lets `a` be int8."""
    if weight_prepacked:
        raise errors.NotImplemented(
            "its weights are packed for one GPU kernel. Quantize again with weight_prepacked=0."
        )
    if bits not in (2, 4, 8):
        raise InvalidArgument(f"its attribute 'bits' is {bits}, but must be 2, 4 or 8")
    if block_size < 16 or block_size.bit_count() != 1:
        raise InvalidArgument(f"its attribute 'block_size' is {block_size}, but must be a power of 2, from 16 up")
    require_at_least(min(K, N), 0, "each of K and N")
    require_at_least(a.ndim, 1, "the rank of its input 'a'")
    require_equal(a.shape[-1], K, "the last size of its input 'a' and K")
    block_count = ceil_div(K, block_size)
    expected_sizes: dict[str, tuple[TensorType | None, Dim]] = {"bias": (bias, N)}
    if assume_at_least(b.size, 1):
        is_packed = zero_points is not None and zero_points.dtype == np.uint8
        zero_points_per_row = ceil_div(block_count * bits, 8) if is_packed else block_count
        expected_sizes["b"] = (b, N * block_count * (block_size * bits // 8))
        expected_sizes["scales"] = (scales, N * block_count)
        expected_sizes["zero_points"] = (zero_points, N * zero_points_per_row)
        expected_sizes["g_idx"] = (g_idx, K if g_idx and g_idx.size == K else block_count * block_size)
    for name, (tensor, expected_size) in expected_sizes.items():
        if tensor is not None:
            require_equal(
                tensor.size, expected_size, f"the size of its input {name!r} and the one that its attributes imply"
            )
    return TensorType(a.dtype, [*a.shape[:-1], N])


def unpack_rows(xp: Namespace, packed: Array, row_count: int, value_count: Any, bits: int) -> Array:
    """The first `value_count` integers of each row, as float32. A byte's least significant bits come first."""
    byte_count = ceil_div(value_count * bits, 8)
    values_per_byte = 8 // bits
    values = xp.reshape(packed, [row_count, byte_count, 1]) >> xp.cast(xp.arange(values_per_byte) * bits, np.uint8)
    values = xp.reshape(values & ((1 << bits) - 1), [row_count, byte_count * values_per_byte])
    return xp.cast(xp.slice(values, 1, 0, value_count), np.float32)


def _dequantize(
    xp: Namespace,
    params: BlockDequantizeParams,
    b: Array,
    scales: Array,
    zero_points: Array = None,
    *,
    g_idx: Array = None,
) -> Array:
    """`b` holds the packed [N, K] weights. `scales` and `zero_points` have shape [N, blocks]."""
    block_size = params.block_size
    n, block_count = scales.shape
    padded_k = block_count * block_size

    def expand_blocks(per_block: Array) -> Array:
        if g_idx is not None:
            return xp.take(per_block, xp.slice(xp.reshape(g_idx, [product(g_idx.shape)]), 0, 0, params.k), 1)
        repeated = xp.broadcast_to(xp.reshape(per_block, [n, block_count, 1]), [n, block_count, block_size])
        return xp.slice(xp.reshape(repeated, [n, padded_k]), 1, 0, params.k)

    quantized = xp.slice(unpack_rows(xp, b, n, padded_k, params.bits), 1, 0, params.k)
    zero_point = 1 << (params.bits - 1) if zero_points is None else expand_blocks(zero_points)
    return (quantized - zero_point) * expand_blocks(scales)


def _dequantize_and_multiply(
    xp: Namespace, params: BlockQuantizedGemmParams, a: Array, *operands: Array, g_idx: Array = None
) -> Array:
    """`a` is [M, K], and `operands` are those of `_dequantize`."""
    k = a.shape[1]
    weight_params = BlockDequantizeParams(params.bits, params.block_size, k)
    if g_idx is not None or k % params.block_size:
        weights = _dequantize(xp, weight_params, *operands, g_idx=g_idx)
    else:
        weight_type = TensorType(a.dtype, [operands[0].shape[0], k])
        weights = xp.call_extern_kernel(weight_params, _dequantize, weight_type, *operands)
    return xp.matmul(a, xp.transpose(weights, [1, 0]))


def _multiply_matrices(
    xp: Namespace, a: Array, b: Array, scales: Array, zero_points: Array, g_idx: Array, attributes: Any
) -> Array:
    k = attributes["K"]
    n = attributes["N"]
    block_size = attributes["block_size"]
    bits = attributes["bits"]
    block_count = ceil_div(k, block_size)
    params = BlockQuantizedGemmParams(bits, block_size, attributes["accuracy_level"] == INT8_ACCURACY_LEVEL)
    if zero_points is not None and zero_points.dtype == np.uint8:
        zero_points = unpack_rows(xp, zero_points, n, block_count, bits)
    block_parameters = [xp.reshape(x, [n, block_count]) for x in (scales, zero_points) if x is not None]
    operands = [a, xp.reshape(b, [n, block_count * block_size * bits // 8]), *block_parameters]
    if g_idx is not None or k % block_size:
        return _dequantize_and_multiply(xp, params, *operands, g_idx=g_idx)
    return xp.call_extern_kernel(params, _dequantize_and_multiply, TensorType(a.dtype, [a.shape[0], n]), *operands)


@array_operator("MatMulNBits", shape=infer_matmul_nbits_shape)
def matmul_nbits(
    xp: Namespace,
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array = None,
    g_idx: Array = None,
    bias: Array = None,
    *,
    prepared: dict[str, Any],
) -> Array:
    """Empty weights denote an omitted projection, and give zeros."""
    shape = [*a.shape[:-1], prepared["N"]]
    if not assume_at_least(product(b.shape), 1):
        y = xp.broadcast_to(xp.constant(0, a.dtype), shape)
    else:
        matrix = xp.reshape(a, [product(a.shape[:-1]), a.shape[-1]])
        y = xp.reshape(_multiply_matrices(xp, matrix, b, scales, zero_points, g_idx, prepared), shape)
    return y if bias is None else y + xp.reshape(bias, shape[-1:])
