"""Self-attention with its projections: Attention, and QAttention, whose projections are quantized."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from onnx_ir import Value

from tenonrt import errors
from tenonrt.plugin import Builder, Dim, InvalidArgument, exact_quotient, integers, require_equal
from tenonrt_contrib.attention.heads import emit_scaled_scores, merge_heads, split_heads, validate_attention_bias
from tenonrt_contrib.attention.masks import ScoreDims, add_bias_and_mask, emit_additive_mask
from tenonrt_contrib.primitives import add_optional, emit_dim, emit_ints, require_input_shape, unsqueeze, upcast
from tenonrt_contrib.quantization.dynamic import (
    OptionalQuantized,
    OptionalWeights,
    Quantized,
    Weights,
    emit_scaled_matmul,
)
from tenonrt_contrib.schema import FLOATS, Float, Formal, OptionalFloat, OptionalInt32, expansion


class _Attributes(NamedTuple):
    num_heads: int
    scale: float
    mask_filter_value: float
    unidirectional: int
    qkv_hidden_sizes: Sequence[int] = ()


def _reject_gpu_attributes(**attributes: int) -> None:
    for name, value in attributes.items():
        if value:
            raise errors.NotImplemented(
                f"its attribute {name!r} is only for onnxruntime's GPU kernels. Export without it."
            )


def _split_qkv(op: Builder, projected: Value, hidden_sizes: Sequence[Dim]) -> list[Value]:
    if len(set(hidden_sizes)) == 1:
        return list(op.Split(projected, axis=-1, num_outputs=3, outputs=3))
    return list(op.Split(projected, emit_ints(op, integers(hidden_sizes)), axis=-1, outputs=3))


def _infer_hidden_sizes(
    op: Builder, x: Value, weights: Value, bias: Value | None, attributes: _Attributes
) -> Sequence[Dim]:
    """Validates the projection's operands, and returns the hidden sizes of the queries, keys and values."""
    input_size = require_input_shape(op, x, [None] * 3, "input")[2]
    width = require_input_shape(op, weights, [input_size, None], "weights")[1]
    require_input_shape(op, bias, [width], "bias")
    sizes: Sequence[Dim] = attributes.qkv_hidden_sizes or [exact_quotient(width, 3, "the weights' width", "three")] * 3
    if len(sizes) != 3 or sizes[0] != sizes[1] or min(attributes.qkv_hidden_sizes, default=1) < 1:
        raise InvalidArgument(f"qkv_hidden_sizes is {list(sizes)}, but must have 3 sizes, the first two equal")
    require_equal(sizes[0] + sizes[1] + sizes[2], width, "the sum of qkv_hidden_sizes and the weights' width")
    for hidden_size in sizes:
        exact_quotient(hidden_size, attributes.num_heads, "a hidden size", "num_heads")
    return sizes


def _emit_attention(
    op: Builder,
    projected: Value,
    input_shape: Sequence[Dim],
    hidden_sizes: Sequence[Dim],
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    attributes: _Attributes,
) -> list[Value]:
    """Returns the output and the present state. That stacks keys and values, so it is omitted if their sizes differ."""
    batch_size, query_length, _ = input_shape
    _, key_size, value_size = hidden_sizes
    head_count = attributes.num_heads
    key_length = query_length
    past_length = emit_ints(op, 0)
    q, k, v = (split_heads(op, x, head_count) for x in _split_qkv(op, projected, hidden_sizes))
    if past is not None:
        require_equal(key_size, value_size, "with a past, the hidden sizes of keys and of values")
        key_length += require_input_shape(op, past, [2, batch_size, head_count, None, key_size // head_count], "past")[
            3
        ]
        k = op.Concat(op.Gather(upcast(op, past), emit_ints(op, 0)), k, axis=2)
        v = op.Concat(op.Gather(upcast(op, past), emit_ints(op, 1)), v, axis=2)
        past_length = emit_dim(op, past, 3)
    validate_attention_bias(op, attention_bias, batch_size, head_count, query_length, key_length)

    scores = emit_scaled_scores(op, q, k, attributes.scale)
    dims = ScoreDims(batch_size, query_length, key_length)
    causal_offset = past_length if attributes.unidirectional == 1 else None
    additive_mask = emit_additive_mask(op, mask, scores, dims, attributes.mask_filter_value, causal_offset)
    scores = add_bias_and_mask(op, scores, attention_bias, additive_mask)
    y = merge_heads(op, op.MatMul(op.Softmax(scores), v))
    if key_size != value_size:
        return [y]
    return [y, op.Concat(unsqueeze(op, k, 0), unsqueeze(op, v, 0), axis=0)]


@expansion("Attention", outputs=2)
def attention(
    op: Builder,
    x: Float,
    weights: Float,
    bias: OptionalFloat,
    mask_index: OptionalInt32,
    past: OptionalFloat,
    attention_bias: OptionalFloat,
    past_sequence_length: OptionalInt32,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    _reject_gpu_attributes(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    attributes = _Attributes(num_heads, scale, mask_filter_value, unidirectional, qkv_hidden_sizes)
    sizes = _infer_hidden_sizes(op, x, weights, bias, attributes)
    projected = add_optional(op, op.MatMul(upcast(op, x), upcast(op, weights)), bias and upcast(op, bias))
    outputs = _emit_attention(op, projected, op.type_of(x).shape, sizes, mask_index, past, attention_bias, attributes)
    return [op.CastLike(output, x) for output in outputs]


@expansion("QAttention", outputs=2)
def q_attention(
    op: Builder,
    x: Quantized,
    weights: Weights,
    bias: Float,
    input_scale: Annotated[Value, Formal(FLOATS, "T", scalar=True)],
    weight_scale: Float,
    mask_index: OptionalInt32,
    input_zero_point: OptionalQuantized,
    weight_zero_point: OptionalWeights,
    past: OptionalFloat,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    _reject_gpu_attributes(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    attributes = _Attributes(num_heads, scale, mask_filter_value, unidirectional)
    sizes = _infer_hidden_sizes(op, x, weights, bias, attributes)
    projected = emit_scaled_matmul(
        op, x, upcast(op, input_scale), input_zero_point, weights, weight_scale, weight_zero_point, bias
    )
    outputs = _emit_attention(op, projected, op.type_of(x).shape, sizes, mask_index, past, None, attributes)
    return [op.CastLike(output, bias) for output in outputs]
