"""`python -m tests.benchmarks.fused_minilm`: times minilm with and without onnxruntime's transformer optimizer."""

import tempfile
from contextlib import ExitStack

import numpy as np
import typer

from tenonrt_tools.commands.bench.timing import TimingConfig
from tests.benchmarks.cases import CASES
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.measurement import Metrics, RuntimeProxy, exit_on_failure, measure_time_and_memory
from tests.benchmarks.models import get_model_path, register_builder
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT, spawn_worker

FUSED_MODEL = "minilm_fused"
VARIANTS = [(TENONRT, "minilm"), (TENONRT, FUSED_MODEL), (ONNXRUNTIME, FUSED_MODEL)]


@register_builder
def build_minilm_fused(path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(get_model_path("minilm")), "bert", 12, 384, opt_level=0).save_model_to_file(str(path))


def time_variants(case, config):
    """Returns the milliseconds of a run for each of `VARIANTS`."""
    feed_sets = case.generate_feed_sets(np.random.default_rng(0), config.rotated_inputs)
    with tempfile.TemporaryDirectory() as cache_directory, ExitStack() as workers:
        proxies = [RuntimeProxy(workers.enter_context(spawn_worker()), Metrics()) for _ in VARIANTS]
        for proxy, (runtime_name, model_name) in zip(proxies, VARIANTS):
            proxy.load_and_warm_up(runtime_name, cache_directory, get_model_path(model_name), config.threads, feed_sets)
        measure_time_and_memory(proxies, config)
    exit_on_failure(proxies)
    return [1000 * proxy.metrics.run_seconds for proxy in proxies]


def main(rounds: int = 21, threads: int = TimingConfig.threads):
    print_header("case", "unfused, ms", "fused, ms", "time ratio", "fused on onnxruntime, ms")
    for name in ("minilm-1x16", "minilm-8x128"):
        unfused_ms, fused_ms, baseline_ms = time_variants(CASES[name], TimingConfig(threads, rounds))
        print_row(name, f"{unfused_ms:.2f}", f"{fused_ms:.2f}", f"{fused_ms / unfused_ms:.3f}", f"{baseline_ms:.2f}")


if __name__ == "__main__":
    typer.run(main)
