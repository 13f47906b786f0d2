"""A run that finds no memory raises `Fail`, keeps none, and leaves the session as good as before."""

import itertools
import resource
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt._memory.arena import Arena
from tenonrt._memory.device import Host
from tenonrt._planning import plan_entry
from tenonrt._runtime.executor import Executor
from tests.integration.serving.harness import (
    FEEDS,
    GRAPH_BREAK_MODEL,
    MLP_MODEL,
    ExceptionInjector,
    assert_outputs_equal,
    on_linux,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import REFERENCE, generate_floats
from tests.support.memory_usage import MIB

SESSIONS = {
    "compiled": lambda: tenonrt.InferenceSession(MLP_MODEL),
    "staged": lambda: tenonrt.InferenceSession(GRAPH_BREAK_MODEL),
    "reference": lambda: tenonrt.InferenceSession(GRAPH_BREAK_MODEL, providers=[REFERENCE]),
    "no arena": lambda: tenonrt.InferenceSession(GRAPH_BREAK_MODEL, tenonrt.SessionOptions(enable_cpu_mem_arena=False)),
    "many blocks": lambda: tenonrt.InferenceSession(MLP_MODEL, tenonrt.SessionOptions(enable_mem_pattern=False)),
}


def run_bound(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


RUN_FUNCTIONS = {
    "plain": lambda session: session.run(None, FEEDS),
    "with options": lambda session: session.run(None, FEEDS, tenonrt.RunOptions()),
    "bound": run_bound,
}


@pytest.mark.parametrize("run_function", RUN_FUNCTIONS)
@pytest.mark.parametrize("session_type", ["compiled", "staged", "no arena", "many blocks"])
def test_each_tensor_and_workspace(pool, monkeypatch, session_type, run_function):
    def fail_allocation(allocate):
        def try_run(*arguments):
            if next(countdown, 1) == 0:
                raise MemoryError("none is left")
            return allocate(*arguments)

        return try_run

    countdown = iter(())
    for owner, name in [(Host, "empty"), (Host, "allocate"), (Arena, "take")]:
        monkeypatch.setattr(owner, name, fail_allocation(getattr(owner, name)))
    session = SESSIONS[session_type]()
    expected = RUN_FUNCTIONS[run_function](session)
    allocator = session.get_allocator()
    for call_index in itertools.count():
        countdown = iter(range(call_index, -1, -1))
        try:
            np.testing.assert_equal(RUN_FUNCTIONS[run_function](session), expected)
            break
        except tenonrt.Fail as error:
            assert "not enough memory for this run: none is left" in str(error)
            assert not pool.busy and (session_type == "no arena" or allocator.statistics().in_use == 0)
        np.testing.assert_equal(RUN_FUNCTIONS[run_function](session), expected)
    assert call_index >= 2


@pytest.mark.parametrize("session_type", ["compiled", "staged", "reference"])
def test_each_call_of_a_run(pool, session_type):
    session = SESSIONS[session_type]()
    feeds = {"x": generate_floats(40, 200)}
    expected = session.run(None, feeds)
    for call_index in itertools.count():
        injector = ExceptionInjector(call_index, MemoryError)
        results = expected
        with suppress(tenonrt.Fail, MemoryError), injector:
            results = session.run(None, feeds)
        np.testing.assert_equal(results, expected)
        assert_outputs_equal(session, feeds, expected)
        if not injector.has_raised:
            break
    assert call_index > 40 and not pool.busy


@pytest.mark.parametrize("stride", [1.6, pytest.param(1.04, marks=pytest.mark.full)])
def test_calls_of_a_first_run_which_plans_and_compiles(stride):
    expected = SESSIONS["staged"]().run(None, FEEDS)
    for power in itertools.count():
        session = SESSIONS["staged"]()
        call_index = int(50 * stride**power)
        injector = ExceptionInjector(call_index, MemoryError)
        with suppress(tenonrt.errors.Error), injector:
            session.run(None, FEEDS)
        np.testing.assert_allclose(session.run(None, FEEDS), expected, atol=1e-4)
        if not injector.has_raised:
            break
    assert call_index > 3000  # A run that does not plan makes a few hundred calls.


def test_a_run_returns_its_results_if_the_fast_path_cannot_be_allocated(monkeypatch):
    expected = SESSIONS["compiled"]().run(None, FEEDS)
    session = SESSIONS["compiled"]()
    generate_fast_path = mock.Mock(side_effect=MemoryError)
    monkeypatch.setattr(plan_entry, "generate_fast_path", generate_fast_path)
    for _ in range(2):
        assert_outputs_equal(session, FEEDS, expected)
    assert generate_fast_path.call_count == 2


def test_the_staged_model_has_a_graph_break():
    session = SESSIONS["staged"]()
    with mock.patch.object(Executor, "run_stage", autospec=True, side_effect=Executor.run_stage) as run_stage:
        session.run(None, FEEDS)
    assert run_stage.call_count == 1


@on_linux
@pytest.mark.parametrize("session_type", ["compiled", "staged", "reference"])
def test_a_real_limit(session_type):
    session = SESSIONS[session_type]()
    feeds = {"x": generate_floats(50_000, 200)}
    expected = session.run(None, FEEDS)

    def run_with_limit():
        session.run(None, FEEDS)
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 50 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(tenonrt.Fail, match="not enough memory"):
            session.run(None, feeds)
        assert_outputs_equal(session, FEEDS, expected)

    assert wait_for_exit_code(start_forked_process(run_with_limit)) == 0
