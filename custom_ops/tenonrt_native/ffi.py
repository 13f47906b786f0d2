"""Calls between Python and a library. Python objects cross as handles, and errors as an `OrtStatus`."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t
from dataclasses import dataclass
from typing import Any, NewType, get_type_hints

from tenonrt import errors
from tenonrt.platform import free_c_memory
from tenonrt_native.shims import MAX_ARGUMENT_COUNT, get_shim_address

CInt = NewType("CInt", int)
"""A C `int`. A parameter that is annotated `int` is a size or an address."""

IMPLEMENTATIONS: dict[str, Any] = {}
"""The C function for each implemented `OrtApi` function, by name."""

_C_TYPES: dict[Any, Any] = {bytes: c_char_p, CInt: c_int, int: c_size_t}
_ERROR_TYPES: dict[int, type[errors.Error]] = {
    1: errors.Fail,
    2: errors.InvalidArgument,
    3: errors.NoSuchFile,
    6: errors.RuntimeException,
    7: errors.InvalidProtobuf,
    9: errors.NotImplemented,
    10: errors.InvalidGraph,
    11: errors.EPFail,
}
_objects_by_handle: dict[int, Any] = {}
_handle_counter = itertools.count(16, 16)
_guarded_call = CFUNCTYPE(*[c_size_t] * (3 + MAX_ARGUMENT_COUNT))(get_shim_address("guarded"))
_thread_state = threading.local()


def create_handle(target: object) -> int:
    """Handles are never reused, so a released one stays invalid."""
    handle = next(_handle_counter)
    _objects_by_handle[handle] = target
    return handle


def release_handle(handle: int) -> Any:
    return _objects_by_handle.pop(handle, None)


def resolve_handle[Target](handle: int, expected_type: type[Target]) -> Target:
    target = _objects_by_handle.get(handle)
    if not isinstance(target, expected_type):
        raise errors.InvalidArgument(f"the argument is not a valid {expected_type.__name__} handle")
    return target


def get_handle_count() -> int:
    return len(_objects_by_handle)


class HandleOwner:
    """Owns handles that the library borrows and never releases. They are released when the owner is closed."""

    def __init__(self) -> None:
        self._child_handles: dict[object, int] = {}

    def get_child_handle(self, key: object, create_target: Callable[[], object]) -> int:
        if key not in self._child_handles:
            self._child_handles[key] = create_handle(create_target())
        return self._child_handles[key]

    # `release` is a default argument so that it outlives the module's globals at interpreter shutdown.
    def close(self, release: Callable[[int], Any] = release_handle) -> None:
        while self._child_handles:
            release(self._child_handles.popitem()[1])

    __del__ = close


@dataclass
class Status:
    code: int
    message: ctypes.Array[ctypes.c_char]


def create_status(code: int, message: bytes) -> int:
    return create_handle(Status(code, ctypes.create_string_buffer(message)))


def report_error(function_name: str, error: BaseException, *, returns_status: bool) -> int:
    """Returns the result for an API function that raised `error`: a status if `returns_status`, and otherwise 0.

    An error that no status reports, or that the library must not swallow, is raised when the library returns.
    """
    is_runtime_error = isinstance(error, errors.Error)
    if is_runtime_error:
        error = type(error)(f"OrtApi::{function_name}: {error}")
    if not (returns_status and is_runtime_error):
        _thread_state.pending_error = error
    if not returns_status:
        return 0
    code = next((code for code, error_type in _ERROR_TYPES.items() if isinstance(error, error_type)), 1)
    return create_status(code, str(error).encode(errors="replace"))


def api_function[Function: Callable[..., Any]](
    *names: str, out_type: Any = None, returns_value: bool = False
) -> Callable[[Function], Function]:
    """Registers a function as the implementation of the `OrtApi` functions `names`.

    A parameter that is annotated with a class takes a handle. The C function succeeds unless the Python one raises.
    With `out_type`, the result is stored as that C type through a trailing out parameter. With `returns_value`, the C
    function returns the result in place of a status.
    """

    def register(function: Function) -> Function:
        parameter_types = [hint for name, hint in get_type_hints(function).items() if name != "return"]
        c_types = [_C_TYPES.get(parameter_type, c_size_t) for parameter_type in parameter_types]
        if out_type:
            c_types.append(c_size_t)
        prototype = CFUNCTYPE(c_size_t, *c_types)
        for name in names:
            IMPLEMENTATIONS[name] = prototype(
                _create_callback(name, function, parameter_types, out_type, returns_value)
            )
        return function

    return register


def _create_callback(
    name: str, function: Callable[..., Any], parameter_types: list[Any], out_type: Any, returns_value: bool
) -> Any:
    def callback(*c_arguments: Any) -> int:
        try:
            arguments = [
                argument if parameter_type in _C_TYPES else resolve_handle(argument, parameter_type)
                for parameter_type, argument in zip(parameter_types, c_arguments)
            ]
            result = function(*arguments)
            if out_type:
                dereference(out_type, c_arguments[-1]).value = result
            return (result or 0) if returns_value else 0
        except BaseException as error:
            return report_error(name, error, returns_status=not returns_value)

    return callback


def dereference(c_type: Any, address: int) -> Any:
    """A `c_type` view of the library's memory at `address`."""
    if not address:
        raise errors.InvalidArgument("an argument is a null pointer")
    return c_type.from_address(address)


