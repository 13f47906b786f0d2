"""Real packages, unmodified, give through tenonrt_compat the answers that they give on onnxruntime."""

import os

import pytest

from tests.benchmarks.accuracy import measure_float_accuracy
from tests.benchmarks.package_cases import CASES, build_missing_assets
from tests.benchmarks.packages import ONNXRUNTIME, TENONRT, repeat_case, start_case
from tests.benchmarks.runtimes import spawn_worker
from tests.integration.packages.probing import disable_peer_optimizations, list_loaded_runtimes


@pytest.fixture(scope="module", autouse=True)
def models():
    with spawn_worker() as call:
        call(build_missing_assets)


def run_twice(name, runtime):
    """Those of two runs, as the second may take a quicker way."""
    with spawn_worker() as call:
        if (name, runtime) == (
            "piper",
            ONNXRUNTIME,
        ):  # Its own rewrites move this model's audio by nearly the whole limit.
            call(disable_peer_optimizations)
        runs = [call(start_case, runtime, name, os.environ["TENONRT_CACHE_DIR"])[1], call(repeat_case)[1]]
        assert call(list_loaded_runtimes) == [runtime]
    return runs


@pytest.mark.parametrize("name", CASES)
def test_package(name):
    verdict = measure_float_accuracy(run_twice(name, TENONRT), run_twice(name, ONNXRUNTIME))
    assert verdict.error < verdict.limit
