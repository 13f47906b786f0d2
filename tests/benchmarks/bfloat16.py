"""Compares the time and error of bfloat16 GEMMs with OpenVINO's: `python -m tests.benchmarks.bfloat16 CASE...`."""

import tempfile
from contextlib import ExitStack

import numpy as np
import typer

from tenonrt_tools.commands.bench.timing import TimingConfig, time_interleaved
from tests.benchmarks import other_models  # noqa: F401 (it registers its builders)
from tests.benchmarks.accuracy import compute_output_errors
from tests.benchmarks.cases import CASES
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.measurement import Metrics, RuntimeProxy, compute_oracle_outputs, exit_on_failure
from tests.benchmarks.models import get_model_path
from tests.benchmarks.report import describe_processor
from tests.benchmarks.runtimes import OPENVINO, TENONRT, Runtime, spawn_worker

VARIANTS = {
    "tenonrt, float32": (TENONRT, False),
    "tenonrt, bfloat16": (TENONRT, True),
    "OpenVINO, bfloat16": (OPENVINO, True),
}


def measure_variants(case, config, cache_directory):
    """Returns a table cell for each of `VARIANTS`."""
    feed_sets = case.generate_feed_sets(np.random.default_rng(0), config.rotated_inputs)
    [expected] = compute_oracle_outputs(get_model_path(case.model), [feed_sets], config.threads)
    with ExitStack() as workers:
        proxies = [RuntimeProxy(workers.enter_context(spawn_worker()), Metrics()) for _ in VARIANTS]
        for proxy, (runtime_name, use_bfloat16) in zip(proxies, VARIANTS.values()):
            proxy.call(Runtime.import_runtime, runtime_name, cache_directory)
            proxy.call(Runtime.load_model, get_model_path(case.model), config.threads, (), use_bfloat16)
            proxy.call(Runtime.warm_up, feed_sets)
        time_interleaved(proxies, config)
        outputs = [proxy.call(Runtime.compute_outputs, feed_sets) for proxy in proxies]
    exit_on_failure(proxies)
    errors = [max(compute_output_errors(actual, expected)) for actual in outputs]
    return [f"{proxy.metrics.run_seconds * 1e3:.3g} ms, {error:.0e}" for proxy, error in zip(proxies, errors)]


def main(cases: list[str], rounds: int = 5):
    print(f"{describe_processor()}\n")
    print_header("case", *VARIANTS)
    with tempfile.TemporaryDirectory() as cache_directory:
        for name in cases:
            print_row(name, *measure_variants(CASES[name], TimingConfig(rounds=rounds), cache_directory))


if __name__ == "__main__":
    typer.run(main)
