import json
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tenonrt_tools.commands.bench.timing import TimingConfig
from tests.benchmarks import other_models  # noqa: F401 (it registers its builders)
from tests.benchmarks.cases import CASES, SUITES, expand_suites
from tests.benchmarks.measurement import check_case, measure_case
from tests.benchmarks.report import build_summary, print_case, print_summary
from tests.benchmarks.runtimes import TENONRT

app = typer.Typer(add_completion=False)


@app.command()
def bench(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Cases, or suites: {', '.join(SUITES)}.")] = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for each runtime.")] = TimingConfig.threads,
    rounds: Annotated[int, typer.Option(min=0, help="Timed rounds. 0 only checks accuracy.")] = TimingConfig.rounds,
    json_path: Annotated[Path | None, typer.Option("--json", help="Rewrite this file after each case.")] = None,
):
    """Time tenonrt against onnxruntime and OpenVINO. Missing models are built first. Keep the machine idle."""
    case_names = expand_suites(cases or ["main"])
    unknown_names = [name for name in case_names if name not in CASES]
    if unknown_names:
        raise typer.BadParameter(f"There is no case {', '.join(unknown_names)}. The cases are {', '.join(CASES)}.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    config = TimingConfig(threads, rounds)
    console = Console(width=120, highlight=False)
    evaluate_case = measure_case if rounds else check_case
    results = {}
    for name in case_names:
        results[name] = evaluate_case(CASES[name], config)
        summary = build_summary(results, config)
        print_case(name, summary["cases"][name], console)
        if json_path:
            json_path.write_text(json.dumps(summary, indent=2))
    if rounds:
        print_summary(summary, console)
    elif any(result.runtimes[TENONRT].failure for result in results.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    app()
