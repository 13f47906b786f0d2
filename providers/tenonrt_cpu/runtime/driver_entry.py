"""Loads the driver, once for each process. This module imports LLVM only if it must compile the driver."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING

from tenonrt.platform import create_thread_key
from tenonrt.plugin import ARRAY_DATA_FIELD
from tenonrt_cpu.abi import SCRATCH_KEY_SYMBOL
from tenonrt_cpu.llvm.loaded_functions import LoadedFunctions

if TYPE_CHECKING:
    from tenonrt_cpu.llvm.code_cache import ModuleRequest

_SYMBOLS = ("run_steps", "run_worker", "run_inline", SCRATCH_KEY_SYMBOL)
_drivers: list[Driver] = []
"""The first is the process's. There are more only if threads have raced to load it."""


class Driver:
    """The loaded driver's entry points. `run_steps_with_gil` and `run_inline`, for small runs, keep the GIL."""

    def __init__(self, functions: LoadedFunctions) -> None:
        """`functions` has the addresses of `_SYMBOLS`, and keeps their code loaded."""
        self.functions = functions
        run_steps, run_worker, run_inline, key_address = functions
        create_thread_key(key_address)
        int64 = ctypes.c_int64
        self.run_steps = ctypes.CFUNCTYPE(int64, *[int64] * 6)(run_steps)
        self.run_steps_with_gil = ctypes.PYFUNCTYPE(int64, *[int64] * 6)(run_steps)
        self.run_worker = ctypes.CFUNCTYPE(int64, int64)(run_worker)
        self.run_inline = ctypes.PYFUNCTYPE(int64, ctypes.c_char_p)(run_inline)


def create_driver_request() -> ModuleRequest:
    from tenonrt_cpu.llvm.code_cache import ModuleRequest
    from tenonrt_cpu.runtime.driver import build_driver_module

    description = f"driver {ARRAY_DATA_FIELD}"  # Builds of Python differ in that offset, and may share a cache.
    return ModuleRequest(description, lambda machine: build_driver_module(machine.triple), _SYMBOLS)


def compile_driver() -> LoadedFunctions:
    from tenonrt_cpu.llvm import code_cache

    description, build_module, symbols = create_driver_request()
    return code_cache.load_functions(description, build_module, *symbols)


def preload_driver(overlapped_work: Callable[[], None]) -> None:
    """If the driver is not cached and there is a second CPU, compiles it there while `overlapped_work` runs."""
    from tenonrt_cpu.llvm import code_cache

    code_cache.preload_functions([create_driver_request()], overlapped_work, reserved_thread_count=1)


def is_driver_loaded() -> bool:
    return bool(_drivers)


def get_driver(load: Callable[[], LoadedFunctions] = compile_driver) -> Driver:
    """Calls `load` only if the process has no driver yet."""
    if not _drivers:
        _drivers.append(Driver(load()))
    return _drivers[0]
