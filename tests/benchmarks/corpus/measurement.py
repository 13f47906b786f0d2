"""Measures one model, with each runtime in its own process and their rounds interleaved."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tenonrt_tools.commands.bench import timing
from tests.benchmarks.accuracy import measure_float_accuracy, measure_quantized_accuracy
from tests.benchmarks.corpus import worker
from tests.benchmarks.corpus.detections import align_detections
from tests.benchmarks.corpus.registry import MODELS, load_feed_sets
from tests.benchmarks.corpus.supervision import spawn_supervised_worker
from tests.benchmarks.measurement import compute_oracle_outputs
from tests.benchmarks.runtimes import ONNXRUNTIME, Runtime

SLOW_RUN_SECONDS = 0.15
SLOW_MODEL_ROUNDS = 3
"""The most rounds for a model on which some runtime's run takes longer than `SLOW_RUN_SECONDS`."""


@dataclass(frozen=True)
class RuntimeConfig:
    library: str
    cache_directory: Path | str = ""
    source_tree: Path | None = None


@dataclass
class Metrics(timing.Metrics):
    """`failure` is an error or an exceeded limit. Outputs that disagree are not a failure, and are still timed."""

    first_run_seconds: float | None = None
    peak_mib: float | None = None
    ratio: float | None = None
    """onnxruntime's run time over this runtime's."""
    agrees: bool = False
    error: float | None = None
    error_limit: float | None = None


def measure_model(model, runtime_configs, config, limits):
    """Returns the `Metrics` for each key of `runtime_configs`. With 0 `config.rounds`, no round is timed."""
    if not model.directory.exists():
        return {name: Metrics(failure="has no model file: `make bench-corpus` builds it") for name in runtime_configs}
    feed_sets = load_feed_sets(model.directory)
    for path in model.directory.glob(f"{model.path.name}*"):
        path.read_bytes()  # Fills the page cache, so that the first runtime's load time includes no disk I/O.
    with ExitStack() as workers:
        proxies = {}
        for name in runtime_configs:
            proxies[name] = timing.RuntimeProxy(workers.enter_context(spawn_supervised_worker(limits)), Metrics())
        with ThreadPoolExecutor() as executor:  # Imports are not measured, so they overlap.
            list(executor.map(import_library, proxies.values(), runtime_configs.values()))
        outputs = {}
        for name, proxy in proxies.items():
            outputs[name] = load_and_run(proxy, runtime_configs[name], model.path, feed_sets, config.threads)
        if config.rounds:
            time_rounds(proxies, feed_sets, config)
        for proxy in proxies.values():
            proxy.metrics.peak_mib = proxy.call(Runtime.read_peak_mib)
    results = {name: proxy.metrics for name, proxy in proxies.items()}
    if outputs[ONNXRUNTIME] is not None:
        measure_accuracy = make_accuracy_function(model, outputs[ONNXRUNTIME], feed_sets, config.threads)
        for name, metrics in results.items():
            if outputs[name] is not None:
                record_accuracy(metrics, measure_accuracy(outputs[name]))
    return results


def import_library(proxy, runtime_config):
    proxy.call(
        worker.import_library, runtime_config.library, runtime_config.source_tree, runtime_config.cache_directory
    )


def load_and_run(proxy, runtime_config, path, feed_sets, thread_count):
    """Returns the outputs for each of `feed_sets`, or None after a failure."""
    proxy.metrics.load_seconds = proxy.call(Runtime.load_model, path, thread_count)
    proxy.metrics.first_run_seconds = proxy.call(worker.time_run, feed_sets[0])
    if runtime_config.source_tree:
        proxy.call(worker.check_module_origins, runtime_config.source_tree)
    return proxy.call(Runtime.compute_outputs, feed_sets)


def time_rounds(proxies, feed_sets, config):
    run_seconds = []
    for proxy in proxies.values():
        proxy.call(Runtime.warm_up, feed_sets)
        run_seconds.append(proxy.call(worker.time_run, feed_sets[0]) or 0)
    if max(run_seconds) > SLOW_RUN_SECONDS:
        config = replace(config, rounds=min(config.rounds, SLOW_MODEL_ROUNDS))
    timing.time_interleaved(proxies.values(), config)
    baseline_seconds = proxies[ONNXRUNTIME].metrics.run_seconds
    for proxy in proxies.values():
        if baseline_seconds and proxy.metrics.run_seconds:
            proxy.metrics.ratio = baseline_seconds / proxy.metrics.run_seconds


def make_accuracy_function(model, oracle, feed_sets, thread_count):
    """Returns a function from a runtime's outputs to their `Accuracy`."""
    if model.unquantized_model:
        (exact_oracle,) = compute_oracle_outputs(model.path, [feed_sets], thread_count)
        (unquantized,) = compute_oracle_outputs(MODELS[model.unquantized_model].path, [feed_sets], thread_count)
        return lambda actual: measure_quantized_accuracy(actual, exact_oracle, unquantized)
    if model.split_detections:
        expected = list(map(model.split_detections, oracle))

        def measure_detection_accuracy(actual):
            aligned = list(map(align_detections, map(model.split_detections, actual), expected))
            return measure_float_accuracy(aligned, expected)

        return measure_detection_accuracy
    return lambda actual: measure_float_accuracy(actual, oracle)


def record_accuracy(metrics, accuracy):
    metrics.error = accuracy.error
    metrics.error_limit = accuracy.limit
    metrics.agrees = accuracy.error_ratio < 1
