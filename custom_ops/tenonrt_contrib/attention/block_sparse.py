"""SparseAttention: GroupQueryAttention with a block mask in CSR format."""

from typing import Annotated

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Builder, exact_quotient, require_at_least
from tenonrt_contrib.bounds_checks import check_index
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_float,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_int64,
    to_scalar,
    unsqueeze,
)
from tenonrt_contrib.schema import DOMAIN, Float, Formal, Int32, OptionalFloat, expansion


def _emit_block_mask(op: Builder, row_offsets: Value, columns: Value) -> Value:
    """The dense form of the CSR layouts, as [layouts, blocks, blocks], in which a stored block is positive."""
    offsets = unsqueeze(op, to_int64(op, row_offsets), 2)
    row_starts = slice_axis(op, offsets, 1, 0, -1)
    row_stops = slice_axis(op, offsets, 1, 1, emit_dim(op, offsets, 1))
    entries = arange(op, emit_dim(op, columns, 1))
    is_in_row = op.And(op.GreaterOrEqual(entries, row_starts), op.Less(entries, row_stops))
    is_in_column = op.Equal(unsqueeze(op, to_int64(op, columns), 2), arange(op, emit_dim(op, row_starts, 1)))
    one = op.constant(1, np.float32)
    return op.MatMul(op.CastLike(is_in_row, one), op.CastLike(is_in_column, one))


@expansion("SparseAttention", outputs=3)
def sparse_attention(
    op: Builder,
    query: Float,
    key: OptionalFloat,
    value: OptionalFloat,
    past_key: Float,
    past_value: Float,
    block_row_indices: Int32,
    block_col_indices: Int32,
    total_sequence_length: Annotated[Value, Formal("int32", scalar=True)],
    key_total_sequence_lengths: Int32,
    cos_cache: OptionalFloat,
    sin_cache: OptionalFloat,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Value, ...]:
    batch_size = require_input_shape(op, query, [None] * 3, "query")[0]
    layout_count, _ = require_input_shape(op, block_row_indices, [None, None], "block_row_indices")
    require_input_shape(op, block_col_indices, [layout_count, None], "block_col_indices")
    require_input_shape(op, key_total_sequence_lengths, [batch_size], "key_total_sequence_lengths")
    exact_quotient(num_heads, layout_count, "num_heads", "the number of layouts")
    require_at_least(sparse_block_size, 1, "sparse_block_size")

    block_mask = _emit_block_mask(op, block_row_indices, block_col_indices)
    if layout_count != 1:  # The bias of a single layout is broadcast over the heads.
        head_layouts = op.Mod(emit_ints(op, range(num_heads)), emit_dim(op, block_row_indices, 0))
        block_mask = op.Gather(block_mask, head_layouts)

    def get_blocks(positions: Value) -> Value:
        blocks = op.Div(positions, emit_ints(op, sparse_block_size))
        return check_index(op, blocks, block_mask, 1, "the index of a block in the sparse layout")

    query_length = emit_dim(op, query, 1)
    past_lengths = op.Max(op.Sub(to_int64(op, key_total_sequence_lengths), query_length), emit_ints(op, 0))
    query_blocks = get_blocks(op.Add(unsqueeze(op, past_lengths, 1), arange(op, query_length)))
    key_blocks = get_blocks(arange(op, to_scalar(op, to_int64(op, total_sequence_length))))
    is_stored = op.Greater(block_mask, op.constant(0, np.float32))
    block_bias = op.Where(is_stored, emit_float(op, 0, like=query), emit_float(op, -np.inf, like=query))
    # The keys are gathered first, so that the larger gather copies whole rows.
    block_rows = op.Gather(block_bias, key_blocks, axis=2)
    bias = op.Transpose(op.Gather(block_rows, query_blocks, axis=1), perm=[1, 0, 2, 3])
    return op.GroupQueryAttention(
        query,
        key,
        value,
        past_key,
        past_value,
        op.Sub(key_total_sequence_lengths, op.constant(1, np.int32)),
        total_sequence_length,
        cos_cache,
        sin_cache,
        None,
        bias,
        domain=DOMAIN,
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
        outputs=3,
    )
