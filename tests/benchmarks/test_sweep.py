"""The operator sweep: its coverage, its checks, and its recovery from a failing case."""

import json
import os

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from tests.benchmarks.sweep import measurement
from tests.benchmarks.sweep.__main__ import main, select_case_names
from tests.benchmarks.sweep.case import SIZES
from tests.benchmarks.sweep.cases import get_cases
from tests.benchmarks.sweep.measurement import Result, SweepConfig, measure_case
from tests.benchmarks.sweep.runner import run_cases
from tests.plugins.ops.test_onnxruntime_coverage import get_defined_operators, get_onnxruntime_operators

UNTIMED = SweepConfig(round_count=0)


@pytest.mark.parametrize("size_name", SIZES)
def test_every_shared_operator_has_a_case(size_name):
    covered = {(case.domain, case.op_type) for case in get_cases(size_name).values()}
    assert not (get_onnxruntime_operators() & get_defined_operators()) - covered


def test_a_pattern_selects_an_operator_in_every_domain_or_one_case():
    assert select_case_names(["Trilu", "Resize:cubic"]) == ["Resize:cubic", "Trilu", "com.microsoft.Trilu"]
    with pytest.raises(typer.BadParameter, match="no case matches Rleu"):
        select_case_names(["Rleu"])


def test_only_a_node_on_numpy_is_a_fallback():
    assert measure_case("Relu", "small", UNTIMED).fallbacks == []
    assert "is on NumPy" in measure_case("StringConcat", "small", UNTIMED).fallbacks[0]


def test_a_disagreement_is_a_failure(monkeypatch):
    def create_run_function(library, session, case, feeds):
        return lambda feeds: [np.float32([library.__name__ == "tenonrt"])]

    monkeypatch.setattr(measurement, "create_run_function", create_run_function)
    assert "output 0 differs" in measure_case("Relu", "small", UNTIMED).failure


def crash_or_succeed(name, size_name, config):
    if name == "crash":
        os._exit(1)
    return Result(name, size_name)


@pytest.mark.full
def test_the_sweep_continues_after_a_crash():
    crashed, succeeded = run_cases([("crash", "small"), ("Relu", "small")], UNTIMED, 3, crash_or_succeed)
    assert "crashed" in crashed.failure
    assert succeeded.failure is None


@pytest.mark.full
def test_the_command_writes_json(tmp_path, monkeypatch):
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    app = typer.Typer()
    app.command()(main)
    outcome = CliRunner().invoke(app, ["Relu", "--json", str(tmp_path / "sweep.json")])
    assert outcome.exit_code == 0
    rows = json.loads((tmp_path / "sweep.json").read_text())
    assert [(row["name"], row["size"]) for row in rows] == [("Relu", "small"), ("Relu", "large")]
    assert all(row["speedup"] for row in rows)


@pytest.mark.full
@pytest.mark.parametrize("name", get_cases("small"))
def test_the_small_case_agrees_with_onnxruntime(name):
    assert measure_case(name, "small", UNTIMED).failure is None
