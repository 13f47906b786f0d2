"""Selects a source and a sink by file suffix."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tenonrt.errors import Fail, InvalidArgument, NoSuchFile
from tenonrt.plugin import replacing
from tenonrt_tools.batch.csv_format import CSV_SUFFIXES, CsvFormat
from tenonrt_tools.batch.csv_source import CsvSource
from tenonrt_tools.batch.sinks import CsvSink, NpySink, ParquetSink, Sink
from tenonrt_tools.batch.sources import NpySource, ParquetSource, Source

_PARQUET_SUFFIXES = (".parquet", ".pq")
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst")
SINK_SUFFIXES = (*_PARQUET_SUFFIXES, *CSV_SUFFIXES, ".npy")


def open_source(path: Path, csv_format: CsvFormat) -> Source:
    if not path.exists():
        raise NoSuchFile(f"There is no file or directory {path}.")
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _PARQUET_SUFFIXES:
        return ParquetSource(path)
    if suffix == ".npy":
        return NpySource(path)
    if path.suffix in _COMPRESSION_SUFFIXES:
        suffix = path.with_suffix("").suffix.lower()
    if suffix in CSV_SUFFIXES:
        return CsvSource(path, csv_format)
    raise InvalidArgument(f"The name of {path} must end in .parquet, .csv, .tsv or .npy, which selects its format.")


@contextmanager
def open_sink(path: Path, csv_format: CsvFormat) -> Iterator[Sink]:
    """Writes atomically: `path` is created or replaced only if the block exits without an exception."""
    try:
        with replacing(path) as stream:
            sink = _create_sink(path, stream, csv_format)
            try:
                yield sink
            except BaseException:
                with suppress(Exception):  # Otherwise the finalizer of Arrow's writer would use the closed stream.
                    sink.close()
                raise
            sink.close()
    except OSError as error:
        raise Fail(f"The result cannot be written to {path}: {error.strerror or error}.") from None


def _create_sink(path: Path, stream: BinaryIO, csv_format: CsvFormat) -> Sink:
    suffix = path.suffix.lower()
    if suffix in CSV_SUFFIXES:
        return CsvSink(stream, path, csv_format)
    return NpySink(stream) if suffix == ".npy" else ParquetSink(stream)
