"""Fakes of CuPy, cuBLASLt and cuDNN that run in host memory, so that all of the provider's own code is exercised.

Each follows its library's documentation. `test_signatures.py` checks it against the real_modules library's signatures.
"""

import sys
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import scipy.special

import tenonrt_cuda
from tests.support.simulated_gpu import arrays, cublaslt, cudnn, driver, host_kernels, runtime
from tests.support.simulated_gpu.simulator import SIMULATOR

_simulated_modules = {
    "cupy": runtime.CUPY,
    "cupy.cuda": runtime.CUPY.cuda,
    "cupyx.scipy.special": SimpleNamespace(erf=arrays.wrap_cupy_function(scipy.special.erf), __spec__=None),
    "nvmath": SimpleNamespace(CudaDataType=cublaslt.CudaDataType),
    "nvmath.bindings": SimpleNamespace(cublas=cublaslt, cublasLt=cublaslt),
    "cudnn": cudnn,
}


def _get_provider_modules():
    return {name: module for name, module in sys.modules.items() if name.startswith("tenonrt_cuda.")}


def _swap_modules(modules):
    """Replaces the faked libraries and every provider submodule in `sys.modules`. Returns the previous modules."""
    previous = _get_provider_modules() | {name: sys.modules[name] for name in _simulated_modules if name in sys.modules}
    for name in previous:
        del sys.modules[name]
        vars(tenonrt_cuda).pop(name.removeprefix("tenonrt_cuda."), None)
    sys.modules.update(modules)
    tenonrt_cuda._require_cuda.cache_clear()
    for name, module in _get_provider_modules().items():
        if name.count(".") == 1:
            setattr(tenonrt_cuda, name.removeprefix("tenonrt_cuda."), module)
    return previous


@contextmanager
def simulate_gpu():
    """In this context the provider finds two simulated GPUs, and no real one. Yields the `GpuSimulator`."""
    real_modules = _swap_modules(_simulated_modules)
    try:
        nvrtc = import_module("tenonrt_cuda.libraries.nvrtc")
        SIMULATOR.reset(nvrtc.compile_cubin)
        for device_id in range(runtime.runtime.getDeviceCount()):  # Tests change what is supported.
            import_module("tenonrt_cuda.libraries.context").get_library_context(device_id).algorithms.clear()
        driver_api = {name: member for name, member in vars(driver).items() if name.lower().startswith("cu")}
        with (
            mock.patch.object(tenonrt_cuda, "CDLL"),
            mock.patch.object(nvrtc, "compile_cubin", host_kernels.record_source),
            mock.patch.multiple(
                "tenonrt_cuda.libraries.driver", **driver_api
            ),  # Other libraries import the real module.
        ):
            yield SIMULATOR
    finally:
        _simulated_modules.update(_swap_modules(real_modules))


_process_exit_stack = ExitStack()


def enable_simulation():
    _process_exit_stack.enter_context(simulate_gpu())
