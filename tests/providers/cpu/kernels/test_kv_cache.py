"""KV caches whose past and present share a buffer, and attention that reads only each query's range of keys.

The unused slots of a shared buffer hold NaN. A step that read them would give NaN, and one that wrote them would not
leave them so.
"""

import cProfile
import ctypes
import mmap
import pstats
from collections import Counter
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tests.support.compiler import (
    REFERENCE,
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)

KV_HEAD_COUNT = 2
MAX_CALLS_PER_BOUND_CACHE = 1  # `get_outputs` wraps it in an `OrtValue`.
MAX_CALLS_PER_GROWING_CACHE = 2  # These allocate its present.
COMPUTE_TOTAL_LENGTH = "length = Shape<start = 1>(mask)  total = Cast<to = 6>(length)"


def build_group_query_model(
    layer_count=1, group_size=3, head_size=16, attributes="", dtype="float", total_is_fed=False, shares_capacity=True
):
    """Each layer's output is the next one's query."""
    cache_type = f"{dtype}[B, {KV_HEAD_COUNT}, {{}}, {head_size}]"
    query_type = f"{dtype}[B, S, {KV_HEAD_COUNT * group_size * head_size}]"
    key_type = f"{dtype}[B, S, {KV_HEAD_COUNT * head_size}]"
    inputs = [f"{query_type} x0", f"{key_type} k", f"{key_type} v", "int32[B] lasts"]
    inputs.append("int32[1] total" if total_is_fed else "bool[B, T] mask")
    outputs = [f"{query_type} x{layer_count}"]
    nodes = [] if total_is_fed else [COMPUTE_TOTAL_LENGTH]
    for layer in range(layer_count):
        suffix = "" if shares_capacity else layer
        inputs += [f"{cache_type.format(f'P{suffix}')} past_{kind}{layer}" for kind in "kv"]
        outputs += [f"{cache_type.format(f'Q{suffix}')} present_{kind}{layer}" for kind in "kv"]
        nodes.append(
            f"""x{layer + 1}, present_k{layer}, present_v{layer} = com.microsoft.GroupQueryAttention
            <num_heads = {KV_HEAD_COUNT * group_size}, kv_num_heads = {KV_HEAD_COUNT} {attributes}>
            (x{layer}, k, v, past_k{layer}, past_v{layer}, lasts, total)"""
        )
    return build_model(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}")


def create_step_feeds(session, lengths, new_length):
    """The feeds, without the pasts, of a step after which the sequences have `lengths`."""
    inputs = {value.name: value for value in session.get_inputs()}
    dtype = np.float16 if inputs["k"].type == "tensor(float16)" else np.float32
    feeds = {"lasts": np.int32(lengths) - 1}
    for seed, name in enumerate(["x0", "k", "v"], max(lengths, default=0) * 3):
        feeds[name] = generate_floats(len(lengths), new_length, inputs[name].shape[2], seed=seed).astype(dtype)
    if "total" in inputs:
        return feeds | {"total": np.int32([max(lengths)])}
    return feeds | {"mask": np.ones((len(lengths), max(lengths)), bool)}


def create_caches(session, batch_size, capacity):
    """By the name of the past."""
    return {
        value.name: np.full(
            (batch_size, value.shape[1], capacity, value.shape[3]),
            np.nan,
            np.float16 if value.type == "tensor(float16)" else np.float32,
        )
        for value in session.get_inputs()
        if value.name.startswith("past_") and len(value.shape) == 4
    }


def bind_caches(session, caches):
    binding = session.io_binding()
    binding.bind_output(session.get_outputs()[0].name)
    for name, cache in caches.items():
        value = tenonrt.OrtValue.ortvalue_from_numpy(cache)
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(name.replace("past", "present"), value)
    return binding


def run_bound_step(session, binding, feeds):
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


def generate_lengths(prompt_lengths, step_count):
    """Yields the lengths after each step, and its count of new tokens."""
    yield prompt_lengths, max(prompt_lengths)
    for step in range(1, step_count + 1):
        yield [length + step for length in prompt_lengths], 1


