"""Measures one case, with each runtime in its own process and their rounds interleaved."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from tenonrt_tools.commands.bench import timing
from tests.benchmarks.accuracy import measure_float_accuracy, measure_quantized_accuracy
from tests.benchmarks.cases import NEW_LENGTHS
from tests.benchmarks.models import get_model_path
from tests.benchmarks.runtimes import ONNXRUNTIME, OPENVINO, TENONRT, Runtime, spawn_worker

BASELINES = (ONNXRUNTIME, OPENVINO)
RUNTIMES = (TENONRT, *BASELINES)
# Without this entry, onnxruntime's int8 GEMM saturates on processors that lack VNNI.
EXACT_INT8 = [("session.x64quantprecision", "1")]


@dataclass
class Metrics(timing.Metrics):
    """The `cold_` metrics are measured with an empty code cache."""

    import_seconds: float | None = None
    cold_load_seconds: float | None = None
    peak_mib: float | None = None
    cold_peak_mib: float | None = None
    first_run_cost: float | None = None
    error: float | None = None
    error_limit: float | None = None


@dataclass
class CaseResult:
    neural: bool
    runtimes: dict[str, Metrics] = field(default_factory=lambda: {name: Metrics() for name in RUNTIMES})

    def compute_speedup(self, baselines=BASELINES):
        """Returns tenonrt's speedup over the fastest of `baselines` that ran the model, or 0 if tenonrt failed.

        Returns None if the case was not timed.
        """
        tested = self.runtimes[TENONRT]
        if not tested.failure and tested.run_seconds is None:
            return None
        baseline_seconds = [self.runtimes[name].run_seconds for name in baselines if not self.runtimes[name].failure]
        if tested.failure or not baseline_seconds:
            return 0.0
        return min(baseline_seconds) / tested.run_seconds


class RuntimeProxy(timing.RuntimeProxy):
    metrics: Metrics

    def load_and_warm_up(self, runtime_name, cache_directory, path, thread_count, feed_sets):
        self.metrics.import_seconds = self.call(Runtime.import_runtime, runtime_name, cache_directory)
        self.metrics.load_seconds = self.call(Runtime.load_model, path, thread_count)
        self.call(Runtime.warm_up, feed_sets)


@dataclass(frozen=True)
class CaseFeeds:
    timed: list
    resized: list
    """One feed set for each of `NEW_LENGTHS`, if the case can be resized."""
    checked_groups: list
    """The timed feed sets, and then any padded ones."""


def generate_case_feeds(case, count):
    rng = np.random.default_rng(0)
    timed = case.generate_feed_sets(rng, count)
    resized = []
    if case.make_resized_generator:
        resized = [case.make_resized_generator(length)(rng) for length in NEW_LENGTHS]
    checked_groups = [timed]
    if case.generate_padded_feeds:
        checked_groups.append([case.generate_padded_feeds(rng) for _ in timed])
    return CaseFeeds(timed, resized, checked_groups)


def check_case(case, config):
    """Checks tenonrt's accuracy on the same feeds as `measure_case` does, and times nothing."""
    feeds = generate_case_feeds(case, config.rotated_inputs)
    result = CaseResult(case.is_neural)
    with tempfile.TemporaryDirectory() as cache_directory, spawn_worker() as call_worker:
        proxy = RuntimeProxy(call_worker, result.runtimes[TENONRT])
        proxy.call(Runtime.import_runtime, TENONRT, cache_directory)
        proxy.call(Runtime.load_model, get_model_path(case.model), config.threads)
        validate_accuracy(proxy, case, feeds.checked_groups, config.threads)
    return result


