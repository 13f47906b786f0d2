import gzip
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from tenonrt import InvalidArgument
from tenonrt_tools.batch import CsvFormat, score
from tests.plugins.tools.batch.small_jobs import WEIGHTED_SUM_GRAPH, format_identity_graph, get_session, score_csv

PLAIN_CSV = "id,a,b,c\n007,1.5,2,3\né,4,5,6\n"
EXPECTED = {"id": ["007", "é"], "y": [321.5, 654]}
EUROPEAN_CSV = PLAIN_CSV.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV,
        PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace("\n", "\n\n"),
        "\n\n" + PLAIN_CSV.strip(),
        PLAIN_CSV.replace("\n", ",,\n"),
        PLAIN_CSV.replace(",", ", "),
        PLAIN_CSV.replace("1.5", '"1.5E+00"').replace("id", '"id"'),
        "  \n" + PLAIN_CSV.replace("\n", "\n  \n"),
        PLAIN_CSV.replace("1.5", "１．５"),
        PLAIN_CSV.replace("1.5", "15e\N{MINUS SIGN}1"),
        PLAIN_CSV.replace("1.5", "1.5\N{NO-BREAK SPACE}"),
    ],
)
def test_unambiguous_dialect_variations_give_the_same_result(content):
    assert score_csv(content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "csv_options"),
    [
        (PLAIN_CSV.replace(",", ";"), "Pass --delimiter ';'", {"delimiter": ";"}),
        (PLAIN_CSV.replace(",", "\t"), "Pass --delimiter tab", {"delimiter": "\t"}),
        (EUROPEAN_CSV, "Pass --delimiter ';'", {"delimiter": ";", "decimal": ","}),
        (PLAIN_CSV.replace("1.5", '"1,5"'), "row 1, column 'a': '1,5' is not a number. Is --decimal", {"decimal": ","}),
        ("sep=,\n" + PLAIN_CSV, "Pass --delimiter ',' --skip-lines 1", {"skip_lines": 1}),
        ("Sales\n\n" + PLAIN_CSV, "has 4 cells, but line 1 has 1.*--skip-lines", {"skip_lines": 2}),
        ("Sales,,,\n,,,\n" + PLAIN_CSV, "looks like a title", {"skip_lines": 2}),
        (PLAIN_CSV + ",,,\n", "row 3: every cell is empty", {"empty_rows": "skip"}),
        (PLAIN_CSV.encode("cp1252"), "is not utf-8 text", {"encoding": "cp1252"}),
        (PLAIN_CSV.encode("utf-16"), "is not utf-8 text", {"encoding": "utf-16"}),
    ],
)
def test_an_ambiguous_dialect_raises_an_error_that_names_the_option(content, message, csv_options):
    with pytest.raises(InvalidArgument, match=message):
        score_csv(content)
    assert score_csv(content, **csv_options) == EXPECTED


@pytest.mark.parametrize(
    ("content", "csv_options", "message"),
    [
        (PLAIN_CSV + "x,1,2\n", {}, "row 3: 'x,1,2' has 3 cells, but line 1 has 4"),
        (PLAIN_CSV + PLAIN_CSV, {}, "row 3, column 'a': 'a' is not a number"),
        (PLAIN_CSV.replace("1.5", "2²"), {}, "row 1, column 'a': '2²' is not a number"),
        (PLAIN_CSV.replace("1.5", "15%"), {}, "row 1, column 'a': '15%' is not a number"),
        (PLAIN_CSV.replace("1.5", '"1,234.5"'), {}, "Thousands separators"),
        (EUROPEAN_CSV.replace("1,5", "1.234"), {"delimiter": ";", "decimal": ","}, "'1.234' is not a number"),
        (PLAIN_CSV.replace("\né", "\n,,,\né") + "x,1,2,?\n", {"empty_rows": "skip"}, "row 4, column 'c'"),
        (PLAIN_CSV.replace("b", "a"), {}, "More than one column is called 'a'"),
        ('a,b,c,id\n1,2,3,"x\n4,5,6,y\n', {}, "line 2: a quote is never closed"),
        ("id,a,b,c\n", {}, "has no rows"),
        ("id,a,b,c", {}, "has no rows"),
        ("", {}, "has no rows"),
        (PLAIN_CSV, {"encoding": "klingon"}, "unknown encoding"),
        (PLAIN_CSV, {"delimiter": "::"}, "one ASCII character"),
    ],
)
def test_malformed_csv_is_rejected(content, csv_options, message):
    with pytest.raises(InvalidArgument, match=message):
        score_csv(content, **csv_options)


