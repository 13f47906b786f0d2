import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_equal

from tenonrt import InvalidArgument, errors
from tenonrt_tools.batch import score
from tenonrt_tools.batch.sinks import ParquetSink
from tests.plugins.tools.batch.small_jobs import (
    EMBEDDING_GRAPH,
    WEIGHTED_SUM_GRAPH,
    build_digit_table,
    format_identity_graph,
    get_session,
    score_columns,
)


@pytest.mark.parametrize(
    ("tensor_type", "column", "expected"),
    [
        ("float[N]", [1, None, 2**40], [1, np.nan, 2**40]),
        ("float[N]", [True, False, None], [1, 0, np.nan]),
        ("float[N]", [Decimal("1.5")], [1.5]),
        ("float[N]", [None], [np.nan]),
        ("float[N]", [" 1.5 ", "NA", "TRUE", "-inf", ""], [1.5, np.nan, 1, -np.inf, np.nan]),
        ("double[N]", ["0.1234567890123456"], [0.1234567890123456]),
        ("float16[N]", [1.5], [1.5]),
        ("bfloat16[N]", [1.5], [1.5]),
        ("int64[N]", ["9007199254740993", "3.0", "+4", "false"], [9007199254740993, 3, 4, 0]),
        ("int64[N]", [3.0], [3]),
        ("uint8[N]", [255], [255]),
        ("bool[N]", ["True", "0"], [True, False]),
        ("bool[N]", [True, False], [True, False]),
        ("string[N]", ["NA", None, " é "], ["NA", "", " é "]),
        ("string[N]", [7], ["7"]),
        ("string[N]", pa.array(["a", "b", "a"]).dictionary_encode(), ["a", "b", "a"]),
        ("string[N, 2]", [["a", "b"]], [["a", "b"]]),
        ("float[N, 1, 2, 2]", [[1, 2, 3, 4]], [[[[1, 2], [3, 4]]]]),
        ("float[N, 1, 2, 2]", [[[1, 2], [3, 4]]], [[[[1, 2], [3, 4]]]]),
        ("float[N, 1, 1]", [1], [1]),
        ("float[N, L, 2]", [[1, 2, 3, 4], [5, 6]], [[[1, 2], [3, 4]], [[5, 6]]]),
        ("float[N, L]", [[1], [], [2, None]], [[1], [], [2, np.nan]]),
        ("float[N, 1, 2]", pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 1, 2))), [[[1, 1]]]),
    ],
)
def test_values_take_the_type_and_shape_of_the_input(tensor_type, column, expected):
    assert_equal(score_columns(format_identity_graph(tensor_type), {"x": column})["y"], expected)


