"""Terminal output. Text from a model or a file is escaped, and never interpreted as markup or a control sequence."""

import json
import sys
from collections.abc import Iterable, Sequence

_PIPE_WIDTH = 10_000
"""Wide enough that a pipe gets each table row on one line."""


def escape_unprintable(text: object) -> str:
    """Escapes control and invisible characters, line breaks included."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_list(elements: Sequence[str], limit: int = 3) -> str:
    """Joins the first `limit` of `elements`, and counts the rest."""
    text = ", ".join(elements[:limit])
    return f"{text} and {len(elements) - limit} more" if len(elements) > limit else text


def format_names(names: Sequence[str], limit: int = 12) -> str:
    """Quotes the first `limit` of `names`. The last is included too, since it shows where a range of columns ends."""
    quoted_names = list(map(repr, names))
    if len(names) <= limit + 1:
        return ", ".join(quoted_names)
    return f"{format_list(quoted_names, limit)}, up to {quoted_names[-1]}"


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return _format_quantity(seconds, "s")
    if seconds >= 1e-3:
        return _format_quantity(seconds * 1e3, "ms")
    return _format_quantity(seconds * 1e6, "us")


def _format_quantity(value: float, unit: str) -> str:
    precision = 2 if value < 10 else 1
    return f"{value:.{precision}f} {unit}"


def print_line(text: object = "") -> None:
    print(escape_unprintable(text))


def print_to_stderr(text: object) -> None:
    print(escape_unprintable(text), file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with '>' right-aligns its column. Prints nothing if `rows` is empty."""
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        is_right_aligned = heading.startswith(">")
        table.add_column(heading.removeprefix(">"), justify="right" if is_right_aligned else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    if not table.rows:
        return
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(line.rstrip())
    print()
