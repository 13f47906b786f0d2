"""The operators of com.microsoft that carry a fixed-size state: linear attention, convolutions and n-gram hashes."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples.contrib_attention import make_unit_tensor, to_int32
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array

OFFSETS = to_int32([0, 1, 5, 7])
INVALID_OFFSETS = [to_int32(offsets) for offsets in ([1, 2, 5, 7], [0, 5, 1, 7], [0, 1, 5, 8])]
CAPTURE: dict[str, Any] = {"capture_count": to_int32([3, 2, -1]), "state_update_capacity": 3}
IDS = [5, 2, 9, -4, 2, 8, 7]
SEGMENTS = to_int32([0, 1, 1, 2, 1, 3, 3])
PAST_IDS = [[1, 2], [2, 3], [4, 6]]
HASH_PARAMETERS = [[1000003, 2147483629, -77], [11, 13, 17, 19]]
HASH_ATTRIBUTES: dict[str, Any] = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 3}


def _make_named_sample(op_type: str, operands: dict[str, Any], overrides: dict[str, Any]) -> Sample:
    """Each of `overrides` replaces the operand of its name, or else is an attribute."""
    attributes = {name: value for name, value in overrides.items() if name not in operands}
    return make_contrib_sample(op_type, *(overrides.get(name, value) for name, value in operands.items()), **attributes)


def make_log_decay(*shape: int) -> Any:
    return tensor(*shape, low=-2, high=0)


def make_linear_sample(query_heads: int, key_heads: int, value_heads: int, length: int = 3, **overrides: Any) -> Sample:
    operands = {
        "query": make_unit_tensor(2, length, query_heads * 4),
        "key": tensor(2, length, key_heads * 4, low=-0.5, high=0.5),
        "value": make_unit_tensor(2, length, value_heads * 5),
        "state": make_unit_tensor(2, value_heads, 4, 5),
        "decay": make_log_decay(2, length, value_heads),
        "beta": tensor(2, length, value_heads, low=0, high=1),
    }
    attributes = {"q_num_heads": query_heads, "kv_num_heads": value_heads}
    return _make_named_sample("LinearAttention", operands, attributes | overrides).outputs(2)


def make_delta_sample(token_dims: list[int], batch_size: int, **overrides: Any) -> Sample:
    operands = {
        "query": make_unit_tensor(*token_dims, 2, 4),
        "key": tensor(*token_dims, 2, 4, low=-0.5, high=0.5),
        "value": make_unit_tensor(*token_dims, 6, 5),
        "offsets": None,
        "decay": make_log_decay(*token_dims, 6),
        "beta": tensor(*token_dims, 6, low=0, high=1),
        "state": draw_array(np.float32, -1, 1, batch_size, 6, 5, 4),
        **dict.fromkeys(["a_log", "dt_bias", "capture_count", "is_active"]),
    }
    return _make_named_sample("GatedDeltaNet", operands, overrides).outputs(2 + ("capture_count" in overrides))


def make_gate_parameters(activation: str, *bias_shape: int) -> dict[str, Any]:
    return {
        "gate_activation": activation,
        "beta_activation": "sigmoid",
        "qk_l2_norm": 1,
        "a_log": draw_array(np.float32, -1, 1, 6),
        "dt_bias": draw_array(np.float32, -2, 2, *bias_shape),
    }


def make_conv_sample(x: Any, state: Any = None, kernel_size: int = 3, **attributes: Any) -> Sample:
    operands = [x, tensor(6, 1, kernel_size), tensor(6), state]
    return make_contrib_sample("CausalConvWithState", *operands, **attributes).outputs(2)


def make_varlen_conv_sample(**overrides: Any) -> Sample:
    operands = {
        "x": make_unit_tensor(7, 4),
        "weight": make_unit_tensor(4, 1, 3),
        "offsets": OFFSETS,
        "bias": tensor(4),
        "state": make_unit_tensor(3, 4, 2),
        "capture_count": None,
    }
    return _make_named_sample("VarlenCausalConvWithState", operands, overrides).outputs(
        2 + ("capture_count" in overrides)
    )


def make_hash_sample(**overrides: Any) -> Sample:
    operands = {
        "ids": [IDS, IDS[::-1], IDS],
        **dict(zip(["multipliers", "vocab_sizes"], HASH_PARAMETERS)),
        **dict.fromkeys(["past", "head_offsets", "eos", "segments"]),
    }
    sample = _make_named_sample("NGramHashMapping", operands, HASH_ATTRIBUTES | overrides)
    return sample.outputs(2).over(np.int64, np.int32)


def make_varlen_hash_sample(output_count: int = 2, **overrides: Any) -> Sample:
    operands = {
        "ids": IDS,
        **dict(zip(["multipliers", "vocab_sizes"], HASH_PARAMETERS)),
        "offsets": OFFSETS,
        **dict.fromkeys(["past", "head_offsets", "eos", "segments", "past_segments", "capture_count"]),
    }
    sample = _make_named_sample("VarlenNGramHashMapping", operands, HASH_ATTRIBUTES | overrides)
    return sample.outputs(output_count).over(np.int64, np.int32)


SAMPLES = [
    make_linear_sample(2, 2, 2),
    make_linear_sample(4, 2, 2, length=1, scale=0.3),
    make_linear_sample(2, 2, 4, decay=make_log_decay(2, 3, 16), beta=tensor(2, 3, 1, low=0, high=1)),
    make_linear_sample(4, 1, 2, state=None, update_rule="delta", decay=None),
    make_linear_sample(2, 2, 2, update_rule="linear"),
    make_linear_sample(2, 2, 2, update_rule="gated", beta=None),
    make_linear_sample(2, 2, 2, beta=None).refused("'beta' must be given"),
    make_linear_sample(2, 2, 3).refused("kv_num_heads and a multiple"),
    make_linear_sample(2, 2, 2, state_window=2).refused("'state_window'"),
    make_delta_sample([2, 3], 2).over(np.float32, np.float16),
    make_delta_sample([2, 1], 2, state=None, scale=0.3, update_rule="delta", decay=None),
    make_delta_sample([6], 2, update_rule="gated", beta=None),
    make_delta_sample([6], 3, update_rule="linear", decay=None, beta=None, **CAPTURE),
    make_delta_sample([2, 3], 2, query=tensor(2, 3, 46), key=None, value=None, **make_gate_parameters("softplus", 6)),
    make_delta_sample([7], 1, offsets=to_int32([0, 7]), **make_gate_parameters("qwen", 6)),
    make_delta_sample([7], 3, offsets=to_int32([0, 2, 2, 7])),
    make_delta_sample([7], 3, offsets=OFFSETS, decay=tensor(7, 6, 4), **make_gate_parameters("kda", 24), **CAPTURE),
    make_delta_sample([7], 3, offsets=OFFSETS, is_active=to_int32([0]), **CAPTURE),
    make_delta_sample([7], 3, offsets=INVALID_OFFSETS[1]).refused("cu_seqlens must start at 0"),
    make_delta_sample([7], 3).refused("a multiple of the batch size|element counts"),
    make_delta_sample([2, 3], 3).refused("initial_state"),
    make_delta_sample([2, 3], 2, value=None).refused("'value' must be given"),
    make_delta_sample([2, 3], 2, gate_activation="softplus").refused("'a_log' must be given"),
    make_delta_sample([2, 3], 2, state_update_capacity=2).refused("'capture_count'"),
    make_conv_sample(tensor(2, 6, 5), tensor(2, 6, 2), activation="silu"),
    make_conv_sample(tensor(2, 6, 1), dilation=2),
    make_conv_sample(tensor(2, 5, 2, 3), tensor(2, 4, 2, 3), channels_last=1, dilation=2),
    make_conv_sample(tensor(2, 5, 6), kernel_size=1, channels_last=1),
    make_conv_sample(tensor(2, 6, 5), tensor(2, 6, 3)).refused("past_state"),
    make_conv_sample(tensor(2, 6, 5), state_window=2).refused("'state_window' is for GPU"),
    make_varlen_conv_sample(activation="silu").over(np.float32, np.float16),
    make_varlen_conv_sample(bias=None, state=make_unit_tensor(3, 4, 4), dilation=2, **CAPTURE),
    make_varlen_conv_sample(weight=tensor(4, 1, 1), state=tensor(3, 4, 0)),
    *(make_varlen_conv_sample(offsets=offsets).refused("must start at 0, never") for offsets in INVALID_OFFSETS),
    make_varlen_conv_sample(state=tensor(2, 4, 2)).refused("'initial_state'"),
    make_hash_sample(),
    make_hash_sample(ids=[[1], [2], [3]], past=PAST_IDS, head_offsets=[0, 11, 24, 41], eos=2),
    make_hash_sample(past=PAST_IDS, eos=2, reset_on_eos=1),
    *(make_hash_sample(past=PAST_IDS, eos=eos, segments=np.stack([SEGMENTS] * 3)) for eos in (None, 2)),
    make_hash_sample(vocab_sizes=[11, 13, -1, 19]).refused("vocab_sizes must be positive"),
    make_hash_sample(multipliers=[3, 5]).refused("the number of multipliers"),
    make_varlen_hash_sample(),
    make_varlen_hash_sample(past=PAST_IDS, eos=2, reset_on_eos=1, head_offsets=[0, 11, 24, 41]),
    make_varlen_hash_sample(3, past=PAST_IDS, segments=SEGMENTS),
    make_varlen_hash_sample(
        4, past=PAST_IDS, eos=2, segments=SEGMENTS, past_segments=to_int32([[0, 0], [0, 1], [2, 2]]), **CAPTURE
    ),
    make_varlen_hash_sample(offsets=INVALID_OFFSETS[2]).refused("end at the number of tokens"),
    make_varlen_hash_sample(state_update_capacity=9).refused("state_update_capacity is 9"),
]
