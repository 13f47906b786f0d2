import csv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tenonrt_tools.batch import CsvFormat, score
from tests.plugins.tools.batch.small_jobs import format_identity_graph, get_session

FORMULAS = ["=1+1", "@SUM(A1)", "+A1", "-1+2", "--1", "-A1", " =1", '"=1"', "＝1", "+1-555-0100", "-1+cmd|'x'!A0"]
OTHER_TEXTS = ["-1", "+4", " -1.5e-3", "-.5", "-1,5", "-1,234.50", "-5%", "-$5", "-inf", "-", "a=b", "'=1", "é", ""]


def score_to_rows(columns, destination="scores.csv", **options):
    pq.write_table(pa.table(columns), "rows.parquet")
    score(
        get_session(format_identity_graph("string[N]")), "rows.parquet", destination, keep="*", csv=CsvFormat(**options)
    )
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if destination.endswith("tsv") else {}
    with Path(destination).open(newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream, **dialect))


@pytest.mark.parametrize("destination", ["scores.csv", "scores.tsv"])
def test_formulas_are_escaped_in_kept_columns_and_outputs(destination, caplog):
    rows = score_to_rows({"x": OTHER_TEXTS + FORMULAS}, destination)
    assert rows[1:] == [[text] * 2 for text in OTHER_TEXTS + [f"'{formula}" for formula in FORMULAS]]
    assert len(caplog.records) == 1
    assert f"row {len(OTHER_TEXTS) + 1}, column 'x': a spreadsheet would evaluate '=1+1'" in caplog.text


def test_formulas_are_escaped_in_names_and_in_every_type_of_text():
    columns = {
        "x": ["\t=1", None],
        "=name": pa.array(["=1", None]).dictionary_encode(),
        "bytes": [b"=1", b"-1"],
        "list": pa.array([["a", "=1"], ["\r@a", None]], pa.list_(pa.large_string())),
        "number": [-1, -2.5],
    }
    assert score_to_rows(columns, decimal=",") == [
        ["x", "'=name", "bytes", "list_0", "list_1", "number", "y"],
        ["'\t=1", "'=1", "'=1", "a", "'=1", "-1", "'\t=1"],
        ["", "", "-1", "'\r@a", "", "-2,5", ""],
    ]


def test_one_formula_among_negative_numbers_is_escaped(small_chunks):
    texts = ["-1.5", "2", None] * 2000 + ["-1-2"]
    rows = score_to_rows({"x": texts})
    assert [row[0] for row in rows[1:]] == ["-1.5", "2", ""] * 2000 + ["'-1-2"]


def test_escaping_can_be_disabled(caplog):
    rows = score_to_rows({"x": FORMULAS, "=name": FORMULAS}, escape_formulas=False)
    assert rows == [["x", "=name", "y"], *([formula] * 3 for formula in FORMULAS)]
    assert not caplog.text
