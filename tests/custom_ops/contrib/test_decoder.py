"""A small decoder in the form that onnxruntime-genai's builder writes, from its prompt through several tokens."""

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tests.support.compiler import build_model, create_compiled_session, generate_floats, list_scheduled_kernels

MODEL_TEMPLATE = """
(int64[B, S] ids, int64[B, T] mask, int64[B, S] positions,
 float[B, 2, P, 16] past_k, float[B, 2, P, 16] past_v {extra_inputs})
=> (float[B, S, 40] logits, float[B, 2, Q, 16] present_k, float[B, 2, Q, 16] present_v) {{
    one = Constant<value_ints = [1]>()
    counts = ReduceSum(mask, one)
    lasts = Sub(counts, one)
    seqlens = Cast<to = 6>(lasts)
    {total_nodes}
    x = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, table_scales)
    normed = SimplifiedLayerNormalization(x, gain)
    q = com.microsoft.MatMulNBits<K = 64, N = 64, block_size = 32>(normed, wq, wq_scales)
    k = com.microsoft.MatMulNBits<K = 64, N = 32, block_size = 32>(normed, wk, wk_scales)
    v = com.microsoft.MatMulNBits<K = 64, N = 32, block_size = 32>(normed, wv, wv_scales)
    {attention}
    out, "", "", residual = com.microsoft.SkipSimplifiedLayerNormalization(x, mixed, gain)
    joined = Add(out, residual)
    logits = com.microsoft.MatMulNBits<K = 64, N = 40, block_size = 32>(joined, wo, wo_scales)
}}
"""
COMPUTE_TOTAL_LENGTH = "length = Shape<start = 1>(mask)  total = Cast<to = 6>(length)"
GQA_PREFIX = "mixed, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2"
FUSED_ROTARY = (
    GQA_PREFIX + ", do_rotary = 1, local_window_size = {}>(q, k, v, past_k, past_v, seqlens, total, cos, sin)"
)
SEPARATE_ROTARY = f"""
    rotated_q = com.microsoft.RotaryEmbedding(q, positions, cos, sin)
    rotated_k = com.microsoft.RotaryEmbedding(k, positions, cos, sin)
    {GQA_PREFIX}>(rotated_q, rotated_k, v, past_k, past_v, seqlens, total)
"""


def build_decoder(attention, total_is_input=False):
    rng = np.random.default_rng(0)
    angles = np.outer(np.arange(400), 0.3 ** np.arange(8)).astype(np.float32)
    weights = {"gain": (64,), "cos": np.cos(angles), "sin": np.sin(angles)}
    for name, rows in {"table": 40, "wq": 64, "wk": 32, "wv": 32, "wo": 40}.items():
        weights[name] = rng.integers(0, 256, (rows, 32) if name == "table" else (rows, 2, 16), np.uint8)
        weights[f"{name}_scales"] = generate_floats(rows, 2) / 8
    extra_inputs, total_nodes = (", int32[1] total", "") if total_is_input else ("", COMPUTE_TOTAL_LENGTH)
    return build_model(
        MODEL_TEMPLATE.format(extra_inputs=extra_inputs, total_nodes=total_nodes, attention=attention), **weights
    )


def generate_step_feeds(prompt_lengths, step_lengths):
    """Yields the feeds, without the pasts, for a prefill of `prompt_lengths` and then for each of `step_lengths`."""
    rng = np.random.default_rng(0)
    mask = (np.arange(max(prompt_lengths)) < np.c_[prompt_lengths]).astype(np.int64)
    for length in [max(prompt_lengths), *step_lengths]:
        positions = np.maximum(mask.sum(1, keepdims=True) - length, 0) + np.arange(length)
        yield {"ids": rng.integers(0, 40, positions.shape), "mask": mask, "positions": positions}
        mask = np.pad(mask, [(0, 0), (0, step_lengths[0] if step_lengths else 0)], constant_values=1)
        step_lengths = step_lengths[1:]


def run_generation(session, prompt_lengths, step_lengths, capacity=0):
    pasts = [np.zeros((len(prompt_lengths), 2, capacity, 16), np.float32)] * 2
    for feeds in generate_step_feeds(prompt_lengths, step_lengths):
        if session.get_inputs()[-1].name == "total":
            feeds["total"] = np.int32(feeds["mask"].shape[1:])
        logits, *pasts = session.run(None, feeds | dict(zip(["past_k", "past_v"], pasts)))
        yield [logits, *pasts]


def assert_close(actual, expected):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            actual_output, expected_output, rtol=0, atol=1e-5 * np.abs(expected_output).max(), strict=True
        )


def assert_generation_matches_onnxruntime(source, *scenarios):
    session = create_compiled_session(source)
    oracle = onnxruntime.InferenceSession(source)
    for scenario in scenarios:
        for pair in zip(run_generation(session, *scenario), run_generation(oracle, *scenario), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize(
    "attention", [FUSED_ROTARY.format(-1), SEPARATE_ROTARY], ids=["fused rotary", "separate rotary"]
)
def test_prefill_and_decode_with_growing_and_preallocated_caches(attention):
    assert_generation_matches_onnxruntime(
        build_decoder(attention), ([5], [1, 1, 4, 1]), ([7, 3, 1], [1] * 3), ([1], [1]), ([6, 2], [1], 12)
    )


def test_a_local_window_in_a_long_sequence():
    assert_generation_matches_onnxruntime(build_decoder(FUSED_ROTARY.format(9)), ([300], [1, 70, 1]))


def test_a_total_length_input_with_more_values_than_are_specialized():
    assert_generation_matches_onnxruntime(
        build_decoder(FUSED_ROTARY.format(-1), total_is_input=True), ([3], [1] * 6), ([4, 2], [1, 1], 9)
    )


def test_the_scores_are_never_stored():
    past = generate_floats(1, 2, 0, 16)
    kernels = list_scheduled_kernels(
        build_decoder(FUSED_ROTARY.format(-1)), next(generate_step_feeds([5], [])) | {"past_k": past, "past_v": past}
    )
    assert [kernel_name for kernel_name, _ in kernels].count("Attention") == 1


def test_a_present_may_be_bound_to_its_past():
    source = build_decoder(FUSED_ROTARY.format(-1))
    scenario = ([4, 2], [1, 1])
    session = create_compiled_session(source)
    caches = np.full((2, 2, 2, 8, 16), np.nan, np.float32)
    binding = session.io_binding()
    for feeds, expected in zip(
        generate_step_feeds(*scenario), run_generation(onnxruntime.InferenceSession(source), *scenario, 8)
    ):
        for name, feed in feeds.items():
            binding.bind_cpu_input(name, feed)
        binding.bind_output("logits")
        for name, cache in zip("kv", map(tenonrt.OrtValue.ortvalue_from_numpy, caches)):
            binding.bind_ortvalue_input(f"past_{name}", cache)
            binding.bind_ortvalue_output(f"present_{name}", cache)
        session.run_with_iobinding(binding)
        # The unused slots keep their NaNs, whereas a present that is a new array has zeros there.
        for sequence, length in enumerate(feeds["mask"].sum(1)):
            assert np.isnan(caches[:, sequence, :, max(length, 4) :]).all()
            assert_close(caches[:, sequence, :, :length], [cache[sequence, :, :length] for cache in expected[1:]])
        assert_close(binding.copy_outputs_to_cpu()[:1], expected[:1])
