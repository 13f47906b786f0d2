"""Groups of 16 and 64 threads, and how their workers sleep and wake."""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tenonrt_cpu.abi import MAILBOX_IS_ASLEEP, MAILBOX_SPIN_NANOSECONDS
from tenonrt_cpu.runtime import executable, thread_pool
from tests.support.compiler import build_model, create_compiled_session, generate_floats

NET = build_model(
    "(float[n,64] x) => (float[n,64] y) { p = MatMul(x, u) q = Softmax(p) r = MatMul(q, v) y = Add(r, x) }",
    u=(64, 333),
    v=(333, 64),
)
ROW_COUNTS = (61, 200, 997)
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def cases():
    """Feeds, each with its result on one thread."""
    session = create_compiled_session(NET, threads=1)
    all_feeds = [{"x": generate_floats(row_count, 64)} for row_count in ROW_COUNTS]
    return [(feeds, session.run(None, feeds)[0]) for feeds in all_feeds]


@pytest.fixture
def create_pool(monkeypatch):
    def create(thread_count):
        pool = thread_pool.ThreadPool(thread_count)
        monkeypatch.setattr(executable, "get_shared_pool", lambda threads: pool)
        return pool

    return create


def assert_runs_match(session, cases):
    for feeds, expected in cases:
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


def count_sleeping_workers(pool):
    return sum(worker._mailbox[MAILBOX_IS_ASLEEP] for worker in pool._workers)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def wake_workers(pool, run):
    """Assigns every worker to `run`, and calls the driver with no steps. This thread keeps the GIL throughout."""
    group, thread_count = pool.acquire_workers(run, pool.thread_count)
    frame = np.zeros(executable.FIRST_OPERAND_SLOT, np.int64)
    frame[executable.THREAD_COUNT_SLOT] = thread_count
    pool.driver.run_steps_with_gil(group, frame.ctypes.data, 0, 0, 0, 0)


@pytest.mark.parametrize("round_count", [5, pytest.param(150, marks=pytest.mark.full)])
@pytest.mark.parametrize("spin_nanoseconds", [0, 1_000_000])
@pytest.mark.parametrize("thread_count", [16, 64])
def test_concurrent_runs_match_one_thread(create_pool, cases, monkeypatch, thread_count, spin_nanoseconds, round_count):
    monkeypatch.setattr(thread_pool, "_SPIN_NANOSECONDS", spin_nanoseconds)
    pool = create_pool(thread_count)
    sessions = [create_compiled_session(NET, threads=count) for count in (0, 5, thread_count // 2)]

    def run_rounds(session):
        for _ in range(round_count):
            assert_runs_match(session, cases)

    run_rounds(sessions[0])
    with ThreadPoolExecutor(len(sessions)) as callers:
        list(callers.map(run_rounds, sessions))
    assert not pool.busy
    wait_until(lambda: count_sleeping_workers(pool) == thread_count - 1)


@pytest.mark.parametrize("present_workers", [slice(0), slice(0, None, 7), slice(-3, None)], ids=["none", "few", "last"])
def test_the_chunks_of_absent_workers_are_run(create_pool, cases, monkeypatch, present_workers):
    pool = create_pool(64)
    for worker in set(pool._workers) - set(pool._workers[present_workers]):
        monkeypatch.setattr(worker._thread, "start", lambda: None)
    assert_runs_match(create_compiled_session(NET), cases)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the CPU clocks of other threads.")
@pytest.mark.parametrize("absent_count", [0, 3], ids=["all-asleep", "parents-absent"])
def test_every_worker_wakes_while_the_caller_holds_the_gil(create_pool, monkeypatch, absent_count):
    pool = create_pool(64)
    for worker in pool._workers[:absent_count]:
        monkeypatch.setattr(worker._thread, "start", lambda: None)
    workers = pool._workers[absent_count:]
    run = object()
    wake_workers(pool, run)
    pool.release_workers(run)
    wait_until(lambda: count_sleeping_workers(pool) == len(workers))
    clocks = [time.pthread_getcpuclockid(worker._thread.ident) for worker in workers]
    sleep_with_gil = ctypes.PyDLL(None).usleep
    sleep_with_gil(20_000)
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(10 * TIMEOUT_SECONDS)
    try:
        wake_workers(pool, run)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while count_sleeping_workers(pool) and time.monotonic() < deadline:
            sleep_with_gil(1000)
        assert count_sleeping_workers(pool) == 0
        # Only a worker that is back in its spin loop keeps using the CPU.
        for _ in range(2):
            start_times = list(map(time.clock_gettime_ns, clocks))
            while any(time.clock_gettime_ns(clock) == start for clock, start in zip(clocks, start_times)):
                assert time.monotonic() < deadline
                sleep_with_gil(1000)
    finally:
        pool.release_workers(run)
        sys.setswitchinterval(switch_interval)


def test_a_worker_spins_briefly_while_spinning_misses_the_next_run(create_pool):
    pool = create_pool(2)
    mailbox = pool._workers[0]._mailbox
    endless_nanoseconds = 1 << 60
    run = object()

    def finish_run(spin_nanoseconds):
        wake_workers(pool, run)
        time.sleep(0.05)  # The worker notices the run.
        mailbox[MAILBOX_SPIN_NANOSECONDS] = spin_nanoseconds
        pool.release_workers(run)

    for spin_nanoseconds in [1000] * 8 + [endless_nanoseconds]:
        finish_run(spin_nanoseconds)
        wait_until(lambda: mailbox[MAILBOX_IS_ASLEEP])
    finish_run(endless_nanoseconds)  # A full spin would have met this run, so the next spin is full.
    time.sleep(0.1)
    assert not mailbox[MAILBOX_IS_ASLEEP]
    mailbox[MAILBOX_SPIN_NANOSECONDS] = 0


def test_a_green_thread_does_not_block_its_starter(create_pool, cases, monkeypatch):
    def create_green_thread(worker):
        return SimpleNamespace(ident=None, start=worker._run_loop)

    monkeypatch.setattr(thread_pool._Worker, "_create_thread", create_green_thread)
    create_pool(3)
    assert_runs_match(create_compiled_session(NET), cases)
