"""`CUDAExecutionProvider`: compiles whole partitions for an NVIDIA GPU.

Importing this module imports no CUDA library. Each subpackage imports only those listed before it: `ir`, `passes`,
`codegen`, `libraries`, `selection`, `runtime`.
"""

import sys
from ctypes import CDLL
from functools import cache
from importlib.util import find_spec

from tenonrt.errors import EPFail
from tenonrt.plugin import Device, DeviceKind, Provider, ProviderFactory, ProviderSettings, hookimpl

TENONRT_CONTRACT = 1
_DLPACK_CUDA = 2
_REQUIRED_PACKAGES = {"cupy": "CuPy", "nvmath": "nvmath-python", "cudnn": "nvidia-cudnn-frontend"}


def find_unavailable_reason() -> str | None:
    """Returns why the provider cannot run, or None. CUDA is initialized only if all required packages are installed."""
    for module, package in _REQUIRED_PACKAGES.items():
        if module not in sys.modules and find_spec(module) is None:
            return f"CUDA needs {package}, which is not installed. Install tenonrt[cuda12] or tenonrt[cuda13]"
    try:
        CDLL("libcuda.so.1")
    except OSError:
        return "CUDA needs an NVIDIA GPU and its driver, but the driver's libcuda.so.1 was not found"
    try:
        from tenonrt_cuda.libraries import driver, nvrtc

        nvrtc.get_version()
        return None if driver.get_device_count() else "CUDA finds no GPU"
    except Exception as error:
        return f"CUDA cannot be used ({type(error).__name__}: {error})"


@cache
def _require_cuda() -> None:
    """A success is cached, because this runs for every tensor that is imported by DLPack or by address."""
    reason = find_unavailable_reason()
    if reason is not None:
        raise EPFail(reason)


def _create_provider(settings: ProviderSettings) -> Provider:
    _require_cuda()
    from tenonrt_cuda.provider import CudaProvider

    return CudaProvider(settings)


def _open_device(device_id: int) -> Device:
    _require_cuda()
    from tenonrt_cuda.runtime.device import get_default_device

    return get_default_device(device_id)


def _open_pinned_memory(device_id: int) -> Device:
    _require_cuda()
    from tenonrt_cuda.runtime.stream_queue import get_pinned_memory

    return get_pinned_memory(device_id)


@hookimpl
def tenonrt_providers() -> list[ProviderFactory]:
    device_kinds = [DeviceKind("cuda", _open_device, _DLPACK_CUDA), DeviceKind("cuda_pinned", _open_pinned_memory)]
    factory = ProviderFactory(
        "CUDAExecutionProvider",
        _create_provider,
        priority=80,
        devices=device_kinds,
        available=lambda: find_unavailable_reason() is None,
        thread_safe=True,
        cacheable=True,
    )
    return [factory]
