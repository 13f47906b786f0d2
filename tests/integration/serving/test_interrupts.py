"""Ctrl-C ends a run, and the session goes on working."""

import itertools
import os
import signal
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import tenonrt
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.runtime import driver, executable, thread_pool
from tenonrt_cpu.runtime.driver_entry import Driver, compile_driver
from tests.integration.serving.harness import (
    GRAPH_BREAK_MODEL,
    MLP_MODEL,
    ExceptionInjector,
    assert_outputs_equal,
    load_uncached,
)
from tests.support.compiler import CPU, REFERENCE, build_model, create_compiled_session, generate_floats

HUGE_TRIP_COUNT = np.array(1 << 60)
LOOP = 'Loop (turns, "", {}) <body = b (int64 i, bool c, float[m] a) => (c, z) {{ z = Neg(a) }}>'


@contextmanager
def expect_interrupt(condition=lambda: not threading.Event().wait(0.1)):
    def send_sigint():
        while not condition():
            threading.Event().wait(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    thread = threading.Thread(target=send_sigint, daemon=True)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        thread.join(1)
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize("threads", [1, 3])
def test_in_the_middle_of_one_kernel(pool, threads):
    text = "(float[n,1] x, float[m] z) => (y) { a = Mul(x, z) b = Sin(a) y = ReduceMax <keepdims=0> (b, last) }"
    session = create_compiled_session(build_model(text, last=np.array([1])), threads=threads)
    binding = session.io_binding()
    y = np.full(1 << 20, np.nan, np.float32)
    binding.bind_cpu_input("x", generate_floats(y.size, 1))
    binding.bind_cpu_input("z", generate_floats(1 << 18))
    binding.bind_ortvalue_output("y", tenonrt.OrtValue.ortvalue_from_numpy(y))
    with expect_interrupt(lambda: not np.isnan(y[0])):
        session.run_with_iobinding(binding)
    stopped = y.copy()
    assert np.isnan(stopped).mean() > 0.9 and not pool.busy
    x = generate_floats(500, 1)
    z = generate_floats(900)
    np.testing.assert_allclose(session.run(None, {"x": x, "z": z})[0], np.sin(x * z).max(1), atol=1e-6)
    np.testing.assert_array_equal(y, stopped)


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
def test_in_a_loop(pool, provider):
    source = build_model(f"(int64 turns, float[m] x) => (y) {{ y = {LOOP.format('x')} }}")
    session = tenonrt.InferenceSession(source, providers=[provider])
    feeds = {"turns": np.array(3), "x": generate_floats(9)}
    for trip_count in range(6):  # Until one plan serves any trip count.
        session.run(None, feeds | {"turns": np.array(trip_count)})
    with expect_interrupt():
        session.run(None, feeds | {"turns": HUGE_TRIP_COUNT})
    assert_outputs_equal(session, feeds, [-generate_floats(9)])
    assert not pool.busy


def test_in_parallel_branches(pool):
    text = f"(int64 turns, float[m] x, float[m] v) => (y, w) {{ y = {LOOP.format('x')} w = {LOOP.format('v')} }}"
    session = tenonrt.InferenceSession(build_model(text), tenonrt.SessionOptions(execution_mode=1))
    feeds = {"turns": np.array(3), "x": generate_floats(9), "v": generate_floats(9, seed=1)}
    with expect_interrupt(
        lambda: sum(isinstance(member, thread_pool._ThreadGroup) for member in pool.busy.copy()) == 2
    ):
        session.run(None, feeds | {"turns": HUGE_TRIP_COUNT})
    assert not pool.busy
    assert_outputs_equal(session, feeds, [-feeds["x"], -feeds["v"]])


@pytest.mark.parametrize("source", [MLP_MODEL, GRAPH_BREAK_MODEL], ids=["compiled", "staged"])
def test_at_each_point_of_a_run(pool, source):
    session = tenonrt.InferenceSession(source)
    feeds = {"x": generate_floats(40, 200)}
    expected = session.run(None, feeds)
    for call_index in itertools.count():
        injector = ExceptionInjector(call_index, KeyboardInterrupt)
        with suppress(KeyboardInterrupt), injector:
            session.run(None, feeds)
        assert not pool.busy and not any(worker._mailbox[0] for worker in pool._workers), call_index
        assert_outputs_equal(session, feeds, expected)
        if not injector.has_raised:
            break
    assert call_index > 40


@pytest.fixture
def paused_steps(monkeypatch, pool):
    """The step indices at which a driver with a zero time slice has returned to Python."""
    monkeypatch.setattr(driver, "_TIME_SLICE_NANOSECONDS", 0)
    monkeypatch.setattr(code_cache, "load_functions", load_uncached)
    pausing_driver = Driver(compile_driver())
    steps = []
    drive = pausing_driver.run_steps
    pausing_driver.run_steps = lambda *arguments: steps.append(drive(*arguments)) or steps[-1]
    monkeypatch.setattr(executable, "get_driver", lambda: pausing_driver)
    return steps


@pytest.mark.parametrize("threads", [1, 3])
def test_a_paused_step_resumes_where_it_stopped(paused_steps, threads):
    session = create_compiled_session(MLP_MODEL, threads=threads)
    feeds = {"x": generate_floats(3000, 200)}
    (expected,) = tenonrt.InferenceSession(MLP_MODEL, providers=[REFERENCE]).run(None, feeds)
    resumed_run_count = 0
    # Workers may finish a step before the caller pauses in it, so not every threaded run resumes one.
    for run_index in range(1000):
        if run_index >= 10 and resumed_run_count >= 3:
            break
        paused_steps.clear()
        feeds["x"] = np.roll(feeds["x"], 1, 0)
        expected = np.roll(expected, 1, 0)  # So that stale memory is wrong.
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-3)
        if len(paused_steps) > len(set(paused_steps)):
            resumed_run_count += 1
    assert resumed_run_count >= 3


@pytest.mark.parametrize("threads", [1, 3])
def test_a_paused_step_reports_its_first_failed_check(paused_steps, threads):
    session = create_compiled_session(
        build_model("(float[9,64] x, int64[n] at) => (y) { y = Gather(x, at) }"), threads=threads
    )
    at = np.zeros(100_000, np.int64)
    at[[30_000, 70_000]] = 11, 12
    with pytest.raises(tenonrt.InvalidArgument, match="index 11 "):
        session.run(None, {"x": generate_floats(9, 64), "at": at})
    assert_outputs_equal(session, {"x": generate_floats(9, 64), "at": at % 9}, [generate_floats(9, 64)[at % 9]])
