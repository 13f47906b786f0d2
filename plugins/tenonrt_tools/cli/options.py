"""The arguments, options and option groups that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tenonrt_tools.config import InputConfig, LevelName, SessionConfig

_SESSION_PANEL = "Session"
_INPUT_PANEL = "Inputs"

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx or .ort file.", show_default=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ToleranceOption = Annotated[
    float | None,
    typer.Option(min=0, help="The maximum relative error. By default 1e-4, and higher for 16-bit floats."),
]

ProvidersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        "-p",
        metavar="NAME[,KEY=VALUE]",
        help="A provider, such as cpu, cuda or reference, and its options. Repeat it in order of priority.",
        rich_help_panel=_SESSION_PANEL,
    ),
]
ThreadsOption = Annotated[
    int,
    typer.Option(min=0, help="The maximum thread count of a run. 0 uses every core.", rich_help_panel=_SESSION_PANEL),
]
LevelOption = Annotated[LevelName, typer.Option(help="The graph optimization level.", rich_help_panel=_SESSION_PANEL)]
LibrariesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--custom-ops",
        metavar="LIBRARY",
        help="A Python file, module or shared library of operators. Its code is executed.",
        rich_help_panel=_SESSION_PANEL,
    ),
]

SourcesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]SOURCE",
        help="A .npz, .npy or .json file, '-' for JSON on stdin, or after NAME= a JSON value. It may be repeated.",
        rich_help_panel=_INPUT_PANEL,
    ),
]
DimsOption = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="The size of a dynamic dimension.", rich_help_panel=_INPUT_PANEL),
]
ShapesOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=1,3,8,8", help="The shape of an input.", rich_help_panel=_INPUT_PANEL),
]
SeedOption = Annotated[
    int,
    typer.Option(min=0, help="The seed for synthetic inputs and random operators.", rich_help_panel=_INPUT_PANEL),
]

_OPTION_GROUPS: dict[type, dict[str, Any]] = {
    InputConfig: {"sources": SourcesOption, "dims": DimsOption, "shapes": ShapesOption, "seed": SeedOption},
    SessionConfig: {
        "providers": ProvidersOption,
        "threads": ThreadsOption,
        "level": LevelOption,
        "libraries": LibrariesOption,
    },
}
"""Maps each config class to the option that sets each of its fields."""


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorates a command that has keyword-only parameters of type `InputConfig` or `SessionConfig`.

    Typer sees one option for each field of the config class, and `command` receives the constructed config.
    """
    parameters = []
    config_classes = {}
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and parameter.annotation in _OPTION_GROUPS:
            config_classes[parameter.name] = parameter.annotation
            parameters += _build_group_parameters(parameter.annotation)
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call_command(**arguments: Any) -> None:
        for name, config_class in config_classes.items():
            fields = {field: arguments.pop(field) for field in _OPTION_GROUPS[config_class]}
            arguments[name] = config_class(**fields)
        command(**arguments)

    vars(call_command)["__signature__"] = inspect.Signature(parameters)
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command


def _build_group_parameters(config_class: type) -> list[inspect.Parameter]:
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(config_class, name), annotation=option)
        for name, option in _OPTION_GROUPS[config_class].items()
    ]


def format_epilog(*examples: str, check_failure: str = "") -> str:
    """Returns the end of a command's help. `check_failure` is the condition under which it exits with code 1."""
    exit_codes = ["0 success", "2 bad option or input", "3 bad model", "4 failed"]
    if check_failure:
        exit_codes.insert(1, f"1 {check_failure}")
    # Typer joins lines unless a blank line separates them.
    return "\n\n".join(["Examples:", *examples, f"Exit codes: {', '.join(exit_codes)}."])
