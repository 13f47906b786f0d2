"""Reads Parquet and .npy files, one chunk at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.chunks import READ_BYTES, Chunk, to_chunks
from tenonrt_tools.batch.int96 import find_required_units, open_parquet
from tenonrt_tools.batch.list_columns import to_column

_MAX_READ_ROW_COUNT = 8192
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Source(Protocol):
    schema: pa.Schema
    estimated_row_count: int | None
    """Only the progress bar uses it."""

    def read_chunks(self, columns: Sequence[str]) -> Iterator[Chunk]: ...


@contextmanager
def _translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, OSError, pa.ArrowException) as error:
        raise InvalidArgument(f"{path} cannot be read as {format_name}: {error}") from None


class ParquetSource:
    """One file, or all files in a directory tree. A Hive partition such as `year=2024` adds a string column."""

    def __init__(self, path: Path) -> None:
        self._root = path
        self._files = list(_find_data_files(path)) if path.is_dir() else [path]
        if not self._files:
            raise InvalidArgument(f"The directory {path} contains no Parquet file.")
        self.schema, row_count = self._read_metadata("us")
        self.estimated_row_count: int | None = row_count

    def _read_metadata(self, int96_unit: str) -> tuple[pa.Schema, int]:
        """Returns the unified schema and the row count of all files."""
        schema = None
        row_count = 0
        for file in self._files:
            with _translate_read_errors(file, "Parquet"), open_parquet(file, int96_unit) as parquet:
                stored_schema = parquet.schema_arrow
                row_count += parquet.metadata.num_rows
            partition_names = [name for name in self._parse_partitions(file) if name not in stored_schema.names]
            file_schema = pa.schema([*stored_schema, *(pa.field(name, pa.string()) for name in partition_names)])
            schema = file_schema if schema is None else self._unify_schemas(schema, file_schema, file)
        return schema, row_count

    def _unify_schemas(self, schema: pa.Schema, file_schema: pa.Schema, file: Path) -> pa.Schema:
        unshared_names = set(file_schema.names) ^ set(schema.names)
        if unshared_names:
            raise InvalidArgument(f"Of {self._files[0]} and {file}, only one has the column {min(unshared_names)!r}.")
        try:
            return pa.unify_schemas([schema, file_schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise InvalidArgument(f"The schema of {file} conflicts with the preceding files: {error}") from None

    def _choose_int96_unit(self, columns: Sequence[str]) -> str:
        required_units: dict[str, str] = {}
        for file in self._files:
            with _translate_read_errors(file, "Parquet"):
                required_units |= find_required_units(file, columns)
        if len(required_units) > 1:
            raise InvalidArgument(
                f"{self._root} has INT96 timestamps with nanoseconds in the column {required_units['ns']!r}, and "
                f"outside the years 1677 to 2262 in the column {required_units['us']!r}. No 64-bit timestamp holds "
                "both. Omit one with --drop."
            )
        return next(iter(required_units), "us")

    def _parse_partitions(self, file: Path) -> dict[str, str | None]:
        partitions = {}
        for directory_name in file.relative_to(self._root).parts[:-1]:
            key, separator, value = directory_name.partition("=")
            if separator:
                partitions[unquote(key)] = None if value == _HIVE_NULL else unquote(value)
        return partitions

    def read_chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        int96_unit = self._choose_int96_unit(columns)
        full_schema = self.schema if int96_unit == "us" else self._read_metadata(int96_unit)[0]
        schema = pa.schema(map(full_schema.field, columns))
        for file in self._files:
            yield from to_chunks(file, self._read_record_batches(file, schema, int96_unit))

    def _read_record_batches(self, file: Path, schema: pa.Schema, int96_unit: str) -> Iterator[pa.RecordBatch]:
        columns = schema.names
        partitions = self._parse_partitions(file)
        with _translate_read_errors(file, "Parquet"), open_parquet(file, int96_unit) as parquet:
            stored_names = set(parquet.schema_arrow.names)
            stored_columns = [name for name in columns if name in stored_names]
            for group_index in range(parquet.num_row_groups):
                row_count = _estimate_rows_per_read(parquet.metadata.row_group(group_index))
                for batch in parquet.iter_batches(row_count, [group_index], stored_columns, use_threads=False):
                    arrays = [
                        batch[name] if name in stored_names else pa.repeat(partitions[name], len(batch))
                        for name in columns
                    ]
                    yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _estimate_rows_per_read(row_group: pq.RowGroupMetaData) -> int:
    """A decoded value is assumed to take at least 4 bytes, however compactly it is encoded."""
    leaf_columns = map(row_group.column, range(row_group.num_columns))
    byte_count = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in leaf_columns)
    row_count = READ_BYTES * row_group.num_rows // max(byte_count, 1)
    return min(max(row_count, 1), _MAX_READ_ROW_COUNT)


def _find_data_files(directory: Path) -> Iterator[Path]:
    """Yields files recursively in natural sort order. Writers prefix metadata files with a dot or an underscore."""
    for entry in sorted(sorted(directory.iterdir()), key=_get_natural_sort_key):
        is_partition = "=" in entry.name and entry.is_dir()
        if entry.name.startswith((".", "_")) and not is_partition:
            continue
        if entry.is_dir():
            yield from _find_data_files(entry)
        else:
            yield entry


def _get_natural_sort_key(path: Path) -> list[Any]:
    """Sorts `part.2` before `part.10`."""
    tokens = re.split(r"(\d+)", path.name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


class NpySource:
    """Each field of a structured array is a column. Any other array is one column, named after the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        array = self._map_file()
        if not array.ndim:
            raise InvalidArgument(f"{path} holds a scalar, which has no rows.")
        self._row_count = len(array)
        self._rows_per_read = max(READ_BYTES * len(array) // max(array.nbytes, 1), 1)
        self.estimated_row_count: int | None = self._row_count
        self.schema = self._to_record_batch(array[:0]).schema

    def _map_file(self) -> NDArray[Any]:
        with _translate_read_errors(self._path, "a NumPy array"):
            return np.lib.format.open_memmap(self._path, "r")

    def _to_record_batch(self, rows: NDArray[Any]) -> pa.RecordBatch:
        fields = {name: rows[name] for name in rows.dtype.names or ()} or {self._path.stem: rows}
        with _translate_read_errors(self._path, "a table"):
            columns = {name: to_column(np.array(field), field.shape[1:]) for name, field in fields.items()}
            return pa.record_batch(columns)

    def read_chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return to_chunks(self._path, self._read_record_batches(columns))

    def _read_record_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for start in range(0, self._row_count, self._rows_per_read):
            # Each read has a new mapping, because the touched pages of a persistent one would stay resident.
            rows = self._map_file()[start : start + self._rows_per_read]
            yield self._to_record_batch(rows).select(columns)
