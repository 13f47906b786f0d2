"""Checks the fakes against the real CuPy, nvmath and cuDNN frontend, so a call that a fake accepts is valid."""

import contextlib
import enum
import inspect
import json
import re
from functools import reduce
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt_cuda.libraries.problem import Precision, TensorLayout
from tenonrt_loops.ir.indexing import compute_dense_strides
from tenonrt_testing import check_node_case, node_cases, without_fallback
from tests.support.simulated_gpu import arrays, driver, host_kernels, runtime, simulate_gpu
from tests.support.simulated_gpu import cublaslt as fake_cublaslt
from tests.support.simulated_gpu import cudnn as fake_cudnn
from tests.support.simulated_gpu.sessions import CUDA

pytestmark = pytest.mark.full
_UNCHECKED_MEMBERS = {"from_host_view", "host_view", "record", "get", "data"}
"""Members that only the fakes have, and methods that CuPy documents without a signature."""


def get_signatures(function):
    """Returns, for each overload, whether each parameter is required. Compiled functions list them in docstrings."""
    with contextlib.suppress(TypeError, ValueError):
        parameters = [
            parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
        ]
        if not any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
            return [{parameter.name: parameter.default is parameter.empty for parameter in parameters}]
    overloads = []
    for text in re.findall(r"^ *(?:\d\. )?[\w.]+\((.*)\)(?: -> .*)?$", function.__doc__ or "", re.MULTILINE):
        while (flat := re.sub(r"\[[^\[\]]*\]|<[^<>]*>|\([^()]*\)", "", text)) != text:
            text = flat
        parts = [part for part in text.split(", ") if part and "*" not in part]
        named = {re.split("[:=]", part)[0].split()[-1]: "=" not in part for part in parts}
        if named or not text.strip("self"):
            overloads.append({name: required for name, required in named.items() if name != "self"})
    return overloads


def is_compatible(fake, real_object):
    parameters = {name: member for name, member in inspect.signature(fake).parameters.items() if name != "self"}
    ordered = [name for name, member in parameters.items() if member.kind != member.KEYWORD_ONLY]
    return any(
        ordered == list(real)[: len(ordered)]
        and {name for name in real if real[name]} <= parameters.keys() <= real.keys()
        for real in get_signatures(real_object)
    )


def find_mismatches(fake, real_object, path):
    if isinstance(fake, enum.EnumType):
        is_int_enum = issubclass(fake, int)
        return [f"{path}.{x.name}" for x in fake if is_int_enum != (getattr(real_object, x.name) == x.value)]
    if isinstance(fake, int):
        return [] if fake == real_object else [path]
    if inspect.isfunction(fake):
        return [] if is_compatible(fake, real_object) else [f"{path}: {get_signatures(real_object)}"]
    members = {name: getattr(fake, name) for name in vars(fake) if name[0] != "_" and name not in _UNCHECKED_MEMBERS}
    mismatches = [
        problem
        for name, member in members.items()
        if callable(member) or isinstance(member, int)
        for problem in find_mismatches(member, getattr(real_object, name), f"{path}.{name}")
    ]
    if "__init__" in vars(fake) and fake.__name__ not in ("tensor", "Graph") and not issubclass(fake, Exception):
        has_compatible_constructor = any(
            is_compatible(fake.__init__, real) for real in (real_object, real_object.__init__)
        )
        if not has_compatible_constructor:
            mismatches.append(f"{path}: {get_signatures(real_object)}")
    return mismatches


def get_public_definitions(module):
    return {
        name: member
        for name, member in vars(module).items()
        if name[0] != "_" and getattr(member, "__module__", None) == module.__name__
    }


def test_comparison_detects_a_wrong_parameter():
    from nvmath.bindings import cublasLt

    assert not is_compatible(lambda type, cols, rows, ld: None, cublasLt.matrix_layout_create)
    assert not is_compatible(lambda type, rows, cols: None, cublasLt.matrix_layout_create)


def test_cupy():
    import cupy

    assert find_mismatches(runtime.CUDA, cupy.cuda, "cupy.cuda") == []
    assert is_compatible(arrays.from_dlpack, cupy.from_dlpack) and is_compatible(arrays.ndarray.__init__, cupy.ndarray)
    assert is_compatible(arrays.ndarray.__dlpack__, cupy.ndarray.__dlpack__)
    assert cupy.cuda.runtime.CUDARuntimeError(2).status == 2 and "MemoryAllocation" in str(
        cupy.cuda.runtime.CUDARuntimeError(2)
    )


def test_cublaslt():
    import nvmath
    from nvmath.bindings import cublas, cublasLt

    defining_modules = {"CudaDataType": nvmath, "ComputeType": cublas, "Operation": cublas}
    problems = [
        find_mismatches(member, getattr(defining_modules.get(name, cublasLt), name), name)
        for name, member in get_public_definitions(fake_cublaslt).items()
    ]
    assert sum(problems, []) == []  # noqa: RUF017
    real = cublasLt.matmul_heuristic_result_dtype
    fake = fake_cublaslt.matmul_heuristic_result_dtype
    assert real.itemsize == fake.itemsize
    assert all(real.fields[name][1] == fake.fields[name][1] for name in ("algo", "workspace_size", "state"))


