import csv
import io
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tenonrt import InvalidArgument
from tenonrt_tools.batch import CsvFormat, score
from tenonrt_tools.batch.csv_source import CsvSource
from tests.plugins.tools.batch.small_jobs import WEIGHTED_SUM_GRAPH, get_session, score_csv

HEADER = "a,b,c,id\n"
ROW = "1,2,3,ok\n"
QUOTED_TEXTS = ['"Hello he said', "ok", 'the "end', '"Quoted" words', '"both"', '""']


def read_rows(content, **options):
    Path("rows.csv").write_bytes(content.encode())
    source = CsvSource(Path("rows.csv"), CsvFormat(header=True, empty_rows="score", **options))
    rows = [row for chunk in source.read_chunks(source.schema.names) for row in chunk.table.to_pylist()]
    return [[cell or "" for cell in row.values()] for row in rows]


def read_with_standard_library(content):
    """Returns the rows below the header, without blank lines. A line of unquoted spaces is blank too."""
    lines = list(io.StringIO(content, newline=""))
    reader = csv.reader(lines, strict=True)
    return [row for row in reader if lines[reader.line_num - 1].strip(" \r\n")][1:]


def score_tsv(content, destination="scores.parquet", **options):
    Path("rows.tsv").write_text(content)
    score(get_session(WEIGHTED_SUM_GRAPH), "rows.tsv", destination, keep="id", csv=CsvFormat(**options))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("preceding_row_count", [0, 1000])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('1,2,3,"big\n' + ROW * 2000 + '1,2,3,5" nail\n', "closing quote on line {last_line} is followed by ' nail'"),
        ('1,2,3,"big\n1,2,3,"small"\n', "closing quote on line {last_line} is followed by 'small\"'"),
        ('1,2,3,"Quoted" words\n', "closing quote is followed by ' words'"),
        ('1,2,3,"big\n' + ROW * 2000, "never closed"),
        ('1,2,3,"big', "never closed"),
        ('1,2,3,"big\n1,2,3,""', "never closed"),
    ],
    ids=range(6),
)
def test_a_stray_quote_is_reported_with_its_line(rows, message, preceding_row_count, newline, small_chunks):
    content = "title\n" + HEADER + '1,2,3,"two\nlines"\n\n' * preceding_row_count + rows
    expected = message.format(last_line=content.count("\n"))
    with pytest.raises(InvalidArgument, match=f"line {3 + 3 * preceding_row_count}: .*{expected}"):
        score_csv(content.replace("\n", newline), skip_lines=1)


def test_a_row_has_up_to_one_mebibyte():
    cell = "x\n" * 500_000
    assert score_csv(HEADER + f'1,2,3,"{cell}"\n' * 2)["id"] == [cell] * 2
    with pytest.raises(InvalidArgument, match="line 2: a quote is never closed within 1 MiB"):
        score_csv(HEADER + '1,2,3,"big\n' + ROW * 300_000)
    with pytest.raises(InvalidArgument, match="line 3: a row of more than 1 MiB"):
        score_csv(HEADER + ROW + "1,2,3," + "x" * (3 << 20))


def test_a_quote_inside_an_unquoted_cell_is_literal():
    assert score_csv(HEADER + '1,2,3,5" nail\n1,2,3,ok\n1,2,3,6"\n')["id"] == ['5" nail', "ok", '6"']


def test_no_quotes_makes_every_quote_literal():
    assert score_csv(HEADER + "".join(f"1,2,3,{text}\n" for text in QUOTED_TEXTS), quotes=False)["id"] == QUOTED_TEXTS


def test_a_valid_cell_whose_lines_look_like_rows_gets_a_warning(caplog):
    score_csv(HEADER + '1,2,3,"Dear Ann,\nyes, no, maybe"\n')
    content = HEADER + ROW + '1,2,3,"big\n' + ROW + '1,2,3,nail 5"\n'
    score_csv(content, quotes=True)
    assert not caplog.text
    assert len(score_csv(content)["id"]) == 2
    assert "row 2 has a quoted cell of 3 lines that each look like a row" in caplog.text


