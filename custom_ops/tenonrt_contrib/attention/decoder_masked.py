"""DecoderMaskedMultiHeadAttention: MultiHeadAttention for one token, as in the decoder graphs of beam search."""

from onnx_ir import Value

from tenonrt.plugin import Builder, InvalidArgument, exact_quotient
from tenonrt_contrib.primitives import require_input_shape
from tenonrt_contrib.schema import DOMAIN, Float, OptionalFloat, OptionalInt32, expansion


@expansion("DecoderMaskedMultiHeadAttention", outputs=4)
def decoder_masked_multi_head_attention(
    op: Builder,
    query: Float,
    key: OptionalFloat,
    value: OptionalFloat,
    mask_index: OptionalInt32,
    attention_bias: OptionalFloat,
    past_key: OptionalFloat,
    past_value: OptionalFloat,
    past_sequence_length: OptionalInt32,
    beam_width: OptionalInt32,
    cache_indirection: OptionalInt32,
    bias: OptionalFloat,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    output_qk: int = 0,
) -> tuple[Value, ...]:
    """The shape of `cache_indirection` determines the number of beams, so `beam_width` is not read."""
    hidden_size = require_input_shape(op, query, [None, 1, None], "query")[2]
    if past_key is not None and not (past_present_share_buffer and past_sequence_length):
        raise InvalidArgument("its input 'past_key' needs past_present_share_buffer=1 and 'past_sequence_length'")
    if key is None and value is None:
        exact_quotient(hidden_size, 3, "the packed hidden size", "the number of its parts")
        query, key, value = op.Split(query, axis=2, num_outputs=3, outputs=3)
    return op.MultiHeadAttention(
        query,
        key,
        value,
        bias,
        mask_index,
        attention_bias,
        past_key,
        past_value,
        past_sequence_length,
        cache_indirection,
        domain=DOMAIN,
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
        outputs=4,
    )
