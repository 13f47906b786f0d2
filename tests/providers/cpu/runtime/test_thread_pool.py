"""Results do not depend on the thread count, and the pool starts only the threads that it may use."""

import threading

import numpy as np
import pytest

from tenonrt_cpu.runtime import executable
from tenonrt_cpu.runtime.thread_pool import ThreadPool
from tests.support.compiler import build_model, create_compiled_session, generate_floats

NET = build_model(
    "(float[n,200] x) => (float[n,200] y) { p = MatMul(x, u) q = Softmax(p) r = MatMul(q, v) y = Add(r, x) }",
    u=(200, 333),
    v=(333, 200),
)


@pytest.fixture
def pool(monkeypatch):
    """More threads than this machine may have cores."""
    pool = ThreadPool(5)
    monkeypatch.setattr(executable, "get_shared_pool", lambda threads: pool)
    return pool


def count_workers():
    return sum(thread.name == "tenonrt-worker" for thread in threading.enumerate())


@pytest.mark.parametrize("threads", [2, 3, 5, 64])
def test_any_thread_count_gives_bitwise_equal_results(pool, threads):
    single_threaded = create_compiled_session(NET, threads=1)
    multithreaded = create_compiled_session(NET, threads=threads)
    initial_worker_count = count_workers()
    for rows in (61, 200, 997):
        feeds = {"x": generate_floats(rows, 200)}
        np.testing.assert_array_equal(multithreaded.run(None, feeds)[0], single_threaded.run(None, feeds)[0])
    assert count_workers() - initial_worker_count == min(threads, 5) - 1


def test_a_small_run_starts_no_worker(pool):
    initial_worker_count = count_workers()
    create_compiled_session(NET).run(None, {"x": generate_floats(1, 200)})
    assert count_workers() == initial_worker_count


def test_only_an_explicit_thread_count_uses_several_hardware_threads_of_a_core(monkeypatch):
    pool = ThreadPool(4, core_count=2)
    monkeypatch.setattr(executable, "get_shared_pool", lambda threads: pool)
    initial_worker_count = count_workers()
    for thread_count, expected_worker_count in [(0, 1), (3, 2), (8, 3)]:
        create_compiled_session(NET, threads=thread_count).run(None, {"x": generate_floats(200, 200)})
        assert count_workers() - initial_worker_count == expected_worker_count
