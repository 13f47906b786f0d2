from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tenonrt import InvalidArgument
from tenonrt_tools.batch import score
from tests.plugins.tools.batch.small_jobs import format_identity_graph, get_session

OUT_OF_RANGE = pa.array([datetime(9999, 12, 31, 23, 59, 59, 999999), None, datetime(1, 1, 1)], pa.timestamp("us"))
PRECISE = pa.array([1_700_000_000_123_456_789, None, -1], pa.timestamp("ns"))
NESTINGS = {
    "flat": lambda values: values,
    "list": lambda values: pa.ListArray.from_arrays([0, 2, 2, 3], values),
    "struct": lambda values: pa.StructArray.from_arrays([pa.array([1, 2, 3]), values], ["id", "time"]),
    "map": lambda values: pa.MapArray.from_arrays([0, 2, 2, 3], ["a", "b", "c"], values),
}


def write_int96(path, **columns):
    table = pa.table({"x": [1.0, 2.0, 3.0], **columns})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False, row_group_size=2)


def score_to_table(source, **options):
    score(get_session(format_identity_graph("float[N]")), source, "scores.parquet", **options)
    return pq.read_table("scores.parquet")


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("values", [OUT_OF_RANGE, PRECISE], ids=["out of range", "precise"])
def test_timestamps_keep_their_values(values, nesting):
    expected = NESTINGS[nesting](values)
    write_int96("rows.parquet", time=expected)
    assert score_to_table("rows.parquet")["time"].combine_chunks().equals(expected)


def test_nanoseconds_in_a_later_file_are_kept():
    Path("rows").mkdir()
    write_int96("rows/1.parquet", time=pa.array([0, 1000, 2000], pa.timestamp("ns")))
    write_int96("rows/2.parquet", time=PRECISE)
    expected = [0, 1000, 2000, *PRECISE.cast(pa.int64()).to_pylist()]
    assert score_to_table("rows")["time"].cast(pa.int64()).to_pylist() == expected


def test_timestamps_that_no_unit_holds_are_rejected_only_if_they_are_kept():
    write_int96("rows.parquet", created=PRECISE, valid_to=OUT_OF_RANGE)
    with pytest.raises(InvalidArgument, match=r"nanoseconds in the column 'created'.* 2262 in the column 'valid_to'"):
        score_to_table("rows.parquet")
    assert score_to_table("rows.parquet", drop="created")["valid_to"].combine_chunks().equals(OUT_OF_RANGE)
