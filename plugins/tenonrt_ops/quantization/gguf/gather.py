"""GatherPacked of `com.microsoft`: an embedding lookup in a GGUF table. It is in this package to share the decoders."""

from collections.abc import Sequence
from typing import Annotated

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Formal,
    Namespace,
    TensorType,
    exact_quotient,
    operator,
    require_at_least,
    require_choice,
    require_shape,
)
from tenonrt_ops.dtypes import get_float_dtype
from tenonrt_ops.quantization.gguf import FORMATS, dequantize_packed
from tenonrt_ops.quantization.gguf.blocks import BlockReader

# The keys are ggml's type numbers.
_FLOAT_DTYPES = {0: np.dtype("<f4"), 1: np.dtype("<f2"), 30: np.dtype(ml_dtypes.bfloat16)}
_BLOCK_FORMAT_NAMES = {
    2: "gguf:q4_0",
    6: "gguf:q5_0",
    8: "gguf:q8_0",
    13: "gguf:q5_k",
    14: "gguf:q6_k",
    16: "gguf:iq2_xxs",
    17: "gguf:iq2_xs",
    18: "gguf:iq3_xxs",
    20: "gguf:iq4_nl",
    22: "gguf:iq2_s",
    23: "gguf:iq4_xs",
    42: "gguf:q2_0",
}


def infer_gather_packed_shape(
    table: TensorType, indices: TensorType, *, packed_type: int, K: int, output_dtype: int = DataType.BFLOAT16.value
) -> TensorType:
    require_choice("packed_type", packed_type, sorted([*_FLOAT_DTYPES, *_BLOCK_FORMAT_NAMES]))
    require_at_least(K, 1, "K")
    if packed_type in _FLOAT_DTYPES:
        block_size = 1
        byte_count = _FLOAT_DTYPES[packed_type].itemsize
    else:
        block_size, byte_count, _ = FORMATS[_BLOCK_FORMAT_NAMES[packed_type]]
    row_size = exact_quotient(K, block_size, "K", "the block's size") * byte_count
    row_count, _ = require_shape(table, [None, row_size], "the table")
    require_at_least(row_count, 1, "the table's row count")
    return TensorType(get_float_dtype("output_dtype", output_dtype), [*indices.shape, K])


@operator("GatherPacked", domain="com.microsoft", shape=infer_gather_packed_shape, outputs=1)
def gather_packed(
    xp: Namespace,
    table: Annotated[Array, Formal("uint8")],
    indices: Annotated[Array, Formal("int32 int64")],
    *,
    packed_type: int,
    results: Sequence[TensorType],
) -> Array:
    """An index outside the table selects row 0."""
    rows = xp.take(table, xp.where((indices >= 0) & (indices < table.shape[0]), indices, 0), 0)
    if packed_type in _FLOAT_DTYPES:
        row_size = table.shape[1]
        reader = BlockReader(xp, xp.reshape(rows, [product(indices.shape), row_size]))
        return xp.reshape(reader.read_numbers(0, row_size, _FLOAT_DTYPES[packed_type]), results[0].shape)
    return dequantize_packed.function(xp, rows, format=_BLOCK_FORMAT_NAMES[packed_type], results=results)
