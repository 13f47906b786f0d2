"""The `batch` command, which is a front end for `tenonrt_tools.batch.score`."""

import json
import signal
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tenonrt_tools.cli.error_reporting import report_errors
from tenonrt_tools.cli.options import JsonOption, ModelArgument, expand_option_groups, format_epilog
from tenonrt_tools.config import SessionConfig
from tenonrt_tools.errors import CommandError, ExitCode
from tenonrt_tools.terminal import format_names, print_json, print_line, print_to_stderr

if TYPE_CHECKING:
    from tenonrt_tools.batch import Summary  # At run time this would import pyarrow, which is optional.

app = typer.Typer()


def _make_column_option(help_text: str, *flags: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, help=help_text, metavar=metavar, rich_help_panel="Columns")


def _make_csv_option(help_text: str, **settings: Any) -> Any:
    return typer.Option(help=help_text, rich_help_panel="CSV", **settings)


@app.command(
    epilog=format_epilog(
        "tenonrt batch model.onnx rows.csv scores.csv --keep id",
        "tenonrt batch model.onnx rows.csv scores.parquet --input X=a,b,c --fill 0",
        "tenonrt batch model.onnx rows/ scores.parquet --cluster tcp://127.0.0.1:8786",
    )
)
@report_errors()
@expand_option_groups
def batch(
    model: ModelArgument,
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="A .parquet, .csv, .tsv or .npy file, or a directory of Parquet files."),
    ],
    destination: Annotated[
        Path, typer.Argument(metavar="RESULT", help="A file in one of those formats. It is written only on success.")
    ],
    *,
    inputs: Annotated[
        list[str] | None,
        _make_column_option("An input's columns, such as X=a,b or 'X=pixel*'.", "--input", metavar="NAME=COLUMNS"),
    ] = None,
    constants: Annotated[
        list[str] | None,
        _make_column_option("An input that is constant for all rows, in JSON.", "--set", metavar="NAME=VALUE"),
    ] = None,
    outputs: Annotated[
        list[str] | None, _make_column_option("An output to write. By default, all.", "--output", metavar="NAME")
    ] = None,
    keep: Annotated[
        list[str] | None,
        _make_column_option("Columns to copy to the result. By default, those not read.", metavar="COLUMNS"),
    ] = None,
    drop: Annotated[list[str] | None, _make_column_option("Columns to omit.", metavar="COLUMNS")] = None,
    fill: Annotated[float | None, _make_column_option("The replacement for a missing number. By default, NaN.")] = None,
    delimiter: Annotated[
        str | None, _make_csv_option("A character, or tab. By default a comma, and a tab in .tsv.")
    ] = None,
    decimal: Annotated[str, _make_csv_option("The decimal separator.")] = ".",
    encoding: Annotated[str, _make_csv_option("The source's encoding, such as cp1252 or utf-16.")] = "utf-8",
    skip_lines: Annotated[int, _make_csv_option("The number of lines before the header.", min=0)] = 0,
    header: Annotated[bool | None, _make_csv_option("Whether the first line names the columns.")] = None,
    empty_rows: Annotated[
        Literal["refuse", "skip", "score"], _make_csv_option("How to handle rows in which every cell is empty.")
    ] = "refuse",
    quotes: Annotated[
        bool | None,
        _make_csv_option("Whether quotes enclose cells. By default they do in CSV, and are literal in TSV."),
    ] = None,
    trim: Annotated[
        bool | None,
        _make_csv_option("Strip whitespace for string inputs. By default yes, unless a category has some."),
    ] = None,
    escape_formulas: Annotated[
        bool, _make_csv_option("Write an apostrophe before text that a spreadsheet would evaluate, such as =1+1.")
    ] = True,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The maximum row count of one run.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The address of a Dask scheduler.")] = None,
    progress: Annotated[bool, typer.Option(help="Show a progress bar on a terminal.")] = True,
    as_json: JsonOption = False,
    session_config: SessionConfig,
) -> None:
    """Score every row of a data set, in order and in bounded memory, locally or on a Dask cluster."""
    from tenonrt_tools.output_paths import validate_output_path
    from tenonrt_tools.sessions import create_session

    # SIGTERM raises KeyboardInterrupt, so that the temporary output file is removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from tenonrt_tools.batch import CsvFormat, score

        validate_output_path(destination, model)
        summary = score(
            create_session(model, session_config),
            source,
            destination,
            inputs=_parse_assignments(inputs, "--input NAME=COLUMNS"),
            constants=_parse_constants(constants),
            outputs=outputs,
            keep=keep or None,
            drop=drop or (),
            fill=fill,
            batch_size=batch_size,
            csv=CsvFormat(
                delimiter="\t" if delimiter in ("tab", r"\t") else delimiter,
                decimal=decimal,
                encoding=encoding,
                skip_lines=skip_lines,
                header=header,
                empty_rows=empty_rows,
                quotes=quotes,
                trim=trim,
                escape_formulas=escape_formulas,
            ),
            cluster=cluster,
            progress=progress,
        )
    except ModuleNotFoundError as error:
        raise CommandError(str(error), ExitCode.FAILED) from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if as_json:
        print_json(asdict(summary))
    else:
        _print_summary(summary, destination)


def _parse_assignments(texts: list[str] | None, syntax: str) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for text in texts or ():
        name, separator, value = text.partition("=")
        if not separator or name in assignments:
            raise CommandError(f"{text!r} is invalid. Write {syntax}, once for each input.")
        assignments[name] = value
    return assignments


def _parse_constants(texts: list[str] | None) -> dict[str, Any]:
    """A value that is not valid JSON is a string."""
    constants = {}
    for name, text in _parse_assignments(texts, "--set NAME=VALUE").items():
        try:
            constants[name] = json.loads(text)
        except ValueError:
            constants[name] = text
    return constants


def _print_summary(summary: "Summary", destination: Path) -> None:
    for name, columns in summary.inputs.items():
        print_line(f"The input {name!r} read {format_names(columns)}.")
    print_line(f"Wrote {summary.rows:,} rows to {destination}, with {format_names(summary.columns)}.")
    if summary.missing:
        missing_count = sum(summary.missing.values())
        column_names = format_names(list(summary.missing))
        print_to_stderr(f"Warning: values were missing, {missing_count:,} in total, in {column_names}.")