def assert_generation_matches_onnxruntime(source, prompt_lengths, unit=None, tolerance=2e-6, zeroes_padding=False):
    session = create_compiled_session(source, unit)
    oracle = onnxruntime.InferenceSession(source)
    caches = create_caches(session, len(prompt_lengths), max(prompt_lengths) + 40)
    expected_caches = {name: np.zeros_like(cache) for name, cache in caches.items()}
    growing_caches = create_caches(session, len(prompt_lengths), 0)
    binding = bind_caches(session, caches)
    for lengths, new_length in generate_lengths(prompt_lengths, 6):
        feeds = create_step_feeds(session, lengths, new_length)
        expected, *presents = oracle.run(None, feeds | expected_caches)
        expected_caches = dict(zip(caches, presents))
        growing_result, *presents = session.run(None, feeds | growing_caches)
        growing_caches = dict(zip(caches, presents))
        result = run_bound_step(session, binding, feeds)
        for sequence, length in enumerate(lengths):
            for actual in (result, growing_result):
                np.testing.assert_allclose(actual[sequence, :length], expected[sequence, :length], 0, tolerance)
            for name, cache in caches.items():
                expected_rows = expected_caches[name][sequence, :, :length]
                np.testing.assert_array_equal(cache[sequence, :, :length], expected_rows)
                np.testing.assert_array_equal(growing_caches[name][sequence, :, :length], expected_rows)
                written_length = max(lengths) if zeroes_padding else max(length, *prompt_lengths)
                assert np.isnan(cache[sequence, :, written_length:]).all()
            for cache in caches.values():
                cache[sequence, :, length:] = np.nan


