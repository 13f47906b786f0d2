"""Many callers on one session, and the cores that the pool takes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenonrt
from tenonrt_cpu.runtime import thread_pool
from tests.integration.serving.harness import (
    FEEDS,
    GRAPH_BREAK_MODEL,
    MLP_MODEL,
    assert_outputs_equal,
    on_linux,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import build_model, create_compiled_session, generate_floats

BROADCAST = build_model("(float[n,m] x, float[n,m] z) => (y) { s = Add(x, z) y = Softmax(s) }")


def make_row_feeds(n):
    return {"x": generate_floats(1 + 7 * n * n, 200)}


def make_broadcast_feeds(n):
    """Some of these break the first plan's guess that equal names are equal sizes."""
    return {
        "x": generate_floats(2 + 9 * n, 50 + n),
        "z": generate_floats(1 if n % 3 else 2 + 9 * n, 50 + n if n % 2 else 1),
    }


@pytest.mark.parametrize(
    ("source", "feeds"),
    [(MLP_MODEL, make_row_feeds), (GRAPH_BREAK_MODEL, make_row_feeds), (BROADCAST, make_broadcast_feeds)],
    ids=range(3),
)
def test_eight_threads_with_different_shapes_get_their_own_results(pool, frequent_switches, source, feeds):
    alone = tenonrt.InferenceSession(source)
    shared = tenonrt.InferenceSession(source)
    start = threading.Barrier(8)
    expected = [alone.run(None, feeds(n)) for n in range(8)]

    def call_session(n):
        caller_feeds = feeds(n)
        start.wait()  # So they meet in the first run too, and where plans are made.
        for _ in range(25):
            assert_outputs_equal(shared, caller_feeds, expected[n])

    with ThreadPoolExecutor(8) as callers:
        list(callers.map(call_session, range(8)))
    assert not pool.busy and shared.get_allocator().statistics().in_use == 0


def test_workers_join_only_for_cores_that_no_caller_is_using(pool):
    first, second, third, fourth = (object() for _ in range(4))
    assert [pool.acquire_workers(run, 3)[1] for run in (first, second, third)] == [3, 1, 1]
    pool.release_workers(first)
    assert pool.acquire_workers(fourth, 3)[1] == 1
    for run in (second, fourth):
        pool.release_workers(run)
    assert pool.acquire_workers(first, 3)[1] == 2
    for run in (first, third):
        pool.release_workers(run)


def test_concurrent_first_runs_get_one_pool(monkeypatch):
    barrier = threading.Barrier(4)
    monkeypatch.setattr(thread_pool, "_pools", {})
    monkeypatch.setattr(thread_pool, "count_usable_cores", lambda: 2 + barrier.wait())
    thread_pool.get_driver()
    with ThreadPoolExecutor(4) as callers:
        assert len(set(callers.map(thread_pool.get_shared_pool, [0] * 4))) == 1


@pytest.mark.parametrize("threads", [2, 8, 64])
def test_each_worker_has_the_whole_spin_time(monkeypatch, threads):
    awake = []
    monkeypatch.setattr(thread_pool._Worker, "assign_queue", lambda self, index, nanoseconds: awake.append(nanoseconds))
    thread_pool.ThreadPool(threads).acquire_workers(object(), threads)
    assert awake == [1_000_000] * (threads - 1)


def test_a_run_needs_no_thread_to_start(pool, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    expected = create_compiled_session(MLP_MODEL, threads=1).run(None, feeds := {"x": generate_floats(2000, 200)})
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_outputs_equal(create_compiled_session(MLP_MODEL), feeds, expected)


@on_linux
@pytest.mark.parametrize("count", [1, 2])
def test_the_pool_keeps_to_the_cores_that_its_process_is_pinned_to(count):
    session = create_compiled_session(MLP_MODEL)
    cores = set(sorted(os.sched_getaffinity(0))[:count])
    session.run(None, FEEDS)

    def run_pinned():
        os.sched_setaffinity(0, cores)
        session.run(None, FEEDS)
        workers = [thread for thread in threading.enumerate() if thread.name == "tenonrt-worker"]
        assert [os.sched_getaffinity(thread.native_id) for thread in workers] == [cores] * (
            thread_pool.count_usable_cores() - 1
        )
        assert len(workers) < count

    assert wait_for_exit_code(start_forked_process(run_pinned)) == 0
