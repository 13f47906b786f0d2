"""Times one model on tenonrt and, if it is installed, on onnxruntime, and checks that their outputs agree."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tenonrt import load_model
from tenonrt_tools.commands.bench.loaders import has_onnxruntime, load_onnxruntime, load_tenonrt
from tenonrt_tools.commands.bench.timing import Metrics, RuntimeProxy, TimingConfig, time_interleaved
from tenonrt_tools.commands.bench.workers import Runtime, spawn_worker
from tenonrt_tools.config import SessionConfig
from tenonrt_tools.errors import CommandError, ExitCode
from tenonrt_tools.model_queries import is_quantized
from tenonrt_tools.sessions import OPTIMIZATION_LEVELS, create_session, parse_providers, run_session, to_short_name
from tenonrt_tools.terminal import format_duration, print_line, print_table, print_to_stderr
from tenonrt_tools.value_comparison import Comparison, compare_values
from tenonrt_tools.values import describe_types

type LoaderCall = tuple[Any, ...]
"""A function of the module `loaders`, followed by its arguments."""

_TESTED = "tenonrt"
_BASELINE = "onnxruntime"
_WARM_UP_RUN_COUNT = 3
_QUANTIZED_TOLERANCE = 5e-2
"""A last-bit difference can change a quantized activation by a whole step, and each later layer amplifies that."""


def benchmark_model(
    path: Path,
    feeds: dict[str, Any],
    session_config: SessionConfig,
    timing_config: TimingConfig,
    tolerance: float | None,
    skip_baseline: bool,
) -> dict[str, Any]:
    # A run in this process raises the same errors as the other commands, and populates the code cache.
    output_names = list(run_session(create_session(path, session_config), None, feeds, seed=0))
    loader_calls: dict[str, LoaderCall] = {_TESTED: (load_tenonrt, path, session_config)}
    if not skip_baseline and has_onnxruntime():
        loader_calls[_BASELINE] = _build_baseline_loader_call(path, session_config)
    runtimes, outputs = _measure_runtimes(loader_calls, feeds, timing_config)
    if runtimes[_TESTED]["failure"]:
        raise CommandError(f"tenonrt {runtimes[_TESTED]['failure']}", ExitCode.FAILED)
    report: dict[str, Any] = {"inputs": describe_types(feeds), "runtimes": runtimes, "speedup": None, "outputs": []}
    if _BASELINE in runtimes and not runtimes[_BASELINE]["failure"]:
        report["speedup"] = runtimes[_BASELINE]["run_seconds"] / runtimes[_TESTED]["run_seconds"]
        if tolerance is None and is_quantized(load_model(path)):
            tolerance = _QUANTIZED_TOLERANCE
            print_to_stderr(f"The model is quantized, so the tolerance is {tolerance:g}. Change that with --tolerance.")
        for name, actual, expected in zip(output_names, outputs[_TESTED][0], outputs[_BASELINE][0]):
            report["outputs"].append(compare_values(name, actual, expected, tolerance))
    return report


def _build_baseline_loader_call(path: Path, config: SessionConfig) -> LoaderCall:
    providers = [name for name, _ in parse_providers(config)]
    level = int(OPTIMIZATION_LEVELS[config.level])
    return load_onnxruntime, path, config.threads, level, providers, config.libraries or ()


def _measure_runtimes(
    loader_calls: dict[str, LoaderCall], feeds: dict[str, Any], config: TimingConfig
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Returns each runtime's measurements, and each runtime's result of `Runtime.compute_outputs([feeds])`."""
    with ExitStack() as workers:
        proxies = {name: RuntimeProxy(workers.enter_context(spawn_worker()), Metrics()) for name in loader_calls}
        providers = {name: _load_and_warm_up(proxy, loader_calls[name], feeds) for name, proxy in proxies.items()}
        durations = dict(zip(proxies, time_interleaved(proxies.values(), config)))
        outputs = {name: proxy.call(Runtime.compute_outputs, [feeds]) for name, proxy in proxies.items()}
    measurements = {
        name: asdict(proxy.metrics) | {"providers": providers[name], "rounds": list(filter(None, durations[name]))}
        for name, proxy in proxies.items()
    }
    return measurements, outputs


def _load_and_warm_up(proxy: RuntimeProxy, loader_call: LoaderCall, feeds: dict[str, Any]) -> list[str]:
    """Returns the session's providers, or an empty list if loading failed."""
    result = proxy.call(*loader_call)
    if result is None:
        return []
    proxy.metrics.load_seconds, providers = result
    proxy.call(Runtime.warm_up, [feeds] * _WARM_UP_RUN_COUNT)
    return providers


def print_report(report: dict[str, Any], skip_baseline: bool) -> None:
    rows = [_format_row(name, metrics) for name, metrics in report["runtimes"].items() if not metrics["failure"]]
    print_table(["runtime", "provider", ">load", ">run", ">best round", ">worst round"], rows)
    if report["speedup"] is not None:
        print_line(f"tenonrt runs at {report['speedup']:.2f} times the speed of onnxruntime.")
        _print_comparisons(report["outputs"])
    elif not skip_baseline:
        failure = report["runtimes"].get(_BASELINE, {}).get("failure", "is not installed")
        print_line(f"The outputs were not checked, because onnxruntime {failure}")


def _format_row(name: str, metrics: dict[str, Any]) -> tuple[str, ...]:
    durations = [metrics["load_seconds"], metrics["run_seconds"], min(metrics["rounds"]), max(metrics["rounds"])]
    return name, to_short_name(metrics["providers"][0]), *map(format_duration, durations)


def _print_comparisons(comparisons: list[Comparison]) -> None:
    mismatches = [comparison for comparison in comparisons if not comparison["agrees"]]
    for mismatch in mismatches:
        print_line(f"The outputs differ in {mismatch['name']!r}: {mismatch['detail']}.")
    if not mismatches:
        max_error = max(comparison["error"] or 0.0 for comparison in comparisons)
        print_line(f"The outputs agree, with a relative error of {max_error:.1e}.")
