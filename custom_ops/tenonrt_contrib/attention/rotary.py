"""Rotary position embeddings, as an operator and as a part of GroupQueryAttention."""

from collections.abc import Sequence
from typing import Annotated

from onnx_ir import Value

from tenonrt.plugin import (
    Builder,
    Dim,
    InvalidArgument,
    Unknown,
    assume_equal,
    exact_quotient,
    require_at_least,
    require_equal,
)
from tenonrt_contrib.attention.heads import SWAP_HEADS_AND_SEQUENCE, merge_heads, split_heads
from tenonrt_contrib.bounds_checks import check_index
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_ints,
    require_input_shape,
    slice_axis,
    to_scalar,
    unsqueeze,
)
from tenonrt_contrib.schema import Float, Formal, expansion


def get_rotary_dim(op: Builder, cos: Value, sin: Value) -> Dim:
    cos_shape = require_input_shape(op, cos, [None, None], "cos_cache")
    return 2 * require_input_shape(op, sin, cos_shape, "sin_cache")[1]


def apply_rotary(
    op: Builder,
    operands: Sequence[Value],
    positions: Value,
    cos: Value,
    sin: Value,
    interleaved: int,
    narrowed_dim: int = 0,
    head_count: int | None = None,
) -> list[Value]:
    """Rotates the leading elements of each head: `narrowed_dim`, or twice as many as `cos` and `sin` have columns.

    With `head_count`, the operands have rank 3, and the rotated size must be static.
    """
    positions = check_index(op, positions, cos, 0, "a position")
    rotary_dim = narrowed_dim or get_rotary_dim(op, cos, sin)
    if narrowed_dim:
        cos, sin = (_narrow_cache(op, cache, narrowed_dim // 2) for cache in (cos, sin))
    cos_rows, sin_rows = (op.CastLike(op.Gather(table, positions), operands[0]) for table in (cos, sin))
    if isinstance(rotary_dim, int):
        attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotary_dim, "num_heads": head_count}
        return [op.RotaryEmbedding(x, cos_rows, sin_rows, **attributes) for x in operands]
    boundary = op.Mul(emit_dim(op, cos, 1), emit_ints(op, 2))
    outputs = []
    for x in operands:
        rotated = op.RotaryEmbedding(slice_axis(op, x, 3, 0, boundary), cos_rows, sin_rows, interleaved=interleaved)
        outputs.append(op.Concat(rotated, slice_axis(op, x, 3, boundary, emit_dim(op, x, 3)), axis=3))
    return outputs


def _may_be_equal(dim: Dim, other: Dim) -> bool:
    try:
        return assume_equal(dim, other)
    except Unknown:  # Passes make no assumptions, and the output type is the same either way.
        return True


def _narrow_cache(op: Builder, cache: Value, width: int) -> Value:
    """onnxruntime reads an oversized cache with a row stride of `width`: it regroups the elements, and skips none."""
    element_count = op.Mul(emit_dim(op, cache, 0), emit_ints(op, width))
    elements = slice_axis(op, op.Reshape(cache, emit_ints(op, [-1])), 0, 0, element_count)
    return op.Reshape(elements, emit_ints(op, [-1, width]))


@expansion("RotaryEmbedding")
def rotary_embedding(
    op: Builder,
    x: Float,
    position_ids: Annotated[Value, Formal("int64")],
    cos_cache: Float,
    sin_cache: Float,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """onnxruntime ignores `scale`. `is_packed_batching` only lifts a sequence length limit, and there is none here."""
    shape = op.type_of(x).shape
    rotary_dim = get_rotary_dim(op, cos_cache, sin_cache)
    if len(shape) not in (3, 4):
        raise InvalidArgument(f"its first input must have rank 3 or 4, not shape {list(shape)}")
    if len(shape) == 4:
        head_size = shape[3]
        heads = x
    elif rotary_embedding_dim or num_heads:
        head_size = exact_quotient(shape[2], num_heads, "the hidden size", "num_heads")
        heads = split_heads(op, x, num_heads)
    else:
        head_size = rotary_dim
        exact_quotient(shape[2], head_size, "the hidden size", "twice the caches' width")
        split_shape = op.Concat(
            emit_ints(op, [0, 0, -1]), op.Mul(op.Shape(cos_cache, start=1), emit_ints(op, 2)), axis=0
        )
        heads = op.Transpose(op.Reshape(x, split_shape), perm=SWAP_HEADS_AND_SEQUENCE)
    require_at_least(head_size, rotary_embedding_dim, "the head size")
    if rotary_embedding_dim and not _may_be_equal(rotary_dim, rotary_embedding_dim):
        require_equal(rotary_dim, head_size, "unless it is the rotated size, twice the caches' width and the head size")
        narrowed_dim = rotary_embedding_dim
    else:
        require_equal(rotary_dim, rotary_embedding_dim or head_size, "twice the caches' width and the rotated size")
        narrowed_dim = 0
    if op.type_of(position_ids).ndim < 2:
        require_equal(op.type_of(position_ids).size, 1, "the size of a first position and 1")
        position_ids = unsqueeze(op, op.Add(arange(op, emit_dim(op, heads, 2)), to_scalar(op, position_ids)), 0)
    else:
        require_input_shape(op, position_ids, [shape[0], shape[-2]], "position_ids")
    head_count = shape[2] // head_size if isinstance(head_size, int) and head_size > 0 else None
    if len(shape) == 3 and isinstance(head_count, int) and head_count > 0 and isinstance(rotary_dim, int):
        # Without the transposes, the result is computed in the output's layout.
        return apply_rotary(op, [x], position_ids, cos_cache, sin_cache, interleaved, narrowed_dim, head_count)[0]
    (y,) = apply_rotary(op, [heads], position_ids, cos_cache, sin_cache, interleaved, narrowed_dim)
    return y if len(shape) == 4 else merge_heads(op, y)
