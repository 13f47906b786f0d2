"""Samples of the attention operators."""

from typing import Any

import numpy as np
import onnx

from tenonrt_testing import Sample, tensor

Q = tensor(2, 4, 3, 4, low=-1, high=1)
K = tensor(2, 2, 5, 4, low=-1, high=1)
V = tensor(2, 2, 5, 3)
PAST = tensor(2, 2, 2, 4, low=-1, high=1), tensor(2, 2, 2, 3)
PACKED = tensor(2, 3, 16, low=-1, high=1), tensor(2, 5, 8, low=-1, high=1), tensor(2, 5, 6)
MASK_WITH_EMPTY_ROW = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 0, 0, 0, 1]], bool)
ONE = [[[[1]]]]
KEYS = [[[[0], [0]]]]
TOKENS = tensor(2, 5, 8, low=-0.5, high=0.5), tensor(2, 5, 4, low=-0.5, high=0.5), tensor(2, 5, 6)
DECAY = tensor(2, 5, 2, high=0)
BETA = tensor(2, 5, 2, low=0, high=1)


def _make_flex_sample(**attributes: Any) -> Sample:
    return Sample("ai.onnx.preview::FlexAttention", Q, K, V, **attributes)


def _parse_graph(body: str) -> onnx.GraphProto:
    return onnx.parser.parse_graph(f"modifier (float[B, H, L, S] x) => (float[?, ?, ?, ?] y) {{ {body} }}")


def _make_linear_sample(*operands: Any, **attributes: Any) -> Sample:
    return Sample("LinearAttention", *operands, **{"q_num_heads": 4, "kv_num_heads": 2} | attributes).outputs(2)


