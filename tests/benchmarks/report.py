"""Formats the benchmark's results as JSON data and as tables."""

import math
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding
from rich import box
from rich.table import Column, Table

from tests.benchmarks.measurement import BASELINES, RUNTIMES
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT

_SPEEDUP_KEYS = ("ratio", "ratio_to_onnxruntime")
_SIMD_FEATURES = ("avx2", "avx512f", "avx512vnni", "avxvnni", "neon", "dotprod")
_COST_COLUMNS = {
    "import s": (["import_seconds"], ".2f"),
    "load s\nempty, warm cache": (["cold_load_seconds", "load_seconds"], ".2f"),
    "peak MiB\nempty, warm cache": (["cold_peak_mib", "peak_mib"], ".0f"),
    "first run at\na new length": (["first_run_cost"], ".2f"),
}
"""Maps each heading to its metric keys and format. The baselines show only the last key."""


def describe_processor():
    model_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    host_features = binding.get_host_cpu_features()
    simd_features = [name for name in _SIMD_FEATURES if host_features.get(name)]
    return ", ".join([*model_names, binding.get_host_cpu_name(), *simd_features])


def compute_geometric_mean(ratios):
    """Unlike `statistics.geometric_mean` in Python 3.12, it accepts the 0 of a failed case."""
    return math.prod(ratios) ** (1 / len(ratios))


def compute_mean_speedups(cases):
    return {key: compute_geometric_mean([case[key] for case in cases]) for key in _SPEEDUP_KEYS}


def build_summary(results, config):
    cases = {}
    for name, result in results.items():
        speedups = {"ratio": result.compute_speedup(), "ratio_to_onnxruntime": result.compute_speedup([ONNXRUNTIME])}
        cases[name] = speedups | asdict(result)
    groups = {"all": list(cases.values()), "neural": [case for case in cases.values() if case["neural"]]}
    return {
        "processor": describe_processor(),
        "versions": {name: version(name) for name in RUNTIMES},
        "method": asdict(config),
        "cases": cases,
        "means": {name: compute_mean_speedups(group) for name, group in groups.items() if group and config.rounds},
    }


def format_cell(value, format_spec, scale=1):
    return "-" if value is None else format(value * scale, format_spec)


def format_speedups(row):
    return [f"{row[key]:.2f}" for key in _SPEEDUP_KEYS]


def create_table(title, *headings):
    columns = [Column(heading, justify="right") for heading in headings]
    return Table("case", *columns, title=title, title_justify="left", box=box.SIMPLE_HEAD)


def build_speed_table(summary):
    headings = ["ratio to\nbest baseline", f"ratio to\n{ONNXRUNTIME}", *(f"{name}\nms" for name in RUNTIMES)]
    table = create_table("Speed (a ratio above 1 is faster) and relative error", *headings, "error", "limit")
    for name, case in summary["cases"].items():
        times = [format_cell(metrics["run_seconds"], ".4g", 1e3) for metrics in case["runtimes"].values()]
        errors = [format_cell(case["runtimes"][TENONRT][key], ".1e") for key in ("error", "error_limit")]
        table.add_row(name, *format_speedups(case), *times, *errors)
    table.add_section()
    for name, means in summary["means"].items():
        table.add_row(f"geometric mean, {name}", *format_speedups(means))
    return table


def format_cost_cell(runtimes, keys, format_spec):
    tested_costs = ", ".join(format_cell(runtimes[TENONRT][key], format_spec) for key in keys)
    baseline_costs = ", ".join(format_cell(runtimes[name][keys[-1]], format_spec) for name in BASELINES)
    return f"{tested_costs} ({baseline_costs})"


def build_cost_table(summary):
    table = create_table(f"Costs of {TENONRT}, and of ({', '.join(BASELINES)})", *_COST_COLUMNS)
    for name, case in summary["cases"].items():
        cells = [format_cost_cell(case["runtimes"], keys, format_spec) for keys, format_spec in _COST_COLUMNS.values()]
        table.add_row(name, *cells)
    return table


def print_case(name, case, console):
    """Prints one line for a finished case, and one for each runtime that failed."""
    tested = case["runtimes"][TENONRT]
    cells = [f"error {format_cell(tested['error'], '.1e')}", f"limit {format_cell(tested['error_limit'], '.1e')}"]
    if tested["run_seconds"]:
        times = "/".join(format_cell(metrics["run_seconds"], ".4g", 1e3) for metrics in case["runtimes"].values())
        cells += [f"ratio {case['ratio']:.2f}", f"{times} ms"]
    console.print(f"{name:<24}{'  '.join(cells)}", markup=False)
    print_failures(name, case, console)


def print_failures(name, case, console):
    for runtime_name, metrics in case["runtimes"].items():
        if metrics["failure"]:
            consequence = "scores zero" if runtime_name == TENONRT else "lacks a baseline"
            failure = " ".join(metrics["failure"].split())[:400]
            console.print(f"{name} {consequence}: {runtime_name} {failure}", markup=False)


def print_summary(summary, console):
    versions = ", ".join(f"{name} {number}" for name, number in summary["versions"].items())
    console.print(f"\n{summary['processor']}; {summary['method']['threads']} threads; {versions}\n")
    console.print(build_speed_table(summary), build_cost_table(summary))
    for name, case in summary["cases"].items():
        print_failures(name, case, console)
