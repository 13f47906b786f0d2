"""The provider's behaviour when a CUDA package, the driver or the GPU is missing."""

import sys
from unittest import mock

import pytest

import tenonrt
import tenonrt_cuda
from tests.support.compiler import CPU, REFERENCE, build_model, generate_floats
from tests.support.plugin_installation import run_python
from tests.support.simulated_gpu.sessions import CUDA

SOURCE = build_model("(float[n] x) => (float[n] y) { y = Neg(x) }")


@pytest.fixture(params=["CuPy", "libcuda.so.1", "no GPU", "CUDA's error 35"])
def missing_component(request, gpu, monkeypatch):
    runtime = sys.modules["cupy.cuda"].runtime
    if request.param == "CuPy":
        monkeypatch.delitem(sys.modules, "cupy")
        monkeypatch.setattr(tenonrt_cuda, "find_spec", lambda name: None)
    elif request.param == "libcuda.so.1":
        tenonrt_cuda.CDLL.side_effect = OSError
    else:
        error = None if request.param == "no GPU" else runtime.CUDARuntimeError(35)
        monkeypatch.setattr(runtime, "getDeviceCount", mock.Mock(return_value=0, side_effect=error))
    yield request.param
    monkeypatch.undo()


def test_provider_has_highest_priority_but_is_not_the_default(gpu):
    assert (tenonrt.get_available_providers()[0], tenonrt.get_device()) == (CUDA, "GPU")
    assert tenonrt.InferenceSession(SOURCE).get_providers() == [CPU]


def test_provider_is_unavailable(missing_component):
    assert CUDA in set(tenonrt.get_all_providers()).difference(tenonrt.get_available_providers())
    assert tenonrt.get_device() == "CPU"


def test_unavailable_provider_raises_without_a_fallback(missing_component):
    with pytest.raises(tenonrt.EPFail, match=f"{CUDA} cannot start: CUDA .*{missing_component}"):
        tenonrt.InferenceSession(SOURCE, providers=[CUDA])
    with pytest.raises(tenonrt.EPFail, match=f"CUDA .*{missing_component}"):
        tenonrt.OrtValue.ortvalue_from_numpy(generate_floats(1), "cuda")


def test_unavailable_provider_warns_once_with_cpu_fallback(missing_component, caplog):
    session = tenonrt.InferenceSession(SOURCE, providers=[CUDA, CPU])
    assert session.run(None, {"x": generate_floats(1)})[0] == -generate_floats(1)
    assert session.get_providers() == [CPU]
    assert [missing_component in record.getMessage() for record in caplog.records] == [True]


def test_session_without_cuda_imports_no_cuda_module():
    script = f"""import sys, tenonrt
tenonrt.InferenceSession({SOURCE!r}, providers=[{REFERENCE!r}])
prefixes = ("tenonrt_cuda.", "cupy", "cudnn", "nvmath", "cuda.bindings")
print([name for name in sys.modules if name.startswith(prefixes)])"""
    assert run_python("-c", script).strip() == "[]"
