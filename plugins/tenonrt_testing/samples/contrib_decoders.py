"""GroupQueryAttention and RotaryEmbedding of com.microsoft."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample
from tenonrt_testing.samples.contrib_attention import make_unit_tensor, to_int32
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array

OPTIONAL = "cos sin positions bias sink k_scale v_scale q_norm k_norm valid".split()
ROTARY_CACHES: dict[str, Any] = {"cos": make_unit_tensor(12, 8), "sin": make_unit_tensor(12, 8), "do_rotary": 1}
POSITIONS = np.array([[0, 1, 2], [7, 3, 11]])


def make_gqa_sample(
    query_count: int, sequence_lengths: list[int], capacity: int | None, total: int = 0, **overrides: Any
) -> Sample:
    """`query_count` queries for each sequence, which then has its `sequence_lengths`. The past holds `capacity` keys.

    `overrides` holds attributes, names in `OPTIONAL`, `past` for another past, and `keys`, where None means packed QKV.
    """
    batch = len(sequence_lengths)
    keys = overrides.pop("keys", query_count)
    past = overrides.pop("past", None if capacity is None else make_unit_tensor(batch, 2, capacity, 16))
    new_keys = (
        [make_unit_tensor(batch, query_count, 128), None, None]
        if keys is None
        else [make_unit_tensor(batch, query_count, 64), *[make_unit_tensor(batch, keys, 32)] * 2]
    )
    rest = [
        to_int32(sequence_lengths) - 1,
        to_int32([total or max(sequence_lengths)]),
        *(overrides.pop(name, None) for name in OPTIONAL),
    ]
    while rest[-1] is None:
        rest.pop()
    attributes = {"num_heads": 4, "kv_num_heads": 2} | overrides
    return make_contrib_sample("GroupQueryAttention", *new_keys, past, past, *rest, **attributes).outputs(
        3 + ("qk_output" in overrides)
    )


def make_quantized_cache_sample(
    query_count: int, sequence_lengths: list[int], bits: int, scale_type: str, **overrides: Any
) -> Sample:
    past = (
        draw_array(np.int8, -128, 127, len(sequence_lengths), 2, 6, 16)
        if bits == 8
        else draw_array(np.uint8, 0, 255, len(sequence_lengths), 2, 6, 8)
    )
    scale = draw_array(np.float32, 1.5, 2.5, *([1] if scale_type == "PER_TENSOR" else [1, 2, 1, 16])) / 2**bits
    quantization: dict[str, Any] = {"k_quant_type": scale_type, "v_quant_type": scale_type, "kv_cache_bit_width": bits}
    overrides = {"k_scale": scale, "v_scale": scale * 1.1} | quantization | overrides
    return make_gqa_sample(query_count, sequence_lengths, 6, past=past, **overrides)


def make_rotary_sample(x: Any, positions: Any, width: int = 4, **attributes: Any) -> Sample:
    return make_contrib_sample(
        "RotaryEmbedding", x, positions, make_unit_tensor(12, width), make_unit_tensor(12, width), **attributes
    )


STEPS = [(3, [3, 3], 0), (3, [3, 2], 8), (1, [5, 5], 4), (1, [6, 2], 8), (3, [7], 4), (2, [5], 8)]
"""A prefill, a padded one in a buffer, a decode step, a ragged one in a buffer, and a second prefill in each cache."""
SAMPLES = [
    *(make_gqa_sample(*step, **ROTARY_CACHES) for step in STEPS),
    *(make_gqa_sample(*step, causal=0) for step in STEPS[1::3]),
    *(make_gqa_sample(*step, local_window_size=2) for step in (STEPS[0], STEPS[3])),
    make_gqa_sample(3, [3, 3], None),
    make_gqa_sample(1, [1], 0, **ROTARY_CACHES),
    *(make_gqa_sample(*step, keys=None, rotary_interleaved=1, **ROTARY_CACHES) for step in STEPS[1:3]),
    make_gqa_sample(1, [5, 5], 4, cos=make_unit_tensor(12, 8), sin=make_unit_tensor(12, 8), scale=0.5, softcap=0.7),
    make_gqa_sample(3, [3, 3], 0, positions=POSITIONS + np.array([[4], [0]]), **ROTARY_CACHES),
    make_gqa_sample(1, [5, 3], 4, positions=POSITIONS[:, 2:], **ROTARY_CACHES),
    make_gqa_sample(3, [7], 4, positions=POSITIONS[1:], **ROTARY_CACHES),
    make_gqa_sample(1, [5, 3], 4, positions=POSITIONS[:, ::-1], **ROTARY_CACHES),
    make_gqa_sample(2, [6], 4, positions=POSITIONS[1:], **ROTARY_CACHES),
    make_gqa_sample(3, [7], 4, positions=POSITIONS[1:, :2], **ROTARY_CACHES).refused("width of position_ids"),
    *(make_gqa_sample(3, [3, 2], 8, bias=make_unit_tensor(*shape, 3, 3)) for shape in [(2, 4), (1, 4), (2, 1)]),
    make_gqa_sample(1, [6, 2], 8, bias=make_unit_tensor(2, 1, 1, 6), softcap=1.5),
    make_gqa_sample(3, [7], 4, sink=make_unit_tensor(4)),
    make_gqa_sample(1, [6, 2], 8, smooth_softmax=1),
    *(
        make_gqa_sample(3, [7], 4, qk_output=mode, bias=make_unit_tensor(1, 1, 3, 7), local_window_size=4)
        for mode in (1, 2)
    ),
    *(make_gqa_sample(count, [5], 5, keys=0, **ROTARY_CACHES) for count in (1, 5)),
    make_gqa_sample(3, [7, 4], 8, 8, valid=to_int32([3, 3]), **ROTARY_CACHES),
    *(make_quantized_cache_sample(3, [3, 2], bits, mode) for bits, mode in [(4, "PER_TENSOR"), (8, "PER_CHANNEL")]),
    *(make_quantized_cache_sample(1, [6, 2], bits, mode) for bits, mode in [(8, "PER_TENSOR"), (4, "PER_CHANNEL")]),
    *(
        make_gqa_sample(count, ends, 3, sliding_window_cache=1, local_window_size=3, **form)
        for count, ends, form in [
            (5, [5], {}),
            (1, [9, 4], ROTARY_CACHES),
            (4, [11], {"bias": make_unit_tensor(1, 4, 4, 11)}),
        ]
    ),
    make_gqa_sample(1, [6, 2], 8, 5).refused("seqlens_k is 5, but must lie between 0 and 4"),
    make_gqa_sample(1, [6, 0], 8).refused("seqlens_k is -1"),
    make_gqa_sample(1, [6], 4).refused("past tokens, by seqlens_k, is 5"),
    make_gqa_sample(1, [6], None).refused("past tokens, by seqlens_k, is 5"),
    make_gqa_sample(1, [6], 5, keys=0).refused("cached tokens, by seqlens_k, is 6|broadcast"),
    make_gqa_sample(1, [13], 12, **ROTARY_CACHES).refused("a position is 12"),
    make_gqa_sample(2, [5], 8, valid=to_int32([3])).refused("query_seqlens is 3"),
    make_gqa_sample(2, [5], 8, keys=3).refused("new keys and of queries"),
    make_gqa_sample(1, [5], 4, do_rotary=1).refused("needs the inputs 'cos_cache'"),
    make_gqa_sample(1, [5], 4, cos=make_unit_tensor(12, 9), sin=make_unit_tensor(12, 9), do_rotary=1).refused(
        "head size must be at least|cos_cache"
    ),
    make_gqa_sample(1, [5], 4, kv_num_heads=3).refused("multiple of kv_num_heads"),
    make_gqa_sample(1, [5], 4, past=make_unit_tensor(1, 4, 4, 16)).refused("input 'past_key'"),
    make_gqa_sample(1, [5], 4, sink=make_unit_tensor(2)).refused("input 'head_sink'"),
    make_gqa_sample(1, [5], 4, bias=make_unit_tensor(1, 1, 1, 1)).refused("attention_bias"),
    make_gqa_sample(1, [5], 4, local_window_size=2, causal=0).refused("local_window_size is 2"),
    make_gqa_sample(1, [5], 2, local_window_size=3, sliding_window_cache=1).refused("for this window"),
    make_quantized_cache_sample(1, [5], 8, "PER_TENSOR", v_scale=None).refused("needs the inputs 'k_scale'"),
    make_quantized_cache_sample(1, [5], 8, "NONE").refused("the dtype of a past"),
    *(
        make_rotary_sample(x, positions, interleaved=interleaved)
        for x in (make_unit_tensor(2, 3, 24), make_unit_tensor(2, 4, 3, 8))
        for positions in (POSITIONS, np.array([5]))
        for interleaved in (0, 1)
    ),
    make_rotary_sample(make_unit_tensor(2, 3, 24), np.array(9), num_heads=3, scale=2.0, is_packed_batching=1),
    make_rotary_sample(make_unit_tensor(2, 3, 24), POSITIONS, num_heads=2, rotary_embedding_dim=8),
    make_rotary_sample(make_unit_tensor(2, 2, 3, 12), POSITIONS, num_heads=2, rotary_embedding_dim=8, interleaved=1),
    make_rotary_sample(make_unit_tensor(2, 3, 24), POSITIONS, width=6, num_heads=2, rotary_embedding_dim=8),
    make_rotary_sample(make_unit_tensor(2, 3, 24), POSITIONS + 1).refused("a position is 12"),
    make_rotary_sample(make_unit_tensor(2, 3, 24), POSITIONS - 1).refused("a position is -1"),
    make_rotary_sample(make_unit_tensor(2, 3, 24), POSITIONS[0]).refused("a first position"),
    make_rotary_sample(make_unit_tensor(2, 4, 24), POSITIONS).refused("input 'position_ids'"),
    make_rotary_sample(make_unit_tensor(2, 3, 20), POSITIONS).refused("twice the caches' width"),
    make_rotary_sample(make_unit_tensor(2, 3, 24), POSITIONS, rotary_embedding_dim=8).refused(
        "num_heads must be given"
    ),
    make_rotary_sample(make_unit_tensor(3, 24), POSITIONS).refused("rank 3 or 4"),
]
