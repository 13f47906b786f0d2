"""Attention, MultiHeadAttention and QAttention of com.microsoft, with each form of mask and of past."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array


def make_unit_tensor(*shape: int) -> Any:
    return tensor(*shape, low=-1, high=1)


def to_int32(values: Any) -> Any:
    return np.array(values, np.int32)


def make_masks(keys: int) -> list[Any]:
    """For 2 sequences of 3 queries: ends, ends and starts, ends and offsets, keys, and pairs."""
    pairs = np.arange(6 * keys).reshape(2, 3, keys) % 4 != 1
    pairs[..., 0] = True
    offsets = [keys, 2, 0, 3, 6, 0, keys, 2 * keys]
    return list(map(to_int32, [[keys, 2], [keys, 2, 0, 0], offsets, pairs[:, 1], pairs]))


def make_attention_sample(*optional_inputs: Any, width: int = 24, **attributes: Any) -> Sample:
    return make_contrib_sample(
        "Attention",
        make_unit_tensor(2, 3, 6),
        make_unit_tensor(6, width),
        make_unit_tensor(width),
        *optional_inputs,
        **{"num_heads": 2} | attributes,
    )


def make_multi_head_sample(*optional_inputs: Any, keys: int = 3, **attributes: Any) -> Sample:
    operands = make_unit_tensor(2, 3, 8), make_unit_tensor(2, keys, 8), make_unit_tensor(2, keys, 8)
    return make_contrib_sample("MultiHeadAttention", *operands, *optional_inputs, **{"num_heads": 2} | attributes)


def make_shared_buffer_sample(past_length: int, beams: Any, mask: Any = None) -> Sample:
    """One more token for 2 sequences of 2 beams, in buffers of 5."""
    operands = (
        *[make_unit_tensor(4, 1, 8)] * 3,
        make_unit_tensor(24),
        mask,
        None,
        *[make_unit_tensor(4, 2, 5, 4)] * 2,
        to_int32([past_length]),
        beams,
    )
    return make_contrib_sample("MultiHeadAttention", *operands, num_heads=2).outputs(3)


def compute_packed_attention(*packed_inputs: Any) -> Any:
    """Plain attention, on inputs of [batch, length, heads, some of the three, head size]."""
    q, k, v = np.concatenate([x.reshape(2, 3, 2, -1, 4) for x in packed_inputs], 3).transpose(3, 0, 2, 1, 4)
    powers = np.exp(q @ k.swapaxes(2, 3) / 2)
    return (powers / powers.sum(3, keepdims=True) @ v).swapaxes(1, 2).reshape(2, 3, 8)


def make_quantized_sample(*optional_inputs: Any, weights: Any = np.int8, columns: int = 1, **attributes: Any) -> Sample:
    """The weights have 7 bits, since onnxruntime's products saturate on some processors."""
    operands = (
        draw_array(np.uint8, 100, 156, 2, 3, 6),
        draw_array(weights, 0, 63, 6, 24),
        make_unit_tensor(24),
        np.float32(0.01),
    )
    return make_contrib_sample(
        "QAttention",
        *operands,
        draw_array(np.float32, 0.01, 0.02, columns),
        *optional_inputs,
        num_heads=2,
        **attributes,
    )