def test_quotes_after_a_delimiter_and_a_space_enclose_a_cell():
    content = 'a, b\n1, "Rome, ""Italy"""\n2, " two\n lines, "\n'
    assert read_rows(content) == [["1", 'Rome, "Italy"'], ["2", " two\n lines, "]]


def test_the_header_may_have_a_byte_order_mark_and_line_breaks():
    assert score_csv('\ufeff"my\r\nid",a,b,c\r\nx,1,2,3\r\n', keep="my*") == {"my\r\nid": ["x"], "y": [321]}


@pytest.mark.parametrize("block_size", range(1, 40))
def test_block_boundaries_change_no_cell(block_size, monkeypatch):
    monkeypatch.setattr("tenonrt_tools.batch.csv_source.READ_BYTES", block_size)
    content = 'a,b\r\n1,"x\r\ny"\r\n\r\n\r\n\ufeff"2,"""é\r\n"\r\n3,"\r\n\r\n"'
    assert read_rows(content) == [["1", "x\r\ny"], ['\ufeff"2', '"é\r\n'], ["3", "\r\n\r\n"]]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 20))])
def test_random_text_is_read_or_rejected_as_by_the_strict_standard_reader(seed, monkeypatch):
    rng = random.Random(seed)
    outcomes = set()
    for _ in range(400):
        monkeypatch.setattr("tenonrt_tools.batch.csv_source.READ_BYTES", rng.randint(1, 60))
        cells = [["".join(rng.choices('xxé \0",\r\n', k=rng.randrange(9))) for _ in "ab"] for _ in range(6)]
        stream = io.StringIO()
        csv.writer(stream).writerows(cells)
        body = stream.getvalue()
        index = rng.randrange(len(body))
        content = "a,b\n" + body[:index] + rng.choice(["", '"']) + body[index + rng.randrange(2) :]
        try:
            expected = read_with_standard_library(content)
        except csv.Error:
            expected = None
        is_valid = expected is not None and all(len(row) == 2 for row in expected)
        outcomes.add(is_valid)
        if is_valid:
            assert read_rows(content) == expected
        else:
            with pytest.raises(InvalidArgument, match=r"quote|cells"):
                read_rows(content)
    assert outcomes == {True, False}


def test_tsv_is_read_and_written_without_quoting():
    score_tsv("a\tb\tc\tid\n" + "".join(f"1\t2\t3\t{text}\n" for text in [*QUOTED_TEXTS, ""]), "scores.tsv")
    assert Path("scores.tsv").read_text() == "id\ty\n" + "".join(f"{text}\t321\n" for text in [*QUOTED_TEXTS, ""])


@pytest.mark.parametrize(("header", "quotes"), [('"a"\t"b"\t"c"\t"id"\n', None), ("a\tb\tc\tid\n", True)])
def test_a_quoted_header_or_the_option_enables_quoting_in_tsv(header, quotes):
    score_tsv(header + '1\t2\t3\t"x\t""y"""\n', quotes=quotes)
    assert pq.read_table("scores.parquet")["id"].to_pylist() == ['x\t"y"']


@pytest.mark.parametrize("separator", "\t\n\r")
def test_a_separator_in_a_cell_of_a_tsv_result_needs_quotes(separator):
    Path("rows.csv").write_text(HEADER + ROW + f'1,2,3,"x{separator}y"\n')
    with pytest.raises(InvalidArgument, match=r"row 2, column 'id': .* which TSV cannot hold.*--quotes"):
        score(get_session(WEIGHTED_SUM_GRAPH), "rows.csv", "scores.tsv", keep="id")
    score(get_session(WEIGHTED_SUM_GRAPH), "rows.csv", "scores.tsv", keep="id", csv=CsvFormat(quotes=True))
    assert Path("scores.tsv").read_bytes().decode() == f'"id"\t"y"\n"ok"\t321\n"x{separator}y"\t321\n'