def test_a_numeric_first_row_is_not_assumed_to_be_a_header():
    with pytest.raises(InvalidArgument, match="--no-header"):
        score_csv("1,2,3\n4,5,6\n", keep=None)
    assert score_csv("1,2,3\n4,5,6\n", keep=None, header=False) == {"y": [321, 654]}
    assert score_csv("1,2,3\n4,5,6\n", keep=None, header=True) == {"y": [654]}


def test_a_blank_line_in_a_single_column_is_never_dropped_silently():
    with pytest.raises(InvalidArgument, match="row 2: every cell is empty"):
        score_csv("x\n1\n\n3\n", format_identity_graph("float[N]"), keep=None)
    assert_equal(
        score_csv("x\n1\n\n3\n", format_identity_graph("float[N]"), keep=None, empty_rows="score")["y"], [1, np.nan, 3]
    )


def test_spaces_after_delimiters_are_stripped_from_strings():
    result = score_csv('id, "x"\n1, Oslo\n2, "Rome"\n3, \n', format_identity_graph("string[N]"))
    assert result["y"] == ["Oslo", "Rome", ""]


def test_a_row_of_totals_logs_a_warning(caplog):
    assert len(score_csv(PLAIN_CSV + "Total,5.5,7,9\n")["y"]) == 3
    assert "rows.csv, row 3 starts with 'Total'" in caplog.text


def test_the_index_of_a_data_frame_is_kept_and_not_scored():
    assert score_csv(",a,b,c\n0,1,2,3\n", keep=None) == {"": ["0"], "y": [321]}


def test_a_column_with_data_but_no_name_is_kept_and_not_scored(small_chunks):
    content = "a,b,,c,,\n" + "1,2,,3,,\n" * 3000 + "1,2,,3,late,\n"
    assert score_csv(content, keep=None) == {"Unnamed: 4": [None] * 3000 + ["late"], "y": [321] * 3001}


def test_a_row_with_data_only_in_an_unnamed_column_is_not_empty():
    result = score_csv("a,b,c,\n1,2,3,\n,,,note\n", keep=None, empty_rows="skip")
    assert result["Unnamed: 3"] == [None, "note"]


def test_kept_cells_round_trip(small_chunks):
    cells = ["007", "1.50", "1e5", "NA", " x ", "TRUE", "2024-01-02", 'say "a,\nb"'] * 200
    content = "a,b,c,id\n" + "".join('1,2,3,"{}"\n'.format(cell.replace('"', '""')) for cell in cells)
    assert score_csv(content)["id"] == cells
    score(get_session(WEIGHTED_SUM_GRAPH), "rows.csv", "scores.csv", keep="id")
    assert score_csv(Path("scores.csv").read_bytes(), format_identity_graph("float[N]"))["id"] == cells


def test_an_error_in_a_later_chunk_reports_its_row(small_chunks):
    rows = "id,a,b,c\n" + "x,1,2,3\n" * 3000
    for last_row, message in (
        (b"x,1,?,3", "row 3001, column 'b'"),
        (b"x,1", "row 3001: 'x,1'"),
        (b"\xe9,1,2,3", "utf-8"),
    ):
        with pytest.raises(InvalidArgument, match=message):
            score_csv(rows.encode() + last_row)


def test_the_result_has_the_delimiter_and_decimal_separator_of_the_source():
    Path("rows.csv.gz").write_bytes(gzip.compress(EUROPEAN_CSV.encode()))
    score(get_session(WEIGHTED_SUM_GRAPH), "rows.csv.gz", "scores.csv", keep="id", csv=CsvFormat(";", ","))
    assert Path("scores.csv").read_text("utf-8") == '"id";"y"\n"007";"321,5"\n"é";"654"\n'
