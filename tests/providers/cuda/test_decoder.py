"""A Llama-style decoder with its KV cache in place, against the CPU provider."""

import dataclasses

import numpy as np
import pytest

import tenonrt
from tests.integration.gpu_check.llama import TINY, BoundDecoder, write_llama
from tests.support.compiler import build_model, generate_floats
from tests.support.simulated_gpu.sessions import assert_gpu_matches_reference, create_gpu_session

SHAPE = dataclasses.replace(TINY, layer_count=1)
TOKENS = np.random.default_rng(0).integers(SHAPE.vocabulary_size, size=(2, 80))
_TOLERANCES = {"float16": 4e-3, "float32": 1e-5}


class TokenGenerator:
    def __init__(self, session, dtype, device, *, capacity=96, batch_size=1, shape=SHAPE):
        self.session = session
        self.decoder = BoundDecoder(tenonrt, session, shape, dtype, capacity, batch_size=batch_size, device=device)
        self._batch_size = batch_size
        self.length = 0

    def decode_tokens(self, token_count, mask=None):
        start = self.length
        self.length += token_count
        mask = np.ones((self._batch_size, self.length), np.int64) if mask is None else mask
        self.decoder.set_inputs(TOKENS[: self._batch_size, start : self.length], mask)
        self.session.run_with_iobinding(self.decoder.binding)
        return self.decoder.get_logits()


def assert_close(actual, expected):
    tolerance = _TOLERANCES[expected.dtype.name]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * np.abs(expected).max())


def create_gpu_and_cpu_generators(path, dtype, **settings):
    sessions = {"cuda": create_gpu_session(path), "cpu": tenonrt.InferenceSession(path)}
    return [TokenGenerator(session, dtype, device, **settings) for device, session in sessions.items()]


@pytest.mark.parametrize(
    ("dtype", "bits", "attributes"),
    [
        ("float16", 4, {}),
        ("float32", None, {}),
        pytest.param("float16", None, {"local_window_size": 7}, marks=pytest.mark.full),
        pytest.param("float16", 8, {"softcap": 3.0}, marks=pytest.mark.full),
        ("float16", None, {"smooth_softmax": 1}),
    ],
)
def test_decoding_never_reads_stale_slots(any_gpu, tmp_path, dtype, bits, attributes):
    actual, expected = create_gpu_and_cpu_generators(
        write_llama(tmp_path / "model.onnx", SHAPE, dtype, bits, **attributes), dtype
    )
    padded_mask = (np.arange(96) < 23).astype(np.int64)[None]
    for token_count, mask in [(19, None), (1, None), (1, None), (1, None), (1, padded_mask), (3, None)]:
        assert_close(actual.decode_tokens(token_count, mask), expected.decode_tokens(token_count, mask))
    for actual_cache, expected_cache in zip(actual.decoder.caches, expected.decoder.caches):
        assert_close(actual_cache.numpy()[:, :, :26], expected_cache.numpy()[:, :, :26])


def test_sequences_of_unequal_lengths(any_gpu, tmp_path):
    path = write_llama(tmp_path / "model.onnx", SHAPE, "float16")
    actual, expected = create_gpu_and_cpu_generators(path, "float16", batch_size=2)
    assert_close(actual.decode_tokens(18), expected.decode_tokens(18))
    for length in (19, 20, 21):
        mask = (np.arange(length) < [[length], [length - 11]]).astype(np.int64)
        assert_close(actual.decode_tokens(1, mask), expected.decode_tokens(1, mask))


def test_a_layer_that_only_reads_a_cache(any_gpu):
    text = """(float[1,1,64] q, float[1,0,32] k, float[1,2,5,16] past, int32[1] last) => (y, a, b) <int32 total = {5}> {
        y, a, b = com.microsoft.GroupQueryAttention <num_heads=4, kv_num_heads=2> (q, k, k, past, past, last, total)
    }"""
    feeds = {
        "q": generate_floats(1, 1, 64),
        "k": generate_floats(1, 0, 32),
        "past": generate_floats(1, 2, 5, 16),
        "last": np.int32([3]),
    }
    assert_gpu_matches_reference(build_model(text), [feeds])


@pytest.mark.parametrize("attributes", [{}, {"smooth_softmax": 1}])
def test_a_length_past_the_capacity_leaves_the_cache_as_it_was(any_gpu, tmp_path, attributes):
    shape = dataclasses.replace(SHAPE, max_length=6)
    path = write_llama(tmp_path / "model.onnx", shape, "float16", **attributes)
    generator = TokenGenerator(create_gpu_session(path), "float16", "cuda", shape=shape)
    generator.decode_tokens(6)
    before = [cache.numpy() for cache in generator.decoder.caches]
    with pytest.raises(tenonrt.InvalidArgument, match=r"position.* 6\b"):
        generator.decode_tokens(1)
    with pytest.raises(tenonrt.InvalidArgument, match=r"seqlens_k.*-1"):
        generator.decode_tokens(1, np.zeros((1, 8), np.int64))
    with pytest.raises(tenonrt.InvalidArgument, match=r"96.*97"):
        generator.decode_tokens(1, np.ones((1, 97), np.int64))
    np.testing.assert_array_equal([cache.numpy() for cache in generator.decoder.caches], before)


def test_one_graph_serves_every_step_and_writes_only_new_slots(gpu, tmp_path):
    generator = TokenGenerator(
        create_gpu_session(write_llama(tmp_path / "model.onnx", SHAPE, "float16")), "float16", "cuda"
    )
    generator.decode_tokens(5)
    gpu.events.clear()
    gpu.library_calls.clear()
    for _ in range(14):
        generator.decode_tokens(1)
    assert (gpu.count_events("capture"), gpu.count_events("graph"), gpu.library_calls) == (1, 12, [])
    for cache in generator.decoder.caches:
        assert np.isfinite(cache.numpy()[:, :, :19]).all() and np.isnan(cache.numpy()[:, :, 19:]).all()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_growing_cache_shares_one_graph_too(gpu, tmp_path, dtype):
    path = write_llama(tmp_path / "model.onnx", SHAPE, dtype)
    session = create_gpu_session(path)
    reference_session = tenonrt.InferenceSession(path)
    pasts = {f"past.{suffix}": np.zeros((1, 2, 0, 32), dtype) for suffix in SHAPE.cache_suffixes}
    for start, stop in [(0, 5), *((index, index + 1) for index in range(5, 11))]:
        feeds = {"input_ids": TOKENS[:1, start:stop], "attention_mask": np.ones((1, stop), np.int64), **pasts}
        results = session.run(None, feeds)
        for actual, expected in zip(results, reference_session.run(None, feeds), strict=True):
            assert_close(actual, expected)
        pasts = dict(zip(pasts, results[1:]))
    assert (gpu.count_events("capture"), gpu.count_events("graph")) == (1, 4)