def test_sequences_of_unequal_lengths_touch_only_their_own_slots(unit):
    assert_generation_matches_onnxruntime(build_group_query_model(), [254, 3, 140], unit)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"attributes": ", local_window_size = 150"}, {}),
        ({"dtype": "float16"}, {"tolerance": 1e-3}),
        pytest.param({"total_is_fed": True}, {}, marks=pytest.mark.full),
        pytest.param({"attributes": ", smooth_softmax = 1"}, {"zeroes_padding": True}, marks=pytest.mark.full),
        pytest.param({"attributes": ", softcap = 0.5", "group_size": 7, "head_size": 40}, {}, marks=pytest.mark.full),
        pytest.param({"group_size": 1, "head_size": 128, "layer_count": 2}, {}, marks=pytest.mark.full),
        pytest.param({"group_size": 16}, {}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_group_query_attention_updates_its_cache_in_place(options, settings):
    assert_generation_matches_onnxruntime(build_group_query_model(**options), [300, 5], **settings)


def test_a_sliding_window_cache_evicts_in_place():
    source = build_group_query_model(attributes=", local_window_size = 5, sliding_window_cache = 1")
    session = create_compiled_session(source)
    oracle = onnxruntime.InferenceSession(build_group_query_model(attributes=", local_window_size = 5"))
    binding = bind_caches(session, create_caches(session, 2, 8))
    pasts = create_caches(session, 2, 0)
    for lengths, new_length in generate_lengths([6, 2], 14):
        feeds = create_step_feeds(session, lengths, new_length)
        expected, *presents = oracle.run(None, feeds | pasts)
        pasts = dict(zip(pasts, presents))
        result = run_bound_step(session, binding, feeds)
        for sequence, length in enumerate(lengths):
            np.testing.assert_allclose(result[sequence, :length], expected[sequence, :length], 0, 2e-6)


def test_the_keys_before_a_window_are_not_read():
    session = create_compiled_session(build_group_query_model(attributes=", local_window_size = 20"))
    caches = create_caches(session, 1, 400)
    for cache in caches.values():
        cache[:, :, 281:300] = 1
    for new_length in (1, 50):
        feeds = create_step_feeds(session, [300 + new_length], new_length)
        assert np.isfinite(run_bound_step(session, bind_caches(session, caches), feeds)).all()


def test_results_depend_on_neither_the_thread_count_nor_the_capacity():
    source = build_group_query_model()
    results = []
    for thread_count, capacity in [(1, 4500), (2, 4500), (5, 8192)]:
        session = create_compiled_session(source, threads=thread_count)
        caches = create_caches(session, 1, capacity)
        for seed, cache in enumerate(caches.values()):
            cache[:, :, :4300] = generate_floats(1, KV_HEAD_COUNT, 4300, 16, seed=seed)
        binding = bind_caches(session, caches)
        steps = [create_step_feeds(session, [4400], 100), create_step_feeds(session, [4401], 1)]
        results.append(np.concatenate([run_bound_step(session, binding, feeds) for feeds in steps], 1))
    assert np.isfinite(results[0]).all()
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(
    ("length", "last", "message"),
    [
        (5, -2, r"seqlens_k is -2, but must lie between 0 and 4"),
        (5, 5, r"seqlens_k is 5, but must lie between 0 and 4"),
        (9, 8, r"'present_k1' is .*\[1, 2, 8, 16\], but this run gives .*\[1, 2, 9, 16\]"),
    ],
)
def test_a_bad_length_leaves_every_cache_as_it_was(length, last, message):
    session = create_compiled_session(build_group_query_model(layer_count=2, shares_capacity=False))
    capacities = {"0": 16, "1": 8}
    caches = {name: generate_floats(1, 2, capacities[name[-1]], 16) for name in create_caches(session, 1, 0)}
    binding = bind_caches(session, caches)
    bad_feeds = create_step_feeds(session, [length], 1) | {"lasts": np.int32([last])}
    for _ in range(2):  # The second failure is on the fast path.
        originals = {name: cache.copy() for name, cache in caches.items()}
        with pytest.raises(RuntimeError, match=message):
            run_bound_step(session, binding, bad_feeds)
        np.testing.assert_equal(caches, originals)
        run_bound_step(session, binding, create_step_feeds(session, [4], 1))


@pytest.mark.parametrize("offset", [16, -16])
def test_a_present_that_overlaps_its_past_in_part_is_refused(offset):
    session = create_compiled_session(build_group_query_model())
    memory = generate_floats(3 * 256)
    caches = {"past_k0": generate_floats(1, 2, 8, 16), "past_v0": memory[256:512].reshape(1, 2, 8, 16)}
    binding = bind_caches(session, caches)
    run_bound_step(session, binding, create_step_feeds(session, [3], 1))
    originals = [memory.copy(), caches["past_k0"].copy()]
    binding.bind_output("present_v0", "cpu", 0, np.float32, [1, 2, 8, 16], memory[256 + offset :].ctypes.data)
    with pytest.raises(RuntimeError, match=rf"'present_v0', .*\[1, 2, 8, 16\], overlaps .* {4 * offset} bytes"):
        run_bound_step(session, binding, create_step_feeds(session, [4], 1))
    np.testing.assert_equal([memory, caches["past_k0"]], originals)


def test_a_feed_that_is_rebound_into_a_cache_is_read_before_the_update():
    session = create_compiled_session(build_group_query_model())
    caches = {name: generate_floats(1, 2, 8, 16) for name in ("past_k0", "past_v0")}
    binding = bind_caches(session, caches)
    run_bound_step(session, binding, create_step_feeds(session, [3], 1))
    feeds = create_step_feeds(session, [4], 1) | {"x0": caches["past_k0"].reshape(-1)[:96].reshape(1, 1, 96)}
    expected = session.run(None, feeds | caches)[0]
    np.testing.assert_array_equal(run_bound_step(session, binding, feeds), expected)


def run_growing_step(session, caches, feeds):
    _, *presents = session.run(None, feeds | caches)
    caches.update(zip(caches, presents))


@pytest.mark.parametrize("is_bound", [True, False])
def test_a_decode_step_makes_few_python_calls_for_each_cache(is_bound):
    call_counts = []
    for layer_count in (1, 5):
        session = create_compiled_session(build_group_query_model(layer_count))
        caches = create_caches(session, 1, 608 if is_bound else 0)
        run_step, state = (run_bound_step, bind_caches(session, caches)) if is_bound else (run_growing_step, caches)
        steps = [create_step_feeds(session, *step) for step in generate_lengths([600], 3)]
        profile = cProfile.Profile()
        for feeds in steps:
            profile.clear()
            profile.runcall(run_step, session, state, feeds)
        statistics = pstats.Stats(profile).stats
        call_counts.append(sum(entry[0] for (file_name, _, _), entry in statistics.items() if file_name != "~"))
    calls_per_cache = MAX_CALLS_PER_BOUND_CACHE if is_bound else MAX_CALLS_PER_GROWING_CACHE
    assert call_counts[1] - call_counts[0] <= 8 * calls_per_cache


def test_layers_share_the_kernels_that_compute_positions():
    kernel_names = []
    for layer_count in (1, 2):
        source = build_group_query_model(layer_count)
        session = create_compiled_session(source)
        feeds = create_step_feeds(session, [1], 1) | create_caches(session, 1, 8)
        kernel_names.append(Counter(name for name, _ in list_scheduled_kernels(source, feeds)))
    assert kernel_names[1] - kernel_names[0] == {"Attention": 1, "MergeKeySegments": 1}


SCATTERED_ATTENTION = """(float[B, 6, S, 16] q, float[B, 2, S, 16] k, float[B, 2, S, 16] v, int64[B] starts,
    int64[B] value_starts, int64[B] lengths, float[B, 2, P, 16] past_k, float[B, 2, P, 16] past_v)
    => (float[B, 6, S, 16] y, float[B, 2, P, 16] present_k, float[B, 2, P, 16] present_v) {{
    present_k = TensorScatter(past_k, k, starts)  present_v = TensorScatter(past_v, v, value_starts)
    y = Attention<{}>(q, present_k, present_v, "", "", "", lengths) }}"""


def create_scatter_feeds(starts, new_length):
    feeds = {
        name: generate_floats(len(starts), head_count, new_length, 16, seed=sum(starts) + seed)
        for seed, (name, head_count) in enumerate({"q": 6, "k": 2, "v": 2}.items())
    }
    return feeds | {"starts": np.int64(starts), "value_starts": np.int64(starts), "lengths": np.add(starts, new_length)}


@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_reads_only_the_valid_rows_of_a_scattered_cache(is_causal):
    source = build_model(SCATTERED_ATTENTION.format(f"is_causal = {is_causal}"), opset=24)
    session = create_compiled_session(source)
    oracle = onnxruntime.InferenceSession(source)
    caches = create_caches(session, 2, 700)
    binding = bind_caches(session, caches)
    for starts, new_length in [([0, 0], 290), ([290, 7], 1), ([291, 8], 2), ([293, 10], 30)]:
        feeds = create_scatter_feeds(starts, new_length)
        expected = oracle.run(None, feeds | {name: np.nan_to_num(cache) for name, cache in caches.items()})[0]
        np.testing.assert_allclose(run_bound_step(session, binding, feeds), expected, 0, 2e-6)
        for cache in caches.values():
            assert np.isnan(cache[0, :, starts[0] + new_length :]).all()
            if starts[1]:
                cache[1, :, starts[1] + new_length :] = np.nan


@pytest.mark.parametrize("start", [8, -1])
def test_a_bad_index_of_a_later_scatter_leaves_the_earlier_cache_as_it_was(start):
    session = create_compiled_session(build_model(SCATTERED_ATTENTION.format("is_causal = 1"), opset=24))
    caches = create_caches(session, 1, 8)
    for name in ("starts", "value_starts"):
        with pytest.raises(RuntimeError, match=f"index {start} is outside axis 2 of the cache, which ends at 7"):
            run_bound_step(
                session, bind_caches(session, caches), create_scatter_feeds([0], 1) | {name: np.int64([start])}
            )
        assert np.isnan(list(caches.values())).all()


@pytest.mark.parametrize("attributes", ["is_causal = 1, left_window_size = 140", "right_window_size = 3"])
def test_attention_with_a_window_and_a_growing_cache(attributes, guard_pages):
    text = f"""(float[B, 4, S, 16] q, float[B, 2, N, 16] k, float[B, 2, N, 16] v, float[B, 2, P, 16] past_k,
        float[B, 2, P, 16] past_v) => (float[] y, float[] present_k, float[] present_v) {{
        y, present_k, present_v = Attention<{attributes}>(q, k, v, "", past_k, past_v) }}"""
    runs = []
    for query_length, new_length, past_length in [(1, 1, 300), (300, 300, 0), (40, 40, 200), (2, 9, 150), (200, 1, 0)]:
        shapes = [(4, query_length), *[(2, new_length)] * 2, *[(2, past_length)] * 2]
        names = ["q", "k", "v", "past_k", "past_v"]
        runs.append(
            {name: generate_floats(2, *shape, 16, seed=names.index(name)) for name, shape in zip(names, shapes)}
        )
    assert_matches_reference(build_model(text, opset=25), runs, relocate=guard_pages)


@pytest.mark.parametrize("dtype", ["float", pytest.param("float16", marks=pytest.mark.full)])
def test_multi_head_attention_updates_its_buffers_in_place(dtype):
    inputs = f"{dtype}[B, S, 32] q, {dtype}[B, S, 32] k, {dtype}[B, S, 32] v"
    pasts = f"{dtype}[B, 2, P, 16] past_k, {dtype}[B, 2, P, 16] past_v"
    text = f"""({inputs}, {pasts} {{}}) => ({dtype}[B, S, 32] y, {dtype}[B, 2, Q, 16] present_k,
        {dtype}[B, 2, Q, 16] present_v) {{{{ y, present_k, present_v = com.microsoft.MultiHeadAttention
        <num_heads = 2, unidirectional = 1>(q, k, v, "", "", "", past_k, past_v {{}}) }}}}"""
    session = create_compiled_session(build_model(text.format(", int32[1] start", ", start")))
    oracle = onnxruntime.InferenceSession(build_model(text.format("", "")))
    caches = create_caches(session, 2, 200)
    expected_caches = create_caches(session, 2, 0)
    binding = bind_caches(session, caches)
    start = 0
    for new_length in [150, 1, 1, 1, 1, 3, 1]:
        feeds = {
            name: generate_floats(2, new_length, 32, seed=start + seed).astype(caches["past_k"].dtype)
            for seed, name in enumerate("qkv")
        }
        expected, *presents = oracle.run(None, feeds | expected_caches)
        expected_caches = dict(zip(caches, presents))
        result = run_bound_step(session, binding, feeds | {"start": np.int32([start])})
        np.testing.assert_allclose(result, expected, 0, 2e-6 if dtype == "float" else 1e-3)
        start += new_length
    originals = {name: cache.copy() for name, cache in caches.items()}
    for bad_start, message in [(200, "is 201, but must lie between 0 and 200"), (-1, "is -1, but must lie")]:
        with pytest.raises(RuntimeError, match=message):
            run_bound_step(session, binding, feeds | {"start": np.int32([bad_start])})
    np.testing.assert_equal(caches, originals)
    np.testing.assert_equal({name: cache[:, :, :start] for name, cache in caches.items()}, expected_caches)


def build_rotary_model(attributes="", head_norms=False):
    """Two layers, each with its own packed projection. The first layer's positions also serve the second."""
    cache_type = f"float[B, {KV_HEAD_COUNT}, P, 16]"
    pasts = ", ".join(f"{cache_type} past_{kind}{layer}" for layer in range(2) for kind in "kv")
    norm_inputs = ', "", "", "", "", "", gain, gain' if head_norms else ""
    layers = [
        f"""qkv{layer} = MatMul(x{layer}, w)
        x{layer + 1}, present_k{layer}, present_v{layer} = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = {KV_HEAD_COUNT}, do_rotary = 1 {attributes}>
        (qkv{layer}, "", "", past_k{layer}, past_v{layer}, lasts, total, cos, sin {norm_inputs})"""
        for layer in range(2)
    ]
    text = f"""(float[B, S, 64] x0, int32[B] lasts, bool[B, T] mask, {pasts})
        => (float[B, S, 64] x2, {pasts.replace("past", "present").replace(" P,", " Q,")})
        {{ {COMPUTE_TOTAL_LENGTH} {" ".join(layers)} }}"""
    weights = {"w": generate_floats(64, 128) / 8, "cos": (400, 8), "sin": (400, 8)}
    return build_model(text, **weights, **({"gain": (16,)} if head_norms else {}))


def create_rotary_feeds(lengths, new_length):
    x0 = generate_floats(len(lengths), new_length, 64, seed=max(lengths))
    return {"x0": x0, "lasts": np.int32(lengths) - 1, "mask": np.ones((len(lengths), max(lengths)), bool)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"attributes": ", rotary_interleaved = 1"}, marks=pytest.mark.full),
        pytest.param({"head_norms": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_rotary_embeddings_and_appends_are_one_step(options):
    source = build_rotary_model(**options)
    session = create_compiled_session(source)
    if "head_norms" in options:  # onnxruntime's CPU provider has none.
        oracle = tenonrt.InferenceSession(source, providers=[REFERENCE])
    else:
        oracle = onnxruntime.InferenceSession(source)
    caches = create_caches(session, 2, 320)
    expected_caches = {name: np.zeros_like(cache) for name, cache in caches.items()}
    binding = bind_caches(session, caches)
    for lengths, new_length in generate_lengths([300, 300], 2):
        feeds = create_rotary_feeds(lengths, new_length)
        expected, *presents = oracle.run(None, feeds | expected_caches)
        expected_caches = dict(zip(caches, presents))
        np.testing.assert_allclose(run_bound_step(session, binding, feeds), expected, 0, 1e-5)
    for name, cache in caches.items():
        np.testing.assert_allclose(cache[:, :, :302], expected_caches[name][:, :, :302], 0, 1e-5)
    names = [name for name, _ in list_scheduled_kernels(source, feeds | expected_caches)]
    assert names[-4:] == ["TiledGemm", "PerTokenFusion", "Attention", "MergeKeySegments"]


def build_quantized_cache_model(bits):
    cache_type = "int8[B, 2, {}, 16]" if bits == 8 else "uint8[B, 2, {}, 8]"
    past_type = cache_type.format("P")
    present_type = cache_type.format("Q")
    text = f"""(float[B, S, 96] x0, float[B, S, 32] k, float[B, S, 32] v, int32[B] lasts, bool[B, T] mask,
        {past_type} past_k0, {past_type} past_v0)
        => (float[B, S, 96] x1, {present_type} present_k0, {present_type} present_v0) {{ {COMPUTE_TOTAL_LENGTH}
        x1, present_k0, present_v0 = com.microsoft.GroupQueryAttention <num_heads = 6, kv_num_heads = 2,
        k_quant_type = "PER_TENSOR", v_quant_type = "PER_TENSOR", kv_cache_bit_width = {bits}>
        (x0, k, v, past_k0, past_v0, lasts, total, "", "", "", "", "", scale, scale) }}"""
    return build_model(text, scale=np.float32([2.0 ** (1 - bits)]))


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.full)])
def test_a_quantized_cache_is_updated_in_place(bits):
    source = build_quantized_cache_model(bits)
    session = create_compiled_session(source)
    oracle = onnxruntime.InferenceSession(source)
    unused_value = 99
    shape = (2, KV_HEAD_COUNT, 200, 2 * bits)
    caches = {name: np.full(shape, unused_value, np.int8 if bits == 8 else np.uint8) for name in ("past_k0", "past_v0")}
    expected_caches = {name: np.zeros_like(cache) for name, cache in caches.items()}
    binding = bind_caches(session, caches)
    for lengths, new_length in generate_lengths([150, 5], 3):
        feeds = create_step_feeds(session, lengths, new_length)
        expected, *presents = oracle.run(None, feeds | expected_caches)
        expected_caches = dict(zip(caches, presents))
        result = run_bound_step(session, binding, feeds)
        for sequence, length in enumerate(lengths):
            np.testing.assert_allclose(result[sequence, :length], expected[sequence, :length], 0, 1e-5)
            for name, cache in caches.items():
                np.testing.assert_array_equal(cache[sequence, :, :length], expected_caches[name][sequence, :, :length])
                assert (cache[:, :, max(lengths) :] == unused_value).all()


