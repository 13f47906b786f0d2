import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from tests.benchmarks.generation.cases import CASES
from tests.benchmarks.generation.measurement import GenerationConfig, measure_case
from tests.benchmarks.generation.report import print_case
from tests.benchmarks.runtimes import TENONRT

app = typer.Typer(add_completion=False)


@app.command()
def bench(
    cases: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(CASES)}. The default is all.")] = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for each runtime.")] = GenerationConfig.threads,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds for each mode.")] = GenerationConfig.rounds,
    prompt_length: Annotated[int, typer.Option(min=2, help="Tokens in the prompt.")] = GenerationConfig.prompt_length,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps in a round.")] = GenerationConfig.step_count,
    json_path: Annotated[Path | None, typer.Option("--json", help="Also write every metric to this file.")] = None,
):
    """Time prefill and decode against onnxruntime. Missing models are built first. Keep the machine idle."""
    case_names = cases or list(CASES)
    unknown_names = [name for name in case_names if name not in CASES]
    if unknown_names:
        raise typer.BadParameter(f"There is no case {', '.join(unknown_names)}. The cases are {', '.join(CASES)}.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    config = GenerationConfig(threads, rounds, prompt_length, steps)
    results = {}
    for name in case_names:
        typer.echo(f"Measuring {name}", err=True)
        results[name] = measure_case(CASES[name], config)
        print_case(name, results[name], Console(width=140, highlight=False))
    if json_path:
        summary = {"config": asdict(config), "cases": {name: asdict(result) for name, result in results.items()}}
        json_path.write_text(json.dumps(summary, indent=2))
    if any(metrics[TENONRT].failure for result in results.values() for metrics in result.modes.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    app()
