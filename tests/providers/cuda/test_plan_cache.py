"""Warm loads and compiled models of sessions on the CUDA provider."""

from unittest import mock

import numpy as np
import pytest

import tenonrt
import tenonrt_cuda
from tenonrt._cache import write_queue
from tests.benchmarks import other_models  # noqa: F401 (it registers its builders)
from tests.benchmarks.models import get_model_path
from tests.support.compiler import build_model, generate_floats
from tests.support.dynamic_cases import CASES
from tests.support.plan_cache import is_served_by_cache, load_from_cache, plans_directory  # noqa: F401
from tests.support.simulated_gpu.sessions import CUDA, assert_gpu_matches_reference, bind_on_device

pytestmark = pytest.mark.usefixtures("plans_directory")

_MLP = build_model(
    "(float[n,32] x) => (float[n,32] y) { p = MatMul(x, w)  h = Relu(p)  y = MatMul(h, v) }", w=(32, 48), v=(48, 32)
)
_RUNS = [{"x": generate_floats(row_count, 32)} for row_count in (1, 20)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def store_model(path, source, providers=(CUDA,), runs=()):
    path.write_bytes(source)
    session = tenonrt.InferenceSession(path, providers=providers)
    for feeds in runs:
        session.run(None, feeds)
    assert not is_served_by_cache(session)
    return session


def test_warm_load_runs_on_the_device_without_planning(gpu, path):
    cold_session = store_model(path, _MLP)
    session = load_from_cache(path, providers=[CUDA])
    gpu.events.clear()
    assert_gpu_matches_reference(_MLP, _RUNS, session)
    assert (gpu.count_events("kernel"), gpu.count_events("gemm")) == (2, 2)
    assert is_served_by_cache(session)
    assert session.get_providers() == cold_session.get_providers()
    assert session.get_provider_options() == cold_session.get_provider_options()
    assert session.get_input_memory_infos()[0].name == "Cuda"


def test_device_weights_are_not_downloaded_on_a_background_thread(gpu, path, monkeypatch):
    monkeypatch.setattr(write_queue, "enqueue_write", mock.Mock())
    store_model(path, build_model("(float[n,1024] x) => (float[n,512] y) { y = MatMul(x, w) }", w=(1024, 512)))
    write_queue.enqueue_write.assert_not_called()
    assert is_served_by_cache(load_from_cache(path, providers=[CUDA]))


def test_warm_session_has_its_own_options_and_bindings(any_gpu, path):
    providers = [(CUDA, {"gpu_mem_limit": 1 << 20})]
    store_model(path, _MLP, providers)
    session = load_from_cache(path, providers=providers)
    with pytest.raises(tenonrt.Fail, match="max_mem is 1048576"):
        session.run(None, {"x": generate_floats(1 << 14, 32)})
    binding, y = bind_on_device(session, tenonrt.OrtValue.ortvalue_from_numpy(_RUNS[1]["x"], "cuda"))
    for _ in range(4):
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y.numpy(), session.run(None, _RUNS[1])[0])
    assert is_served_by_cache(session)


def test_warm_session_builds_and_stores_a_new_plan(gpu, path):
    source = build_model("(float[n] a, float[n] b) => (float[] y) { y = Add(a, b) }")
    runs = [{"a": generate_floats(5), "b": generate_floats(length)} for length in (5, 1)]
    store_model(path, source)
    session = load_from_cache(path, providers=[CUDA])
    assert_gpu_matches_reference(source, runs, session)
    assert not is_served_by_cache(session)
    session = load_from_cache(path, providers=[CUDA])
    assert_gpu_matches_reference(source, runs, session)
    assert is_served_by_cache(session)


@pytest.mark.parametrize(
    "case", ["compress", *(pytest.param(case, marks=pytest.mark.full) for case in ["dense-layer", "suppress-corners"])]
)
def test_data_dependent_plans_are_stored(any_gpu, path, case):
    source, runs = CASES[case]()
    store_model(path, source, runs=runs)
    session = load_from_cache(path, providers=[CUDA])
    assert_gpu_matches_reference(source, runs, session)
    assert is_served_by_cache(session)


@pytest.mark.full
@pytest.mark.parametrize("name", ["minilm", "resnet18", "gpt2_step"])
def test_benchmark_models_are_stored(gpu, name):
    path = get_model_path(name)
    tenonrt.InferenceSession(path, providers=[CUDA])
    sources = set(gpu.sources)
    load_from_cache(path, providers=[CUDA])
    assert set(gpu.sources) == sources, "a warm load generates the same kernels"


def test_plan_for_tensor_cores_is_not_used_without_them(gpu, path, monkeypatch):
    from tenonrt_cuda.libraries.driver import get_driver

    store_model(path, _MLP)
    monkeypatch.setattr(get_driver(0), "architecture", 75)
    assert not is_served_by_cache(tenonrt.InferenceSession(path, providers=[CUDA]))


def test_entry_is_not_used_if_the_provider_cannot_start(gpu, path, monkeypatch, caplog):
    store_model(path, _MLP, [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr("tenonrt_cuda.find_unavailable_reason", lambda: "CUDA finds no GPU")
    tenonrt_cuda._require_cuda.cache_clear()
    session = tenonrt.InferenceSession(path, providers=[CUDA, "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert caplog.text.count("CUDA finds no GPU") == 1


def test_plan_with_a_cupy_node_is_not_stored(gpu, path):
    source = build_model("(float[n] x, int64[k] at, float[k] new) => (float[n] y) { y = ScatterElements(x, at, new) }")
    store_model(path, source)
    assert not is_served_by_cache(tenonrt.InferenceSession(path, providers=[CUDA]))


def test_compiled_model_holds_the_plans(any_gpu, tmp_path):
    tenonrt.compile_model(_MLP, tmp_path / "model.tenon", providers=[CUDA])
    session = load_from_cache(tmp_path / "model.tenon", providers=[CUDA])
    assert session.get_providers()[0] == CUDA
    assert_gpu_matches_reference(_MLP, _RUNS, session)
    assert is_served_by_cache(session)
