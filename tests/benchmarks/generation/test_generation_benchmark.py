"""Tests the benchmark's logic on tiny decoders. No test here depends on a measured time."""

import json
from functools import partial

import pytest
from typer.testing import CliRunner

from tests.benchmarks import models
from tests.benchmarks.generation.__main__ import app
from tests.benchmarks.generation.build import BUILDERS
from tests.benchmarks.generation.cases import CASES, GROWING, Case, Mode
from tests.benchmarks.generation.measurement import CaseResult, Metrics, validate_distance
from tests.benchmarks.generation.random_decoder import DecoderConfig, write_random_decoder
from tests.benchmarks.generation.report import compute_speedup, compute_step_cost


@pytest.mark.full
@pytest.mark.parametrize("experts", [(0, 0), (4, 2)])
def test_the_command_runs_each_mode_in_both_runtimes(experts, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "MODEL_DIRECTORY", tmp_path)
    monkeypatch.setitem(
        BUILDERS, "tiny", partial(write_random_decoder, config=DecoderConfig(2, 4, 2, 32, 96, 300, *experts))
    )
    monkeypatch.setitem(CASES, "tiny", Case("tiny", 32, (GROWING, Mode(32), Mode(32, 3))))
    json_path = tmp_path / "figures.json"
    arguments = ["tiny", "--rounds", "1", "--prompt-length", "19", "--steps", "3", "--json", str(json_path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    modes = json.loads(json_path.read_text())["cases"]["tiny"]["modes"]
    assert list(modes) == ["growing", "buffer 32", "buffer 32, batch 3"]
    for metrics in modes.values():
        assert metrics["onnxruntime"]["failure"] is None
        assert 0 < metrics["tenonrt"]["python_share"] <= 1
        assert 0 < metrics["tenonrt"]["distance"] < 0.02


def test_a_speedup_is_over_the_fastest_peer_mode_of_the_same_batch_size():
    rates = {"growing": (200, 80), "buffer 8": (300, 100), "buffer 8, batch 2": (600, 400)}
    modes = {
        label: {"tenonrt": Metrics(decode_rate=tested), "onnxruntime": Metrics(decode_rate=peer)}
        for label, (tested, peer) in rates.items()
    }
    assert [compute_speedup(CaseResult(modes=modes), label, "decode_rate") for label in rates] == [2, 3, 1.5]
    assert [compute_step_cost(CaseResult(modes=modes), label) for label in rates] == [None, None, 1]


@pytest.mark.parametrize(("distance", "fails"), [(0.12, False), (0.13, True), (float("nan"), True)])
def test_logits_further_from_the_float_model_than_the_limit_are_a_failure(distance, fails):
    tested = Metrics(distance=distance)
    validate_distance(tested, Metrics(distance=0.1), has_float_model=True)
    assert bool(tested.failure) == fails
