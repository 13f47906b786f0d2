"""No test here depends on a measured time."""

import sys
from functools import partial
from pathlib import Path

import pytest

import tenonrt_compat
from tenonrt_tools.commands.bench import comparison, loaders
from tenonrt_tools.commands.bench.timing import Metrics, RuntimeProxy, TimingConfig, time_interleaved
from tests.plugins.tools.cli_runner import run_for_json, run_for_lines, write_model
from tests.plugins.tools.faulty_plugins import FAULTY_PASS

SHORT_BENCH = "bench model.onnx --rounds 2 --seconds 0 --threads 1"


def test_both_runtimes_are_timed_and_agree():
    write_model("""g (float[n, 2] x) => (seq(map(string, float)) y) {
        e = Exp(x)  y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(e)
    }""")
    report = run_for_json(f"{SHORT_BENCH} --dim n=3")
    tested, baseline = report["runtimes"].values()
    assert report["speedup"] == baseline["run_seconds"] / tested["run_seconds"]
    assert len(tested["rounds"]) == len(baseline["rounds"]) == 2
    assert report["inputs"] == {"x": "float32[3, 2]"}
    assert [output["agrees"] for output in report["outputs"]] == [True]


def test_an_output_mismatch_exits_with_code_1(install):
    install("faulty", FAULTY_PASS)
    write_model("g (float[2] x) => (float[2] y) { a = Neg(x)  y = Relu(a) }")
    lines = run_for_lines(f"{SHORT_BENCH} -i x=[1,-1]", 1)
    assert lines[-1].startswith("The outputs differ in 'y': the relative error is 1.0e+00")


@pytest.mark.full
@pytest.mark.parametrize(
    ("body", "option", "expected_limit"),
    [
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", "", 0.05),
        ("q, y, z = DynamicQuantizeLinear(x)", "--tolerance 0", 0),
        ("y = Neg(x)", "", 1e-4),
    ],
)
def test_only_a_quantized_model_has_a_wider_default_tolerance(body, option, expected_limit):
    write_model(f"g (float[2] x) => (y) {{ {body} }}")
    report = run_for_json(f"{SHORT_BENCH} -i x=[0,255] {option}")
    assert [output["limit"] for output in report["outputs"]] == [expected_limit]


@pytest.mark.full
def test_a_model_that_onnxruntime_rejects_is_still_timed():
    write_model("g (bfloat16[2] x) => (bfloat16[2] y) { y = Sin(x) }", opset=22)
    lines = run_for_lines(SHORT_BENCH)
    assert lines[1].startswith("tenonrt cpu")
    assert "onnxruntime failed in load_onnxruntime" in lines[-1]


@pytest.mark.full
def test_a_missing_onnxruntime_is_reported(monkeypatch):
    monkeypatch.setattr(comparison, "has_onnxruntime", lambda: False)
    write_model()
    assert run_for_lines(SHORT_BENCH)[-1] == "The outputs were not checked, because onnxruntime is not installed"


def test_the_compatibility_shim_is_not_detected_as_onnxruntime(monkeypatch):
    assert loaders.has_onnxruntime()
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.syspath_prepend(Path(tenonrt_compat.__file__).parent / "site")
    assert not loaders.has_onnxruntime()


def test_rounds_are_interleaved():
    calls = []

    def record_call(name, *_):
        calls.append(name)
        return len(calls)

    proxies = [RuntimeProxy(partial(record_call, name), Metrics()) for name in "ab"]
    assert time_interleaved(proxies, TimingConfig(rounds=3, pause_seconds=0)) == [(1, 3, 5), (2, 4, 6)]
    assert [proxy.metrics.run_seconds for proxy in proxies] == [3, 4]
