"""MatMulFpQ4: the predecessor of MatMulNBits, which stores each block's scale and zero point before its weights."""

from typing import Annotated, NamedTuple

import numpy as np

from tenonrt.dims import ceil_div
from tenonrt.plugin import Array, Dim, Namespace, TensorType, integers, require_at_least, require_equal, require_shape
from tenonrt_contrib.quantization.matmul_nbits import matmul_nbits
from tenonrt_contrib.schema import Formal, expansion

_BLOCK_SIZE = 32
_CODE_BYTE_COUNT = _BLOCK_SIZE // 2
_SCALE_BYTE_COUNT = 4


class _BlobLayout(NamedTuple):
    k: int
    n: int
    block_count: Dim
    header_size: int


def _get_layout(b_shape: Array, quant_type: int) -> _BlobLayout:
    k, n = integers(b_shape)
    return _BlobLayout(k, n, ceil_div(k, _BLOCK_SIZE), _SCALE_BYTE_COUNT + 1 if quant_type else _SCALE_BYTE_COUNT)


def _infer_matmul_fpq4_shape(a: TensorType, b: TensorType, b_shape: TensorType, *, blk_quant_type: int) -> TensorType:
    require_shape(b_shape, [2], "its input 'b_shape'")
    k, n, block_count, header_size = _get_layout(b_shape, blk_quant_type)
    require_at_least(min(k, n, a.ndim), 1, "each element of 'b_shape', and the rank of 'a',")
    require_equal(a.shape[-1], k, "the last size of its input 'a' and the first element of 'b_shape'")
    require_shape(b, [n * block_count * (header_size + _CODE_BYTE_COUNT)], "its input 'b'")
    return TensorType(a.dtype, [*a.shape[:-1], n])


@expansion("MatMulFpQ4", shape=_infer_matmul_fpq4_shape)
def matmul_fpq4(
    xp: Namespace,
    a: Annotated[Array, Formal("float32")],
    b: Annotated[Array, Formal("uint8")],
    b_shape: Annotated[Array, Formal("int64")],
    *,
    blk_quant_type: int = 1,
) -> Array:
    """Blocks have zero points unless `blk_quant_type` is 0. Byte `i` holds the weights `i` and `i + 16`."""
    k, n, block_count, header_size = _get_layout(b_shape, blk_quant_type)
    blocks = xp.reshape(b, [n, block_count, header_size + _CODE_BYTE_COUNT])
    scale_bytes = xp.cast(xp.slice(blocks, 2, 0, _SCALE_BYTE_COUNT), np.int32)
    scale_bits = xp.sum(scale_bytes << xp.cast(xp.arange(_SCALE_BYTE_COUNT) * 8, np.int32), [2])
    zero_points = xp.cast(xp.slice(blocks, 2, _SCALE_BYTE_COUNT, 1), np.float32) if blk_quant_type else None
    even, odd = (xp.slice(blocks, 2, header_size + parity, _CODE_BYTE_COUNT // 2, 2) for parity in (0, 1))
    repacked = xp.concatenate([(even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)], 2)
    attributes = {"K": k, "N": n, "bits": 4, "block_size": _BLOCK_SIZE, "accuracy_level": 0}
    return matmul_nbits.function(xp, a, repacked, xp.bitcast(scale_bits, np.float32), zero_points, prepared=attributes)
