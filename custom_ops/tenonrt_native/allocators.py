"""The API functions for `OrtAllocator` and `OrtMemoryInfo`. A library sees only host memory."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, c_int, c_size_t
from dataclasses import dataclass

from tenonrt import errors
from tenonrt_native.ffi import CInt, api_function, call_native, create_handle, read_array
from tenonrt_native.shims import get_shim_address, make_immortal

# Field indices in `OrtAllocator`.
_ALLOC = 1
_FREE = 2
_INFO = 3

_MAX_ALLOCATION_SIZE = 1 << 62


@dataclass
class MemoryInfo:
    name: ctypes.Array[ctypes.c_char]
    allocator_type: int = 0
    device_id: int = 0
    memory_type: int = 0


_CPU_NAME = ctypes.create_string_buffer(b"Cpu")
HOST_MEMORY = create_handle(MemoryInfo(_CPU_NAME))
_INFO_FUNCTION = ctypes.cast(make_immortal(CFUNCTYPE(c_size_t)(lambda: HOST_MEMORY)), ctypes.c_void_p).value or 0
_ALLOCATOR = make_immortal(
    (c_size_t * 7)(
        18,
        get_shim_address("allocate"),
        get_shim_address("deallocate"),
        _INFO_FUNCTION,
        get_shim_address("allocate"),
        0,
        0,
    )
)
"""An `OrtAllocator`: its version, Alloc, Free, Info and Reserve. Later versions' functions may be null."""


def _get_allocator_method(allocator: int, index: int) -> int:
    return read_array(c_size_t, allocator, 4)[index]


@api_function("GetAllocatorWithDefaultOptions", out_type=c_size_t)
def _get_default_allocator() -> int:
    return ctypes.addressof(_ALLOCATOR)


@api_function("KernelContext_GetAllocator", "KernelInfoGetAllocator", out_type=c_size_t)
def _get_kernel_allocator(owner: int, memory_info: int) -> int:
    return _get_default_allocator()


@api_function("AllocatorAlloc", out_type=c_size_t)
def _allocate(allocator: int, size: int) -> int:
    address = 0
    if size < _MAX_ALLOCATION_SIZE:
        address = call_native(_get_allocator_method(allocator, _ALLOC), allocator, size)
    if not address:
        raise errors.Fail(f"failed to allocate {size} bytes")
    return address


@api_function("KernelContext_GetScratchBuffer", out_type=c_size_t)
def _get_scratch_buffer(context: int, memory_info: MemoryInfo, size: int) -> int:
    return _allocate(_get_default_allocator(), size)


@api_function("AllocatorFree")
def _free(allocator: int, address: int) -> None:
    call_native(_get_allocator_method(allocator, _FREE), allocator, address)


@api_function("AllocatorGetInfo", out_type=c_size_t)
def _get_allocator_info(allocator: int) -> int:
    return call_native(_get_allocator_method(allocator, _INFO), allocator)


@api_function("CreateMemoryInfo", out_type=c_size_t)
def _create_memory_info(name: bytes, allocator_type: CInt, device_id: CInt, memory_type: CInt) -> int:
    if name != _CPU_NAME.value:
        raise errors.NotImplemented(f"a library's kernels can use only host memory, not {name!r}")
    return create_handle(MemoryInfo(_CPU_NAME, allocator_type, device_id, memory_type))


@api_function("CreateCpuMemoryInfo", out_type=c_size_t)
def _create_cpu_memory_info(allocator_type: CInt, memory_type: CInt) -> int:
    return create_handle(MemoryInfo(_CPU_NAME, allocator_type, 0, memory_type))


@api_function("CompareMemoryInfo", out_type=c_int)
def _compare_memory_infos(a: MemoryInfo, b: MemoryInfo) -> int:
    return 0 if a == b else -1


@api_function("MemoryInfoGetName", out_type=c_size_t)
def _get_name(memory_info: MemoryInfo) -> int:
    return ctypes.addressof(memory_info.name)


@api_function("MemoryInfoGetId", out_type=c_int)
def _get_device_id(memory_info: MemoryInfo) -> int:
    return memory_info.device_id


@api_function("MemoryInfoGetMemType", out_type=c_int)
def _get_memory_type(memory_info: MemoryInfo) -> int:
    return memory_info.memory_type


@api_function("MemoryInfoGetType", out_type=c_int)
def _get_allocator_type(memory_info: MemoryInfo) -> int:
    return memory_info.allocator_type


@api_function("MemoryInfoGetDeviceType", out_type=c_int, returns_value=True)
def _get_device_type(memory_info: MemoryInfo) -> int:
    return 0
