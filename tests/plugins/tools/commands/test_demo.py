import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

import tenonrt
from tenonrt_tools import demo
from tenonrt_tools.cli import app

REPOSITORY_ROOT = Path(__file__).parents[4]


def load_held_out():
    with np.load(demo.HELD_OUT_PATH) as digits:
        return digits["pixels"], digits["labels"]


def parse_predictions(output):
    return [int(digit) for digit in re.findall(r"(\d) \(\d+%\)", output)]


def test_the_demo_shows_digits_predictions_and_times():
    result = CliRunner().invoke(app, ["demo", "--count", "5"])
    assert result.exit_code == 0, result.output
    assert parse_predictions(result.output) == load_held_out()[1][:5].tolist()
    assert "██" in result.output
    assert "5 of 5 correct" in result.output
    assert re.search(r"Loaded in \d+ ms. First run [\d.]+ ms", result.output)


def test_a_misprediction_shows_the_expected_label(tmp_path, monkeypatch):
    pixels, labels = load_held_out()
    np.savez(tmp_path / "mislabelled.npz", pixels=pixels, labels=(labels + 1) % 10)
    monkeypatch.setattr(demo, "HELD_OUT_PATH", tmp_path / "mislabelled.npz")
    output = CliRunner().invoke(app, ["demo", "--count", "1"]).output
    assert "0 of 1 correct" in output
    assert f"expected {(labels[0] + 1) % 10}" in output


@pytest.mark.parametrize("count", [0, len(load_held_out()[1]) + 1])
def test_an_out_of_range_count_is_rejected(count):
    result = CliRunner().invoke(app, ["demo", "--count", str(count)])
    assert result.exit_code == 2
    assert "--count" in result.output


def test_the_model_is_trained_and_agrees_with_onnxruntime():
    pixels, labels = load_held_out()
    feeds = {"images": demo.to_images(pixels)}
    (actual,) = tenonrt.InferenceSession(demo.MODEL_PATH).run(None, feeds)
    (expected,) = onnxruntime.InferenceSession(demo.MODEL_PATH).run(None, feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.mean(actual.argmax(axis=1) == labels) >= 0.97


def test_the_demo_runs_from_a_wheel_in_another_directory(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY_ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel], check=True)
    # Without the site module, the editable install's link to the source tree is not followed.
    environment = {"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}", "TENONRT_CACHE_DIR": tmp_path / "cache"}
    command = [sys.executable, "-S", "-X", "utf8", site / "bin/tenonrt", "demo"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, encoding="utf-8")
    assert parse_predictions(output) == load_held_out()[1][:8].tolist()
