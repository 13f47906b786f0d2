"""The report of `make gpu-check`, which no other test covers without a GPU."""

import math

import pytest

from tests.integration.gpu_check import report
from tests.integration.gpu_check.__main__ import run_part
from tests.integration.gpu_check.networks import INT4
from tests.integration.gpu_check.parts import PARTS
from tests.integration.gpu_check.timing import COMPILED, EAGER, TENONRT, Job, Measurement


@pytest.mark.parametrize(
    ("batch_size", "eager_seconds", "compiled_seconds", "device_bytes", "expected"),
    [
        (1, 3.0, 1.3, 100, [True, True, True]),
        (1, 2.9, 1.2, 101, [False, False, False]),
        (32, 1.0, 0.9, 100, [True, False, True]),
    ],
)
def test_required_speedup_depends_on_batch_size(batch_size, eager_seconds, compiled_seconds, device_bytes, expected):
    figures = {TENONRT: (1.0, device_bytes), EAGER: (eager_seconds, 100), COMPILED: (compiled_seconds, 200)}
    measurements = {Job(name, "model", "float16", batch_size): Measurement(*pair) for name, pair in figures.items()}
    assert [row.passed for row in report.evaluate_measurements(measurements)] == expected


@pytest.mark.parametrize(("int4", "expected"), [(Measurement(1.0, 50), True), (Measurement(1.1, 51), False)])
def test_4_bit_weights_are_compared_with_float16(int4, expected):
    measurements = {Job(TENONRT, "model", "float16", 1): Measurement(1.5, 100), Job(TENONRT, "model", INT4, 1): int4}
    assert [row.passed for row in report.evaluate_measurements(measurements)] == [expected] * 2


def test_wrong_results_fail():
    outcomes = dict(enumerate(["device"] * 90 + ["host"] * 8 + ["AssertionError"] * 2))
    assert report.evaluate_node_cases(outcomes)[1:] == ("98 of 100 pass; 90.0% stay on the device", "99% pass", False)
    rows = [report.evaluate_error("model", "float32", error) for error in (1e-5, 1e-3, math.nan)]
    assert [row.passed for row in rows] == [True, False, False]


def test_a_part_that_raises_keeps_its_rows_and_reports_the_error(monkeypatch):
    def check_and_raise(settings):
        yield report.evaluate_error("model", "float32", 0)
        raise OSError("no sanitizer")

    monkeypatch.setitem(PARTS, "broken", check_and_raise)
    first, error, duration = run_part("broken", None)
    assert (first.passed, error.passed, duration.passed) == (True, False, True)
    assert error.actual == "OSError: no sanitizer"
