"""Threads with musl's default stack load and run models, because kernel scratch is in a buffer of each thread."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenonrt
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.runtime import driver, executable, thread_pool
from tenonrt_cpu.runtime.driver_entry import Driver, compile_driver
from tests.benchmarks import cases as benchmark_cases
from tests.benchmarks import other_models  # noqa: F401 (it registers its builders)
from tests.benchmarks.models import get_model_path
from tests.integration.serving.harness import (
    FEEDS,
    MLP_MODEL,
    assert_outputs_equal,
    load_uncached,
    on_linux,
    run_in_new_process,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats
from tests.support.kernel_cases import CASES
from tests.support.memory_usage import MIB, measure_memory_growth

STACK_BYTES = 128 << 10
LARGE_SCRATCH_CASES = [
    "fused-stencil-of-any-height",
    "fused-stencil-strided",
    "per-plane",
    "gemm-deep",
    "attention-with-cache",
]


def run_on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def run_on_small_stack(cache_directory, function, *arguments):
    """The workers get the same stack size. `cache_directory` is empty, so that LLVM runs on that stack too."""
    os.environ["TENONRT_CACHE_DIR"] = str(cache_directory)
    threading.stack_size(STACK_BYTES)
    return run_on_new_thread(function, *arguments)


def check_kernel_cases(names):
    for name in names:
        assert_matches_reference(*CASES[name]())


@pytest.mark.parametrize(
    "names", [LARGE_SCRATCH_CASES, pytest.param(list(CASES), marks=pytest.mark.full)], ids=["large scratch", "all"]
)
def test_kernels_compile_and_run_on_a_small_stack(names, tmp_path):
    run_in_new_process(run_on_small_stack, tmp_path, check_kernel_cases, names)


def check_long_chains():
    chain = " ".join(f"v{index + 1} = Tanh(v{index})" for index in range(100))
    for first, last in [("Neg(x)", "Neg"), ("MatMul(x, w)", "Neg"), ("Neg(x)", "Softmax")]:
        source = build_model(f"(float[n,40] x) => (y) {{ v0 = {first} {chain} y = {last}(v100) }}", w=(40, 40))
        assert_matches_reference(source, [{"x": generate_floats(3, 40)}])


def test_the_deepest_fused_expressions_compile_on_a_small_stack(tmp_path):
    run_in_new_process(run_on_small_stack, tmp_path, check_long_chains)


def run_benchmark_case(name, path):
    feeds = benchmark_cases.CASES[name].generate_feeds(np.random.default_rng(0))
    session = tenonrt.InferenceSession(path)
    return [session.run(None, feeds) for _ in range(2)]  # The second run takes the generated entry.


@pytest.mark.full
@pytest.mark.parametrize("name", benchmark_cases.CASES)
def test_a_benchmark_model_loads_and_runs_on_a_small_stack(name, tmp_path):
    path = get_model_path(benchmark_cases.CASES[name].model)
    actual = run_in_new_process(run_on_small_stack, tmp_path, run_benchmark_case, name, path)
    np.testing.assert_equal(actual, run_benchmark_case(name, path))


@pytest.mark.parametrize("name", ["fused-stencil-strided", "gemm-deep"])
def test_concurrent_runs_and_forks_do_not_share_scratch(pool, name):
    source, (feeds, *_) = CASES[name]()
    session = create_compiled_session(source)
    feed_sets = [{key: feed * np.float32(factor) for key, feed in feeds.items()} for factor in range(1, 5)]
    expected = [session.run(None, feeds) for feeds in feed_sets]

    def repeat_run(index):
        for _ in range(50):
            assert_outputs_equal(session, feed_sets[index], expected[index])

    with ThreadPoolExecutor(3) as threads:
        results = threads.map(repeat_run, range(3))
        child = start_forked_process(repeat_run, 3)
        list(results)
    assert wait_for_exit_code(child) == 0


def measure_growth_over_threads(thread_count):
    source, (feeds, *_) = CASES["fused-stencil-strided"]()
    session = create_compiled_session(source, threads=1)
    return measure_memory_growth(lambda index: run_on_new_thread(session.run, None, feeds), thread_count)


@on_linux
def test_a_thread_frees_its_scratch_when_it_exits():
    assert run_in_new_process(measure_growth_over_threads, 400) < 4 * MIB


@pytest.fixture
def runtime_without_scratch(monkeypatch):
    """A driver whose scratch buffer is larger than any address space."""
    monkeypatch.setattr(driver, "ENTRY_WORKSPACE_BYTES", 1 << 60)
    monkeypatch.setattr(code_cache, "load_functions", load_uncached)
    return Driver(compile_driver())


def test_a_run_without_scratch_raises_fail(runtime_without_scratch, monkeypatch):
    monkeypatch.setattr(executable, "get_driver", lambda: runtime_without_scratch)
    with pytest.raises(tenonrt.Fail, match=r"not enough memory.*scratch buffer"):
        create_compiled_session(MLP_MODEL).run(None, {"x": generate_floats(1, 200)})
    assert runtime_without_scratch.run_inline(bytes(64)) == driver.NO_SCRATCH


def test_workers_without_scratch_leave_their_chunks_to_the_caller(pool, request, monkeypatch):
    expected = create_compiled_session(MLP_MODEL, threads=1).run(None, FEEDS)
    session = create_compiled_session(MLP_MODEL)
    runtime = request.getfixturevalue("runtime_without_scratch")
    monkeypatch.setattr(pool, "_workers", [thread_pool._Worker(runtime) for _ in range(2)])
    assert_outputs_equal(session, FEEDS, expected)
