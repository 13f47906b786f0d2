"""The first layer of a BERT: the sum of its embeddings, normalized."""

from typing import Annotated

from onnx_ir import DataType, Value

from tenonrt.plugin import Builder, InvalidArgument, require_at_least, require_broadcastable, require_choice
from tenonrt_contrib.primitives import add_optional, arange, emit_dim, emit_ints, require_input_shape, to_scalar, upcast
from tenonrt_contrib.schema import Float, Formal, Int32, OptionalFloat, OptionalInt32, expansion

Quantized = Annotated[Value, Formal("uint8 int8", "T")]
OptionalQuantized = Annotated[Value | None, Formal("uint8 int8", "T", optional=True)]
Scale = Annotated[Value, Formal("float32", scalar=True)]
OptionalScale = Annotated[Value | None, Formal("float32", optional=True, scalar=True)]
ZeroPoint = Annotated[Value, Formal("uint8 int8", "T", scalar=True)]
OptionalZeroPoint = Annotated[Value | None, Formal("uint8 int8", "T", optional=True, scalar=True)]


def _gather_embeddings(
    op: Builder,
    ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
) -> list[Value]:
    """Validates the inputs, and returns the word, position and optional segment embeddings of each token."""
    if (segment_ids is None) != (segments is None):
        raise InvalidArgument("it must have both of the inputs 'segment_ids' and 'segment_embedding', or neither")
    ids_shape = require_input_shape(op, ids, [None, None], "input_ids")
    hidden_size = require_input_shape(op, words, [None, None], "word_embedding")[1]
    max_positions = require_input_shape(op, positions, [None, hidden_size], "position_embedding")[0]
    require_input_shape(op, segments, [None, hidden_size], "segment_embedding")
    require_input_shape(op, segment_ids, ids_shape, "segment_ids")
    require_input_shape(op, gamma, [hidden_size], "gamma")
    require_input_shape(op, beta, [hidden_size], "beta")
    if position_ids is not None:
        position_shape = require_input_shape(op, position_ids, [None, ids_shape[1]], "position_ids")
        require_broadcastable(position_shape, ids_shape, "its input 'position_ids'")
    else:
        require_at_least(max_positions, ids_shape[1], "for so many tokens, the number of position embeddings")
    rows = [op.Gather(words, ids), op.Gather(positions, position_ids or arange(op, emit_dim(op, ids, 1)))]
    return rows if segments is None else [*rows, op.Gather(segments, segment_ids)]


def _emit_mask_lengths(op: Builder, ids: Value, mask: Value | None) -> Value:
    """The number of ones in each row of `mask`, or zeros if it is omitted."""
    require_input_shape(op, mask, op.type_of(ids).shape, "mask")
    if mask is None:
        return op.Cast(op.ConstantOfShape(op.Shape(ids, end=1)), to=DataType.INT32)
    ones = op.Cast(op.Equal(mask, op.CastLike(emit_ints(op, 1), mask)), to=DataType.INT32)
    return op.ReduceSum(ones, emit_ints(op, [1]), keepdims=0)


def _sum_embeddings(op: Builder, words: Value, positions: Value, segments: Value | None = None) -> Value:
    return add_optional(op, op.Add(words, positions), segments)


@expansion("EmbedLayerNormalization", outputs=3)
def embed_layer_normalization(
    op: Builder,
    input_ids: Int32,
    segment_ids: OptionalInt32,
    word_embedding: Float,
    position_embedding: Float,
    segment_embedding: OptionalFloat,
    gamma: Float,
    beta: Float,
    mask: OptionalInt32,
    position_ids: OptionalInt32,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    require_choice("its attribute 'mask_index_type'", mask_index_type, [0, 1])
    embeddings = _gather_embeddings(
        op, input_ids, segment_ids, position_ids, word_embedding, position_embedding, segment_embedding, gamma, beta
    )
    scale = upcast(op, gamma)
    embedding_sum = _sum_embeddings(op, *(op.CastLike(embedding, scale) for embedding in embeddings))
    y = op.LayerNormalization(embedding_sum, scale, upcast(op, beta), epsilon=epsilon)
    return [op.CastLike(y, gamma), _emit_mask_lengths(op, input_ids, mask), op.CastLike(embedding_sum, gamma)]


@expansion("QEmbedLayerNormalization", outputs=2)
def q_embed_layer_normalization(
    op: Builder,
    input_ids: Int32,
    segment_ids: OptionalInt32,
    word_embedding: Quantized,
    position_embedding: Quantized,
    segment_embedding: OptionalQuantized,
    gamma: Quantized,
    beta: Quantized,
    mask: OptionalInt32,
    word_scale: Scale,
    position_scale: Scale,
    segment_scale: OptionalScale,
    gamma_scale: Scale,
    beta_scale: Scale,
    word_zero: ZeroPoint,
    position_zero: ZeroPoint,
    segment_zero: OptionalZeroPoint,
    gamma_zero: ZeroPoint,
    beta_zero: ZeroPoint,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    def dequantize(x: Value, scale: Value | None, zero_point: Value | None) -> Value:
        if scale is None:
            raise InvalidArgument("its input 'segment_embedding' needs the input 'segment_scale'")
        return op.DequantizeLinear(x, to_scalar(op, scale), zero_point and to_scalar(op, zero_point))

    embeddings = _gather_embeddings(
        op, input_ids, segment_ids, None, word_embedding, position_embedding, segment_embedding, gamma, beta
    )
    scales = [word_scale, position_scale, segment_scale]
    zero_points = [word_zero, position_zero, segment_zero]
    embedding_sum = _sum_embeddings(op, *map(dequantize, embeddings, scales, zero_points))
    gamma = dequantize(gamma, gamma_scale, gamma_zero)
    beta = dequantize(beta, beta_scale, beta_zero)
    return [op.LayerNormalization(embedding_sum, gamma, beta, epsilon=epsilon), _emit_mask_lengths(op, input_ids, mask)]
