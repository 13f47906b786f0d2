"""The operators of com.microsoft that only particular decoders use."""

from functools import partial
from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.oracles import create_onnxruntime_session
from tenonrt_testing.samples.contrib_attention import make_unit_tensor, to_int32
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array
from tenonrt_testing.variants import Variant

TOKEN = make_unit_tensor(4, 1, 8)
CACHE = make_unit_tensor(4, 2, 6, 4)
KEY_MASK = to_int32([[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 1, 1], [1, 0, 1, 1]])
BEAMS = [to_int32([2]), draw_array(np.int32, 0, 2, 2, 2, 6)]
POSITIONS = draw_array(np.int64, 0, 12, 3, 2, 3)
# Two layouts of 3 x 3 blocks. The first omits block (2, 0), and the second (1, 0) and (2, 1).
BLOCK_ROWS = to_int32([[0, 1, 3, 5], [0, 1, 2, 4]])
BLOCK_COLUMNS = to_int32([[0, 0, 1, 1, 2], [0, 1, 0, 2, -1]])
SOURCE_TOKENS = [1, 5, 3, 4, 7, 3, 4, 9]


def make_self_attention_sample(mask: Any = None, bias: Any = None, *rest: Any, **attributes: Any) -> Sample:
    operands = [TOKEN, TOKEN, TOKEN, mask, bias, CACHE, CACHE, to_int32([attributes.pop("past_length", 3)]), *rest]
    attributes = {"num_heads": 2, "past_present_share_buffer": 1} | attributes
    return make_contrib_sample("DecoderMaskedMultiHeadAttention", *operands, **attributes).outputs(3)


def make_mrope_sample(x: Any, sections: list[int], positions: Any = POSITIONS, **attributes: Any) -> Sample:
    caches = [make_unit_tensor(12, 8)] * 2
    return make_contrib_sample("MRotaryEmbedding", x, positions, *caches, mrope_section=sections, **attributes)


def _run_with_shared_caches(sample: Sample, inputs: list[Any]) -> list[Any]:
    import onnxruntime

    variant = Variant(sample, 1, inputs, [x.dtype for x in inputs])
    session = create_onnxruntime_session(variant.build_model())
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in variant.build_feeds().items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def _run_each_sequence(sample: Sample, *inputs: Any) -> tuple[Any, ...]:
    results = []
    for index in range(len(inputs[0])):
        qkv_and_caches = [x[[index]] for x in inputs[:5]]
        length = inputs[8][[index]]
        results.append(_run_with_shared_caches(sample, [*qkv_and_caches, *inputs[5:7], length, length, *inputs[9:]]))
    return tuple(np.concatenate(parts) for parts in zip(*results))


