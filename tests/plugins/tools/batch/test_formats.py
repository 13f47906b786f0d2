import datetime
import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_equal

from tenonrt import InvalidArgument, errors
from tenonrt_tools.batch import score
from tests.plugins.tools.batch.small_jobs import (
    EMBEDDING_GRAPH,
    WEIGHTED_SUM_GRAPH,
    build_digit_table,
    format_identity_graph,
    get_session,
    score_columns,
)

FORMATS = ("parquet", "csv", "npy")


def write_table(table, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith("npy"):
        np.save(name, np.rec.fromarrays(table.columns, names=table.column_names))
    elif name.endswith("csv"):
        pa.csv.write_csv(table, name)
    else:
        pq.write_table(table, name, row_group_size=700)


def read_table(name):
    return {"npy": np.load, "csv": pa.csv.read_csv, "parquet": pq.read_table}[name.partition(".")[2]](name)


@pytest.mark.parametrize(("source", "result"), list(itertools.product(FORMATS, FORMATS)))
def test_every_pair_of_formats_preserves_row_order(source, result, small_chunks):
    write_table(build_digit_table(3001), f"rows.{source}")
    keep = [] if (source, result) == ("csv", "npy") else ["id"]  # CSV cells are strings, which .npy cannot hold.
    summary = score(
        get_session(WEIGHTED_SUM_GRAPH), f"rows.{source}", f"scores.{result}", inputs={"X": "a,b,c"}, keep=keep
    )
    scores = read_table(f"scores.{result}")
    assert summary.rows == 3001
    for column in [scores["id"], scores["y"]] if keep else [scores]:
        assert_equal(np.ravel(column).astype(float), np.arange(3001))


@pytest.mark.parametrize(
    "transform", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8"), lambda x: x.astype(str)]
)
def test_npy_scores_do_not_depend_on_layout_or_dtype(transform, small_chunks):
    x = np.random.default_rng(0).integers(99, size=(500, 2, 3)).astype(np.float32)
    np.save("rows.npy", transform(x))
    score(get_session(format_identity_graph("float[N, 2, 3]")), "rows.npy", "scores.npy")
    assert_equal(np.load("scores.npy"), x, strict=True)


def test_csv_has_a_column_for_each_value():
    np.save("rows.npy", np.arange(8).reshape(2, 2, 2))
    score(get_session(format_identity_graph("int64[N, 2, M]")), "rows.npy", "scores.tsv")
    assert Path("scores.tsv").read_text() == "y_0_0\ty_0_1\ty_1_0\ty_1_1\n0\t1\t2\t3\n4\t5\t6\t7\n"


def test_kept_columns_of_parquet_keep_their_types():
    when = pa.array([datetime.datetime(2024, 1, 2)], pa.timestamp("us", "Europe/Oslo"))
    kept = pa.table({"when": when, "who": [{"a": 1}], "tags": [["a"]], "kind": pa.array(["a"]).dictionary_encode()})
    score_columns(format_identity_graph("float[N]"), kept.append_column("x", [[1]]))
    assert read_table("scores.parquet").drop_columns("y").equals(kept)


def test_dotted_names_and_dictionaries_that_differ_between_row_groups():
    parts = [{"x.y": [n], "x": [{"y": -1}], "z": pa.array([str(n)]).dictionary_encode()} for n in range(3)]
    with pq.ParquetWriter("rows.parquet", pa.table(parts[0]).schema) as writer:
        for part in parts:
            writer.write_table(pa.table(part))
    score(get_session(WEIGHTED_SUM_GRAPH), "rows.parquet", "scores.csv", inputs={"X": "x.y,z,z"}, keep="z")
    assert read_table("scores.csv").to_pydict() == {"z": [0, 1, 2], "y": [0, 111, 222]}


def test_a_directory_is_read_in_natural_order_with_its_partition_columns():
    table = build_digit_table(40)
    write_table(table[:10].set_column(0, "id", table["id"][:10].cast(pa.int8())), "rows/day=2/part.2")
    write_table(table[10:20].select([3, 2, 1, 0]), "rows/day=2/part.10.parquet")
    write_table(table[:0], "rows/day=2/part.11.parquet")
    write_table(table[20:], "rows/day=10/a.pq")
    Path("rows/_SUCCESS").touch()
    score(get_session(WEIGHTED_SUM_GRAPH), "rows", "scores.parquet", keep="id,day")
    assert read_table("scores.parquet").to_pydict() == {
        "id": [*range(40)],
        "day": ["2"] * 20 + ["10"] * 20,
        "y": [*range(40)],
    }


@pytest.mark.parametrize(
    ("second_file", "message"),
    [
        ({"x": [1.0, 1e300]}, r"2\.parquet, row 2, column 'x'"),
        ({"x": [2**53 + 1]}, r"2\.parquet cannot be read.*9007199254740993"),
        ({"z": [1]}, "only one has the column 'x'"),
        ({"x": [[1]]}, r"2\.parquet conflicts with the preceding files"),
    ],
)
def test_an_error_in_a_directory_names_the_file(second_file, message):
    write_table(pa.table({"x": [1.0]}), "rows/1.parquet")
    write_table(pa.table(second_file), "rows/2.parquet")
    with pytest.raises(InvalidArgument, match=message):
        score(get_session(format_identity_graph("float[N]")), "rows", "scores.csv")


@pytest.mark.parametrize("suffix", ["parquet", "npy"])
@pytest.mark.parametrize("length", [0, 200])
def test_a_truncated_file_is_rejected(suffix, length):
    name = f"rows.{suffix}"
    write_table(build_digit_table(100), name)
    Path(name).write_bytes(Path(name).read_bytes()[:length])
    with pytest.raises(InvalidArgument, match=f"{name} cannot be read"):
        score(get_session(WEIGHTED_SUM_GRAPH), name, "scores.csv", keep="id")


def test_an_array_of_objects_is_not_unpickled():
    np.save("rows.npy", np.array([{}], object))
    with pytest.raises(InvalidArgument, match="Python objects"):
        score(get_session(WEIGHTED_SUM_GRAPH), "rows.npy", "scores.csv")


@pytest.mark.parametrize(
    ("result", "keep", "message"),
    [
        ("scores.csv", [], r"row 2, column 'vectors': its shape is \[2, 2\], but the first row's is \[1, 2\]"),
        ("scores.npy", [], "Write Parquet"),
        ("scores.npy", "name", "'name' has the type string, which .npy cannot hold"),
        ("scores.npy", "count", "'count' has the type int64, with missing values"),
        ("scores.csv", "who", "'who' has the type struct.*which CSV cannot hold"),
        ("scores.xlsx", [], "must end in"),
        ("absent/scores.csv", [], "no directory 'absent'"),
        ("rows.parquet", [], "would change the input"),
    ],
)
def test_a_result_that_cannot_be_written_is_rejected(result, keep, message):
    columns = {"tokens": [[1], [1, 2]], "name": ["a", "b"], "count": [1, None], "who": [{"a": 1}, {"a": 2}]}
    write_table(pa.table(columns), "rows.parquet")
    with pytest.raises(errors.Error, match=message):
        score(get_session(EMBEDDING_GRAPH), "rows.parquet", result, keep=keep)
    assert [path.name for path in Path().iterdir()] == ["rows.parquet"]


@pytest.mark.parametrize("result", FORMATS)
def test_a_job_that_fails_late_leaves_only_the_previous_result(result, small_chunks):
    Path("rows.csv").write_text("a,b,c\n" + "1,2,3\n" * 9000 + "1,2,?\n")
    name = f"scores.{result}"
    Path(name).write_text("previous")
    with pytest.raises(InvalidArgument, match="row 9001"):
        score(get_session(WEIGHTED_SUM_GRAPH), "rows.csv", name)
    assert Path(name).read_text() == "previous"
    assert sorted(path.name for path in Path().iterdir()) == ["rows.csv", name]


@pytest.mark.parametrize("result", FORMATS)
def test_a_full_disk_is_reported_and_preserves_the_previous_result(result, small_chunks):
    resource = pytest.importorskip("resource")
    write_table(build_digit_table(9000), "rows.parquet")
    name = f"scores.{result}"
    score(get_session(WEIGHTED_SUM_GRAPH), "rows.parquet", name, keep="id")
    previous_bytes = Path(name).read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(previous_bytes) // 2, limits[1]))
    try:
        with pytest.raises(errors.Fail, match=f"cannot be written to {name}: File too large"):
            score(get_session(WEIGHTED_SUM_GRAPH), "rows.parquet", name, keep="id")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path(name).read_bytes() == previous_bytes
    assert len(list(Path().iterdir())) == 2
