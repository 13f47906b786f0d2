"""A child of `fork` can run the sessions that it inherits and make new ones, whatever other threads were doing."""

import pickle
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import tenonrt
from tenonrt._memory import arena, reclaimer
from tenonrt_cpu.llvm.machine import TargetMachine
from tests.integration.serving.harness import (
    FEEDS,
    GRAPH_BREAK_MODEL,
    MLP_MODEL,
    assert_outputs_equal,
    build_uncached_model,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import create_compiled_session, generate_floats
from tests.support.memory_usage import MIB
from tests.support.plugin_installation import run_python


def load_and_run_sessions(session, expected):
    assert_outputs_equal(session, FEEDS, expected)
    assert session.run(None, {"x": generate_floats(3000, 200)})[0].shape == (3000, 200)
    assert session.run(["q"], FEEDS)[0].shape == (300, 333)
    source, addend = build_uncached_model()
    assert_outputs_equal(create_compiled_session(source), {"x": generate_floats(5)}, [generate_floats(5) + addend])
    done = threading.Event()
    session.run_async(None, FEEDS, lambda *results: done.set(), None)
    done.wait()


@contextmanager
def run_in_background(function):
    stop = threading.Event()
    thread = threading.Thread(target=lambda: [function() for _ in iter(stop.is_set, True)])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("source", [MLP_MODEL, GRAPH_BREAK_MODEL], ids=["compiled", "staged"])
@pytest.mark.parametrize("busy_with", ["runs", "compiles"])
def test_a_fork_beside_a_busy_thread(source, busy_with):
    session = tenonrt.InferenceSession(source)
    expected = session.run(None, FEEDS)
    function = {
        "runs": lambda: assert_outputs_equal(session, FEEDS, expected),
        "compiles": lambda: create_compiled_session(build_uncached_model()[0]),
    }
    with run_in_background(function[busy_with]):
        children = [start_forked_process(load_and_run_sessions, session, expected) for _ in range(2)]
    assert list(map(wait_for_exit_code, children)) == [0, 0]


def test_a_fork_waits_for_a_compile(monkeypatch):
    inside = threading.Event()
    events = []
    compile = TargetMachine.compile

    def delay_compile(self, module):
        inside.set()
        threading.Event().wait(0.2)
        events.append("compiled")
        return compile(self, module)

    create_compiled_session(MLP_MODEL)
    monkeypatch.setattr(TargetMachine, "compile", delay_compile)
    thread = threading.Thread(target=create_compiled_session, args=[build_uncached_model()[0]])
    thread.start()
    inside.wait()
    assert wait_for_exit_code(start_forked_process(lambda: sys.exit(events != ["compiled"]))) == 0
    thread.join()


LOCKS = {"arena": lambda: arena._lock, "reclaimer": lambda: reclaimer.RECLAIMER._lock}


@pytest.mark.parametrize("name", LOCKS)
def test_a_child_inherits_no_held_lock(name):
    session = create_compiled_session(MLP_MODEL)
    held = threading.Event()
    forked_already = threading.Event()
    expected = session.run(None, FEEDS)

    def hold_lock():
        with LOCKS[name]():
            held.set()
            forked_already.wait()

    thread = threading.Thread(target=hold_lock)
    thread.start()
    held.wait()
    child = start_forked_process(load_and_run_sessions, session, expected)
    forked_already.set()
    thread.join()
    assert wait_for_exit_code(child) == 0


def test_memory_that_another_thread_had_taken_does_not_count_against_the_child():
    limited = arena.Arena(tenonrt.plugin.HOST, tenonrt.OrtArenaCfg({"max_mem": 8 * MIB}))
    limited.take(7 * MIB)
    assert wait_for_exit_code(start_forked_process(limited.take, 7 * MIB)) == 0


def test_a_plugin_may_fork_while_it_compiles_and_another_load_waits(monkeypatch):
    other = threading.Thread(target=create_compiled_session, args=[MLP_MODEL])
    compile = TargetMachine.compile

    def fork_during_compile(self, module):
        other.start()
        other.join(0.2)
        assert wait_for_exit_code(start_forked_process(int)) == 0
        return compile(self, module)

    create_compiled_session(MLP_MODEL)
    monkeypatch.setattr(TargetMachine, "compile", fork_during_compile)
    create_compiled_session(build_uncached_model()[0])
    other.join()


def test_a_fork_during_the_imports_of_a_first_load(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MLP_MODEL)
    script = """
import faulthandler, os, sys, threading, time, tenonrt
threading.Thread(target=tenonrt.InferenceSession, args=["m.onnx"]).start()
while "llvmlite" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    faulthandler.dump_traceback_later(100, exit=True)
    print(tenonrt.InferenceSession("m.onnx").get_providers(), flush=True)
    os._exit(0)
os.wait()"""
    assert "CPUExecutionProvider" in run_python("-c", script, cwd=tmp_path)


def test_a_pickle_keeps_every_option():
    fields = {"logid": "mine", "log_severity_level": 3, "intra_op_num_threads": 2, "inter_op_num_threads": 3}
    flags = dict.fromkeys(["enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"], False)
    options = tenonrt.SessionOptions(execution_mode=1, execution_order=2, graph_optimization_level=1, **fields, **flags)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = tenonrt.InferenceSession(
        MLP_MODEL, options, [("CPUExecutionProvider", {"product_precision": "bfloat16"})]
    )
    expected = session.run(None, FEEDS)
    again = pickle.loads(pickle.dumps(session))
    assert (again.get_session_options(), again.get_provider_options()) == (options, session.get_provider_options())
    assert_outputs_equal(again, FEEDS, expected)
    assert not np.array_equal(create_compiled_session(MLP_MODEL).run(None, FEEDS), expected)
