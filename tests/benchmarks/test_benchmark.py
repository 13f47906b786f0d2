"""Tests the benchmark's logic on tiny models. No test here depends on a measured time."""

import json
import math
import os
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tenonrt_tools.commands.bench.timing import TimingConfig
from tests.benchmarks import measurement, models
from tests.benchmarks.__main__ import app
from tests.benchmarks.accuracy import compute_relative_error, measure_float_accuracy, measure_quantized_accuracy
from tests.benchmarks.cases import CASES, Case, make_float_generator, make_padded_token_generator
from tests.benchmarks.measurement import CaseResult, Metrics, RuntimeProxy, validate_accuracy
from tests.benchmarks.report import build_summary
from tests.benchmarks.runtimes import RUNTIME_MODULES, Runtime, spawn_worker

ONES = np.ones((2, 3), np.float32)


@pytest.fixture
def tiny_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "MODEL_DIRECTORY", tmp_path)
    for name, operator in {"relu": "Relu", "unknown": "NoSuchOperator"}.items():
        text = f'<ir_version: 8, opset_import: ["": 17]> g (float[n, 3] x) => (float[n, 3] y) {{ y = {operator}(x) }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"{name}.onnx")
        case = Case(
            name,
            make_float_generator("x", 2, 3),
            is_neural=name == "relu",
            make_resized_generator=lambda length: make_float_generator("x", length, 3),
        )
        monkeypatch.setitem(CASES, name, case)


def test_the_command_reports_a_model_that_runs_and_one_that_does_not(tiny_cases, tmp_path):
    result = CliRunner().invoke(app, ["relu", "unknown", "--rounds", "1", "--json", str(tmp_path / "figures.json")])
    assert result.exit_code == 0, result.output
    summary = json.loads((tmp_path / "figures.json").read_text())
    relu = summary["cases"]["relu"]
    tested, *baselines = relu["runtimes"].values()
    assert {key for key, value in tested.items() if not value} == {"error", "failure"}
    assert relu["ratio"] == min(baseline["run_seconds"] for baseline in baselines) / tested["run_seconds"]
    assert summary["means"]["neural"]["ratio"] == relu["ratio"]
    assert summary["cases"]["unknown"]["ratio"] == summary["means"]["all"]["ratio"] == 0
    assert "unknown scores zero: tenonrt failed in load" in result.output
    assert "NoSuchOperator" in summary["cases"]["unknown"]["runtimes"]["tenonrt"]["failure"]
    assert summary["processor"] in " ".join(result.output.split())


def test_zero_rounds_print_each_case_untimed_and_exit_with_1_after_a_failure(tiny_cases, tmp_path):
    result = CliRunner().invoke(app, ["relu", "unknown", "--rounds", "0", "--json", str(tmp_path / "figures.json")])
    assert result.exit_code == 1
    relu_row, _, failure_row, *_ = result.output.splitlines()
    assert relu_row.split() == ["relu", "error", "0.0e+00", "limit", "1.0e-04"]
    assert failure_row.startswith("unknown scores zero: tenonrt failed in load")
    assert json.loads((tmp_path / "figures.json").read_text())["cases"]["relu"]["ratio"] is None


def test_an_unknown_case_is_rejected_with_the_choices():
    result = CliRunner().invoke(app, ["resnet5"])
    assert result.exit_code == 2
    assert "resnet50-1" in result.output


def find_imported_runtimes(runtime):
    return RUNTIME_MODULES.keys() & sys.modules.keys()


def crash_worker(runtime):
    os._exit(1)


def test_a_worker_imports_one_runtime_and_its_crash_is_a_failure(tmp_path):
    with spawn_worker() as call:
        call(Runtime.import_runtime, "onnxruntime", tmp_path)
        proxy = RuntimeProxy(call, Metrics())
        assert proxy.call(find_imported_runtimes) == {"onnxruntime"}
        proxy.call(crash_worker)
        assert proxy.call(find_imported_runtimes) is None
        assert proxy.metrics.failure.startswith("failed in crash_worker")


def has_imported_sympy(runtime):
    return "sympy" in sys.modules


def test_a_tenonrt_worker_does_not_import_sympy(tmp_path):
    with spawn_worker() as call:
        call(Runtime.import_runtime, "tenonrt", tmp_path)
        assert not call(has_imported_sympy)


def test_an_incorrect_output_on_the_padded_batch_scores_zero(monkeypatch):
    monkeypatch.setattr(measurement, "compute_oracle_outputs", lambda *_: [[[ONES]], [[2 * ONES]]])
    result = make_result(tenonrt=1, onnxruntime=2, openvino=2)
    validate_accuracy(
        RuntimeProxy(lambda *_: [[ONES]], result.runtimes["tenonrt"]), CASES["minilm-1x16"], [[{}], [{}]], 1
    )
    assert "padded batch: error 5.00e-01" in result.runtimes["tenonrt"].failure
    assert result.compute_speedup() == 0


def test_inputs_are_rotated():
    runtime = Runtime()
    received_feeds = []
    runtime.run = received_feeds.append
    runtime.warm_up("ab")
    runtime.time_round(0)
    runtime.time_round(0)
    assert "".join(received_feeds) == "abababab"


def make_result(**run_seconds):
    """A runtime whose time is None has failed."""
    runtimes = {name: Metrics(seconds, failure=None if seconds else "no") for name, seconds in run_seconds.items()}
    return CaseResult(neural=True, runtimes=runtimes)


def test_ratios_are_against_the_faster_baseline_that_ran():
    results = {
        "a": make_result(tenonrt=1, onnxruntime=8, openvino=2),
        "b": make_result(tenonrt=1, onnxruntime=8, openvino=None),
    }
    assert build_summary(results, TimingConfig())["means"]["all"] == {"ratio": 4, "ratio_to_onnxruntime": 8}


@pytest.mark.parametrize("actual", [ONES[:1], ONES.astype(np.float64), ONES * np.nan])
def test_another_shape_or_dtype_or_a_nan_has_infinite_error(actual):
    assert compute_relative_error(actual, ONES) == math.inf


def test_float_accuracy_is_that_of_the_worst_output_in_any_run():
    labels = np.arange(10**6)
    expected = [ONES, labels]
    accuracy = measure_float_accuracy([expected, [ONES * 1.001, labels]], [expected, expected])
    assert accuracy.error == pytest.approx(1e-3, rel=1e-3)
    assert measure_float_accuracy([[ONES, np.maximum(labels, 1)]], [expected]).error == math.inf
    assert measure_float_accuracy([[ONES]], [expected]).error == math.inf


@pytest.mark.parametrize(("scale", "passes"), [(0.88, True), (1.12, True), (1.13, False)])
def test_a_quantized_model_may_be_a_quarter_further_from_the_float_one(scale, passes):
    assert (measure_quantized_accuracy([[ONES * scale]], [[ONES * 1.1]], [[ONES]]).error_ratio < 1) == passes


def test_the_padded_batch_has_mixed_token_types_and_a_fully_masked_row():
    feeds = make_padded_token_generator(4, 6)(np.random.default_rng(0))
    assert feeds["attention_mask"].sum(axis=1).tolist() == [6, 4, 2, 0]
    assert feeds["token_type_ids"][1].tolist() == [0, 0, 1, 1, 0, 0]


def test_every_case_has_its_builders():
    required_models = {model for case in CASES.values() for model in (case.model, case.unquantized_model) if model}
    assert required_models == set(models.BUILDERS) - {"minilm_fused"}  # fused_minilm.py uses that one.
