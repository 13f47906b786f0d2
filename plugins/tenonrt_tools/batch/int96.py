"""Chooses the unit for Parquet's INT96 timestamps, which Spark, Hive and Impala write.

They hold a day and its nanoseconds, and no 64-bit unit holds them all. Microseconds lose the last three digits, and
nanoseconds wrap outside the years 1677 to 2262.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tenonrt_tools.batch.list_columns import is_list

_MAX_MICROSECONDS = np.iinfo(np.int64).max // 1000
_BATCH_ROW_COUNT = 8192


def open_parquet(path: Path, int96_unit: str) -> pq.ParquetFile:
    """With these settings a row group is read page by page, however large it is."""
    return pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit)


def find_required_units(path: Path, columns: Sequence[str]) -> dict[str, str]:
    """Maps "us" and "ns" to one of `columns` with an INT96 value that the other unit would change, if there is one."""
    required_units: dict[str, str] = {}
    with open_parquet(path, "us") as coarse_file, open_parquet(path, "ns") as fine_file:
        field_pairs = zip(coarse_file.schema_arrow, fine_file.schema_arrow)
        names = [coarse.name for coarse, fine in field_pairs if coarse.name in columns and coarse.type != fine.type]
        for name in names:
            for coarse, fine in zip(_read_timestamps(coarse_file, name), _read_timestamps(fine_file, name)):
                if coarse.type == fine.type:
                    continue
                microseconds = coarse.drop_null().to_numpy().view(np.int64)
                nanoseconds = fine.drop_null().to_numpy().view(np.int64)
                if (np.abs(microseconds) >= _MAX_MICROSECONDS).any():
                    required_units.setdefault("us", name)
                if (microseconds * 1000 != nanoseconds).any():  # Out of range, both sides overflow identically.
                    required_units.setdefault("ns", name)
    return required_units


def _read_timestamps(file: pq.ParquetFile, name: str) -> Iterator[pa.TimestampArray]:
    for group_index in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH_ROW_COUNT, [group_index], [name], use_threads=False):
            yield from _find_timestamp_leaves(batch[name])


def _find_timestamp_leaves(array: pa.Array) -> Iterator[pa.TimestampArray]:
    array = getattr(array, "storage", array)
    if pa.types.is_timestamp(array.type):
        yield array
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _find_timestamp_leaves(child)
    elif is_list(array.type) or pa.types.is_map(array.type):
        yield from _find_timestamp_leaves(array.values)
