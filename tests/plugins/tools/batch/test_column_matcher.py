import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tenonrt import InvalidArgument
from tenonrt_tools.batch import score
from tests.plugins.tools.batch.small_jobs import WEIGHTED_SUM_GRAPH, format_identity_graph, get_session, score_columns

ROW = {"id": ["007"], "a": [1.0], "b": [2], "c": [3.0], "label": ["cat"]}
TWO_INPUT_GRAPH = "(float[N, 1] sepal_length__cm_, float[N] width) => (float[N, 1] y, float[N] z) {"
TWO_INPUT_GRAPH += "y = Neg(sepal_length__cm_) z = Neg(width) }"
SCALE_GRAPH = "(float[N] x, float scale) => (float[N] y) { y = Mul(x, scale) }"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": ["id", "label"]}, {"id": ["007"], "label": ["cat"], "y": [321]}),
        ({"keep": "label, id"}, {"label": ["cat"], "id": ["007"], "y": [321]}),
        ({"keep": "id", "drop": "label"}, {"id": ["007"], "y": [321]}),
        ({"drop": "ID,Label"}, {"y": [321]}),
        ({"inputs": {"X": "c,b,a"}}, {"id": ["007"], "label": ["cat"], "y": [123]}),
        ({"inputs": {"X": "?"}, "keep": "b"}, {"b": [2], "y": [321]}),
        ({"inputs": {"X": ["a", "a", "a"]}, "keep": []}, {"y": [111]}),
    ],
)
def test_columns_are_chosen_kept_and_dropped(options, expected):
    assert list(score_columns(WEIGHTED_SUM_GRAPH, ROW, **options).items()) == list(expected.items())


def test_columns_match_inputs_regardless_of_order_case_and_punctuation():
    result = score_columns(TWO_INPUT_GRAPH, {"Width": [1], "id": [5], "sepal length (cm)": [2]})
    assert result == {"id": [5], "y": [-2], "z": [-1]}


@pytest.mark.parametrize(
    "columns",
    [
        {"x": [1], "y": [2], "z": [3]},
        {"X_2": [3], "X_0": [1], "id": [9], "X_1": [2]},
        {"id": [9], "features": [[1, 2, 3]]},
        {"id": [9], "other": [[0, 0, 0]], "X": [[1, 2, 3]]},
        {"a": [1], "b": [2], "c": [3], "__index_level_0__": [9]},
    ],
    ids=["a scalar x", "numbered columns", "the only list", "a named list", "an index"],
)
def test_a_wide_input_finds_its_columns(columns):
    *_, scores = score_columns(WEIGHTED_SUM_GRAPH, columns).values()
    assert scores == [321]


def test_a_wide_input_takes_the_remaining_columns():
    graph = "(float[N, 2] numbers, string[N] city) => (float[N, 2] y) { y = Neg(numbers) }"
    assert score_columns(graph, {"a": [1], "city": ["Oslo"], "b": [2]}) == {"y": [[-1, -2]]}


def test_a_name_may_hold_commas_and_brackets():
    assert score_columns(format_identity_graph("float[N]"), {"a,[b]": [1], "a": [2]}, inputs={"x": "a,[b]"}) == {
        "a": [2],
        "y": [1],
    }


def test_an_output_is_prefixed_if_a_kept_column_has_its_name():
    result = score_columns(format_identity_graph("float[N]"), {"x": [1], "y": [2], "output_y": [3]})
    assert result == {"y": [2], "output_y": [3], "output_output_y": [1]}


def test_a_constant_applies_to_all_rows():
    assert score_columns(SCALE_GRAPH, {"x": [1, 2]}, constants={"scale": 3}) == {"y": [3, 6]}


def test_a_scalar_constant_is_broadcast_to_its_input():
    graph = "(int64[N, L] ids, int64[N, L] mask, int64[2] pair) => (int64[N, W] y) { y = Concat<axis = 1>(ids, mask) }"
    result = score_columns(graph, {"ids": [[5], [6, 7], [8]]}, constants={"mask": 1, "pair": [1, 2]})
    assert result == {"y": [[5, 1], [6, 7, 1, 1], [8, 1]]}


def test_an_optional_input_needs_no_column():
    graph = "(float[N] x, optional(float[N]) extra) => (float[N] y) { y = Neg(x) }"
    assert score_columns(graph, {"x": [1], "id": [2]}) == {"id": [2], "y": [-1]}


def test_the_summary_lists_input_and_output_columns():
    pq.write_table(pa.table({"id": [1, 2], "a": [None, np.nan], "b": [1, None], "c": [1, 2]}), "rows.parquet")
    summary = score(get_session(WEIGHTED_SUM_GRAPH), "rows.parquet", "scores.csv", keep="id")
    assert (summary.rows, summary.inputs, summary.columns) == (2, {"X": ["a", "b", "c"]}, ["id", "y"])
    assert summary.missing == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("graph", "columns", "options", "message"),
    [
        (
            WEIGHTED_SUM_GRAPH,
            ROW,
            {},
            r"'X' takes 3 values .* 5 columns .* 'id', 'a', 'b', 'c', 'label'. Name the others",
        ),
        (WEIGHTED_SUM_GRAPH, ROW, {"keep": "id,label,a"}, r"takes 3 values .* 2 columns .* Pass --input X=COLUMNS"),
        (WEIGHTED_SUM_GRAPH, ROW, {"keep": "key"}, r"no column 'key'. The columns are 'id'"),
        (WEIGHTED_SUM_GRAPH, ROW, {"inputs": {"Y": "a"}}, r"'Y' is not an input .* 'X'"),
        (WEIGHTED_SUM_GRAPH, ROW, {"inputs": {"X": "a,b"}}, r"row 1: .* 'a', 'b' have the shape \[2\], .* takes \[3\]"),
        (format_identity_graph("float[N, F]"), {"id": [1], "a": [2]}, {}, "has no static row size"),
        (TWO_INPUT_GRAPH, {"width": [1], "label": [2]}, {}, "No column matches the input 'sepal_length__cm_'"),
        (SCALE_GRAPH, {"x": [1], "label": [2]}, {}, "--set scale=VALUE"),
        (SCALE_GRAPH, {"x": [1]}, {"constants": {"scale": "big"}}, r"'big' is not a valid tensor\(float\)"),
        (SCALE_GRAPH, {"x": [1]}, {"constants": {"size": 1}}, "no input 'size'"),
        (SCALE_GRAPH, {"x": [1]}, {"constants": {"x": 1, "scale": 1}}, "no input that needs the rows"),
        (
            format_identity_graph("int64[N]"),
            {"x": [1]},
            {"constants": {"x": 1.5}},
            r"1.5 is not a valid tensor\(int64\)",
        ),
        (format_identity_graph("seq(float[N])"), {"x": [1]}, {}, "which columns cannot feed"),
    ],
)
def test_an_ambiguous_or_invalid_mapping_is_rejected(graph, columns, options, message):
    with pytest.raises(InvalidArgument, match=message):
        score_columns(graph, columns, **options)
