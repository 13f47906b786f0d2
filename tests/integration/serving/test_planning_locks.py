"""A run that needs a plan does not wait for other sessions, and `terminate` ends the waits that remain."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import tenonrt
from tenonrt._plugins import registry
from tenonrt._support import fork_safety
from tenonrt.plugin import InterruptibleLock
from tenonrt_cpu.llvm.machine import LLVM_LOCK, TargetMachine
from tests.integration.serving.harness import (
    MLP_MODEL,
    assert_outputs_equal,
    build_uncached_model,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import CPU, assert_matches_reference, create_compiled_session, generate_floats
from tests.support.kernel_cases import CASES
from tests.support.models import RecordingProvider

TIMEOUT_SECONDS = 60


def prepare_request(providers=(CPU,)):
    """A session, feeds for which it must plan and compile, and the expected outputs."""
    source, addend = build_uncached_model("(float[n] x, float[n] z) => (y) { s = Mul(x, z) y = Add(s, w) }")
    feeds = {"x": generate_floats(5), "z": np.ones(1, np.float32)}
    return tenonrt.InferenceSession(source, providers=list(providers)), feeds, [feeds["x"] + addend]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def block_thread(owner, method_name, function, *arguments):
    """Runs `function` on another thread, which stays at the start of that method until the block ends."""
    entered = threading.Event()
    resumed = threading.Event()
    method = getattr(owner, method_name)

    def block_first_call(*method_arguments):
        if not entered.is_set():
            entered.set()
            assert resumed.wait(TIMEOUT_SECONDS), "the test's own thread waited for this one"
        return method(*method_arguments)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as thread:
        patch.setattr(owner, method_name, block_first_call)
        result = thread.submit(function, *arguments)
        try:
            assert entered.wait(TIMEOUT_SECONDS)
            yield
        finally:
            resumed.set()
        result.result()


def assert_terminate_ends_wait(lock, session, feeds):
    options = tenonrt.RunOptions()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(session.run, None, feeds, options)
        wait_until(lambda: len(lock._queue) == 2)
        options.terminate = True
        with pytest.raises(tenonrt.Fail, match="terminate"):
            result.result(TIMEOUT_SECONDS)


def test_a_run_plans_during_another_load():
    request = prepare_request()
    with block_thread(TargetMachine, "compile", create_compiled_session, build_uncached_model()[0]):
        assert_outputs_equal(*request)


def test_a_run_plans_while_a_fork_waits_for_another_load():
    request = prepare_request()
    with ThreadPoolExecutor(2) as threads:
        with block_thread(TargetMachine, "compile", create_compiled_session, build_uncached_model()[0]):
            child = threads.submit(start_forked_process, assert_outputs_equal, *request)
            wait_until(lambda: fork_safety._pending_forks)
            later_load = threads.submit(create_compiled_session, MLP_MODEL)
            assert_outputs_equal(*request)
            assert not child.done() and not later_load.done()
        assert wait_for_exit_code(child.result()) == 0
        later_load.result()


def test_loaded_kernels_do_not_wait_for_llvm():
    session = create_compiled_session(MLP_MODEL)
    feeds = {"x": generate_floats(2, 200)}
    with block_thread(TargetMachine, "_optimize", create_compiled_session, build_uncached_model()[0]):
        assert_outputs_equal(create_compiled_session(MLP_MODEL), feeds, session.run(None, feeds))


def test_terminate_ends_the_wait_for_a_plan_of_the_same_session():
    session, feeds, expected = prepare_request()
    with block_thread(TargetMachine, "compile", assert_outputs_equal, session, feeds, expected):
        assert_terminate_ends_wait(session._runner.selection.planning_lock, session, feeds)
    assert_outputs_equal(session, feeds, expected)


def test_terminate_ends_the_wait_for_llvm():
    session, feeds, expected = prepare_request()
    with block_thread(TargetMachine, "_optimize", create_compiled_session, build_uncached_model()[0]):
        assert_terminate_ends_wait(LLVM_LOCK, session, feeds)
    assert_outputs_equal(session, feeds, expected)


@pytest.fixture
def unsafe_provider(monkeypatch):
    """The name of a provider that does not declare itself `thread_safe`."""
    monkeypatch.setitem(registry.get_registry().providers, "Unsafe", RecordingProvider().build_factory("Unsafe"))
    return "Unsafe"


def test_only_sessions_with_an_unsafe_provider_plan_one_at_a_time(unsafe_provider):
    session, feeds, expected = prepare_request([unsafe_provider])
    with block_thread(RecordingProvider, "compile", prepare_request, [unsafe_provider]):
        assert_outputs_equal(*prepare_request())
        assert_terminate_ends_wait(session._runner.selection.planning_lock, session, feeds)
    assert_outputs_equal(session, feeds, expected)


def test_concurrent_loads_of_equal_and_different_models(frequent_switches, monkeypatch, tmp_path):
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tenonrt_cpu.llvm.code_cache._libraries", {})
    names = ["conv-winograd-4", "fused-stencil", "attention-with-cache", "softmax-last"]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: assert_matches_reference(*CASES[name]()), names * 2))


def test_threads_get_the_lock_in_order_of_arrival():
    lock = InterruptibleLock()
    order = []

    def record_turn(index):
        with lock.hold(), lock.hold():
            order.append(index)

    with ThreadPoolExecutor(4) as threads, lock.hold():
        for index in range(4):
            threads.submit(record_turn, index)
            wait_until(lambda expected_length=index + 2: len(lock._queue) == expected_length)
        assert not order
    assert order == [0, 1, 2, 3]


def test_the_child_of_a_compiling_plugin_can_plan_what_another_thread_was_planning():
    request = prepare_request()
    with block_thread(TargetMachine, "compile", assert_outputs_equal, *request), fork_safety.defer_fork():
        assert wait_for_exit_code(start_forked_process(assert_outputs_equal, *request)) == 0


def test_the_fork_of_a_compiling_plugin_waits_for_llvm():
    def fork_inside_load():
        with fork_safety.defer_fork():
            return start_forked_process(create_compiled_session, build_uncached_model()[0])

    with ThreadPoolExecutor(1) as thread:
        with block_thread(TargetMachine, "_optimize", create_compiled_session, build_uncached_model()[0]):
            child = thread.submit(fork_inside_load)
            wait_until(lambda: len(LLVM_LOCK._queue) == 2)
            assert not child.done()
        assert wait_for_exit_code(child.result()) == 0
