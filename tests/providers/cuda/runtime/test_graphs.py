"""Which runs are captured as CUDA graphs, and that a replay never gives stale results."""

import gc
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tenonrt
from tenonrt_cuda.runtime.graph_cache import MAX_GRAPHS, MAX_GRAPHS_PER_ID
from tests.support.compiler import build_model, generate_floats
from tests.support.simulated_gpu.sessions import assert_gpu_matches_reference, create_gpu_session, create_run_options

WEIGHTS = generate_floats(8, 8)
SOURCE = build_model("(float[m,8] x) => (float[m,8] y) { p = MatMul(x, w)  y = Tanh(p) }", w=WEIGHTS)
LIBRARY_ROWS = 4
"""With more rows the GEMM runs in cuBLASLt, which specializes the graph on its sizes and addresses."""


def run_and_check(session, rows, seed=0, **entries):
    x = generate_floats(LIBRARY_ROWS + rows, 8, seed=seed)
    np.testing.assert_allclose(
        session.run(None, {"x": x}, create_run_options(**entries))[0], np.tanh(x @ WEIGHTS), atol=1e-6
    )


def count_live_graphs(gpu):
    gc.collect()
    return sum(graph() is not None for graph in gpu.get_event_details("capture"))


def test_plain_runs_of_a_shape_that_recurs_become_one_launch(gpu):
    session = create_gpu_session(SOURCE)
    run_and_check(session, 3)
    assert not gpu.count_events("capture")
    for seed in (1, 2):
        run_and_check(session, 3, seed)
    gpu.events.clear()
    run_and_check(session, 3, seed=3)
    assert [event_type for event_type, _ in gpu.events] == ["upload", "graph", "download", "wait"]


def test_shapes_that_never_recur_are_not_captured(gpu):
    session = create_gpu_session(SOURCE)
    for rows in range(1, 9):
        run_and_check(session, rows)
    assert not gpu.count_events("capture")


def test_generated_kernels_share_a_graph_across_lengths(gpu):
    session = create_gpu_session(build_model("(float[m,n] x) => (float[m,n] y) { y = Softmax(x) }"))
    for length in range(3, 2000, 97):
        x = generate_floats(2, length)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], np.exp(x) / np.exp(x).sum(1)[:, None], rtol=1e-5)
    assert (gpu.count_events("capture"), gpu.count_events("graph")) == (1, 19)


def test_library_gemms_between_kernels_share_a_graph_for_each_bucket(any_gpu, caplog):
    text = """(float[b,n,8] x) => (float[] y) {
        e = Exp(x)  p = MatMul(e, w)  s = Add(p, e)  q = MatMul(s, w)  y = Softmax(q) }"""
    source = build_model(text, w=WEIGHTS)
    session = create_gpu_session(source, tenonrt.SessionOptions(log_severity_level=1))
    with caplog.at_level(logging.INFO):
        assert_gpu_matches_reference(
            source, [{"x": generate_floats(3, length, 8)} for length in range(86, 129)], session
        )
    assert caplog.text.count("Captured a CUDA graph") == 3  # Up to 96, 112 and 128.


def test_padded_rows_overwrite_nothing(any_gpu):
    text = "(float[m,8] x) => (float[] y) { e = Exp(x)  p = MatMul(e, w)  c = Concat <axis=0> (p, x)  y = Softmax(c) }"
    assert_gpu_matches_reference(
        build_model(text, w=WEIGHTS), [{"x": generate_floats(rows, 8)} for rows in (33, 34, 35)]
    )


def test_a_graph_is_not_shared_with_much_larger_or_empty_work(gpu):
    session = create_gpu_session(build_model("(float[n] x) => (float[n] y) { y = Neg(x) }"))
    for size in [5, 5, 0, 9000, 30_000, 0, 30_001, 30_002]:
        np.testing.assert_array_equal(session.run(None, {"x": generate_floats(size)})[0], -generate_floats(size))
    assert (gpu.count_events("capture"), gpu.count_events("graph")) == (2, 2)


def test_graph_cache_is_bounded_and_does_not_thrash(gpu):
    session = create_gpu_session(SOURCE)
    for seed in range(8):
        for rows in range(1, MAX_GRAPHS + 9):
            run_and_check(session, rows, seed)
    assert gpu.count_events("capture") == MAX_GRAPHS
    for seed in range(20):
        run_and_check(session, 99, seed)
    assert (gpu.count_events("capture"), count_live_graphs(gpu)) == (MAX_GRAPHS + 1, MAX_GRAPHS)


def test_each_id_has_a_graph_from_its_first_run(gpu):
    session = create_gpu_session(SOURCE, enable_cuda_graph=1)
    for seed in range(3):
        run_and_check(session, 2, seed)
        run_and_check(session, 5, seed, gpu_graph_id=1)
        run_and_check(session, 7 + seed, seed, gpu_graph_id=-1)
    assert (gpu.count_events("capture"), gpu.count_events("graph")) == (2, 4)
    session.release_captured_graph(1)
    assert count_live_graphs(gpu) == 1
    run_and_check(session, 6, gpu_graph_id=1)


@pytest.mark.parametrize(
    ("options", "entries"), [({"enable_cuda_graph": 0}, {"gpu_graph_id": 1}), ({}, {"gpu_graph_id": -1})]
)
def test_graphs_can_be_turned_off(gpu, options, entries):
    session = create_gpu_session(SOURCE, **options)
    for seed in range(4):
        run_and_check(session, 3, seed, **entries)
    assert not gpu.count_events("capture")


def test_graph_id_is_recaptured_for_new_buffers(gpu):
    session = create_gpu_session(SOURCE, enable_cuda_graph=1)
    binding = session.io_binding()
    inputs = [generate_floats(7, 8, seed=seed) for seed in range(MAX_GRAPHS_PER_ID + 2)]
    values = [tenonrt.OrtValue.ortvalue_from_numpy(x, "cuda") for x in inputs]
    y = tenonrt.OrtValue.ortvalue_from_shape_and_type([7, 8], np.float32, "cuda")
    binding.bind_ortvalue_output("y", y)
    for x, value in zip(inputs, values):
        binding.bind_ortvalue_input("x", value)
        session.run_with_iobinding(binding)
        value.update_inplace(-x)
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(y.numpy(), np.tanh(-x @ WEIGHTS), atol=1e-6)
    assert (gpu.count_events("graph"), count_live_graphs(gpu)) == (len(inputs), MAX_GRAPHS_PER_ID)


def test_a_graph_is_not_replayed_on_memory_that_was_freed(gpu):
    session = create_gpu_session(SOURCE)
    for seed in range(8):
        run_and_check(session, 3, seed, **({"memory.enable_memory_arena_shrinkage": "gpu:0"} if seed % 4 == 2 else {}))
    assert gpu.count_events("graph")


def test_failed_capture_warns_once(gpu, caplog):
    session = create_gpu_session(SOURCE)
    gpu.captures_fail = True
    for seed in range(6):
        run_and_check(session, 3, seed)
    assert caplog.text.count("graph capture failed") == 1


def test_threads_share_a_session(gpu):
    session = create_gpu_session(SOURCE)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: run_and_check(session, 1 + seed % 2, seed), range(60)))
    assert gpu.count_events("graph")


def test_a_profile_has_each_launch(gpu, tmp_path):
    session = create_gpu_session(
        SOURCE, tenonrt.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    )
    for seed in range(3):
        run_and_check(session, 3, seed)
    text = json.dumps(json.loads(Path(session.end_profiling()).read_text()))
    assert text.count('"Gemm"') == text.count('"LoopNestKernel"') == 3
