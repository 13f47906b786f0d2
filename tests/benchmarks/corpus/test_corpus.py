"""Tests the corpus benchmark's logic on tiny models. No test here depends on a measured time."""

import json
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.benchmarks import models
from tests.benchmarks.accuracy import measure_float_accuracy
from tests.benchmarks.corpus import worker
from tests.benchmarks.corpus.__main__ import app
from tests.benchmarks.corpus.build import build_model
from tests.benchmarks.corpus.builders.cliffs import save_graph
from tests.benchmarks.corpus.catalog import select_models
from tests.benchmarks.corpus.detections import align_detections
from tests.benchmarks.corpus.registry import MODELS, CorpusModel, load_feed_sets, save_feed_sets
from tests.benchmarks.corpus.supervision import Limits, spawn_supervised_worker

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture
def tiny_models(tmp_path, monkeypatch):
    """Only `relu` agrees: the runtimes draw different random numbers, and `missing` is not built."""
    monkeypatch.setattr(models, "MODEL_DIRECTORY", tmp_path)
    for name, operator in {"relu": "Relu", "random": "RandomNormalLike", "unknown": "NoSuchOperator"}.items():

        def build(path, operator=operator):
            save_graph(path, f"(float[n] x) => (float[n] y) {{ y = {operator}(x) }}")
            return [{"x": np.float32([-1, 2])}]

        monkeypatch.setitem(MODELS, name, CorpusModel(name, "tiny", "tabular", build))
        build_model(MODELS[name])
    monkeypatch.setitem(MODELS, "missing", CorpusModel("missing", "tiny", "tabular", None))


def run_benchmark(json_path, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json", str(json_path)])
    assert result.exit_code == 0, result.output
    return json.loads(json_path.read_text()), result.output


@pytest.mark.full
def test_the_command_reports_agreement_disagreement_and_failures(tiny_models, tmp_path):
    summary, output = run_benchmark(tmp_path / "figures.json", "tiny", "--rounds", 1)
    totals = summary["totals"]["tenonrt"]
    assert [totals[f"{key}_count"] for key in ("model", "loaded", "timed", "agreeing")] == [4, 2, 2, 1]
    relu = summary["models"]["relu"]
    assert relu["tenonrt"]["ratio"] == relu["onnxruntime"]["run_seconds"] / relu["tenonrt"]["run_seconds"]
    assert re.search(r"\| random .* DISAGREE", output)
    assert re.search(r"unknown: tenonrt failed in load_model.*NoSuchOperator", output)
    assert "missing: tenonrt has no model file" in output


@pytest.mark.full
@pytest.mark.parametrize(
    ("removed_directory", "message"), [(None, "the other tree ran"), ("providers", "which is outside")]
)
def test_the_other_tree_runs_its_own_code(tiny_models, tmp_path, removed_directory, message):
    tree = tmp_path / "tree"
    for name in set(worker.SOURCE_DIRECTORIES) - {removed_directory}:
        shutil.copytree(REPOSITORY / name, tree / name)
    if not removed_directory:
        with (tree / "core/tenonrt/__init__.py").open("a") as file:
            file.write("raise ImportError('the other tree ran')")
    summary, _ = run_benchmark(tmp_path / "figures.json", "relu", "--rounds", 0, "--other-tree", tree)
    assert summary["models"]["relu"]["tenonrt"]["agrees"]
    assert message in summary["models"]["relu"]["other"]["failure"]


def test_an_unknown_name_is_rejected_with_the_choices():
    with pytest.raises(LookupError, match=r"no model or group ssd\..*named.*ssdlite"):
        select_models(["ssd"])


def test_every_environment_has_requirements_and_is_in_the_makefile():
    environments = {model.environment for model in select_models([])}
    assert environments == {path.stem for path in Path(__file__).with_name("requirements").iterdir()}
    assert environments == set(re.search(r"CONVERTERS := (.*)", (REPOSITORY / "Makefile").read_text())[1].split())


def test_feed_sets_survive_a_round_trip(tmp_path):
    feed_sets = [{"a/b": np.array([text], object), "flag": np.array(True)} for text in ("één", "")]
    save_feed_sets(tmp_path, feed_sets)
    for actual, expected in zip(load_feed_sets(tmp_path), feed_sets, strict=True):
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def hold_memory(runtime, mib):
    data = b"x" * (mib << 20)
    time.sleep(60)
    return len(data)


@pytest.mark.parametrize(
    ("limits", "message"),
    [(Limits(timeout_seconds=0.1), "timeout of 0.1 s"), (Limits(memory_mib=200), "memory limit of 200 MiB")],
)
def test_a_worker_that_exceeds_a_limit_is_killed(limits, message):
    with pytest.raises(RuntimeError, match=message), spawn_supervised_worker(limits) as call:
        call(hold_memory, 250)


DETECTIONS = [
    np.float32([[0, 0, 9, 9], [0, 0, 9, 9], [5, 5, 20, 20]]),
    np.float32([0.9, 0.9, 0.5]),
    np.array([1, 2, 1]),
]


@pytest.mark.parametrize(("rows", "agrees"), [([1, 2, 0], True), ([0, 1], False), ([0, 0, 2], False), ([], False)])
def test_detections_agree_only_if_they_are_a_permutation(rows, agrees):
    aligned = align_detections([array[rows] for array in DETECTIONS], DETECTIONS)
    assert (measure_float_accuracy([aligned], [DETECTIONS]).error_ratio < 1) == agrees


def test_an_oracle_without_detections_is_rejected():
    empty = [array[:0] for array in DETECTIONS]
    with pytest.raises(ValueError, match="no detections"):
        align_detections(empty, empty)


def test_class_probabilities_in_maps_are_compared():
    expected = [[[{"no": 0.25, "yes": 0.75}]]]
    assert measure_float_accuracy(expected, expected).error == 0
    assert measure_float_accuracy([[[{"no": 0.75, "yes": 0.25}]]], expected).error_ratio > 1
