"""FlashAttention, with each of its work distributions."""

import numpy as np
import pytest

from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases.attention import build_attention_case
from tests.support.kernel_cases.feeds import generate_feeds
from tests.support.simulated_gpu.sessions import assert_gpu_matches_reference, convert_to_16_bits, record_launches


def create_feeds(batch_size, query_count, key_count, head_size=16, value_size=16):
    shapes = [(batch_size, query_count, 3, head_size), (batch_size, key_count, 3, head_size)]
    shapes += [(batch_size, 3, key_count, value_size), (batch_size, 1, 1, key_count)]
    return generate_feeds("x keys v mask", shapes)[0]


@pytest.mark.parametrize(
    ("head_size", "value_size", "dtype"),
    [
        (64, 64, "float16"),
        (48, 80, "bfloat16"),
        pytest.param(128, 128, "float16", marks=pytest.mark.full),
        pytest.param(16, 32, "float16", marks=pytest.mark.full),
    ],
)
def test_every_head_size(any_gpu, head_size, value_size, dtype):
    sizes = [(2, 19, 19), (1, 1, 150), (1, 3, 0), (0, 3, 3)]
    runs = [create_feeds(*counts, head_size, value_size) for counts in sizes]
    runs[0]["mask"][1, ..., :17] = -np.inf
    runs[1]["mask"][..., 20:140] = -np.inf
    source = convert_to_16_bits(build_attention_case(head_size, value_size)[0], dtype)
    assert_gpu_matches_reference(source, runs, precision=dtype)
    assert "FlashAttention" in record_launches(source, runs[1])


def test_decoding_splits_the_keys_and_merges_the_parts(any_gpu):
    source = convert_to_16_bits(build_attention_case(16, 16)[0], "float16")
    prefill_launches = record_launches(source, create_feeds(1, 150, 150))
    assert record_launches(source, create_feeds(1, 1, 150)) == [*prefill_launches, "LoopNestKernel"]


def test_many_queries_get_a_warp_for_each_tile(any_gpu):
    source = convert_to_16_bits(build_attention_case(16, 16)[0], "float16")
    assert_gpu_matches_reference(source, [create_feeds(171, 17, 18)], precision="float16")


def test_long_sequences_go_to_the_library(any_gpu):
    text = "(float[1,2,m,16] q, float[1,2,n,16] k, float[1,2,n,16] v) => (y) { y = Attention(q, k, v) }"
    source = convert_to_16_bits(build_model(text, opset=23), "float16")
    (feeds,) = generate_feeds("q k v", [(1, 2, 512, 16), (1, 2, 32, 16), (1, 2, 32, 16)])
    assert_gpu_matches_reference(source, [feeds], precision="float16")
    assert "Attention" in record_launches(source, feeds)


@pytest.mark.parametrize("weights", ["Identity(soft)", "Where(bad, zero, soft)"])
@pytest.mark.parametrize(("query_count", "dtype"), [(1, "float16"), (20, "float16"), (1, None)])
def test_nan_and_infinity_reach_what_they_do_in_the_reference(any_gpu, weights, query_count, dtype):
    runs = [create_feeds(2, query_count, 18) for _ in range(4)]
    runs[0]["mask"][0] = -np.inf
    runs[1]["keys"][0, 3, 1, 2] = np.nan
    runs[2]["mask"][0] = -np.inf
    runs[2]["v"][0, 1, 17, 5] = np.nan
    runs[3]["mask"][1, ..., 4] = np.inf
    source = build_attention_case(16, 16, weights=weights)[0]
    assert_gpu_matches_reference(convert_to_16_bits(source, dtype) if dtype else source, runs, precision=dtype)


def test_scaled_queries_and_keys_leave_one_gemm_for_all_three(any_gpu):
    projections = "  ".join(
        f"{x}0 = MatMul(x, {x}w)  {x}1 = Add({x}0, {x}b)  {x}2 = Reshape({x}1, heads)"
        f"  {x}3 = Transpose <perm=[0,2,{'3,1' if x == 'k' else '1,3'}]> ({x}2)"
        for x in "qkv"
    )
    text = f"""(float[b,n,32] x) => (float[] y) <int64[4] heads = {{0, 0, 2, 16}}, float scale = {{0.3}}> {{
        {projections}  q = Mul(q3, scale)  k = Mul(k3, scale)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v3) }}"""
    weights = {f"{x}w": generate_floats(32, 32, seed=ord(x)) / 4 for x in "qkv"} | {f"{x}b": (32,) for x in "qkv"}
    source = convert_to_16_bits(build_model(text, **weights), "float16")
    feeds = {"x": generate_floats(2, 21, 32)}
    assert_gpu_matches_reference(source, [feeds], precision="float16")
    assert [name for name in record_launches(source, feeds) if name != "LoopNestKernel"] == ["Gemm", "FlashAttention"]