MULTI_HEAD_ATTENTION = """(float[B, S, 32] q, float[B, S, 32] k, float[B, S, 32] v, float[B, 2, P, 16] past_k,
    float[B, 2, P, 16] past_v {}) => (float[B, S, 32] y, float[B, 2, Q, 16] present_k, float[B, 2, Q, 16] present_v) {{
    y, present_k, present_v = com.microsoft.MultiHeadAttention<num_heads = 2>
    (q, k, v, "", {}, "", past_k, past_v {}) }}"""


def create_multi_head_feeds(batch_size, start):
    feeds = {name: generate_floats(batch_size, 1, 32, seed=seed) for seed, name in enumerate("qkv")}
    return feeds | {"start": np.int32([start])}


def create_operator_case(operator):
    """A session, and a function from the length after a decode step to its feeds."""
    if operator == "MultiHeadAttention":
        source = build_model(MULTI_HEAD_ATTENTION.format(", int32[1] start", '""', ", start"))
        return create_compiled_session(source), lambda length: create_multi_head_feeds(1, length - 1)
    if operator == "TensorScatter and Attention":
        source = build_model(SCATTERED_ATTENTION.format("is_causal = 1"), opset=24)
        return create_compiled_session(source), lambda length: create_scatter_feeds([length - 1], 1)
    is_quantized = operator == "quantized GroupQueryAttention"
    session = create_compiled_session(build_quantized_cache_model(8) if is_quantized else build_group_query_model())
    return session, lambda length: create_step_feeds(session, [length], 1)


