"""The `OrtApi` function table that libraries receive."""

from __future__ import annotations

import atexit
import ctypes
from ctypes import CFUNCTYPE, c_size_t, c_void_p
from typing import Any

from tenonrt import errors
from tenonrt_native import allocators, kernel_context, kernel_info, registration, tensors  # noqa: F401 (Registers the API functions.)
from tenonrt_native.api_layout import SLOTS, VERSION, WITHOUT_STATUS
from tenonrt_native.ffi import IMPLEMENTATIONS, release_handle, report_error
from tenonrt_native.shims import get_shim_address, make_immortal

_NAMES = [*SLOTS, *(f"slot {index}" for index in range(len(SLOTS), 640))]
"""Includes spare slots for libraries that were built against later versions."""


def _create_stub(name: str) -> Any:
    def raise_not_implemented() -> int:
        error = errors.NotImplemented("tenonrt does not implement this function")
        return report_error(name, error, returns_status=name not in WITHOUT_STATUS)

    return CFUNCTYPE(c_size_t)(raise_not_implemented)


def _release_object(handle: int) -> int:
    release_handle(handle)
    return 0


def _create_function_table(functions: list[Any]) -> Any:
    return make_immortal(
        (c_void_p * len(functions))(*(ctypes.cast(make_immortal(function), c_void_p) for function in functions))
    )


_RELEASE = CFUNCTYPE(c_size_t, c_size_t)(_release_object)


def _select_function(name: str) -> Any:
    if name in IMPLEMENTATIONS:
        return IMPLEMENTATIONS[name]
    return _RELEASE if name.startswith("Release") else _create_stub(name)


_API = _create_function_table([_select_function(name) for name in _NAMES])
_VERSION = make_immortal(ctypes.create_string_buffer(VERSION))
API = ctypes.addressof(_API)
API_BASE = ctypes.addressof(
    _create_function_table([CFUNCTYPE(c_size_t)(lambda: API), CFUNCTYPE(c_size_t)(lambda: ctypes.addressof(_VERSION))])
)
"""`OrtApiBase`: GetApi, which returns the same table for any version, and GetVersionString."""


@atexit.register
def _disable_release_functions() -> None:
    """Static destructors call the Release functions after the interpreter has shut down."""
    for index, name in enumerate(_NAMES):
        if name.startswith("Release"):
            _API[index] = get_shim_address("noop")
