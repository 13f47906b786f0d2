"""Generates docs/namespace.md from the signatures and docstrings of `Namespace`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import groupby
from typing import Any

from tenonrt.plugin import FLOAT_FUNCTIONS, Namespace

_FLOAT_FUNCTION_DESCRIPTION = "Elementwise, on floats."
_TEMPLATE = """\
# Namespace

`python -m tenonrt_testing namespace > docs/namespace.md` generates this page.

{overview}

| `xp.` | semantics |
| --- | --- |
{rows}
`FLOAT_FUNCTIONS` are {float_functions}.
"""


def generate_namespace_page() -> str:
    """Lists the members in the order of their definitions. Neighbours with the same docstring share a row."""
    members = [member for name, member in vars(Namespace).items() if not name.startswith("_")]
    members = [member for member in members if inspect.isfunction(member) or isinstance(member, property)]
    rows = [
        f"| {', '.join(map(_format_signature, group))} | {description} |\n"
        for description, group in groupby(members, _get_description)
    ]
    float_functions = ", ".join(f"`{name}`" for name in sorted(FLOAT_FUNCTIONS))
    return _TEMPLATE.format(overview=inspect.getdoc(Namespace), rows="".join(rows), float_functions=float_functions)


def _get_description(member: Callable[..., Any] | property) -> str:
    if member.__doc__:
        return " ".join(member.__doc__.split())
    if getattr(member, "__name__", None) in FLOAT_FUNCTIONS:
        return _FLOAT_FUNCTION_DESCRIPTION
    raise ValueError(f"{member} needs a docstring, from which its row of the page is generated.")


def _format_signature(member: Callable[..., Any] | property) -> str:
    """Formats a member without `self` and without annotations."""
    if isinstance(member, property):
        assert member.fget is not None
        return f"`{member.fget.__name__}`"
    parameters = list(inspect.signature(member).parameters.values())[1:]
    formatted = [str(parameter.replace(annotation=parameter.empty)) for parameter in parameters]
    return f"`{member.__name__}({', '.join(formatted)})`"