def read_array(c_type: Any, address: int, count: int) -> list[Any]:
    # Uses a pointer, since ctypes creates a new array class for each length.
    return ctypes.pointer(dereference(c_type, address))[:count] if count else []


def write_bytes(address: int, data: bytes, capacity: int) -> None:
    if capacity < len(data):
        raise errors.InvalidArgument(f"the buffer has {capacity} bytes, but needs {len(data)}")
    if data:
        ctypes.memmove(ctypes.byref(dereference(ctypes.c_char, address)), data, len(data))


def write_sized(address: int, size_address: int, data: bytes, itemsize: int = 1) -> None:
    """Stores the element count of `data` at `size_address`, which holds the capacity. A null `address` only queries."""
    size = dereference(c_size_t, size_address)
    capacity = size.value
    size.value = len(data) // itemsize
    if address:
        write_bytes(address, data, capacity * itemsize)


def call_native(function: int, *arguments: int) -> int:
    """Calls into a library without the GIL. Catches C++ exceptions, which would otherwise terminate the process."""
    result = c_size_t()
    padding = [0] * (MAX_ARGUMENT_COUNT - len(arguments))
    message_address = _guarded_call(function, ctypes.addressof(result), *arguments, *padding)
    exception_message = None
    if message_address:
        exception_message = ctypes.string_at(message_address).decode(errors="replace")
        free_c_memory(message_address)
    pending_error = vars(_thread_state).pop("pending_error", None)
    if pending_error:
        release_handle(result.value)
        raise pending_error
    if exception_message is not None:
        raise errors.RuntimeException(exception_message or "the library threw an exception that has no message")
    return result.value


def call_for_status(function: int, *arguments: int) -> None:
    """Calls a library function that returns an `OrtStatus`, and raises the error that it reports."""
    handle = call_native(function, *arguments)
    if not handle:
        return
    status = release_handle(handle)
    if not isinstance(status, Status):
        raise errors.Fail("the library failed with a status that another runtime created")
    raise _ERROR_TYPES.get(status.code, errors.Fail)(status.message.value.decode(errors="replace"))


@api_function("CreateStatus", returns_value=True)
def _create_library_status(code: CInt, message: bytes) -> int:
    return create_status(code, message or b"")


@api_function("GetErrorCode", returns_value=True)
def _get_error_code(status: int) -> int:
    return status and resolve_handle(status, Status).code


@api_function("GetErrorMessage", returns_value=True)
def _get_error_message(status: Status) -> int:
    return ctypes.addressof(status.message)
