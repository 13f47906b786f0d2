"""Reads a CSV file, one chunk at a time. Every cell stays a string, so a kept column is written back unchanged."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.chunks import READ_BYTES, Chunk
from tenonrt_tools.batch.csv_blocks import MAX_RECORD_LENGTH, BlockReader, Dialect
from tenonrt_tools.batch.csv_format import CSV_SUFFIXES, CsvFormat

_DELIMITER_ARGUMENTS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)
_logger = logging.getLogger("tenonrt")


class CsvSource:
    """A column with no name is called `Unnamed: INDEX`, or is omitted if it has no data.

    The first keeps its empty name, which is how data frames write their index.
    """

    def __init__(self, path: Path, csv_format: CsvFormat) -> None:
        self._path = path
        self._format = csv_format
        with self._translate_errors():
            self._skipped_line_count, first_line = self._find_first_line()
            self._dialect = self._infer_dialect(first_line)
            names = self._read_names()
            self._column_count = len(names)
            empty_indices = self._find_empty_columns({index for index, name in enumerate(names) if index and not name})
            with closing(self._read_raw_chunks()) as chunks:
                first_row_count = len(next(chunks, ()))
        names[1:] = [name or f"Unnamed: {index}" for index, name in enumerate(names[1:], 1)]
        self._names = {index: name for index, name in enumerate(names) if index not in empty_indices}
        self.schema = pa.schema((name, pa.string()) for name in self._names.values())
        self.estimated_row_count: int | None = None
        if path.suffix.lower() in CSV_SUFFIXES:  # The size of a compressed file gives no estimate.
            self.estimated_row_count = first_row_count * max(path.stat().st_size, READ_BYTES) // READ_BYTES

    @contextmanager
    def _open_text(self, skipped_line_count: int) -> Iterator[io.TextIOWrapper]:
        with io.TextIOWrapper(pa.input_stream(self._path), self._format.encoding, newline="") as stream:
            for _ in range(skipped_line_count):
                stream.readline()
            yield stream

    def _find_first_line(self) -> tuple[int, str]:
        """Returns the index and the text of the first line after `skip_lines` that is not blank."""
        with self._open_text(self._format.skip_lines) as stream:
            for index, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_LENGTH), ""), self._format.skip_lines):
                if line.strip("\ufeff\r\n "):
                    return index, line.strip("\ufeff\r\n")
        raise InvalidArgument(f"{self._path} has no rows.")

    def _infer_dialect(self, first_line: str) -> Dialect:
        delimiter = self._format.get_delimiter(self._path)
        cells = first_line.split(delimiter)
        has_quoting = self._format.quotes
        if has_quoting is None:
            # R and Arrow quote all the text in a .tsv file, and its header shows that.
            are_cells_quoted = all(re.fullmatch(r'(".*")?', cell) for cell in cells)
            is_header_quoted = are_cells_quoted and self._format.header is not False
            has_quoting = is_header_quoted or not self._format.is_tsv(self._path)
        if has_quoting:
            cells = next(csv.reader([first_line[: csv.field_size_limit()]], delimiter=delimiter))
        problem = self._diagnose_header(first_line, list(map(str.strip, cells)), delimiter)
        if problem:
            raise InvalidArgument(f"{self._path}, line {self._skipped_line_count + 1}: {first_line[:60]!r} {problem}.")
        skips_initial_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        return Dialect(delimiter, has_quoting, skips_initial_spaces)

    def _diagnose_header(self, line: str, cells: Sequence[str], delimiter: str) -> str | None:
        most_frequent_delimiter = max(_DELIMITER_ARGUMENTS, key=line.count)
        names = list(filter(None, cells))
        if "\0" in line:
            return f"is not {self._format.encoding} text. Pass the file's --encoding, such as utf-16-le"
        if line.lower().startswith("sep=") and len(line) == 5:
            return f"is not a header. Pass --delimiter {line[4]!r} --skip-lines {self._skipped_line_count + 1}"
        has_other_delimiter = most_frequent_delimiter in line and most_frequent_delimiter != delimiter
        if has_other_delimiter and len(cells) == 1 and not self._format.delimiter:
            return f"seems to have another delimiter. Pass --delimiter {_DELIMITER_ARGUMENTS[most_frequent_delimiter]}"
        if self._format.header is not None:
            return None
        if len(cells) > 2 and len(names) < 2:
            return "looks like a title. Pass --skip-lines with the number of lines above the header, or else --header"
        if 2 * len(list(filter(_NUMBER_PATTERN.fullmatch, names))) >= len(names):
            return "looks like data. Pass --no-header if it is, and --header if these are the names of the columns"
        return None

    @contextmanager
    def _open_blocks(self) -> Iterator[BlockReader]:
        with self._open_text(self._skipped_line_count) as stream:
            yield BlockReader(stream, self._path, self._dialect, self._skipped_line_count + 1)

    def _read_names(self) -> list[str]:
        with self._open_blocks() as blocks:
            first_row = self._parse_block(blocks.read_block(0).rstrip("\r\n") + "\n", None)
        if self._format.header is False:
            return first_row.column_names
        return [(column[0].as_py() or "").strip() for column in first_row.columns]

    def _find_empty_columns(self, indices: set[int]) -> set[int]:
        """Returns those of the column `indices` with no data. Proving that takes a pass over the whole file."""
        if indices:
            for chunk in self._read_raw_chunks():
                indices = {index for index in indices if chunk.table[index].null_count == len(chunk)}
                if not indices:
                    break
        return indices

    def _parse_block(self, block: str, column_count: int | None) -> pa.Table:
        data = b"\n" + block.encode()  # A skipped line, as Arrow would strip U+FEFF from the first cell of a block.
        read_options = pa.csv.ReadOptions(
            use_threads=False,  # Errors include the row number only in single-threaded mode.
            block_size=len(data) + 1,
            skip_rows=1,
            column_names=list(map(str, range(column_count or 0))),
            autogenerate_column_names=column_count is None,
        )
        parse_options = pa.csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            quote_char='"' if self._dialect.has_quoting else False,
            newlines_in_values=True,
            ignore_empty_lines=column_count != 1,  # With one column, a blank line may be a row with a missing value.
            invalid_row_handler=lambda row: "error" if row.text.strip(" ") else "skip",
        )
        convert_options = pa.csv.ConvertOptions(
            check_utf8=False, default_column_type=pa.string(), null_values=[""], strings_can_be_null=True
        )
        return pa.csv.read_csv(pa.BufferReader(data), read_options, parse_options, convert_options)

    def _read_raw_chunks(self) -> Generator[Chunk, None, None]:
        row_count = 0
        with self._open_blocks() as blocks:
            if self._format.header is not False:
                blocks.read_block(0)
            for block in iter(lambda: blocks.read_block(READ_BYTES), ""):
                try:
                    table = self._parse_block(block, self._column_count)
                except pa.ArrowInvalid as error:
                    raise InvalidArgument(self._describe_parse_error(error, row_count)) from None
                chunk = Chunk(str(self._path), np.arange(len(table)) + row_count + 1, table)
                row_count += len(chunk)
                if chunk:
                    yield chunk

    def read_chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        chunk = None
        checks_merged_rows = self._dialect.has_quoting and self._format.quotes is None
        with self._translate_errors():
            for chunk in self._read_raw_chunks():
                if checks_merged_rows:
                    checks_merged_rows = not self._warn_if_rows_merged(chunk)
                table = chunk.table.select(list(self._names)).rename_columns(self.schema.names)
                filtered_chunk = self._apply_empty_rows_policy(Chunk(chunk.file, chunk.row_numbers, table))
                if filtered_chunk:
                    yield filtered_chunk.select_columns(columns)
        if chunk:
            self._warn_if_totals_row(chunk)

    def _warn_if_rows_merged(self, chunk: Chunk) -> bool:
        """Two stray quotes in one column make a valid multiline cell. Returns whether a cell looks like that."""
        for column_index, column in enumerate(chunk.table.columns):
            for row_index in self._find_merge_candidates(column):
                lines = re.split(r"[\r\n]+", column[row_index].as_py())
                lines[0] += self._dialect.delimiter * column_index
                lines[-1] += self._dialect.delimiter * (self._column_count - 1 - column_index)
                if all(line.count(self._dialect.delimiter) == self._column_count - 1 for line in lines):
                    _logger.warning(
                        "%s has a quoted cell of %d lines that each look like a row, and is scored as one row. Pass "
                        "--no-quotes if its quotes are literal, or --quotes if it is one cell.",
                        chunk.format_location(row_index),
                        len(lines),
                    )
                    return True
        return False

    def _find_merge_candidates(self, column: pa.ChunkedArray) -> list[int]:
        """Returns the indices of the multiline cells that have the delimiter count of some number of rows."""
        buffers = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks)
        if not any(b"\n" in data or b"\r" in data for data in buffers):  # Much faster than a test of each cell.
            return []
        is_candidate = pc.match_substring_regex(column, r"[\r\n]").fill_null(False).to_numpy()
        if self._column_count > 1:
            counts = pc.count_substring(column, self._dialect.delimiter).fill_null(0).to_numpy()
            is_candidate &= (counts > 0) & (counts % (self._column_count - 1) == 0)
        return np.flatnonzero(is_candidate).tolist()

    def _warn_if_totals_row(self, chunk: Chunk) -> None:
        first_cell = chunk.table[0][-1].as_py() or ""
        if re.fullmatch(r"(grand )?totals?:?|sum:?", first_cell.strip(), re.IGNORECASE):
            _logger.warning("%s starts with %r, but is scored as a row.", chunk.format_location(-1), first_cell)

    def _apply_empty_rows_policy(self, chunk: Chunk) -> Chunk:
        columns = chunk.table.columns
        if self._format.empty_rows == "score" or not all(column.null_count for column in columns):
            return chunk
        is_empty = reduce(pc.and_, map(pc.is_null, columns)).to_numpy()
        if self._format.empty_rows == "refuse" and is_empty.any():
            raise InvalidArgument(
                f"{chunk.format_location(is_empty.argmax())}: every cell is empty. Pass --empty-rows skip to omit "
                "such rows, or --empty-rows score if they are rows whose values are all missing."
            )
        return chunk[np.flatnonzero(~is_empty)]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise InvalidArgument(
                f"{self._path} is not {self._format.encoding} text. Pass its --encoding, such as cp1252 or utf-16."
            ) from None
        except (ValueError, LookupError, OSError, csv.Error) as error:
            raise InvalidArgument(f"{self._path} cannot be read as CSV: {error}") from None

    def _describe_parse_error(self, error: Exception, preceding_row_count: int) -> str:
        match = re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+): (.*)", str(error))
        if not match:
            return f"{self._path} cannot be read as CSV: {error}"
        row_number = preceding_row_count + int(match[1]) - 1  # Arrow counts the skipped line.
        hint = "A cell that holds the delimiter needs quotes."
        if not self._dialect.has_quoting:
            hint = "Pass --quotes if cells are enclosed in quotes."
        if row_number < 4:
            hint += " Pass --skip-lines if a title precedes the header."
        return (
            f"{self._path}, row {row_number}: {match[4]!r} has {match[3]} cells, but line "
            f"{self._skipped_line_count + 1} has {match[2]}. {hint}"
        )
