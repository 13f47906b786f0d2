"""Writes the kept columns followed by the output columns, one chunk at a time."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.chunks import CHUNK_BYTES, Chunk
from tenonrt_tools.batch.csv_format import CsvFormat
from tenonrt_tools.batch.csv_output import escape_formulas, find_formulas, validate_tsv_cells, write_tsv_rows
from tenonrt_tools.batch.errors import CellError
from tenonrt_tools.batch.list_columns import flatten_lists, is_list

type NamedColumns = Iterable[tuple[str, Any]]


class Sink(Protocol):
    columns: list[str]
    """The names of the written columns. The first `write_chunk` sets it."""

    def write_chunk(self, kept: Chunk, scores: pa.Table) -> None: ...

    def close(self) -> None:
        """Completes the file, and leaves its stream open."""


def _get_named_columns(table: pa.Table) -> NamedColumns:
    return zip(table.column_names, table.columns)


def _merge_columns(kept_columns: NamedColumns, output_columns: NamedColumns) -> dict[str, Any]:
    """An output gets the prefix `output_` if its name is in use, as for a predicted `label` and a kept one."""
    columns: dict[str, Any] = {}
    for name, column in itertools.chain(kept_columns, output_columns):
        while name in columns:
            name = f"output_{name}"
        columns[name] = column
    return columns


def _squeeze_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a scalar column if every list level of `column` has the fixed size 1, and otherwise `column`."""
    squeezed = column
    while getattr(squeezed.type, "list_size", 0) == 1:
        squeezed = pc.list_flatten(squeezed)
    return column if is_list(squeezed.type) else squeezed


class ParquetSink:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._writer: pq.ParquetWriter | None = None
        self._buffered_tables: list[pa.Table] = []
        self._buffered_bytes = 0

    def write_chunk(self, kept: Chunk, scores: pa.Table) -> None:
        output_columns = [(name, _squeeze_column(column)) for name, column in _get_named_columns(scores)]
        table = pa.table(_merge_columns(_get_named_columns(kept.table), output_columns))
        self.columns = table.column_names
        self._buffered_tables.append(table)
        self._buffered_bytes += table.nbytes
        # The writer keeps the metadata of every row group in memory, so row groups should be large.
        if self._buffered_bytes > 2 * CHUNK_BYTES:
            self._write_row_group()

    def _write_row_group(self) -> None:
        table = pa.concat_tables(self._buffered_tables)
        self._buffered_tables = []
        self._buffered_bytes = 0
        if self._writer is None:
            dictionary_columns = [
                field.name for field in table.schema if not (pa.types.is_primitive(field.type) or is_list(field.type))
            ]
            self._writer = pq.ParquetWriter(self._stream, table.schema, use_dictionary=dictionary_columns)
        self._writer.write_table(table)

    def close(self) -> None:
        if self._buffered_tables:
            self._write_row_group()
        if self._writer is not None:
            self._writer.close()


class _UniformFlattener:
    """Flattens list columns for a format in which each cell of a column must have the shape of the first."""

    def __init__(self) -> None:
        self._first_shapes: dict[tuple[str, pa.DataType], NDArray[np.int64]] = {}

    def flatten_column(self, chunk: Chunk, name: str, column: pa.ChunkedArray) -> tuple[pa.Array, tuple[int, ...]]:
        """Returns the scalars of `column`, and the shape of a cell. `chunk` supplies the location of an error."""
        try:
            values, cell_shapes = flatten_lists(column)
            first_shape = self._first_shapes.setdefault((name, column.type), cell_shapes[0].copy())
            is_mismatch = (cell_shapes != first_shape).any(axis=1)
            if is_mismatch.any():
                row_index = is_mismatch.argmax()
                cause = f"its shape is {cell_shapes[row_index].tolist()}, but the first row's is {first_shape.tolist()}"
                raise CellError(row_index, cause)
        except CellError as error:
            location = chunk.format_location(error.row_index, name)
            raise InvalidArgument(f"{location}: {error.cause}. Write Parquet, which supports that.") from None
        return values, tuple(first_shape.tolist())