@pytest.mark.parametrize(
    ("tensor_type", "column", "message"),
    [
        ("float[N]", ["1", "one", "two"], "row 2, column 'x': 'one' is not a number"),
        ("float[N]", [1.0, 1e300], r"row 2, column 'x': 1e\+300 is too large for float32"),
        ("double[N]", ["-inf", None, "1e999"], "row 3, column 'x': '1e999' is too large for float64"),
        ("float[N]", ["-1e999"], "row 1, column 'x': '-1e999' is too large for float32"),
        ("int64[N]", ["1", "0xFFFFFFFFFFFFFFFF"], "row 2, column 'x': '0xFFFFFFFFFFFFFFFF' is not .*hexadecimal"),
        ("int8[N]", ["1", " 0XFF"], "row 2, column 'x': ' 0XFF' is not .*hexadecimal"),
        ("int8[N]", ["-0xFF"], "row 1, column 'x': '-0xFF' is not an integer"),
        ("int32[N]", pa.array(["0x80000000"], pa.string_view()), "row 1, column 'x': .*hexadecimal"),
        ("bool[N]", ["0x1"], "row 1, column 'x': .*hexadecimal"),
        ("int64[N]", ["18446744073709551615"], "row 1, column 'x': .* is not an integer that int64 can hold"),
        ("int64[N]", pa.array([2**64 - 1], pa.uint64()), "row 1, column 'x': .* is not an integer"),
        ("uint8[N]", np.float16([300]), "row 1, column 'x': 300.0 is not an integer"),
        ("float[N]", [datetime.date(2024, 1, 2)], "the type date32.*takes numbers"),
        ("int64[N]", [1.0, 1.5], "row 2, column 'x': 1.5 is not an integer"),
        ("int64[N]", [1, None], "row 2, column 'x': the value is missing.*--fill"),
        ("int64[N]", [1, np.nan], "row 2, column 'x': the value is missing"),
        ("uint8[N]", ["1", "256"], "row 2, column 'x': '256' is not an integer that uint8 can hold"),
        ("bool[N]", [1, 2], "row 2, column 'x': 2 is neither true nor false"),
        ("string[N]", [1.0], "the type double.*takes text"),
        ("string[N]", [b"a", b"\xff"], "row 2, column 'x': .* is not UTF-8"),
        ("int64[N, L]", [[1], [1, 2], [3], [4, None]], "row 4, column 'x': the value is missing"),
        ("int64[N, L]", [[1], None], "row 2, column 'x': a list is missing"),
        ("int64[N, L, M]", [[[1], [2]], [], [[1], [2, 3]]], "row 3, column 'x': its lists differ in length"),
        ("int64[N, 2]", [[1, 2], [3]], r"row 2: .* the shape \[1\], but the input 'x' takes \[2\]"),
        ("int64[N, 2, 3]", [[[1, 2], [3, 4], [5, 6]]], r"the shape \[3, 2\], but the input 'x' takes \[2, 3\]"),
    ],
)
def test_an_invalid_value_is_reported_with_its_location(tensor_type, column, message):
    with pytest.raises(InvalidArgument, match=rf"^rows\.parquet, .*{message}"):
        score_columns(format_identity_graph(tensor_type), {"x": column})


def test_fill_replaces_missing_numbers():
    assert score_columns(format_identity_graph("float[N]"), {"x": [None, np.nan, 1]}, fill=0.5) == {"y": [0.5, 0.5, 1]}
    assert score_columns(format_identity_graph("int64[N]"), {"x": [None, 1]}, fill=-1.0) == {"y": [-1, 1]}
    with pytest.raises(InvalidArgument, match=r"row 1, .* int64 cannot hold --fill 0\.5"):
        score_columns(format_identity_graph("int64[N]"), {"x": [None, 1]}, fill=0.5)


def test_a_fill_or_a_constant_never_overflows_to_infinity():
    with pytest.raises(InvalidArgument, match=r"row 2, .* float32 cannot hold --fill 1e\+39"):
        score_columns(format_identity_graph("float[N]"), {"x": [1, None]}, fill=1e39)
    graph = "(float[N] x, float scale) => (float[N] y) { y = Mul(x, scale) }"
    with pytest.raises(InvalidArgument, match=r"1e\+39 is not a valid tensor\(float\) for the input 'scale'"):
        score_columns(graph, {"x": [1]}, constants={"scale": 1e39})


def test_ragged_rows_have_the_same_scores_as_unbatched_runs(small_chunks):
    rng = np.random.default_rng(0)
    rows = [rng.integers(4, size=length) for length in rng.integers(1, 9, 600)]
    result = score_columns(EMBEDDING_GRAPH, {"id": range(600), "tokens": rows})
    unbatched = [get_session(EMBEDDING_GRAPH).run(None, {"tokens": row[None]}) for row in rows]
    assert result["id"] == list(range(600))
    assert result["vectors"] == [vectors[0].tolist() for vectors, _ in unbatched]
    assert_allclose(result["mean"], [mean[0] for _, mean in unbatched], rtol=1e-6)


@pytest.mark.parametrize("size", [1, 4, 64])
def test_a_static_batch_is_padded_and_trimmed(size, small_chunks):
    result = score_columns(WEIGHTED_SUM_GRAPH.replace("N", str(size)), build_digit_table(703), keep="id")
    assert result["y"] == result["id"] == list(range(703))


def test_no_run_has_more_rows_than_the_batch_size():
    graph = "(float[N] x) => (int64[N] y) { rows = Shape(x) y = Expand(rows, rows) }"
    assert score_columns(graph, {"x": range(7)}, batch_size=3)["y"] == [3] * 6 + [1]


