"""What the printers of both IRs share: names, dims and comments. Their text depends only on the IR's structure."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np

from tenonrt.dims import Dim, Expr, Symbol, UnbackedSymbol, format_dim

_GENERATED_NAME = re.compile("[ikstu][0-9]+")


class NameTable:
    """Names objects by a prefix and their order of first appearance."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self._counts: Counter[str] = Counter()

    def get_name(self, key: Any, prefix: str) -> str:
        if key not in self.names:
            self.names[key] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self.names[key]


class Printer:
    """What the two IRs share: dims, and the fields of dataclasses."""

    def __init__(self) -> None:
        self._symbols = NameTable()
        self._indices: dict[Symbol, str] = {}
        """The names of the loop indices that are in scope."""

    def _get_symbol_name(self, symbol: Symbol) -> str:
        if symbol in self._indices:
            return self._indices[symbol]
        if symbol in self._symbols.names:
            return self._symbols.names[symbol]
        if isinstance(symbol, UnbackedSymbol):
            return self._symbols.get_name(symbol, "u")
        if symbol.name.isidentifier() and not _GENERATED_NAME.fullmatch(symbol.name):
            return symbol.name
        return self._symbols.get_name(symbol, "s")

    def _format_dim(self, dim: Dim) -> str:
        return format_dim(dim, self._get_symbol_name).replace("+ -1*", "- ").replace("+ -", "- ")

    def _format_dims(self, dims: Iterable[Dim]) -> str:
        return f"[{', '.join(map(self._format_dim, dims))}]"

    def _format_symbol_legend(self) -> list[str]:
        """The original names of the symbolic dims that are not identifiers."""
        return [f"dim {name} = {symbol.name!r}" for symbol, name in self._symbols.names.items() if name[0] in "su"]

    def _format_attribute(self, attribute: Any) -> str:
        if isinstance(attribute, Expr):
            return self._format_dim(attribute)
        if isinstance(attribute, Enum):
            return attribute.name.lower()
        if isinstance(attribute, np.ndarray):
            return f"{attribute.dtype}{list(attribute.shape)}"
        fields = get_fields(attribute)
        if fields is not None:
            texts = [f"{name}={self._format_attribute(field)}" for name, field in fields.items()]
            return f"{type(attribute).__name__}({', '.join(texts)})"
        if isinstance(attribute, tuple | list):
            return f"[{', '.join(map(self._format_attribute, attribute))}]"
        if attribute is None or isinstance(attribute, str | int | float | np.generic | np.dtype):
            return str(attribute)
        return type(attribute).__name__


def get_fields(record: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or a named tuple, or None for any other object."""
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record))
    return None


def format_flags(**flags: object) -> str:
    return "".join(f" {name}" for name, is_set in flags.items() if is_set)


def format_comment(source_nodes: Iterable[str]) -> str:
    """Node names come from the model, so line breaks and other control characters are escaped."""
    text = ", ".join(filter(None, source_nodes))
    if not text.isprintable():
        text = text.encode("unicode_escape").decode()
    return text and f"  // {text}"


def join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