PAST = make_unit_tensor(2, 2, 2, 2, 4)
PASTS = [make_unit_tensor(2, 2, 2, 4)] * 2
BEAMS = to_int32([[[0, 1, 1, 0, 0], [1, 1, 0, 0, 0]], [[1, 0, 0, 0, 0], [0, 0, 1, 0, 0]]])
SAMPLES = [
    make_attention_sample(),
    make_attention_sample(scale=0.2).outputs(2),
    make_attention_sample(width=28, qkv_hidden_sizes=[8, 8, 12]),
    *(make_attention_sample(mask, unidirectional=causal) for mask, causal in zip([None, *make_masks(3)], [1, 0] * 3)),
    *(
        make_attention_sample(mask, PAST, unidirectional=causal).outputs(2)
        for mask, causal in zip([None, *make_masks(5)], [0, 1] * 3)
    ),
    make_attention_sample(to_int32([3, 9, 1, 2])),
    make_attention_sample(to_int32([[1], [1]])),
    make_attention_sample(to_int32([2, 0]), mask_filter_value=-1.5),
    make_attention_sample(to_int32([[0, 1, 1], [0, 0, 0]]), mask_filter_value=-3.4028234663852886e38, unidirectional=1),
    make_attention_sample(None, make_unit_tensor(2, 2, 2, 0, 4), unidirectional=1).outputs(2),
    *(
        make_attention_sample(make_masks(3)[3], None, make_unit_tensor(*shape, 3, 3))
        for shape in [(2, 2), (1, 2), (2, 1)]
    ),
    make_attention_sample(num_heads=3).refused("multiple of num_heads"),
    make_attention_sample(width=25).refused("multiple of three"),
    make_attention_sample(qkv_hidden_sizes=[8, 4, 12]).refused("the first two equal"),
    make_attention_sample(qkv_hidden_sizes=[4, 4, 4]).refused("the sum of qkv_hidden_sizes"),
    make_attention_sample(to_int32([1, 2, 3])).refused("its mask has size"),
    make_attention_sample(make_masks(5)[3]).refused("its mask has shape"),
    make_attention_sample(np.ones((2, 1, 3, 3), np.int32)).refused("rank 1, 2 or 3"),
    make_attention_sample(None, make_unit_tensor(2, 2, 1, 2, 4)).outputs(2).refused("input 'past'"),
    make_attention_sample(None, None, make_unit_tensor(2, 2, 3, 4)).refused("input 'attention_bias'"),
    make_attention_sample(do_rotary=1).refused("'do_rotary' is only for"),
    make_multi_head_sample(),
    make_multi_head_sample(make_unit_tensor(24), keys=5, scale=0.3).outputs(3),
    make_contrib_sample(
        "MultiHeadAttention",
        make_unit_tensor(2, 3, 8),
        make_unit_tensor(2, 5, 8),
        make_unit_tensor(2, 5, 12),
        make_unit_tensor(28),
        num_heads=2,
    ),
    make_contrib_sample(
        "MultiHeadAttention",
        make_unit_tensor(2, 3, 8),
        make_unit_tensor(2, 2, 5, 4),
        make_unit_tensor(2, 2, 5, 4),
        make_unit_tensor(24),
        make_masks(5)[3],
        num_heads=2,
    ),
    make_contrib_sample(
        "MultiHeadAttention",
        make_unit_tensor(2, 1, 8),
        make_unit_tensor(2, 4, 8),
        make_unit_tensor(2, 4, 8),
        num_heads=2,
        unidirectional=1,
    ),
    make_multi_head_sample(keys=5, unidirectional=1),
    *(make_multi_head_sample(None, make_masks(3)[form], unidirectional=form % 2) for form in (0, 2, 3, 4)),
    *(
        make_multi_head_sample(make_unit_tensor(24), make_masks(5)[form], None, *PASTS, unidirectional=1).outputs(3)
        for form in (0, 3, 4)
    ),
    make_multi_head_sample(
        None, make_masks(5)[3], make_unit_tensor(1, 2, 3, 5), *PASTS, mask_filter_value=-2.0
    ).outputs(3),
    make_multi_head_sample(None, None, make_unit_tensor(2, 1, 3, 3)),
    make_shared_buffer_sample(3, BEAMS),
    make_shared_buffer_sample(2, BEAMS, to_int32([[0, 1, 1]] * 2 + [[1, 1, 1]] * 2)),
    *(
        make_contrib_sample("MultiHeadAttention", *packs, num_heads=2).gives(
            compute_packed_attention, because="only GPU kernels take packs"
        )
        for packs in [[make_unit_tensor(2, 3, 2, 3, 4)], [make_unit_tensor(2, 3, 8), make_unit_tensor(2, 3, 2, 2, 4)]]
    ),
    make_shared_buffer_sample(5, BEAMS).refused("past and new keys is 6"),
    make_shared_buffer_sample(3, BEAMS * 2).refused("a beam in cache_indirection is 2"),
    make_multi_head_sample(num_heads=3).refused("multiple of num_heads"),
    make_multi_head_sample(make_unit_tensor(16)).refused("input 'bias'"),
    make_multi_head_sample(None, make_masks(5)[3]).refused("its mask has shape"),
    make_multi_head_sample(None, None, None, PASTS[0]).refused("or neither"),
    make_multi_head_sample(None, None, None, PASTS[0], make_unit_tensor(2, 2, 3, 4)).refused("input 'past_value'"),
    make_contrib_sample(
        "MultiHeadAttention",
        make_unit_tensor(2, 3, 8),
        make_unit_tensor(2, 5, 8),
        make_unit_tensor(2, 4, 8),
        num_heads=2,
    ).refused("share with"),
    make_contrib_sample("MultiHeadAttention", make_unit_tensor(2, 3, 8), num_heads=2).refused("must have rank 5"),
    make_quantized_sample(None, np.uint8(128)),
    make_quantized_sample(make_masks(3)[0], np.uint8(120), np.uint8(30), weights=np.uint8, scale=0.2),
    make_quantized_sample(
        make_masks(5)[3], np.uint8(128), draw_array(np.int8, 20, 40, 24), PAST, columns=24, unidirectional=1
    ).outputs(2),
    make_quantized_sample(None, np.uint8(128), columns=5).refused("broadcast"),
    make_quantized_sample(None, np.uint8(128), np.uint8(3)).refused("must match the earlier"),
]
