"""Kernels that are fused by tile give the reference's results, for any count of images, rows and threads."""

import random
from unittest import mock

import numpy as np
import pytest

from tenonrt_cpu import cache_sizes
from tests.support.compiler import (
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)
from tests.support.seeds import list_seeds


@pytest.fixture(autouse=True)
def small_caches():
    with mock.patch.object(cache_sizes, "get_cache_sizes", return_value=cache_sizes.MIN_CACHE_SIZES):
        yield


def generate_weights(**shapes):
    return {
        name: generate_floats(*shape, seed=index) / np.float32(np.prod(shape[1:]) ** 0.5)
        for index, (name, shape) in enumerate(shapes.items())
    }


def build_inverted_residual(height=41, width=30, channels=48, stride=1, window=3, extra_outputs=""):
    weights = generate_weights(we=(channels, 8, 1, 1), wd=(channels, 1, window, window), wp=(8, channels, 1, 1))
    text = f"""(float[b,8,{height},{width}] x) => (float[] y {extra_outputs}) {{
        e = Conv(x, we)  a = Relu(e)
        d = Conv<group={channels}, pads={[window // 2] * 4}, strides={[stride] * 2}>(a, wd)  h = Relu(d)
        p = Conv(h, wp)  y = {"Add(p, x)" if stride == 1 else "Identity(p)"}
        peak = GlobalMaxPool(h) }}"""
    if not extra_outputs:
        text = text.replace("peak = GlobalMaxPool(h)", "")
    return build_model(text, **weights)


def build_feed_forward(tail, outputs="float[] y"):
    weights = generate_weights(w1=(16, 64), w2=(64, 64), w3=(64, 10))
    nodes = f"p = MatMul(x, w1)  h = Tanh(p)  {tail}"
    return build_model(
        f"(float[b,700,16] x) => ({outputs}) {{ {nodes} }}", rotation=np.roll(np.arange(700), 1), **weights
    )


def test_an_inverted_residual_block_is_one_step():
    source = build_inverted_residual()
    runs = [{"x": generate_floats(batch, 8, 41, 30)} for batch in (1, 3, 0)]
    assert list_scheduled_kernels(source, runs[0]) == [("TileFusion", {"Conv", "Relu", "Add"})]
    assert_matches_reference(source, runs)


def test_an_intermediate_that_another_kernel_reads_is_stored():
    source = build_inverted_residual(extra_outputs=", float[] peak")
    runs = [{"x": generate_floats(2, 8, 41, 30)}]
    assert "TileFusion" in dict(list_scheduled_kernels(source, runs[0]))
    assert_matches_reference(source, runs)


@pytest.mark.parametrize(
    ("tail", "outputs", "is_fused"),
    [
        ("q = MatMul(h, w2)  r = Add(q, h)  y = MatMul(r, w3)", "float[] y", True),
        ("y = MatMul(h, w3)", "float[] y, float[] h", True),
        ("q = MatMul(h, w2)  g = Gather<axis=1>(h, rotation)  y = Add(q, g)", "float[] y", False),
    ],
    ids=["three GEMMs", "intermediate is an output", "reads other rows"],
)
def test_gemms_are_fused_only_if_each_row_reads_its_own(tail, outputs, is_fused):
    source = build_feed_forward(tail, outputs)
    runs = [{"x": generate_floats(batch, 700, 16)} for batch in (1, 2)]
    assert ("TileFusion" in dict(list_scheduled_kernels(source, runs[0]))) == is_fused
    assert_matches_reference(source, runs)


def test_results_do_not_depend_on_the_thread_count():
    source = build_inverted_residual(height=90)
    feeds = {"x": generate_floats(1, 8, 90, 30)}
    expected, *others = (create_compiled_session(source, threads=count).run(None, feeds) for count in (1, 2, 7))
    np.testing.assert_equal(others, [expected] * 2)


@pytest.mark.parametrize("seed", list_seeds(1, 25))
def test_random_blocks(seed, guard_pages):
    generator = random.Random(seed)
    stride = generator.choice([1, 2])
    height, width = (generator.randint(25, 45) * stride for _ in range(2))
    source = build_inverted_residual(height, width, generator.choice([64, 96, 144]), stride, generator.choice([3, 5]))
    runs = [{"x": generate_floats(generator.randint(1, 3), 8, height, width)}]
    assert_matches_reference(source, runs, generator.choice(["avx2", "avx512", "neon"]), guard_pages)