def test_a_batch_size_holds_for_rows_that_are_larger_than_a_chunk(small_chunks):
    np.save("rows.npy", np.zeros((25, 9000), np.float32))
    graph = "(float[N, F] x) => (int64[N] y) { rows = Shape<end = 1>(x) y = Expand(rows, rows) }"
    score(get_session(graph), "rows.npy", "scores.npy", batch_size=10)
    assert np.load("scores.npy").tolist() == [10] * 20 + [5] * 5


def test_chunks_shrink_when_rows_grow(small_chunks, monkeypatch):
    sizes = []
    write_chunk = ParquetSink.write_chunk

    def record_size_and_write(sink, kept, scores):
        sizes.append(scores.nbytes)
        write_chunk(sink, kept, scores)

    monkeypatch.setattr(ParquetSink, "write_chunk", record_size_and_write)
    pq.write_table(pa.table({"tokens": [[1]] * 1000 + [[1] * 200] * 1000}), "rows.parquet", row_group_size=1000)
    assert score(get_session(EMBEDDING_GRAPH), "rows.parquet", "scores.parquet").rows == 2000
    assert max(sizes) < 2 << 13


def test_large_results_make_small_batches():
    graph = "(float[N, 1] x) => (float[N, 50000] y) { s = Constant<value_ints = [1, 50000]>() y = Expand(x, s) }"
    np.save("rows.npy", np.arange(20))
    assert score(get_session(graph), "rows.npy", "scores.npy").batch_size == 4
    assert_equal(np.load("scores.npy")[:, -1], np.arange(20))


def test_outputs_and_intermediate_values_can_be_chosen():
    graph = "(float[N] x) => (float[N] y, float[N] z) { inner = Neg(x) y = Abs(inner) z = Exp(x) }"
    assert score_columns(graph, {"x": [2]}, outputs=["inner", "y"]) == {"inner": [-2], "y": [2]}


def test_the_row_that_fails_the_model_is_named(small_chunks):
    rows = [[1] * (1 + row % 3) for row in range(900)]
    rows[777] = [1, 40000]
    with pytest.raises(errors.Error, match=r"^rows\.parquet, row 778: .*40000"):
        score_columns(EMBEDDING_GRAPH, {"tokens": rows})


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        ("(float[N] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", {}, "its first axis is not the batch axis"),
        ("(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }", {}, "cannot be a column"),
        (format_identity_graph("float[4]"), {"batch_size": 2}, "this model needs 4"),
        (format_identity_graph("float[N]"), {"batch_size": 0}, "at least 1"),
        ("(float[N] x) => (float[1] y) { s = Constant<value_ints = [1]>() y = Reshape(x, s) }", {}, "--batch-size 1"),
    ],
)
def test_a_model_without_a_usable_batch_axis_is_rejected(graph, options, message):
    with pytest.raises(errors.Error, match=message):
        score_columns(graph, {"x": [1, 2, 3]}, **options)


def test_a_converted_pipeline_with_strings_nulls_and_a_zipmap_scores_a_csv_as_scikit_learn_does():
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rng = np.random.default_rng(0)
    ages = np.where(rng.random(60) < 0.2, np.nan, rng.normal(size=60))
    countries = rng.choice(["NA", "DE", "01"], 60)
    rows = np.array([ages, countries.astype(object)], object).T
    labels = rng.choice(["cat", "dog", "fox"], 60)
    columns = make_column_transformer((SimpleImputer(), [0]), (OneHotEncoder(), [1]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(rows, labels)
    types = [("age", FloatTensorType([None, 1])), ("country", StringTensorType([None, 1]))]
    Path("model.onnx").write_bytes(convert_sklearn(pipeline, initial_types=types).SerializeToString())
    pa.csv.write_csv(pa.table({"country": countries, "age": pa.array(ages, from_pandas=True)}), "rows.csv")

    score("model.onnx", "rows.csv", "scores.parquet")
    result = pq.read_table("scores.parquet")
    assert result.column_names == ["output_label", *(f"output_probability_{name}" for name in ("cat", "dog", "fox"))]
    assert result["output_label"].to_pylist() == pipeline.predict(rows).tolist()
    assert_allclose(np.transpose(result.columns[1:]), pipeline.predict_proba(rows), rtol=1e-5)