def measure_case(case, config):
    feeds = generate_case_feeds(case, config.rotated_inputs)
    result = CaseResult(case.is_neural)
    path = get_model_path(case.model)
    path.read_bytes()  # Fills the page cache, so that the first runtime's load time includes no disk I/O.
    with tempfile.TemporaryDirectory() as cache_directory, ExitStack() as workers:
        _measure_cold_start(result.runtimes[TENONRT], cache_directory, path, config.threads, feeds.timed)
        proxies = {}
        for name, metrics in result.runtimes.items():
            proxies[name] = RuntimeProxy(workers.enter_context(spawn_worker()), metrics)
            proxies[name].load_and_warm_up(name, cache_directory, path, config.threads, feeds.timed)
        measure_time_and_memory(proxies.values(), config)
        if feeds.resized:
            for proxy in (proxies[TENONRT], proxies[ONNXRUNTIME]):
                time.sleep(config.pause_seconds)
                proxy.metrics.first_run_cost = proxy.call(Runtime.measure_first_run_cost, feeds.resized)
        validate_accuracy(proxies[TENONRT], case, feeds.checked_groups, config.threads, proxies[ONNXRUNTIME])
    return result


def _measure_cold_start(metrics, cache_directory, path, thread_count, feed_sets):
    """This also populates the code cache in `cache_directory`."""
    with spawn_worker() as call_worker:
        proxy = RuntimeProxy(call_worker, metrics)
        proxy.load_and_warm_up(TENONRT, cache_directory, path, thread_count, feed_sets)
        metrics.cold_load_seconds = metrics.load_seconds
        metrics.cold_peak_mib = proxy.call(Runtime.read_peak_mib)


def measure_time_and_memory(proxies, config):
    timing.time_interleaved(proxies, config)
    for proxy in proxies:
        proxy.metrics.peak_mib = proxy.call(Runtime.read_peak_mib)


def exit_on_failure(proxies):
    for proxy in proxies:
        if proxy.metrics.failure:
            raise SystemExit(proxy.metrics.failure)


def compute_oracle_outputs(path, feed_groups, thread_count):
    """Returns onnxruntime's outputs for each feed set of each of `feed_groups`."""
    with spawn_worker() as call_worker:
        call_worker(Runtime.import_runtime, ONNXRUNTIME, "")
        call_worker(Runtime.load_model, path, thread_count, EXACT_INT8)
        return [call_worker(Runtime.compute_outputs, feed_sets) for feed_sets in feed_groups]


def validate_accuracy(proxy, case, feed_groups, thread_count, onnxruntime_proxy=None):
    """Records the worst error in `proxy.metrics`. `feed_groups` has the timed feed sets, and then any padded ones.

    `onnxruntime_proxy` has loaded the case's model. It is the oracle unless the model needs `EXACT_INT8`.
    """
    actual = [proxy.call(Runtime.compute_outputs, feed_sets) for feed_sets in feed_groups]
    metrics = proxy.metrics
    if metrics.failure:
        return
    if onnxruntime_proxy and not onnxruntime_proxy.metrics.failure and not case.unquantized_model:
        oracle = [onnxruntime_proxy.call(Runtime.compute_outputs, feed_sets) for feed_sets in feed_groups]
        exit_on_failure([onnxruntime_proxy])
    else:
        oracle = compute_oracle_outputs(get_model_path(case.model), feed_groups, thread_count)
    if case.unquantized_model:
        unquantized = compute_oracle_outputs(get_model_path(case.unquantized_model), feed_groups, thread_count)
        accuracies = map(measure_quantized_accuracy, actual, oracle, unquantized)
    else:
        accuracies = map(measure_float_accuracy, actual, oracle)
    accuracy_by_group = dict(zip(("timed inputs", "padded batch"), accuracies))
    group_name = max(accuracy_by_group, key=lambda name: accuracy_by_group[name].error_ratio)
    worst = accuracy_by_group[group_name]
    metrics.error = worst.error
    metrics.error_limit = worst.limit
    if worst.error_ratio >= 1:
        metrics.failure = f"had incorrect outputs on the {group_name}: error {worst.error:.2e}, limit {worst.limit:.2e}"
