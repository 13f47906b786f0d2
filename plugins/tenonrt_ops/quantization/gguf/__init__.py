"""DequantizePacked, which decodes the block formats of GGUF files."""

from collections.abc import Sequence

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    TensorType,
    exact_quotient,
    operator,
    require_choice,
    require_shape,
)
from tenonrt_ops.dtypes import get_float_dtype
from tenonrt_ops.quantization.gguf.blocks import BlockReader
from tenonrt_ops.quantization.gguf.codebook_formats import CODEBOOK_FORMATS
from tenonrt_ops.quantization.gguf.scalar_formats import SCALAR_FORMATS

FORMATS = {f"gguf:{name}": block_format for name, block_format in (SCALAR_FORMATS | CODEBOOK_FORMATS).items()}
_CHUNK_ELEMENT_COUNT = 1 << 18
"""The number of elements that NumPy decodes at a time, which bounds the size of temporaries."""


def infer_dequantize_packed_shape(x: TensorType, *, format: str, shape: Sequence[int], output_dtype: int) -> TensorType:
    require_choice("format", format, FORMATS)
    if min(shape, default=-1) < 0:
        raise InvalidArgument(f"shape is {list(shape)}, but must have one size or more, and none negative")
    block_size, byte_count, _ = FORMATS[format]
    block_count = product(shape[:-1]) * exact_quotient(shape[-1], block_size, "the last size", "the block's size")
    require_shape(x, [block_count * byte_count], "the bytes")
    return TensorType(get_float_dtype("output_dtype", output_dtype), shape)


@operator("DequantizePacked", since=29, shape=infer_dequantize_packed_shape)
def dequantize_packed(xp: Namespace, x: Array, *, format: str, results: Sequence[TensorType]) -> Array:
    block_size, byte_count, decode = FORMATS[format]
    block_count = product(results[0].shape[:-1]) * (results[0].shape[-1] // block_size)
    blocks = xp.reshape(x, [block_count, byte_count])
    if not isinstance(blocks, np.ndarray):
        return xp.reshape(decode(BlockReader(xp, blocks)), results[0].shape)
    chunk_size = _CHUNK_ELEMENT_COUNT // block_size
    y = np.empty((len(blocks), block_size), results[0].dtype)
    for start in range(0, len(blocks), chunk_size):
        y[start : start + chunk_size] = decode(BlockReader(xp, blocks[start : start + chunk_size]))
    return xp.reshape(y, results[0].shape)
