"""Memory is freed after a huge request, and stays flat over many runs and many sessions."""

import gc
import threading
import time
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tenonrt
from tenonrt._memory import reclaimer
from tenonrt._memory.arena import MAX_IDLE_RUNS, Arena
from tenonrt.plugin import HOST
from tests.benchmarks.cases import make_token_generator
from tests.benchmarks.models import get_model_path
from tests.integration.serving import workloads
from tests.integration.serving.harness import (
    MLP_MODEL,
    on_linux,
    run_in_new_process,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import build_model, create_compiled_session, generate_floats
from tests.support.memory_usage import MIB, get_resident_bytes

pytestmark = on_linux


def wait_until(condition, between=lambda: None, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        between()
        time.sleep(0.05)


def run_in_child(test):
    """The child has its own reclaimer, and no other test's garbage to free."""
    gc.collect()
    assert wait_for_exit_code(start_forked_process(test)) == 0


def test_an_idle_session_frees_its_memory_in_five_ticks_and_the_reclaimer_exits(monkeypatch):
    def test():
        session = create_compiled_session(MLP_MODEL)
        ticks = []
        go = threading.Event()
        monkeypatch.setattr(
            reclaimer, "time", SimpleNamespace(sleep=lambda seconds: go.wait() and ticks.append(seconds))
        )
        session.run(None, {"x": generate_floats(1, 200)})
        before = get_resident_bytes()
        session.run(None, {"x": np.zeros((60_000, 200), np.float32)})
        assert get_resident_bytes() > before + 70 * MIB
        go.set()
        wait_until(lambda: "tenonrt-reclaimer" not in [thread.name for thread in threading.enumerate()])
        assert sum(ticks) <= 5 and get_resident_bytes() < before + 10 * MIB

    run_in_child(test)


def test_a_long_run_keeps_its_chunk_among_many_short_ones():
    arena = Arena(HOST)
    block = arena.take(64 * MIB)
    arena.finish_run(2 * MAX_IDLE_RUNS)
    arena.give_back(block)
    arena.finish_run()
    assert arena.statistics().reserved == 64 * MIB


@pytest.mark.full
@pytest.mark.parametrize("followed", [True, False])
def test_minilm_after_one_huge_request(followed):
    def test():
        session = tenonrt.InferenceSession(get_model_path("minilm"))
        rng = np.random.default_rng(0)
        small = partial(session.run, None, make_token_generator(1, 16)(rng))
        small(), small()
        before = get_resident_bytes()
        session.run(None, make_token_generator(32, 512)(rng))
        assert get_resident_bytes() > before + 50 * MIB
        wait_until(lambda: get_resident_bytes() < before + 10 * MIB, small if followed else lambda: None)

    run_in_child(test)


@pytest.mark.parametrize("count", [4000, pytest.param(100_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("layers", ["p = MatMul(x, w) y = Softmax(p)", "p = NonZero(x) y = Neg(p)"])
def test_flat_over_runs_of_varied_shapes(layers, count):
    assert run_in_new_process(workloads.measure_varied_shapes, layers, count) < 2 * MIB


def test_a_large_model_is_freed_with_its_session():
    session = create_compiled_session(build_model("(float[n,2048] x) => (y) { y = MatMul(x, w) }", w=(2048, 4096)))
    session.run(None, {"x": generate_floats(2, 2048)})
    before = get_resident_bytes()
    alive = weakref.ref(session)
    del session
    assert alive() is None and get_resident_bytes() < before - 30 * MIB


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.full)])
def test_flat_over_sessions_of_one_model(count):
    assert run_in_new_process(workloads.measure_sessions_of_one_model, count) < 40 * MIB


@pytest.mark.full
def test_flat_over_sessions_of_different_models():
    assert run_in_new_process(workloads.measure_sessions_of_different_models, 1000) < 5 * MIB
