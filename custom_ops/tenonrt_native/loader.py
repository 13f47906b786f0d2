"""Opens a shared library, and collects what its `RegisterCustomOps` registers. A library is never unloaded."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

from tenonrt.plugin import Operator
from tenonrt_native.api_table import API_BASE
from tenonrt_native.custom_op import CustomOp
from tenonrt_native.ffi import call_for_status, create_handle, release_handle
from tenonrt_native.kernels import create_operator
from tenonrt_native.library_isolation import is_onnxruntime_loaded, load_private_copy
from tenonrt_native.registration import Registration

_ENTRY_POINT = "RegisterCustomOps"


def load_operators(path: Path) -> list[Operator] | None:
    entry_point = _find_entry_point(path)
    if entry_point is None:
        return None
    registration = Registration()
    handle = create_handle(registration)
    try:
        call_for_status(entry_point, handle, API_BASE)
    finally:
        release_handle(handle)
    custom_ops: dict[tuple[str, str], list[CustomOp]] = {}
    for domain in registration.domains:
        for custom_op in map(CustomOp, domain.addresses):
            custom_ops.setdefault((domain.name, custom_op.op_type), []).append(custom_op)
    return [create_operator(domain, overloads) for (domain, _), overloads in custom_ops.items()]


@cache
def _find_entry_point(path: Path) -> int | None:
    library = ctypes.CDLL(str(path))
    if not hasattr(library, _ENTRY_POINT):
        return None
    if is_onnxruntime_loaded():
        library = load_private_copy(path)
    return ctypes.cast(library[_ENTRY_POINT], ctypes.c_void_p).value
