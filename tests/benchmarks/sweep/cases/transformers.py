"""Attention, embeddings, recurrent token mixers, experts and text generation."""

import numpy as np

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.operands import (
    draw_bytes,
    draw_floats,
    draw_int8_weights,
    draw_integers,
    draw_packed_weights,
    draw_scales,
    draw_weights,
    feed,
)
from tests.support import generation_models

_HEAD_SIZE = 32
_VOCABULARY_SIZE = 1000
_EXPERT_COUNT = 8


def list_cases(size):
    return [
        *_list_attention_cases(size),
        *_list_embedding_cases(size),
        *_list_token_mixer_cases(size),
        *_list_expert_cases(size),
        *_list_decoding_cases(size),
        *(case.at_opset(18) for case in _list_search_cases(size)),
    ]


def _list_attention_cases(size):
    batch = size.batch
    tokens = size.tokens
    hidden = size.hidden
    head_count = hidden // _HEAD_SIZE
    states = draw_floats(batch, tokens, hidden)
    heads = draw_floats(batch, head_count, tokens, _HEAD_SIZE)
    token = draw_floats(batch, 1, hidden)
    bias = draw_weights(3 * hidden)
    grouped = {"num_heads": head_count, "kv_num_heads": head_count // 2}
    grouped_states = draw_floats(batch, tokens, hidden // 2)
    grouped_token = draw_floats(batch, 1, hidden // 2)
    past = draw_floats(batch, head_count // 2, tokens, _HEAD_SIZE)
    prefill_lengths = [feed([tokens - 1] * batch, np.int32), feed([tokens], np.int32)]
    decode_lengths = [feed([tokens] * batch, np.int32), feed([tokens + 1], np.int32)]
    quantized_operands = [draw_bytes(batch, tokens, hidden), draw_int8_weights(hidden, 3 * hidden), bias, 0.01, 0.002]
    block_count = -(-tokens // 16)
    block_rows, block_columns = np.tril_indices(block_count)
    block_layout = [np.int32([np.searchsorted(block_rows, range(block_count + 1))]), np.int32([block_columns])]
    sparse_cache = feed(np.zeros((batch, head_count // 2, tokens, _HEAD_SIZE), np.float32))
    sparse_operands = [states, grouped_states, grouped_states, sparse_cache, sparse_cache, *block_layout]
    sparse_lengths = [feed([tokens], np.int32), feed([tokens] * batch, np.int32)]
    return [
        Case("Attention", heads, heads, heads, is_causal=1),
        make_contrib_case("Attention", states, draw_weights(hidden, 3 * hidden), bias, num_heads=head_count),
        make_contrib_case("QAttention", *quantized_operands, None, np.uint8(128), num_heads=head_count),
        make_contrib_case("MultiHeadAttention", states, states, states, num_heads=head_count),
        make_contrib_case("DecoderMaskedMultiHeadAttention", token, heads, heads, num_heads=head_count),
        make_contrib_case(
            "GroupQueryAttention", states, grouped_states, grouped_states, None, None, *prefill_lengths, **grouped
        ).replace(variant="prefill", output_count=3),
        make_contrib_case(
            "GroupQueryAttention", token, grouped_token, grouped_token, past, past, *decode_lengths, **grouped
        ).replace(variant="decode", output_count=3),
        make_contrib_case(
            "SparseAttention", *sparse_operands, *sparse_lengths, sparse_block_size=16, **grouped
        ).replace(output_count=3, shared_buffers={"y1": "input3", "y2": "input4"}),
    ]


def _list_embedding_cases(size):
    token_dims = (size.batch, size.tokens)
    hidden = size.hidden
    head_count = hidden // _HEAD_SIZE
    states = draw_floats(*token_dims, hidden)
    positions = draw_integers(*token_dims, high=512)
    rotary_cache = draw_weights(512, _HEAD_SIZE // 2, low=-1, high=1)
    ids = [draw_integers(*token_dims, high=high, dtype=np.int32) for high in (_VOCABULARY_SIZE, 2)]
    table_shapes = [(_VOCABULARY_SIZE, hidden), (512, hidden), (2, hidden), (hidden,), (hidden,)]
    mask = feed(np.ones(token_dims, np.int32))
    quantized_tables = [draw_packed_weights(*shape) for shape in table_shapes]
    hash_parameters = [[1000003, 2147483629, 77], [100003, 100019, 100043, 100049]]
    hash_attributes = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 0}
    return [
        Case("RotaryEmbedding", states, rotary_cache, rotary_cache, positions, num_heads=head_count),
        make_contrib_case("RotaryEmbedding", states, positions, rotary_cache, rotary_cache),
        make_contrib_case(
            "MRotaryEmbedding",
            states,
            draw_integers(3, *token_dims, high=512),
            rotary_cache,
            rotary_cache,
            mrope_section=[4, 6, 6],
            num_heads=head_count,
        ),
        make_contrib_case(
            "EmbedLayerNormalization", *ids, *(draw_weights(*shape) for shape in table_shapes), mask
        ).replace(output_count=2),
        make_contrib_case(
            "QEmbedLayerNormalization", *ids, *quantized_tables, mask, *[0.01] * 5, *[np.uint8(128)] * 5
        ).replace(output_count=2),
        make_contrib_case("NGramHashMapping", positions, *hash_parameters, **hash_attributes).replace(output_count=2),
        make_contrib_case(
            "VarlenNGramHashMapping",
            draw_integers(size.batch * size.tokens),
            *hash_parameters,
            _feed_offsets(size),
            **hash_attributes,
        ).replace(output_count=2),
    ]


def _feed_offsets(size):
    return feed(np.arange(size.batch + 1) * size.tokens, np.int32)


def _list_token_mixer_cases(size):
    token_dims = (size.batch, size.tokens)
    hidden = size.hidden
    head_count = hidden // _HEAD_SIZE
    states = draw_floats(*token_dims, hidden, low=-0.2, high=0.2)
    heads = draw_floats(*token_dims, head_count, _HEAD_SIZE, low=-0.2, high=0.2)
    memory = draw_floats(size.batch, head_count, _HEAD_SIZE, _HEAD_SIZE)
    gates = [draw_floats(*token_dims, head_count, high=0), draw_floats(*token_dims, head_count, low=0)]
    filters = draw_weights(hidden, 1, 4)
    convolution_tail = [draw_weights(hidden), draw_floats(size.batch, hidden, 3)]
    packed_states = draw_floats(size.batch * size.tokens, hidden)
    cases = [
        make_contrib_case(
            "LinearAttention", states, states, states, memory, *gates, q_num_heads=head_count, kv_num_heads=head_count
        ),
        make_contrib_case("GatedDeltaNet", heads, heads, heads, None, *gates, memory),
        make_contrib_case(
            "CausalConvWithState",
            draw_floats(size.batch, hidden, size.tokens),
            filters,
            *convolution_tail,
            activation="silu",
        ),
        make_contrib_case(
            "VarlenCausalConvWithState",
            packed_states,
            filters,
            _feed_offsets(size),
            *convolution_tail,
            activation="silu",
        ),
    ]
    return [case.replace(output_count=2) for case in cases]


def _list_expert_cases(size):
    width = size.hidden // 2
    routed_tokens = [draw_floats(size.tokens, width), draw_floats(size.tokens, _EXPERT_COUNT)]
    weights = [draw_weights(_EXPERT_COUNT, 2 * width, width), None, draw_weights(_EXPERT_COUNT, width, width)]
    quantized_weights = [
        operand
        for row_count in (2 * width, width)
        for operand in (
            draw_packed_weights(_EXPERT_COUNT, row_count, width // 2),
            draw_scales(_EXPERT_COUNT, row_count),
            None,
        )
    ]
    attributes = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    return [
        make_contrib_case("MoE", *routed_tokens, *weights, **attributes),
        make_contrib_case("QMoE", *routed_tokens, *quantized_weights, **attributes),
        make_contrib_case(
            "MoEGroupRouter", draw_floats(size.tokens, 64), draw_weights(64), top_k=4, n_group=8, topk_group=4
        ),
    ]


def _list_decoding_cases(size):
    history = draw_integers(size.batch, size.tokens, high=10)
    source = draw_integers(4 * size.tokens, high=10)
    return [
        make_contrib_case("NGramRepeatBlock", history, draw_floats(size.batch, 8 * size.pixels), ngram_size=2),
        make_contrib_case(
            "BifurcationDetector", source, draw_integers(size.tokens, high=10), feed([0], np.int64)
        ).replace(output_count=2),
    ]


def _list_search_cases(size):
    weights = generation_models.generate_weights(eos_bias=-20.0)
    prompts = draw_integers(size.batch, 4, low=5, high=generation_models.VOCAB_SIZE, dtype=np.int32)
    features = draw_floats(size.batch, generation_models.FEATURE_COUNT, 5)
    lengths = [feed([length], np.int32) for length in (8 + size.tokens // 4, 0)]
    beams = [feed([3], np.int32), feed([1], np.int32), feed([1], np.float32)]
    token_ids = {"eos_token_id": generation_models.EOS, "pad_token_id": generation_models.PAD}
    gpt = {"decoder": generation_models.build_gpt_decoder(weights), **token_ids}
    whisper = {
        "encoder": generation_models.build_encoder(weights, is_whisper=True),
        "decoder": generation_models.build_cross_attention_decoder(weights, is_whisper=True),
        "model_type": 2,
        "decoder_start_token_id": generation_models.START,
        **token_ids,
    }
    return [
        make_contrib_case("GreedySearch", prompts, *lengths, **gpt),
        make_contrib_case("Sampling", prompts, *lengths, top_p=0.8, **gpt).replace(is_random=True),
        make_contrib_case("BeamSearch", prompts, *lengths, *beams, **gpt),
        make_contrib_case("WhisperBeamSearch", features, *lengths, *beams, **whisper),
    ]
