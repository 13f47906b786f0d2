"""Code generation on several threads: its results, its failures, and forks meanwhile."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from llvmlite.binding import ffi

import tenonrt
from tenonrt._config.run_context import Run, current_run
from tenonrt_cpu.kernels.packing import PanelLayout
from tenonrt_cpu.llvm import code_cache, parallel_compiler
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.ir import Module
from tenonrt_cpu.llvm.machine import get_host_machine
from tenonrt_cpu.runtime import step_table
from tests.integration.serving.harness import start_forked_process, wait_for_exit_code
from tests.support.compiler import assert_matches_reference, build_model, generate_floats

TIMEOUT_SECONDS = 60


def build_polynomial(degree, machine):
    module = Module(machine.enabled_features)
    builder = FunctionBuilder(module, "polynomial", 1)
    (x,) = builder.arguments
    result = x
    for coefficient in range(degree):
        result = result * x + coefficient
    builder.emit_return(result)
    return module


def create_builders(count):
    return {str(degree): partial(build_polynomial, degree) for degree in range(count)}


def compile_all(builders, thread_count):
    objects = {}
    parallel_compiler.compile_modules(get_host_machine(), builders, thread_count, objects.__setitem__)
    return objects


def compile_serially(builders):
    machine = get_host_machine()
    return {key: machine.compile(build_module(machine)) for key, build_module in builders.items()}


def list_workers():
    return [thread for thread in threading.enumerate() if thread.name == "tenonrt-compiler"]


def test_a_parsed_module_does_not_keep_its_instructions():
    module = build_polynomial(3, get_host_machine())
    assert " mul " in str(module)
    compile_all({"polynomial": lambda machine: module}, 2)
    assert " mul " not in str(module)


@pytest.mark.parametrize("thread_count", [1, 2, 64])
def test_concurrent_calls_generate_the_code_of_a_serial_compile(thread_count):
    builders = create_builders(25)
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(compile_all, [builders] * 2, [thread_count] * 2))
    assert results == [compile_serially(builders)] * 2
    assert not list_workers()


def test_llvmlite_still_exposes_the_unlocked_function():
    function = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    message = "llvmlite's private `_cfn` is gone, so workers generate code serially. Update `emit_object_unlocked`."
    assert isinstance(function, ctypes._CFuncPtr), message


def test_a_worker_does_not_need_the_lock_of_llvmlite(monkeypatch):
    emit_object = parallel_compiler.emit_object_unlocked
    compile_all(create_builders(2), 2)
    is_locked = threading.Event()
    is_emitted = threading.Event()

    def emit_while_locked(*arguments):
        is_locked.wait(TIMEOUT_SECONDS)
        buffer = emit_object(*arguments)
        is_emitted.set()
        return buffer

    def build_after_emission(machine):
        with ffi.lib._lock:
            is_locked.set()
            assert is_emitted.wait(TIMEOUT_SECONDS)
        return build_polynomial(1, machine)

    monkeypatch.setattr(parallel_compiler, "emit_object_unlocked", emit_while_locked)
    assert len(compile_all(create_builders(1) | {"last": build_after_emission}, 2)) == 2


def test_the_caller_compiles_if_no_thread_can_start(monkeypatch):
    def refuse_start(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse_start)
    builders = create_builders(3)
    assert compile_all(builders, 3) == compile_serially(builders)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_ends_the_workers(error):
    def raise_error(machine):
        raise error

    with pytest.raises(error):
        compile_all(create_builders(8) | {"last": raise_error}, 3)
    assert not list_workers()


def test_terminate_stops_at_the_next_module():
    options = tenonrt.RunOptions()

    def terminate(machine):
        options.terminate = True
        return build_polynomial(1, machine)

    token = current_run.set(Run(options))
    try:
        with pytest.raises(tenonrt.Fail, match="terminate"):
            compile_all(create_builders(3) | {"terminate": terminate, "last": pytest.fail}, 2)
    finally:
        current_run.reset(token)
    assert not list_workers()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_waits_for_a_worker(monkeypatch):
    emit_object = parallel_compiler.emit_object_unlocked
    has_entered = threading.Event()
    buffers = []

    def emit_slowly(*arguments):
        has_entered.set()
        threading.Event().wait(0.2)
        buffers.append(emit_object(*arguments))
        return buffers[-1]

    def check_in_child():
        assert buffers
        assert len(compile_all(create_builders(2), 2)) == 2

    def fork_and_build(machine):
        assert has_entered.wait(TIMEOUT_SECONDS)
        assert wait_for_exit_code(start_forked_process(check_in_child)) == 0
        return build_polynomial(1, machine)

    monkeypatch.setattr(parallel_compiler, "emit_object_unlocked", emit_slowly)
    compile_all(create_builders(1) | {"last": fork_and_build}, 2)


@pytest.mark.parametrize("core_count, expected_thread_counts", [(1, []), (2, [2])])
def test_a_load_uses_only_the_usable_cores(core_count, expected_thread_counts, monkeypatch):
    thread_counts = []

    def record_thread_count(machine, builders, thread_count, *callbacks):
        thread_counts.append(thread_count)
        parallel_compiler.compile_modules(machine, builders, thread_count, *callbacks)

    monkeypatch.setattr(code_cache, "count_usable_cpus", lambda: core_count)
    monkeypatch.setattr(code_cache, "compile_modules", record_thread_count)
    monkeypatch.setattr(code_cache, "_get_toolchain_key", partial(str, os.urandom(8)))
    source = build_model("(float[n] x, float[m] z, float[k] t) => (a, b, c) { a = Neg(x) b = Abs(z) c = Relu(t) }")
    assert_matches_reference(source, [dict.fromkeys("xzt", generate_floats(5))])
    assert thread_counts == expected_thread_counts


def test_the_driver_and_the_packing_of_weights_overlap_with_the_kernels(monkeypatch):
    events = []
    pack = PanelLayout.pack

    def record_compile(machine, builders, *arguments):
        events.append(f"start {len(builders)} modules")
        parallel_compiler.compile_modules(machine, builders, *arguments)
        events.append("end")

    monkeypatch.setattr(PanelLayout, "pack", lambda layout, array: events.append("pack") or pack(layout, array))
    monkeypatch.setattr(step_table, "is_driver_loaded", lambda: False)
    monkeypatch.setattr(code_cache, "count_usable_cpus", lambda: 2)
    monkeypatch.setattr(code_cache, "compile_modules", record_compile)
    monkeypatch.setattr(code_cache, "_get_toolchain_key", partial(str, os.urandom(8)))
    source = build_model("(float[3, 8] x) => (y) { y = MatMul(x, w) }", w=(8, 40))
    assert_matches_reference(source, [{"x": generate_floats(3, 8)}])
    assert events == ["start 2 modules", "pack", "end"]
