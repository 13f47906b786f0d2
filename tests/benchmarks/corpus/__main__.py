import json
import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tenonrt_tools.commands.bench.timing import TimingConfig
from tests.benchmarks.corpus import report
from tests.benchmarks.corpus.catalog import GROUPS, select_models
from tests.benchmarks.corpus.measurement import RuntimeConfig, measure_model
from tests.benchmarks.corpus.supervision import Limits
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT

OTHER_TREE = "other"
ROUND_SECONDS = 0.1

app = typer.Typer(add_completion=False)


@app.command()
def bench(
    names: Annotated[list[str] | None, typer.Argument(help=f"Models, or groups: {', '.join(GROUPS)}.")] = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for each runtime.")] = TimingConfig.threads,
    rounds: Annotated[int, typer.Option(min=0, help="Timed rounds. 0 only loads, runs and compares.")] = 5,
    cache: Annotated[Path | None, typer.Option(help="tenonrt's code cache. By default it starts empty.")] = None,
    other_tree: Annotated[Path | None, typer.Option(help="Also measure the tenonrt of this source tree.")] = None,
    other_cache: Annotated[Path | None, typer.Option(help="Like --cache, for --other-tree.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for a load, a run or a round.")] = Limits.timeout_seconds,
    memory_limit: Annotated[int, typer.Option(help="Resident MiB for each process.")] = Limits.memory_mib,
    json_path: Annotated[Path | None, typer.Option("--json", help="Rewrite this file after each model.")] = None,
):
    """Time tenonrt against onnxruntime on the built models. A ratio above 1 is faster. Keep the machine idle."""
    try:
        models = select_models(names)
    except LookupError as error:
        raise typer.BadParameter(str(error)) from None
    if other_tree and not (other_tree / "core/tenonrt").is_dir():
        raise typer.BadParameter(f"{other_tree} has no core/tenonrt directory.", param_hint="--other-tree")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    config = TimingConfig(threads, rounds, ROUND_SECONDS)
    limits = Limits(timeout, memory_limit)
    with tempfile.TemporaryDirectory() as empty_directory:
        tested = {TENONRT: RuntimeConfig(TENONRT, cache or Path(empty_directory, TENONRT))}
        if other_tree:
            other_cache = other_cache or Path(empty_directory, OTHER_TREE)
            tested[OTHER_TREE] = RuntimeConfig(TENONRT, other_cache, other_tree.resolve())
        runtime_configs = {ONNXRUNTIME: RuntimeConfig(ONNXRUNTIME), **tested}
        report.print_header(tested)
        results = {}
        for model in models:
            results[model.name] = measure_model(model, runtime_configs, config, limits)
            report.print_row(model.name, results[model.name], tested)
            summary = report.build_summary(results, tested, config)
            if json_path:
                json_path.write_text(json.dumps(summary, indent=2))
    report.print_summary(summary)


if __name__ == "__main__":
    app()
