"""Whatever the CPU provider compiles must survive the plan cache, and give the same bits."""

import logging
import pickle
import random

import numpy as np
import pytest

import tenonrt
from tenonrt_cpu.runtime import serialization
from tenonrt_cpu.runtime.elf_loader import UnsupportedObject
from tests.support import control_flow_cases, dynamic_cases, kernel_cases
from tests.support.compiler import CPU, build_model, build_no_fallback_options
from tests.support.models import assert_same
from tests.support.plan_cache import is_served_by_cache, load_from_cache
from tests.support.plugin_installation import run_python

CASES = kernel_cases.CASES | dynamic_cases.CASES | control_flow_cases.CASES
_SLICE = {
    *random.Random(0).sample(sorted(kernel_cases.CASES), 6),
    *random.Random(0).sample(sorted(dynamic_cases.CASES), 2),
    *random.Random(0).sample(sorted(control_flow_cases.CASES), 2),
}


def assert_round_trip(path, source, runs):
    path.write_bytes(source)
    cold = tenonrt.InferenceSession(path, build_no_fallback_options(), [CPU])
    expected = [cold.run(None, feeds) for feeds in runs]
    warm = load_from_cache(path, build_no_fallback_options(), [CPU])
    for feeds, results in zip(runs * 2, expected * 2):
        assert_same(warm.run(None, feeds), results)
    assert is_served_by_cache(warm)
    return warm, expected


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in _SLICE else pytest.mark.full) for case in CASES]
)
def test_a_case_runs_from_the_cache_and_is_planned_again_from_it(case, tmp_path, plans_directory, caplog):
    caplog.set_level(logging.DEBUG, "tenonrt.cache")
    source, runs = CASES[case]()
    path = tmp_path / "model.onnx"
    warm, expected = assert_round_trip(path, source, runs)
    path.unlink()
    warm.set_providers([CPU])
    assert_same(warm.run(None, runs[0]), expected[0])


def test_llvm_links_the_code_that_the_elf_loader_does_not_support(tmp_path, plans_directory, monkeypatch):
    def refuse_object(code, names):
        raise UnsupportedObject("its machine is 183")

    monkeypatch.setattr(serialization, "load_elf_object", refuse_object)
    assert_round_trip(tmp_path / "model.onnx", *dynamic_cases.build_dense_layer_case())


_NEW_PROCESS_SCRIPT = """
import pickle, sys, tenonrt
results = []
for path, feeds in pickle.loads(open(sys.argv[1], "rb").read()):
    options = tenonrt.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    results.append(tenonrt.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds))
assert not {"onnx", "onnx_ir", "llvmlite"} & sys.modules.keys()
open(sys.argv[1], "wb").write(pickle.dumps(results))
"""


def build_large_int8_case():
    """On a processor with AMX it uses the tiles, for which each process needs permission."""
    rng = np.random.default_rng(0)
    weight = rng.integers(-128, 128, (256, 128), np.int8)
    source = build_model("(uint8[n,256] x) => (int32[n,128] y) { y = MatMulInteger(x, w) }", w=weight)
    return source, [{"x": rng.integers(0, 256, (64, 256), np.uint8)}]


@pytest.mark.parametrize(
    "cases", [pytest.param(sorted(_SLICE), id="slice"), pytest.param(list(CASES), id="all", marks=pytest.mark.full)]
)
def test_a_new_process_runs_the_cases_without_the_compiler(cases, tmp_path, plans_directory):
    """It has none of the state that starting a provider sets up."""
    jobs = []
    expected = []
    for index, build_case in enumerate([build_large_int8_case, *map(CASES.get, cases)]):
        source, runs = build_case()
        path = tmp_path / f"{index}.onnx"
        _, results = assert_round_trip(path, source, runs[:1])
        jobs.append((path, runs[0]))
        expected += results
    exchange_path = tmp_path / "exchange.pickle"
    exchange_path.write_bytes(pickle.dumps(jobs))
    run_python("-c", _NEW_PROCESS_SCRIPT, exchange_path)
    for actual, results in zip(pickle.loads(exchange_path.read_bytes()), expected, strict=True):
        assert_same(actual, results)


def test_a_process_that_may_not_use_amx_compiles(tmp_path, plans_directory, monkeypatch):
    path = tmp_path / "model.onnx"
    monkeypatch.setattr(serialization, "request_amx_permission", lambda: True)
    assert_round_trip(path, *build_large_int8_case())
    monkeypatch.setattr(serialization, "request_amx_permission", lambda: False)
    assert not is_served_by_cache(tenonrt.InferenceSession(path, build_no_fallback_options(), [CPU]))