def get_cache_dtypes(session):
    pasts = [value for value in session.get_inputs() if value.name.startswith("past_")]
    return {past.name: np.dtype(np.int8 if past.type == "tensor(int8)" else np.float32) for past in pasts}


OPERATORS = [
    "GroupQueryAttention",
    "quantized GroupQueryAttention",
    "MultiHeadAttention",
    "TensorScatter and Attention",
]


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_step_accesses_no_page_of_the_unused_capacity(operator):
    session, create_feeds = create_operator_case(operator)
    capacity = 1 << 16
    accessible_slots = mmap.PAGESIZE // 16
    caches = {}
    for name, dtype in get_cache_dtypes(session).items():
        memory = mmap.mmap(-1, KV_HEAD_COUNT * capacity * 16 * dtype.itemsize)
        caches[name] = np.frombuffer(memory, dtype).reshape(1, KV_HEAD_COUNT, capacity, 16)
    binding = bind_caches(session, caches)
    unused_parts = [head[accessible_slots:] for cache in caches.values() for head in cache[0]]
    with make_inaccessible(unused_parts):
        results = [run_bound_step(session, binding, create_feeds(length)) for length in (1, 200, 201)]
    assert np.isfinite(results).all()
    assert all(cache[0, :, 200].any() for cache in caches.values())