def make_sparse_sample(query_count: int, key_counts: list[int], *rotary_caches: Any, **attributes: Any) -> Sample:
    batch_size = len(key_counts)
    cache = draw_array(np.float32, -1, 1, batch_size, 2, 48, 16)
    for sequence, key_count in enumerate(key_counts):
        cache[sequence, :, key_count - query_count :] = 0
    sample = make_contrib_sample(
        "SparseAttention",
        *(make_unit_tensor(batch_size, query_count, size) for size in (64, 32, 32)),
        cache,
        cache[..., ::-1].copy(),
        BLOCK_ROWS,
        BLOCK_COLUMNS,
        to_int32([max(key_counts)]),
        to_int32(key_counts),
        *rotary_caches,
        **{"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16} | attributes,
    ).outputs(3)
    reason = "onnxruntime needs bound caches, and its result for a sequence changes beside a longer one"
    return sample.gives(partial(_run_each_sequence, sample), because=reason)


def make_repeat_sample(token_ids: Any, ngram_size: int) -> Sample:
    return make_contrib_sample("NGramRepeatBlock", np.array(token_ids), tensor(2, 5), ngram_size=ngram_size)


def make_bifurcation_sample(tokens: list[int], start: int = 0, predictions: Any = None, **attributes: Any) -> Sample:
    operands = [SOURCE_TOKENS, tokens, [start], predictions]
    return make_contrib_sample("BifurcationDetector", *operands, **attributes).outputs(2).over(np.int64)


SAMPLES = [
    make_contrib_sample("DecoderMaskedMultiHeadAttention", TOKEN, CACHE, CACHE, num_heads=2, scale=0.3),
    make_self_attention_sample(),
    make_self_attention_sample(KEY_MASK, tensor(1, 2, 1, 4), None, None, tensor(24)),
    make_self_attention_sample(KEY_MASK, None, *BEAMS),
    make_self_attention_sample(past_length=6).refused("past and new keys is 7"),
    make_self_attention_sample(past_present_share_buffer=0).refused("needs past_present_share_buffer=1"),
    make_contrib_sample("DecoderMaskedMultiHeadAttention", tensor(4, 2, 8), CACHE, CACHE, num_heads=2).refused(
        "'query'"
    ),
    make_mrope_sample(make_unit_tensor(2, 3, 32), [2, 3, 3], num_heads=2).over(np.float32, np.float16),
    make_mrope_sample(tensor(2, 4, 3, 16), [4, 3, 1], mrope_layout=1, interleaved=1, scale=0.5),
    make_mrope_sample(tensor(2, 3, 40), [0, 0, 8], mrope_layout=1, num_heads=2, rotary_embedding_dim=16),
    make_mrope_sample(tensor(2, 3, 32), [2, 3, 4]).refused("the sum of mrope_section"),
    make_mrope_sample(tensor(2, 3, 32), [4, 4]).refused("3 non-negative sizes"),
    make_mrope_sample(tensor(2, 3, 32), [2, 3, 3], POSITIONS - 12).refused("a position is -"),
    make_mrope_sample(tensor(2, 3, 32), [2, 3, 3], POSITIONS[0]).refused("'position_ids' must have rank 3"),
    make_sparse_sample(40, [40]),
    make_sparse_sample(1, [35, 20], make_unit_tensor(48, 8), make_unit_tensor(48, 8), do_rotary=1, scale=0.3),
    make_sparse_sample(1, [35], sparse_block_size=8).refused("a block in the sparse layout"),
    make_sparse_sample(1, [35], sparse_block_size=0).refused("sparse_block_size"),
    *(make_repeat_sample([[1, 2, 3, 1, 2, 4, 1, 2], [0, 1, 1, 1, 3, 3, 1, 1]], size) for size in (1, 2, 3, 9, 12)),
    make_repeat_sample([[1, 7, 1], [0, 1, 2]], 2).refused("a token id is 7"),
    make_repeat_sample([[1, 2, 1], [0, 1, 2]], 0).refused("ngram_size"),
    *(make_bifurcation_sample(tokens) for tokens in ([2], [3, 4], [5, 3, 4], [8, 7], [4, 9])),
    make_bifurcation_sample([8, 7], min_ngram_size=2),
    make_bifurcation_sample([5, 3, 4], max_ngram_size=2),
    *(make_bifurcation_sample([2], 5, predictions) for predictions in ([3, 4, 9, 6], [3, 7, 9, 6], [5, 4, 9, 6])),
    make_bifurcation_sample([2], 8, [7]),
    make_bifurcation_sample([2], 5, [3, 4]).refused("pred_tokens must have one more element"),
    make_bifurcation_sample([2], -1, [3, 4]).refused("prev_suffix_match_idx is -1"),
    *(make_contrib_sample("DynamicTimeWarping", tensor(*shape)) for shape in ([5, 9], [1, 8, 3], [1, 4], [4, 1])),
    make_contrib_sample("DynamicTimeWarping", draw_array(np.int32, 0, 2, 6, 7).astype(np.float32)),
    make_contrib_sample("DynamicTimeWarping", tensor(2, 3, 4)).refused("axis 0 of its input 'input'"),
]
