"""Generated code links wherever the system maps it, and is unmapped when nothing uses it."""

import ctypes
import gc
import importlib
from pathlib import Path

import numpy as np
import pytest

from tenonrt_cpu.llvm import code_cache, ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.machine import get_host_machine, link_object
from tests.integration.serving.address_space import crowd_address_space, fragment_address_space
from tests.integration.serving.harness import FEEDS, MLP_MODEL, on_linux, run_in_new_process
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats

pytestmark = on_linux
LAYOUTS = [crowd_address_space, fragment_address_space]


def build_sigmoid(width):
    """Its kernel has a section of constants, and is compiled for this `width` alone."""
    return build_model(f"(float[n,{width}] x) => (y) {{ y = Sigmoid(x) }}")


def run_compiled_models(prepare_layout):
    prepare_layout()
    assert_matches_reference(MLP_MODEL, [FEEDS])
    sessions = {width: create_compiled_session(build_sigmoid(width)) for width in range(8, 40)}
    for width, session in sessions.items():
        x = generate_floats(2, width)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], 1 / (1 + np.exp(-x)), rtol=1e-6)


@pytest.mark.parametrize("prepare_layout", LAYOUTS)
def test_kernels_and_the_driver_link_in_any_layout(prepare_layout):
    run_in_new_process(run_compiled_models, prepare_layout)


def catch_cpp_exception(prepare_layout):
    throw_length_error = ctypes.CDLL("libstdc++.so.6")._ZSt20__throw_length_errorPKc
    prepare_layout()
    shims = importlib.import_module("tenonrt_native.shims")
    guarded = ctypes.CFUNCTYPE(ctypes.c_char_p, *[ctypes.c_void_p] * (2 + shims.MAX_ARGUMENT_COUNT))(
        shims.get_shim_address("guarded")
    )
    result = ctypes.c_void_p()
    return guarded(throw_length_error, ctypes.byref(result), b"too long", None, None, None)


@pytest.mark.parametrize("prepare_layout", LAYOUTS)
def test_the_shims_of_shared_libraries_catch_exceptions_in_any_layout(prepare_layout):
    assert run_in_new_process(catch_cpp_exception, prepare_layout) == b"too long"


def is_executable(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_ = line.split()
        start, stop = (int(bound, 16) for bound in addresses.split("-"))
        if start <= address < stop:
            return "x" in permissions
    return False


def test_a_dropped_library_is_unmapped():
    module = ir.Module()
    FunctionBuilder(module, "get_seven", 0).emit_return(7)
    library = link_object(get_host_machine().compile(module), "get_seven")
    address = library["get_seven"]
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(address)() == 7
    assert is_executable(address)
    del library
    assert not is_executable(address)


def test_unloading_spares_the_kernels_of_live_sessions(monkeypatch):
    monkeypatch.setattr(code_cache, "_libraries", {})
    monkeypatch.setattr(code_cache, "MAX_UNUSED_LIBRARIES", 1)
    monkeypatch.setattr(code_cache, "_LOADS_PER_EVICTION", 1)
    session = create_compiled_session(MLP_MODEL)
    expected = session.run(None, FEEDS)
    live_count = len(code_cache._libraries)
    for width in range(8, 14):
        gc.collect()
        create_compiled_session(build_sigmoid(width))
    assert len(code_cache._libraries) == live_count + 2
    np.testing.assert_equal(session.run(None, FEEDS), expected)