@contextmanager
def make_inaccessible(arrays):
    """Each array is whole pages. An access to one is a segmentation fault."""

    def set_protection(protection):
        for array in arrays:
            address = ctypes.c_void_p(array.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(array.nbytes), protection) == 0

    set_protection(0)
    try:
        yield
    finally:
        set_protection(mmap.PROT_READ | mmap.PROT_WRITE)


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_operator_rejects_a_partial_overlap_and_a_length_past_the_capacity(operator):
    session, create_feeds = create_operator_case(operator)
    (key_name, dtype), (value_name, _) = get_cache_dtypes(session).items()
    memory = np.ones(4 * 256, dtype)
    caches = {key_name: memory[:256].reshape(1, 2, 8, 16), value_name: memory[512:768].reshape(1, 2, 8, 16)}
    binding = bind_caches(session, caches)
    with pytest.raises(RuntimeError, match=r"is 9, but .* 0 and 8|index 8 is outside .* 7|8, 16\], but .* 9, 16\]"):
        run_bound_step(session, binding, create_feeds(9))
    present_name = value_name.replace("past", "present")
    binding.bind_output(present_name, "cpu", 0, dtype.type, [1, 2, 8, 16], memory[528:].ctypes.data)
    with pytest.raises(RuntimeError, match=rf"'{present_name}', .* overlaps .* {16 * dtype.itemsize} bytes"):
        run_bound_step(session, binding, create_feeds(4))
    assert (memory == 1).all()