class CsvSink:
    def __init__(self, stream: BinaryIO, path: Path, csv_format: CsvFormat) -> None:
        self._stream = stream
        self._format = csv_format
        self._delimiter = csv_format.get_delimiter(path)
        self._has_quoting = bool(csv_format.quotes) or not csv_format.is_tsv(path)
        self._flattener = _UniformFlattener()
        self._has_warned = False
        self.columns: list[str] = []

    def write_chunk(self, kept: Chunk, scores: pa.Table) -> None:
        columns = _merge_columns(self._split_list_columns(kept, kept.table), self._split_list_columns(kept, scores))
        if not self.columns:
            self.columns = list(columns)
            names = self._prepare_text(pa.array(self.columns), lambda index: f"The name of column {index + 1}")
            self._write_rows([names[index : index + 1] for index in range(len(names))])
        self._write_rows([self._prepare_column(kept, name, values) for name, values in columns.items()])

    def _write_rows(self, columns: list[pa.Array]) -> None:
        if self._has_quoting:
            options = pa.csv.WriteOptions(include_header=False, delimiter=self._delimiter)
            pa.csv.write_csv(pa.table(columns, self.columns), self._stream, options)
        else:
            write_tsv_rows(columns, self._stream)

    def _split_list_columns(self, chunk: Chunk, table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
        """Yields a scalar column for each element of a cell, named by its index, such as `y_0_1`."""
        for name, column in _get_named_columns(table):
            values, cell_shape = self._flattener.flatten_column(chunk, name, column)
            values = _cast_for_csv(name, values)
            element_indices = list(itertools.product(*map(range, cell_shape)))
            if len(element_indices) == 1:
                yield name, values
                continue
            for offset, element_index in enumerate(element_indices):
                element_name = "_".join([name, *map(str, element_index)])
                yield element_name, values.take(np.arange(offset, len(values), len(element_indices)))

    def _prepare_column(self, chunk: Chunk, name: str, values: pa.Array) -> pa.Array:
        if values.type == pa.string():
            return self._prepare_text(values, lambda index: chunk.format_location(index, name))
        if self._format.decimal == "," and (pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
            return pc.replace_substring(values.cast(pa.string()), ".", ",")
        return values

    def _prepare_text(self, texts: pa.Array, describe_cell: Callable[[int], str]) -> pa.Array:
        if not self._has_quoting:
            try:
                validate_tsv_cells(texts)
            except CellError as error:
                raise InvalidArgument(f"{describe_cell(error.row_index)}: {error.cause}.") from None
        if not self._format.escape_formulas:
            return texts
        is_formula = find_formulas(texts)
        if not is_formula.true_count:
            return texts
        if not self._has_warned:
            self._has_warned = True
            index = pc.index(is_formula, True).as_py()
            logging.getLogger("tenonrt").warning(
                "%s: a spreadsheet would evaluate %.80r, so all such text is written with a leading apostrophe. Pass "
                "--no-escape-formulas to write it unchanged.",
                describe_cell(index),
                texts[index].as_py(),
            )
        return escape_formulas(texts, is_formula)

    def close(self) -> None:
        pass


def _cast_for_csv(name: str, values: pa.Array) -> pa.Array:
    if pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type):
        return values
    try:
        return values.cast(pa.string())
    except pa.ArrowException:
        raise _make_unsupported_type_error(name, values.type, "CSV") from None


class NpySink:
    """Writes one column as a plain array, and several as a structured array."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._flattener = _UniformFlattener()
        self._row_count = 0

    def write_chunk(self, kept: Chunk, scores: pa.Table) -> None:
        columns = _merge_columns(_get_named_columns(kept.table), _get_named_columns(scores))
        fields = {name: self._to_array(kept, name, column) for name, column in columns.items()}
        array = next(iter(fields.values())) if len(fields) == 1 else _to_structured_array(fields, len(kept))
        self.columns = list(fields)
        self._empty_array = array[:0].copy()  # It supplies the dtype and the row shape for the header.
        if not self._row_count:
            self._write_header()
        self._stream.write(array.tobytes())
        self._row_count += len(array)

    def _to_array(self, chunk: Chunk, name: str, column: pa.ChunkedArray) -> NDArray[Any]:
        values, cell_shape = self._flattener.flatten_column(chunk, name, column)
        if values.null_count and not pa.types.is_floating(values.type):
            raise _make_unsupported_type_error(name, f"{values.type}, with missing values", ".npy")
        array = values.to_numpy(zero_copy_only=False)
        if array.dtype.kind == "O":
            raise _make_unsupported_type_error(name, values.type, ".npy")
        return array.reshape(len(chunk), *cell_shape)

    def _write_header(self) -> None:
        """NumPy pads the header for any row count, so `close` can overwrite it in place."""
        header = np.lib.format.header_data_from_array_1_0(self._empty_array)
        header["shape"] = (self._row_count, *self._empty_array.shape[1:])
        try:
            np.lib.format.write_array_header_2_0(self._stream, header)
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"A name in a .npy file cannot hold {error.object[error.start]!r}.") from None

    def close(self) -> None:
        if self._row_count:
            self._stream.seek(0)
            self._write_header()


def _to_structured_array(fields: dict[str, NDArray[Any]], row_count: int) -> NDArray[Any]:
    array = np.empty(row_count, [(name, field.dtype, field.shape[1:]) for name, field in fields.items()])
    for name, field in fields.items():
        array[name] = field
    return array


def _make_unsupported_type_error(name: str, column_type: object, format_name: str) -> InvalidArgument:
    return InvalidArgument(
        f"The column {name!r} has the type {column_type}, which {format_name} cannot hold. Write Parquet, or choose "
        "other columns with --keep and --output."
    )
