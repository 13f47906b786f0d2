"""MRotaryEmbedding: each column of the rotary caches is indexed by a token's time, height or width position."""

from collections.abc import Sequence
from typing import Literal

from onnx_ir import Value

from tenonrt.plugin import Builder, InvalidArgument, require_at_least, require_equal
from tenonrt_contrib.attention.rotary import get_rotary_dim
from tenonrt_contrib.bounds_checks import check_index
from tenonrt_contrib.primitives import arange, emit_dim, emit_float, emit_ints, require_input_shape
from tenonrt_contrib.schema import DOMAIN, Float, Int64, expansion

_STREAM_COUNT = 3


def _assign_columns(section_sizes: Sequence[int], is_interleaved: bool) -> list[int]:
    """Returns the position stream of each column."""
    if not is_interleaved:
        return [stream for stream, size in enumerate(section_sizes) for _ in range(size)]
    cycles_and_streams = (divmod(column, _STREAM_COUNT) for column in range(sum(section_sizes)))
    return [stream if cycle < section_sizes[stream] else 0 for cycle, stream in cycles_and_streams]


@expansion("MRotaryEmbedding")
def multimodal_rotary_embedding(
    op: Builder,
    x: Float,
    position_ids: Int64,
    cos_cache: Float,
    sin_cache: Float,
    *,
    mrope_section: Sequence[int],
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """Gathers caches with one row for each token, and applies RotaryEmbedding with those."""
    if len(mrope_section) != _STREAM_COUNT or min(mrope_section) < 0:
        raise InvalidArgument(f"mrope_section is {list(mrope_section)}, but must be 3 non-negative sizes")
    rotary_dim = get_rotary_dim(op, cos_cache, sin_cache)
    require_equal(2 * sum(mrope_section), rotary_dim, "twice the sum of mrope_section and twice the caches' width")
    shape = op.type_of(x).shape
    require_at_least(len(shape), 3, "the rank of its first input")
    require_input_shape(op, position_ids, [_STREAM_COUNT, shape[0], shape[-2]], "position_ids")
    positions = op.Transpose(op.Flatten(check_index(op, position_ids, cos_cache, 0, "a position")))
    rows = op.Gather(positions, emit_ints(op, _assign_columns(mrope_section, mrope_layout == 1)), axis=1)
    cos, sin = (op.GatherElements(cache, rows) for cache in (cos_cache, sin_cache))
    if scale != 1:
        cos, sin = (op.Mul(table, emit_float(op, scale, like=x)) for table in (cos, sin))
    token_indices = op.Reshape(arange(op, emit_dim(op, rows, 0)), op.Shape(position_ids, start=1), allowzero=1)
    return op.RotaryEmbedding(
        x,
        token_indices,
        cos,
        sin,
        domain=DOMAIN,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
        interleaved=interleaved,
    )
