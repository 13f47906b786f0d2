"""The command-line interface. Each command imports its implementation when it is called, so `--help` starts fast."""

import typer

from tenonrt_tools.cli import analysis_commands, batch_command, model_commands, package_commands

app = typer.Typer(
    help="An ONNX inference runtime that compiles models for the host machine.",
    no_args_is_help=True,
    add_completion=False,
)
app.add_typer(package_commands.app)
app.add_typer(model_commands.app)
app.add_typer(analysis_commands.app)
app.add_typer(batch_command.app)


@app.callback()
def _prepare_command(context: typer.Context) -> None:
    from tenonrt.plugin import defer_sympy_import

    context.with_resource(defer_sympy_import())
