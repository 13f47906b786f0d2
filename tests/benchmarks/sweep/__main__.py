"""The sweep's command line: `python -m tests.benchmarks.sweep [OPERATOR...]`."""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tests.benchmarks.sweep.case import SIZES
from tests.benchmarks.sweep.cases import get_cases
from tests.benchmarks.sweep.measurement import SweepConfig
from tests.benchmarks.sweep.runner import run_cases

MIN_SPEEDUP = 0.7
_DEFAULTS = SweepConfig()


def select_case_names(patterns):
    """A pattern is an operator type, which selects its cases in every domain, or the full name of a case."""
    cases = get_cases("small")
    unknown = set(patterns) - cases.keys() - {case.op_type for case in cases.values()}
    if unknown:
        raise typer.BadParameter(f"no case matches {', '.join(sorted(unknown))}")
    return [name for name, case in cases.items() if not patterns or name in patterns or case.op_type in patterns]


def format_result(result):
    fields = [f"{result.name:48} {result.size:5}"]
    if result.speedup is not None:
        fields.append(f"{result.tenonrt_seconds * 1e6:10.1f} us {result.onnxruntime_seconds * 1e6:10.1f} us")
        fields.append(f"{result.speedup:6.2f}x")
    if result.fallbacks:
        fields.append(f"{result.python_call_count} Python calls; {'; '.join(result.fallbacks)}")
    if result.failure:
        fields.append(f"FAILED: {result.failure}")
    return "  ".join(fields)


def print_summary(results):
    slow_results = [result for result in results if result.speedup and result.speedup < MIN_SPEEDUP]
    if slow_results:
        typer.echo(f"\nBelow {MIN_SPEEDUP}x:")
    for result in sorted(slow_results, key=lambda result: result.speedup):
        typer.echo(format_result(result))
    failure_count = sum(1 for result in results if result.failure)
    fallback_count = sum(1 for result in results if result.fallbacks)
    typer.echo(f"\n{len(results)} cases: {failure_count} failed, {fallback_count} have a fallback.")


def main(
    operators: Annotated[list[str] | None, typer.Argument(help="Operator types or case names.")] = None,
    size: Annotated[list[str] | None, typer.Option(help="small or large. The default is both.")] = None,
    fallbacks: Annotated[bool, typer.Option(help="Time nothing. List the cases that fail or run Python.")] = False,
    json_path: Annotated[Path | None, typer.Option("--json", help="Rewritten after each case.")] = None,
    threads: int = _DEFAULTS.thread_count,
    rounds: int = _DEFAULTS.round_count,
    round_seconds: float = _DEFAULTS.round_seconds,
    timeout_seconds: float = 20,
):
    """Print each case's time in tenonrt and in onnxruntime, and the speedup. The exit status is 1 if a case fails."""
    size_names = size or list(SIZES)
    if not SIZES.keys() >= set(size_names):
        raise typer.BadParameter(f"--size must be one of {', '.join(SIZES)}")
    keys = [(name, size_name) for name in select_case_names(operators or []) for size_name in size_names]
    config = SweepConfig(threads, 0 if fallbacks else rounds, round_seconds)
    results = []
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ.setdefault("TENONRT_CACHE_DIR", cache_directory)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        for result in run_cases(keys, config, timeout_seconds):
            results.append(result)
            if not fallbacks or result.fallbacks or result.failure:
                typer.echo(format_result(result))
            if json_path:
                json_path.write_text(json.dumps([vars(result) for result in results]))
    print_summary(results)
    raise typer.Exit(1 if any(result.failure for result in results) else 0)


if __name__ == "__main__":
    typer.run(main)
