"""Rotary position embeddings."""

from tenonrt.plugin import (
    Array,
    Namespace,
    TensorType,
    exact_quotient,
    like_input,
    operator,
    require_at_least,
    require_broadcastable,
    require_shape,
)
from tenonrt_ops.attention.heads import infer_split_heads_shape


def infer_rotary_shape(
    x: TensorType,
    cos_cache: TensorType,
    sin_cache: TensorType,
    position_ids: TensorType | None = None,
    *,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> TensorType:
    batch, _, length, head_size = infer_split_heads_shape(x, num_heads, "the input", "num_heads").shape
    require_at_least(rotary_embedding_dim, 0, "rotary_embedding_dim")
    require_at_least(head_size, rotary_embedding_dim, "the head size")
    pair_count = exact_quotient(rotary_embedding_dim or head_size, 2, "the rotated size", "a pair's size")
    cache_shape = require_shape(
        cos_cache, [None, pair_count] if position_ids else [None, None, pair_count], "cos_cache"
    )
    require_shape(sin_cache, cache_shape, "sin_cache")
    token_shape = require_shape(position_ids, [None, None], "position_ids") or cache_shape[:2]
    require_broadcastable(
        token_shape, [batch, length], "position_ids" if position_ids else "each cache, less its last axis,"
    )
    return like_input(x)


@operator("RotaryEmbedding", since=23, shape=infer_rotary_shape)
def rotary_embedding(
    xp: Namespace,
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array = None,
    *,
    num_heads: int | None,
    interleaved: int,
) -> Array:
    # The heads are not transposed, so that the result is computed in the output's layout.
    head_axis = 1 if x.ndim == 4 else 2
    heads = x if x.ndim == 4 else xp.reshape(x, [*x.shape[:2], num_heads or 1, x.shape[2] // (num_heads or 1)])
    leading_dims = heads.shape[:3]
    pair_count = cos_cache.shape[-1]
    rotary_dim = 2 * pair_count
    if position_ids is not None:
        cos_cache = xp.take(cos_cache, position_ids, 0)
        sin_cache = xp.take(sin_cache, position_ids, 0)
    # The two elements of each pair get their own axis: the last if they are interleaved, otherwise the one before it.
    pair_axis = 4 if interleaved == 1 else 3
    pair_dims = [pair_count, 2] if interleaved == 1 else [2, pair_count]
    angle_dims = [pair_count, 1] if interleaved == 1 else [1, pair_count]
    angle_shape = [*cos_cache.shape[:2], *angle_dims]
    angle_shape.insert(head_axis, 1)
    cos = xp.reshape(cos_cache, angle_shape)
    sin = xp.reshape(sin_cache, angle_shape)
    pairs = xp.reshape(xp.slice(heads, 3, 0, rotary_dim), [*leading_dims, *pair_dims])
    x1 = xp.slice(pairs, pair_axis, 0, 1)
    x2 = xp.slice(pairs, pair_axis, 1, 1)
    rotated = xp.concatenate([cos * x1 - sin * x2, sin * x1 + cos * x2], pair_axis)
    unrotated = xp.slice(heads, 3, rotary_dim, heads.shape[3] - rotary_dim)
    y = xp.concatenate([xp.reshape(rotated, [*leading_dims, rotary_dim]), unrotated], 3)
    return xp.reshape(y, x.shape)
