"""The commands that take no model: `demo`, `plugins`, `cache` and `new`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from tenonrt_tools.terminal import print_json

app = typer.Typer()


@app.command()
def demo(count: Annotated[int, typer.Option(min=1, max=100, help="The number of digits to classify.")] = 8) -> None:
    """Classify handwritten digits with a small model that ships in the package."""
    from tenonrt_tools.commands.demo import classify_digits

    classify_digits(count)


@app.command()
def plugins(as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every name.")] = False) -> None:
    """List the installed plugins, their distributions, and why any failed to load or is unavailable."""
    from tenonrt_tools.commands.plugins import describe_plugins, print_report

    report = describe_plugins()
    if as_json:
        print_json(report)
    else:
        print_report(report)


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every entry first.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the size and the location of the caches of machine code and of plans, which hold weights."""
    from tenonrt.errors import InvalidArgument
    from tenonrt_tools.commands.cache import clear_caches, describe_caches, print_report

    try:
        if clear:
            clear_caches()
        report = describe_caches()
    except (OSError, InvalidArgument) as error:
        raise typer.BadParameter(f"The cache cannot be accessed: {error}") from None
    if as_json:
        print_json(report)
    else:
        print_report(report)


@app.command()
def new(
    plugin_type: Annotated[
        Literal["provider", "operators", "pass"], typer.Argument(metavar="KIND", help="The type of plugin.")
    ],
    name: Annotated[str, typer.Argument(help="The name of the distribution and its directory, such as acme-npu.")],
    parent_directory: Annotated[Path, typer.Option("--in", help="The parent directory.")] = Path(),
) -> None:
    """Create a plugin package that installs and passes its own tests."""
    from tenonrt_tools.commands.new import create_package

    try:
        directory = create_package(plugin_type, name, parent_directory)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="NAME") from None
    except OSError as error:
        raise typer.BadParameter(f"{error.filename} cannot be created: {error.strerror}.") from None
    next_steps = [f"cd {shlex.quote(str(directory))}", 'pip install --editable ".[test]"', "pytest"]
    print(f"Wrote {directory}. Next:\n")
    for step in next_steps:
        print(f"  {step}")
