"""The options for reading and writing CSV and TSV."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tenonrt.errors import InvalidArgument

CSV_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class CsvFormat:
    delimiter: str | None = None
    """By default a tab in a .tsv file, and otherwise a comma."""
    decimal: str = "."
    encoding: str = "utf-8"
    skip_lines: int = 0
    header: bool | None = None
    """Whether the first line names the columns. None assumes so, but rejects a line that looks like data or a title."""
    empty_rows: Literal["refuse", "skip", "score"] = "refuse"
    quotes: bool | None = None
    """Whether double quotes enclose cells, as in RFC 4180. By default they do in CSV, and are literal in TSV."""
    trim: bool | None = None
    """Whether string inputs get cells stripped and in NFC. None is True, unless that would change a category."""
    escape_formulas: bool = True
    """Whether the result has an apostrophe before text that a spreadsheet would evaluate."""

    def __post_init__(self) -> None:
        if self.delimiter is not None and not re.fullmatch(r"[\t !#-~]", self.delimiter):
            raise InvalidArgument(f"The delimiter {self.delimiter!r} must be one ASCII character, and not a quote.")
        if self.decimal not in (".", ","):
            raise InvalidArgument(f"The decimal separator {self.decimal!r} must be '.' or ','.")
        if self.empty_rows not in ("refuse", "skip", "score"):
            raise InvalidArgument(f"empty_rows is {self.empty_rows!r}, but must be 'refuse', 'skip' or 'score'.")

    def get_delimiter(self, path: Path) -> str:
        return self.delimiter or ("\t" if _has_tsv_suffix(path) else ",")

    def is_tsv(self, path: Path) -> bool:
        return _has_tsv_suffix(path) and self.get_delimiter(path) == "\t"


def _has_tsv_suffix(path: Path) -> bool:
    return ".tsv" in map(str.lower, path.suffixes[-2:])
