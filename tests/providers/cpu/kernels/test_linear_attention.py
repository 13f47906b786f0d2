"""The linear attention kernel, at head sizes that take one block of columns, several, or part of one."""

import numpy as np
import onnxruntime
import pytest

from tests.support.compiler import build_model, create_compiled_session, generate_floats, list_scheduled_kernels

HEAD_COUNT = 2


def build_linear_attention(key_size, value_size, group_size, decay_size):
    sizes = {"q": group_size * key_size, "k": key_size, "v": value_size, "decay": decay_size, "beta": 1}
    inputs = ", ".join(f"float[b, n, {HEAD_COUNT * size}] {name}" for name, size in sizes.items())
    source = build_model(f"""({inputs}, float[b, {HEAD_COUNT}, {key_size}, {value_size}] past)
        => (float[?, ?, ?] y, float[?, ?, ?, ?] present) {{
        y, present = com.microsoft.LinearAttention
            <q_num_heads = {HEAD_COUNT * group_size}, kv_num_heads = {HEAD_COUNT}> (q, k, v, past, decay, beta)
    }}""")

    def generate_feeds(length):
        feeds = {
            name: generate_floats(3, length, HEAD_COUNT * size, seed=seed) / 4
            for seed, (name, size) in enumerate(sizes.items())
        }
        return feeds | {"past": generate_floats(3, HEAD_COUNT, key_size, value_size)}

    return source, generate_feeds


@pytest.mark.parametrize("unit", [None, *(pytest.param(unit, marks=pytest.mark.full) for unit in ("avx2", "sse"))])
@pytest.mark.parametrize(
    ("key_size", "value_size", "group_size", "decay_size"),
    [(128, 128, 1, 1), (12, 96, 3, 12), (7, 37, 1, 7), (1024, 16, 2, 1)],
)
def test_linear_attention_matches_onnxruntime(key_size, value_size, group_size, decay_size, unit):
    source, generate_feeds = build_linear_attention(key_size, value_size, group_size, decay_size)
    session = create_compiled_session(source, unit)
    oracle = onnxruntime.InferenceSession(source)
    for feeds in map(generate_feeds, (1, 6)):
        for actual, expected in zip(session.run(None, feeds), oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_empty_sequence_keeps_state():
    source, generate_feeds = build_linear_attention(7, 37, 1, 7)
    feeds = generate_feeds(0)
    y, present = create_compiled_session(source).run(None, feeds)
    assert y.shape == (3, 0, HEAD_COUNT * 37)
    np.testing.assert_array_equal(present, feeds["past"])


def test_recurrence_is_one_kernel():
    source, generate_feeds = build_linear_attention(7, 37, 1, 7)
    generators = [generator for generator, _ in list_scheduled_kernels(source, generate_feeds(6))]
    assert generators.count("LinearAttention") == 1
