"""`python -m tests.benchmarks.openvino_provider`: times resnet50 through the example provider, and on OpenVINO."""

import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import typer

import tenonrt
from tenonrt_testing import without_fallback
from tenonrt_tools.commands.bench.timing import TimingConfig
from tests.benchmarks.accuracy import compute_relative_error
from tests.benchmarks.cases import CASES
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.measurement import Metrics, RuntimeProxy, exit_on_failure, measure_time_and_memory
from tests.benchmarks.models import get_model_path
from tests.benchmarks.runtimes import OPENVINO, TENONRT, Runtime, spawn_worker
from tests.support.plugin_installation import EXAMPLES, pip_install


def load_with_provider(runtime, path, thread_count):
    options = without_fallback()
    options.intra_op_num_threads = thread_count
    runtime.run = partial(tenonrt.InferenceSession(path, options, ["OpenVINOExecutionProvider"]).run, None)


def compute_first_output(runtime, feeds):
    return runtime.run(feeds)[0]


def main(rounds: int = 21, threads: int = TimingConfig.threads):
    case = CASES["resnet50-1"]
    config = TimingConfig(threads, rounds)
    feed_sets = case.generate_feed_sets(np.random.default_rng(0), config.rotated_inputs)
    path = get_model_path(case.model)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as workers:
        site_directory = pip_install(EXAMPLES / "openvino-provider", Path(directory, "site"))
        sys.path.append(str(site_directory))  # The workers inherit sys.path.
        direct = RuntimeProxy(workers.enter_context(spawn_worker()), Metrics())
        provider = RuntimeProxy(workers.enter_context(spawn_worker()), Metrics())
        direct.load_and_warm_up(OPENVINO, directory, path, threads, feed_sets)
        provider.call(Runtime.import_runtime, TENONRT, directory)
        provider.call(load_with_provider, path, threads)
        provider.call(Runtime.warm_up, feed_sets)
        measure_time_and_memory([direct, provider], config)
        actual = provider.call(compute_first_output, feed_sets[0])
        expected = direct.call(compute_first_output, feed_sets[0])
    exit_on_failure([direct, provider])
    direct_ms = 1000 * direct.metrics.run_seconds
    provider_ms = 1000 * provider.metrics.run_seconds
    error = compute_relative_error(actual, expected)
    print_header("model", "OpenVINO, ms", "through the provider, ms", "time ratio", "relative error")
    print_row("resnet50", f"{direct_ms:.2f}", f"{provider_ms:.2f}", f"{provider_ms / direct_ms:.3f}", f"{error:.1e}")


if __name__ == "__main__":
    typer.run(main)
