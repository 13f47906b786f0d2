"""The commands that read, run and rewrite a model: `inspect`, `run`, `optimize` and `compile`."""

from pathlib import Path
from typing import Annotated

import typer

from tenonrt_tools.cli.error_reporting import report_errors
from tenonrt_tools.cli.options import (
    DimsOption,
    JsonOption,
    LevelOption,
    LibrariesOption,
    ModelArgument,
    ProvidersOption,
    ShapesOption,
    SourcesOption,
    expand_option_groups,
    format_epilog,
)
from tenonrt_tools.config import InputConfig, SessionConfig
from tenonrt_tools.errors import ExitCode
from tenonrt_tools.terminal import print_json, print_line

app = typer.Typer()
_PASS_METAVAR = "NAME[=JSON]"


@app.command(
    epilog=format_epilog(
        "tenonrt inspect model.onnx",
        "tenonrt inspect model.onnx --json",
        check_failure="the model has an error",
    )
)
@report_errors()
def inspect(
    model: ModelArgument,
    as_json: JsonOption = False,
    providers: ProvidersOption = None,
    libraries: LibrariesOption = None,
) -> None:
    """Show a model's inputs, outputs, operators, parameters and problems."""
    from tenonrt_tools.commands.inspect import inspect_model, print_report

    report = inspect_model(model, SessionConfig(providers=providers, libraries=libraries))
    if as_json:
        print_json(report)
    else:
        print_report(report)
    if any(problem["severity"] == "error" for problem in report["problems"]):
        raise typer.Exit(ExitCode.CHECK_FAILED)


@app.command(
    epilog=format_epilog(
        "tenonrt run model.onnx --dim batch=4",
        "tenonrt run model.onnx -i inputs.npz -o outputs.npz",
        "tenonrt run model.onnx -i x=x.npy --json",
    )
)
@report_errors()
@expand_option_groups
def run(
    model: ModelArgument,
    *,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npz, .npy or .json file to write.")] = None,
    fetch: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Compute only this output or intermediate value.")
    ] = None,
    generate_missing: Annotated[
        bool, typer.Option("--make-rest", help="Generate the inputs that --input does not supply.")
    ] = False,
    as_json: JsonOption = False,
    input_config: InputConfig,
    session_config: SessionConfig,
) -> None:
    """Run a model once, on your inputs or on synthetic ones."""
    from tenonrt_tools.commands.run import format_json, print_outputs, save_outputs
    from tenonrt_tools.inputs import build_feeds
    from tenonrt_tools.output_paths import validate_output_path
    from tenonrt_tools.sessions import create_session, run_session

    validate_output_path(output, model, (".npz", ".npy", ".json"))
    feeds = build_feeds(model, input_config, allow_partial=generate_missing)
    outputs = run_session(create_session(model, session_config), fetch, feeds, input_config.seed)
    if output:
        save_outputs(outputs, output)
    if as_json:
        print(format_json(outputs))
    else:
        print_outputs(outputs)


@app.command(
    epilog=format_epilog(
        "tenonrt optimize model.onnx optimized.onnx",
        "tenonrt optimize model.onnx fixed.ort --dim batch=1 --disable ConvBNFusion",
        """tenonrt optimize model.onnx half.onnx --pass 'FloatConversion={"dtype": "float16"}'""",
    )
)
@report_errors()
def optimize(
    model: ModelArgument,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The .onnx or .ort file to write.")],
    last_passes: Annotated[
        list[str] | None, typer.Option("--pass", metavar=_PASS_METAVAR, help="A pass to run after those of the level.")
    ] = None,
    first_passes: Annotated[
        list[str] | None,
        typer.Option("--first", metavar=_PASS_METAVAR, help="A pass to run before all others, such as a repair."),
    ] = None,
    disabled_passes: Annotated[
        list[str] | None, typer.Option("--disable", metavar="NAME", help="A pass of the level to skip.")
    ] = None,
    external_data: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file in OUTPUT's directory for the large weights.")
    ] = None,
    as_json: JsonOption = False,
    dims: DimsOption = None,
    shapes: ShapesOption = None,
    level: LevelOption = "all",
    libraries: LibrariesOption = None,
) -> None:
    """Rewrite a model with the passes that a session runs, and with any others. --dim and --shape make dims static."""
    from tenonrt_tools.commands.optimize import Pipeline, optimize_file, print_report
    from tenonrt_tools.output_paths import validate_output_path

    validate_output_path(output, model)
    if external_data:
        validate_output_path(output.parent / external_data, model)
    pipeline = Pipeline(
        first_passes=first_passes or (),
        dims=dims or (),
        shapes=shapes or (),
        disabled_passes=disabled_passes or (),
        last_passes=last_passes or (),
    )
    report = optimize_file(model, output, pipeline, SessionConfig(level=level, libraries=libraries), external_data)
    if as_json:
        print_json(report)
    else:
        print_report(report)


@app.command(
    epilog=format_epilog(
        "tenonrt compile model.onnx -o model.tenon",
        "tenonrt compile model.onnx -o model.tenon -i inputs.npz",
    ),
)
@report_errors()
def compile(
    model: ModelArgument,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .tenon file to write.", show_default=False)],
    target: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="x86-64-v2, x86-64-v3 or x86-64-v4. By default, this processor.")
    ] = None,
    sources: SourcesOption = None,
    providers: ProvidersOption = None,
    level: LevelOption = "all",
) -> None:
    """Write a model with its machine code, to start without compiling. --input adds the plans that a run builds."""
    from tenonrt import compile_model
    from tenonrt_tools.inputs import build_feeds
    from tenonrt_tools.output_paths import validate_output_path
    from tenonrt_tools.sessions import build_session_options, parse_providers

    validate_output_path(output, model, (".tenon",))
    config = SessionConfig(providers=providers, level=level)
    example_feeds = [build_feeds(model, InputConfig(sources=sources))] if sources else []
    options = build_session_options(config)
    compile_model(model, output, options, parse_providers(config), target=target, example_feeds=example_feeds)
    print_line(f"Wrote {output}: {output.stat().st_size:,} bytes, with machine code for {target or 'this processor'}.")