def test_cudas_driver_api():
    from cuda.bindings import driver as real

    assert is_compatible(driver.cuLaunchKernelEx, real.cuLaunchKernelEx)
    assert find_mismatches(driver.CUlaunchAttributeID, real.CUlaunchAttributeID, "CUlaunchAttributeID") == []


def test_the_real_bindings_accept_a_launch_configuration():
    import tenonrt_cuda.libraries.driver as provider_driver

    with mock.patch.multiple(provider_driver, cupy=mock.DEFAULT, cuLaunchKernelEx=mock.DEFAULT) as mocks:
        mocks["cuLaunchKernelEx"].return_value = (0,)
        provider_driver.Driver.load_kernel(mock.Mock(architecture=90), b"")(3, (1, -2), mock.Mock(ptr=64))
    config = mocks["cuLaunchKernelEx"].call_args.args[0]
    assert (config.gridDimX, int(config.hStream), config.numAttrs) == (3, 64, 1)
    assert config.attrs[0].value.programmaticStreamSerializationAllowed == 1


def test_cudnns_frontend():
    import cudnn

    assert [
        problem
        for name, member in get_public_definitions(fake_cudnn).items()
        for problem in find_mismatches(member, getattr(cudnn, name), name)
    ] == []


def test_cupy_fallback_calls_only_existing_functions():
    import cupy

    cases = [case for case in node_cases() if "expanded" not in case.name]
    with simulate_gpu() as simulator, mock.patch.object(host_kernels.Function, "_run"):
        for case in (case for case in cases if _uses_cupy_fallback(case)):
            with contextlib.suppress(AssertionError, tenonrt.errors.Error):
                check_node_case(case, CUDA, without_fallback())
    calls = {call for call in simulator.library_calls if call[0]}
    assert {"fft.fft", "linalg.det", "add.at"} <= {name for name, _, _ in calls}
    invalid_calls = []
    for name, count, keywords in calls:
        function = reduce(getattr, name.split("."), cupy)
        if inspect.isfunction(function):
            try:
                inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
            except TypeError as error:
                invalid_calls.append(f"{name}: {error}")
    assert invalid_calls == []


def _uses_cupy_fallback(case):
    graph = tenonrt.load_model(case.model).graph
    return any(node.op_type in _CUPY_FALLBACK_OPS for node in graph)


_CUPY_FALLBACK_OPS = """Col2Im Compress Det DFT MaxUnpool MelWeightMatrix NonMaxSuppression NonZero RoiAlign
    ScatterElements ScatterND STFT TopK Unique""".split()
_H100 = {
    **{"deviceVer": 900, "deviceName": "H100", "driverVer": 12090, "cudaDeviceId": 0, "pciDeviceId": 0},
    **{"multiProcessorCount": 132, "smCountOrigin": 0, "maxClusterSize": 16, "maxCtasPerSM": 32, "warpSize": 32},
    **{"maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxRegistersPerSM": 65536, "regsPerBlock": 65536},
    **{"maxBlockSize": [1024, 1024, 64], "maxGridSize": [(1 << 31) - 1, 65535, 65535], "isTccDriver": 0},
    **{"maxSharedMemoryPerBlock": 48 << 10, "maxSharedMemoryPerBlockOptin": 227 << 10, "supportCoopLaunch": 1},
    **{"oversizedSharedMemoryPerBlock": 0, "reservedSharedMemoryPerBlock": 1024, "l2CacheSize": 50 << 20},
    **{"smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "memoryBusWidth": 5120, "totalGlobalMem": 80 << 30},
}
_CONVOLUTIONS = {
    "1d": {"x": (2, 50, 80), "w": (32, 3, 80), "y": (2, 50, 32)},
    "grouped": {"x": (1, 9, 9, 64), "w": (64, 3, 3, 16), "y": (1, 9, 9, 64)},
    "fused": {"x": (1, 9, 9, 3), "w": (8, 3, 3, 3), "y": (1, 9, 9, 8), "bias": (1, 1, 1, 8), "residual": (1, 9, 9, 8)},
    "3d": {"x": (2, 8, 8, 8, 16), "w": (32, 3, 3, 3, 16), "y": (2, 8, 8, 8, 32)},
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("case", _CONVOLUTIONS)
def test_cudnn_itself_plans_our_convolutions_for_a_described_gpu(case, dtype):
    pytest.importorskip("nvidia.cudnn", reason="cuDNN is a gigabyte, and comes only with the CUDA extras")
    import cudnn

    from tenonrt_cuda.libraries.autotuner import select_algorithm
    from tenonrt_cuda.libraries.cudnn import Cudnn

    device_properties = cudnn.create_device_properties(json.dumps(_H100))
    create_graph = cudnn.pygraph
    shapes = _CONVOLUTIONS[case]
    layouts = {
        role: TensorLayout(np.dtype(dtype), shape, compute_dense_strides(shape), 256) for role, shape in shapes.items()
    }
    ones = (1,) * (len(shapes["x"]) - 2)
    with mock.patch.multiple(
        cudnn,
        create_handle=mock.DEFAULT,
        pygraph=lambda handle, **types: create_graph(device_property=device_properties, **types),
    ):
        settings = {"pads": ones, "strides": ones, "dilations": ones, "relu": case == "fused"}
        assert select_algorithm(Cudnn().list_convolutions(layouts, Precision(), **settings), case, None)