@pytest.mark.parametrize("length", [9, -1])
def test_a_bad_nonpad_kv_seqlen_leaves_the_caches_as_they_were(length):
    source = build_model(SCATTERED_ATTENTION.format("is_causal = 1"), opset=24)
    session = create_compiled_session(source)
    caches = create_caches(session, 2, 8)
    feeds = create_scatter_feeds([0, 0], 1) | {"lengths": np.int64([1, length])}
    with pytest.raises(Exception, match="nonpad_kv_seqlen"):
        onnxruntime.InferenceSession(source).run(None, feeds | caches)
    with pytest.raises(RuntimeError, match=f"nonpad_kv_seqlen is {length}, but must lie between 0 and 8"):
        run_bound_step(session, bind_caches(session, caches), feeds)
    assert np.isnan(list(caches.values())).all()


@pytest.mark.full
def test_multi_head_attention_masks_unequal_lengths_in_place():
    session = create_compiled_session(
        build_model(MULTI_HEAD_ATTENTION.format(", int32[B, T] mask, int32[1] start", "mask", ", start"))
    )
    oracle = onnxruntime.InferenceSession(build_model(MULTI_HEAD_ATTENTION.format(", int32[B, T] mask", "mask", "")))
    pasts = {name: generate_floats(2, 2, 20, 16, seed=seed) for seed, name in enumerate(["past_k", "past_v"])}
    caches = {name: np.pad(past, [(0, 0), (0, 0), (0, 12), (0, 0)]) for name, past in pasts.items()}
    mask = np.int32(np.arange(32) >= np.array([[0], [13]]))
    feeds = create_multi_head_feeds(2, 20)
    result = run_bound_step(session, bind_caches(session, caches), feeds | {"mask": mask})
    del feeds["start"]
    expected, *presents = oracle.run(None, feeds | pasts | {"mask": mask[:, :21].copy()})
    np.testing.assert_allclose(result, expected, 0, 2e-6)
    np.testing.assert_array_equal([cache[:, :, :21] for cache in caches.values()], presents)