SAMPLES = [
    Sample("Attention", Q, K, V),
    Sample("Attention", *PACKED, q_num_heads=4, kv_num_heads=2, is_causal=1, scale=0.25),
    Sample("Attention", Q, K, V, MASK_WITH_EMPTY_ROW),
    Sample("Attention", Q, K, V, tensor(4, 1, 5), softcap=0.5),
    Sample("Attention", Q, K, V, None, *PAST, is_causal=1).outputs(3),
    *(
        Sample("Attention", Q, K, V, tensor(2, 1, 3, 7), *PAST, softcap=2.0, qk_matmul_output_mode=mode)
        .outputs(4)
        .over(U=[np.float32])
        for mode in (1, 2, 3)
    ),
    Sample("Attention", Q, K, V, MASK_WITH_EMPTY_ROW, qk_matmul_output_mode=3)
    .outputs(4)
    .over(np.float32, T2=[np.float32]),
    Sample("Attention", ONE, [[[[8]]]], ONE, softcap=1.0)
    .outputs(4)
    .gives(lambda q, k, v: (v, k, v, k.astype(q.dtype)), because="Mode 0 is the product before the softcap."),
    Sample("Attention", Q, K, V, None, None, None, [5, 2], is_causal=1),
    Sample("Attention", Q, K, V, MASK_WITH_EMPTY_ROW[:, :4], None, None, [4, 3]),
    Sample("Attention", ONE, KEYS, [[[[2], [4]]]], np.ones((1, 1), bool))
    .opsets(last=23)
    .gives([[[[3]]]], because="In version 23 the mask is broadcast."),
    Sample("Attention", ONE, KEYS, [[[[2], [4]]]], np.ones((1, 1), bool))
    .opsets(24)
    .gives([[[[2]]]], because="From version 24 a short mask is padded with negative infinity."),
    Sample("Attention", Q, K, V, left_window_size=1, right_window_size=1),
    Sample("Attention", Q, K, V, None, *PAST, left_window_size=2, right_window_size=1, is_causal=1).outputs(3),
    Sample("Attention", Q, K, V, None, None, None, [1, 5], left_window_size=0, right_window_size=0),
    Sample("Attention", Q, K, V, softmax_precision=11),
    Sample("Attention", tensor(2, 4, 0, 4), K, V),
    Sample("Attention", Q, tensor(2, 2, 0, 4), tensor(2, 2, 0, 3)).gives(
        np.zeros((2, 4, 3, 3)), because="A query that attends no key gives a row of zeros."
    ),
    Sample("Attention", *PACKED).refused("q_num_heads must be given"),
    Sample("Attention", Q, *PACKED[1:]).refused("one rank"),
    Sample("Attention", tensor(2, 3, 3, 4), K, V).refused("multiple of the count of key heads"),
    Sample("Attention", Q, K, PAST[1]).refused("the values"),
    Sample("Attention", Q, K, V, tensor(3, 6)).refused("mask"),
    Sample("Attention", Q, K, V, None, PAST[0]).refused("given together"),
    Sample("Attention", Q, K, V, qk_matmul_output_mode=4).refused("qk_matmul_output_mode"),
    Sample("Attention", Q, K, V, left_window_size=-2).refused("window size"),
    _make_flex_sample().over(np.float32, np.float16, "bfloat16"),
    _make_flex_sample(scale=0.25, softmax_precision=11),
    _make_flex_sample(score_mod=_parse_graph("y = Tanh(x)"), prob_mod=_parse_graph("y = Mul(x, x)")).over(
        np.float32, np.float16
    ),
    _make_flex_sample(score_mod=_parse_graph("y = Transpose(x)")).over(np.float32).refused("score_mod"),
    Sample("ai.onnx.preview::FlexAttention", *PACKED).refused("rank 4"),
    Sample("RotaryEmbedding", Q, tensor(2, 3, 2), tensor(2, 3, 2)),
    Sample("RotaryEmbedding", Q, tensor(6, 2), tensor(6, 2), [[0, 5, 2], [1, 1, 4]], interleaved=1),
    *(
        Sample(
            "RotaryEmbedding",
            PACKED[0],
            *[tensor(2, 3, 3)] * 2,
            num_heads=2,
            rotary_embedding_dim=6,
            interleaved=interleaved,
        )
        for interleaved in (0, 1)
    ),
    Sample("RotaryEmbedding", tensor(2, 4, 0, 4), tensor(2, 0, 2), tensor(2, 0, 2)),
    Sample("RotaryEmbedding", Q, tensor(6, 2), tensor(6, 2), [[0, 6, 2], [1, 1, 4]]).refused("index 6 is outside"),
    Sample("RotaryEmbedding", Q, tensor(2, 3, 4), tensor(2, 3, 4)).refused("cos_cache"),
    Sample("RotaryEmbedding", Q, tensor(2, 3, 1), tensor(2, 3, 1), rotary_embedding_dim=3).refused("rotated size"),
    _make_linear_sample(*TOKENS, update_rule="linear"),
    _make_linear_sample(*TOKENS, tensor(2, 2, 2, 3), tensor(2, 5, 4, high=0), update_rule="gated", scale=0.25),
    _make_linear_sample(*TOKENS, None, None, tensor(2, 5, 1, low=0, high=1), update_rule="delta"),
    _make_linear_sample(*TOKENS, tensor(2, 2, 2, 3), DECAY, BETA).outputs(3),
    _make_linear_sample(*[TOKENS[1]] * 3, None, DECAY, BETA, q_num_heads=1, kv_num_heads=1, v_num_heads=2),
    _make_linear_sample(
        tensor(2, 0, 8), tensor(2, 0, 4), tensor(2, 0, 6), tensor(2, 2, 2, 3), update_rule="linear"
    ).opsets(29),
    _make_linear_sample(*TOKENS).refused("'decay' must be given"),
    _make_linear_sample(*TOKENS, None, tensor(2, 5, 3), BETA).refused("last size of decay"),
    _make_linear_sample(*TOKENS, update_rule="linear", q_num_heads=6).refused("multiple of q_num_heads"),
]
