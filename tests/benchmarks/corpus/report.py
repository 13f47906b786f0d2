"""Formats the corpus's results as Markdown rows and as JSON data."""

import math
from dataclasses import asdict
from importlib.metadata import version

from tests.benchmarks import markdown
from tests.benchmarks.report import compute_geometric_mean, describe_processor, format_cell
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT

MAX_FAILURE_LENGTH = 300


def print_header(tested_names):
    headings = [f"{name} {heading}" for name in tested_names for heading in ("ratio", "ms", "outputs", "load, first s")]
    markdown.print_header("model", f"{ONNXRUNTIME} ms", f"{ONNXRUNTIME} load, first s", *headings)


def describe_outputs(metrics):
    if metrics.failure:
        return "NOT LOADED" if metrics.load_seconds is None else "FAILED"
    if metrics.error is None:
        return "no oracle"
    return f"{'agree' if metrics.agrees else 'DISAGREE'} {metrics.error:.0e}"


def format_run_time(metrics):
    return format_cell(metrics.run_seconds, ".4g", 1e3)


def format_startup_times(metrics):
    return f"{format_cell(metrics.load_seconds, '.2f')}, {format_cell(metrics.first_run_seconds, '.2f')}"


def print_row(model_name, results, tested_names):
    cells = [format_run_time(results[ONNXRUNTIME]), format_startup_times(results[ONNXRUNTIME])]
    for name in tested_names:
        metrics = results[name]
        ratio = format_cell(metrics.ratio, ".3g")
        cells += [ratio, format_run_time(metrics), describe_outputs(metrics), format_startup_times(metrics)]
    markdown.print_row(model_name, *cells)


def compute_totals(metrics_by_model):
    """The ratios are those of the models that were timed."""
    ratios = {name: metrics.ratio for name, metrics in metrics_by_model.items() if metrics.ratio}
    return {
        "model_count": len(metrics_by_model),
        "loaded_count": sum(metrics.load_seconds is not None for metrics in metrics_by_model.values()),
        "agreeing_count": sum(metrics.agrees and not metrics.failure for metrics in metrics_by_model.values()),
        "timed_count": len(ratios),
        "mean_ratio": compute_geometric_mean(ratios.values()) if ratios else None,
        "slower_models": {name: ratios[name] for name in sorted(ratios, key=ratios.get) if ratios[name] < 1},
    }


def convert_metrics(metrics):
    """JSON has no infinity, so an infinite error becomes null."""
    return asdict(metrics) | ({"error": None} if metrics.error == math.inf else {})


def build_summary(results_by_model, tested_names, config):
    totals = {}
    for name in tested_names:
        totals[name] = compute_totals({model: results[name] for model, results in results_by_model.items()})
    models = {}
    for model, results in results_by_model.items():
        models[model] = {name: convert_metrics(metrics) for name, metrics in results.items()}
    return {
        "processor": describe_processor(),
        "versions": {name: version(name) for name in (TENONRT, ONNXRUNTIME)},
        "method": asdict(config),
        "models": models,
        "totals": totals,
    }


def print_summary(summary):
    print(f"\n{summary['processor']}; {summary['method']['threads']} threads")
    for name, totals in summary["totals"].items():
        counts = f"{totals['loaded_count']} load and {totals['agreeing_count']} agree"
        print(f"{name}: of {totals['model_count']} models, {counts}")
        if totals["timed_count"]:
            slower = ", ".join(f"{model} {ratio:.3g}" for model, ratio in totals["slower_models"].items())
            print(f"  geometric mean of {totals['timed_count']} ratios: {totals['mean_ratio']:.2f}")
            print(f"  below 1: {slower or 'none'}")
    for model, results in summary["models"].items():
        for name, metrics in results.items():
            if metrics["failure"]:
                print(f"{model}: {name} {' '.join(metrics['failure'].split())[:MAX_FAILURE_LENGTH]}")
