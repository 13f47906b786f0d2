"""Splits CSV text into blocks of whole records, and validates their quotes.

Arrow's streaming reader is not used. It accepts text after a closing quote and an unclosed quote at the end of the
file, both of which merge rows, and it drops the LF of a quoted CRLF that straddles two of its blocks.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
import re2

from tenonrt.errors import InvalidArgument

MAX_RECORD_LENGTH = 1 << 20
_UP_TO_CLOSING_QUOTE = '"[^"]*+(?:""[^"]*+)*+'
_QUOTE_HINT = 'Enclose such a cell in quotes and write each quote in it as "", or pass --no-quotes if all are literal.'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_quoting: bool
    skips_initial_spaces: bool


class BlockReader:
    """`stream` must not translate newlines, and `line_number` is that of its next line."""

    def __init__(self, stream: TextIO, path: Path, dialect: Dialect, line_number: int) -> None:
        self._stream = stream
        self._path = path
        self._dialect = dialect
        self._line_number = line_number
        self._is_at_start = True
        separators = rf"\x{ord(dialect.delimiter):02x}\r\n"
        cell = f'"(?:[^"]|"")*"|[^"{separators}][^{separators}]*'
        self._valid_cells = re2.compile(f"(?:(?:{cell})?(?:[{separators}]|$))*".encode())
        skipped_cell = f'({_UP_TO_CLOSING_QUOTE}"?)?' if dialect.has_quoting else "()"
        self._initial_spaces = re.compile(f"(?<![^{separators}]) *+{skipped_cell}")

    def read_block(self, min_length: int) -> str:
        """Returns `min_length` characters and the rest of the last record, or "" at the end of the file."""
        text = self._stream.read(min_length)
        text += self._read_line(text)
        if self._is_at_start:
            text = text.removeprefix("\ufeff")
            self._is_at_start = False
        text = self._strip_initial_spaces(text)
        opening_line = self._find_open_quote(text, self._line_number)
        self._line_number += _count_line_breaks(text)
        return text if opening_line is None else text + self._read_to_record_end(opening_line)

    def _read_line(self, preceding_text: str = "") -> str:
        line = self._stream.readline(MAX_RECORD_LENGTH + 2)  # Two more characters for a CRLF.
        if len(line.rstrip("\r\n")) > MAX_RECORD_LENGTH:
            line_number = self._line_number + _count_line_breaks(preceding_text)
            raise InvalidArgument(f"{self._path}, line {line_number}: a row of more than 1 MiB needs Parquet.")
        return line

    def _read_to_record_end(self, opening_line: int) -> str:
        """Continues a record whose quoted cell, opened on `opening_line`, contains a line break."""
        lines = []
        length = 0
        while True:
            line = self._read_line()
            length += len(line)
            if not line or length > MAX_RECORD_LENGTH:
                extent = " within 1 MiB, and a longer row needs Parquet" if line else ""
                raise InvalidArgument(
                    f"{self._path}, line {opening_line}: a quote is never closed{extent}. {_QUOTE_HINT}"
                )
            # The added quote restores the scanner's state: inside a quoted cell.
            text = self._strip_initial_spaces(f'"{line}')
            next_opening_line = self._find_open_quote(text, self._line_number, opening_line)
            lines.append(text[1:])
            self._line_number += 1
            if next_opening_line is None:
                return "".join(lines)
            opening_line = next_opening_line

    def _strip_initial_spaces(self, text: str) -> str:
        return self._initial_spaces.sub(r"\1", text) if self._dialect.skips_initial_spaces else text

    def _skip_paired_quotes(self, data: bytes) -> int:
        """Returns the offset of a cell before which `data` is valid: the last quoted cell's, or else 0.

        With this vectorized check, the regex skips most of a block in which no quote is literal or malformed.
        """
        codes = np.frombuffer(data, np.uint8)
        offsets = np.flatnonzero(codes == ord('"'))
        opening_offsets = offsets[::2]
        # An escaped quote counts as closing the cell and opening it again. A clipped index reads the quote itself.
        before_opening = codes.take(opening_offsets - 1, mode="clip")
        after_closing = codes.take(offsets[1::2] + 1, mode="clip")
        neighbours = before_opening.tobytes() + after_closing.tobytes()
        if neighbours.translate(None, f'"\r\n{self._dialect.delimiter}'.encode()):
            return 0
        return int(opening_offsets[before_opening != ord('"')].max(initial=0))

    def _find_open_quote(self, text: str, line_number: int, continued_from: int | None = None) -> int | None:
        """Returns the line of the quote that is still open at the end of `text`. Raises for a malformed cell.

        `text` starts on `line_number`. If its first cell began on an earlier line, `continued_from` is that line.
        """
        if not self._dialect.has_quoting or '"' not in text:
            return None
        data = text.encode()  # With a str, RE2 spends most of its time converting offsets.
        valid_byte_count = self._valid_cells.match(data, self._skip_paired_quotes(data)).end()
        if valid_byte_count == len(data):
            return None
        start = len(data[:valid_byte_count].decode())
        opening_line = line_number + _count_line_breaks(text[:start])
        if start == 0 and continued_from:
            opening_line = continued_from
        end = next(re.compile(_UP_TO_CLOSING_QUOTE).finditer(text, start)).end()
        if end == len(text):
            return opening_line
        closing_line = line_number + _count_line_breaks(text[:end])
        location = "" if closing_line == opening_line else f" on line {closing_line}"
        following_text = text[end + 1 : end + 21].splitlines()[0]
        raise InvalidArgument(
            f"{self._path}, line {opening_line}: a cell starts with a quote, but its closing quote{location} is "
            f"followed by {following_text!r} and not by a delimiter. {_QUOTE_HINT}"
        )


def _count_line_breaks(text: str) -> int:
    lone_cr_count = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + lone_cr_count