@pytest.mark.full
def test_attention_reads_only_its_window_of_a_scattered_cache():
    source = build_model(SCATTERED_ATTENTION.format("is_causal = 1, left_window_size = 20"), opset=25)
    session = create_compiled_session(source)
    oracle = tenonrt.InferenceSession(source, providers=[REFERENCE])
    caches = create_caches(session, 2, 400)
    for cache in caches.values():
        cache[0, :, 280:300] = generate_floats(2, 20, 16)
        cache[1, :, :7] = generate_floats(2, 7, 16)
    feeds = create_scatter_feeds([300, 7], 1)
    expected = oracle.run(None, feeds | {name: np.nan_to_num(cache) for name, cache in caches.items()})[0]
    np.testing.assert_allclose(run_bound_step(session, bind_caches(session, caches), feeds), expected, 0, 2e-6)


def test_a_circular_scatter_wraps_in_place():
    text = """(float[B, 2, S, 16] k, int64[B] starts, float[B, 2, P, 16] past_k) => (float[] y, float[] present_k) {
        y = Neg(k)  present_k = TensorScatter<mode = "circular">(past_k, k, starts) }"""
    source = build_model(text, opset=24)
    session = create_compiled_session(source)
    caches = {"past_k": generate_floats(2, 2, 8, 16)}
    feeds = {"k": generate_floats(2, 2, 3, 16), "starts": np.int64([6, 17])}
    expected = onnxruntime.InferenceSession(source).run(None, feeds | caches)[1]
    run_bound_step(session, bind_caches(session, caches), feeds)
    np.testing.assert_array_equal(caches["past_k"], expected)
