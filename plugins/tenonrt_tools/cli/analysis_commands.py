"""The commands that analyze how a model runs: `bench`, `explain` and `compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tenonrt_tools.cli.error_reporting import report_errors
from tenonrt_tools.cli.options import JsonOption, ModelArgument, ToleranceOption, expand_option_groups, format_epilog
from tenonrt_tools.config import InputConfig, LevelName, SessionConfig
from tenonrt_tools.errors import ExitCode
from tenonrt_tools.terminal import print_json, print_to_stderr

app = typer.Typer()


@app.command(
    epilog=format_epilog(
        "tenonrt bench model.onnx --dim batch=8 --threads 2",
        "tenonrt bench model.onnx -i inputs.npz --alone --json",
        check_failure="the outputs differ",
    )
)
@report_errors()
@expand_option_groups
def bench(
    model: ModelArgument,
    *,
    rounds: Annotated[int, typer.Option(min=1, help="The number of timed rounds. The runtimes alternate.")] = 9,
    seconds: Annotated[float, typer.Option(min=0, help="The duration of a round. It has at least three runs.")] = 0.3,
    skip_baseline: Annotated[bool, typer.Option("--alone", help="Do not time onnxruntime.")] = False,
    tolerance: ToleranceOption = None,
    as_json: JsonOption = False,
    input_config: InputConfig,
    session_config: SessionConfig,
) -> None:
    """Time a model against onnxruntime, if that is installed, and check that the outputs agree."""
    from tenonrt_tools.commands.bench.comparison import benchmark_model, print_report
    from tenonrt_tools.commands.bench.timing import TimingConfig
    from tenonrt_tools.inputs import build_feeds

    feeds = build_feeds(model, input_config)
    timing_config = TimingConfig(threads=session_config.threads, rounds=rounds, round_seconds=seconds)
    report = benchmark_model(model, feeds, session_config, timing_config, tolerance, skip_baseline)
    if as_json:
        print_json(report)
    else:
        print_report(report, skip_baseline)
    if not all(output["agrees"] for output in report["outputs"]):
        raise typer.Exit(ExitCode.CHECK_FAILED)


@app.command(
    epilog=format_epilog(
        "tenonrt explain model.onnx --dim batch=8",
        "tenonrt explain model.onnx --html report.html",
        "tenonrt explain model.onnx --dump-ir stages",
        "tenonrt explain model.onnx --provider reference --nodes",
    )
)
@report_errors()
@expand_option_groups
def explain(
    model: ModelArgument,
    *,
    html: Annotated[Path | None, typer.Option(help="Also write an HTML report with the graph and a timeline.")] = None,
    dump_ir: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Write each compiler stage there, down to assembly.")
    ] = None,
    list_nodes: Annotated[bool, typer.Option("--nodes", help="List every node.")] = False,
    top: Annotated[int, typer.Option(min=0, help="The number of slowest kernels to list.")] = 10,
    runs: Annotated[int, typer.Option(min=1, help="The number of runs to profile. The fastest is shown.")] = 10,
    as_json: JsonOption = False,
    input_config: InputConfig,
    session_config: SessionConfig,
) -> None:
    """Show each node's provider and why others do not support it, what was removed or fused, and kernel times."""
    from tenonrt_tools.commands.explain import explain_with_input_config
    from tenonrt_tools.commands.explain.html_report import write_html_report
    from tenonrt_tools.commands.explain.ir_dump import report_ir_dump
    from tenonrt_tools.commands.explain.text_report import print_report
    from tenonrt_tools.output_paths import validate_output_path

    validate_output_path(html, model, (".html",))
    with report_ir_dump(dump_ir):
        report = explain_with_input_config(model, input_config, session_config, runs, dump_ir)
    if as_json:
        print_json(report.to_json())
    else:
        print_report(report, top, list_nodes)
    if html:
        write_html_report(report, html)
        print_to_stderr(f"Wrote {html}.")


@app.command(
    epilog=format_epilog(
        "tenonrt compare model.onnx -i inputs.npz",
        "tenonrt compare model.onnx --against cpu --against-level basic",
        "tenonrt compare model.onnx --provider cpu,product_precision=bfloat16 --tolerance 0.05",
        check_failure="the sessions disagree",
    )
)
@report_errors()
@expand_option_groups
def compare(
    model: ModelArgument,
    *,
    against: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[,KEY=VALUE]", help="The baseline's provider.", show_default="reference"),
    ] = None,
    against_level: Annotated[LevelName, typer.Option(help="The baseline's optimization level.")] = "none",
    every_value: Annotated[
        bool, typer.Option("--every-value", help="Compare intermediate values even if the outputs agree.")
    ] = False,
    tolerance: ToleranceOption = None,
    as_json: JsonOption = False,
    input_config: InputConfig,
    session_config: SessionConfig,
) -> None:
    """Find the first node at which two providers, or two optimization levels, disagree."""
    from tenonrt_tools.commands.compare import TestCase, compare_sessions, print_report
    from tenonrt_tools.inputs import build_feeds

    case = TestCase(model, build_feeds(model, input_config), input_config.seed, tolerance)
    baseline_config = replace(session_config, providers=against or ["reference"], level=against_level)
    report = compare_sessions(case, session_config, baseline_config, every_value)
    if as_json:
        print_json(report)
    else:
        print_report(report)
    if not report["agree"]:
        raise typer.Exit(ExitCode.CHECK_FAILED)
