import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tenonrt_tools.batch import sinks
from tenonrt_tools.cli import app
from tests.integration.examples.guides import run_guide
from tests.plugins.tools.batch.small_jobs import WEIGHTED_SUM_GRAPH, serialize_model
from tests.support.plugin_installation import DOCS


@pytest.fixture(autouse=True)
def input_files(working_directory):
    Path("model.onnx").write_bytes(serialize_model(WEIGHTED_SUM_GRAPH))
    Path("rows.csv").write_text("id,a,b,c\n007,1,2,3\n008,4,,6\n")


def run_batch(options="", **environment):
    return CliRunner().invoke(app, f"batch model.onnx rows.csv scores.csv {options}", env=environment)


def test_the_summary_lists_input_columns_output_columns_and_missing_values():
    result = run_batch("--keep id")
    assert result.stdout == "The input 'X' read 'a', 'b', 'c'.\nWrote 2 rows to scores.csv, with 'id', 'y'.\n"
    assert result.stderr == "Warning: values were missing, 1 in total, in 'b'.\n"
    assert Path("scores.csv").read_text() == '"id","y"\n"007",321\n"008",nan\n'


def test_json_and_options():
    result = run_batch("--input X=c,b,a --drop id --fill 5 --batch-size 1 --output y -p reference --json")
    expected = {"rows": 2, "inputs": {"X": ["c", "b", "a"]}, "columns": ["y"], "missing": {"b": 1}, "batch_size": 1}
    assert json.loads(result.stdout) == expected
    assert Path("scores.csv").read_text() == '"y"\n123\n456\n'


def test_csv_options_and_constants():
    Path("model.onnx").write_bytes(serialize_model("(float[N] f1, float scale) => (float[N] y) { y = Mul(f1, scale) }"))
    Path("rows.csv").write_text("Title\né\t1,25\n\t\n", "utf-16")
    run_batch(
        "--delimiter tab --decimal , --encoding utf-16 --skip-lines 1 --no-header --empty-rows skip --set scale=2"
    )
    assert Path("scores.csv").read_text("utf-8") == '"f0"\t"y"\n"é"\t"2,5"\n'


@pytest.mark.parametrize(
    ("options", "expected"), [("", "'=1"), ("--no-escape-formulas", "=1"), ("--no-quotes", '\'""=1""')]
)
def test_quoting_and_formula_options(options, expected):
    Path("rows.csv").write_text('id,a,b,c\n"=1",-1,0,0\n')
    run_batch(f"--keep id {options}")
    assert Path("scores.csv").read_text() == f'"id","y"\n"{expected}",-1\n'


@pytest.mark.parametrize(("options", "message"), [("", "--keep or --drop"), ("--input X", "NAME=COLUMNS")])
def test_bad_input_is_one_line_and_code_2(options, message):
    result = run_batch(options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)


def test_a_terminal_gets_a_progress_bar():
    assert re.search(r"100%.* 2 rows", run_batch("--keep id", TTY_COMPATIBLE="1", TERM="xterm").stderr)
    assert " rows" not in run_batch("--keep id --no-progress", TTY_COMPATIBLE="1", TERM="xterm").stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_job_leaves_only_the_previous_result(signal_number, monkeypatch):
    Path("scores.csv").write_text("previous")
    write_chunk = sinks.CsvSink.write_chunk

    def write_and_interrupt(*arguments):
        write_chunk(*arguments)
        signal.raise_signal(signal_number)

    monkeypatch.setattr(sinks.CsvSink, "write_chunk", write_and_interrupt)
    # A shell's background job inherits SIGINT as ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert run_batch("--keep id").exit_code == 130
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert Path("scores.csv").read_text() == "previous"
    assert len(list(Path().iterdir())) == 3


@pytest.mark.parametrize(("module", "extra"), [("pyarrow", "batch"), ("distributed", "dask")])
def test_a_missing_extra_is_named(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    result = run_batch("--keep id --cluster unused")
    assert (result.exit_code, result.stderr.count("\n")) == (4, 1)
    assert f"pip install '.[{extra}]'" in result.stderr


def test_the_examples_in_the_help_that_need_no_cluster_run():
    examples = re.findall(r"^ *tenonrt (.*)$", run_batch("--help", COLUMNS="120").stdout, re.MULTILINE)
    assert [CliRunner().invoke(app, line).exit_code for line in examples if "--cluster" not in line] == [0, 0]


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    page = DOCS / "batch.md"
    assert run_guide(page, tmp_path) == "150 {'X': ['sepal_length', 'sepal_width', 'petal_length', 'petal_width']}\n"
    monkeypatch.chdir(tmp_path / "project")
    for command, expected_output in re.findall(r"^\$ tenonrt (.*)\n([^$`]*)", page.read_text(), re.MULTILINE):
        assert CliRunner().invoke(app, shlex.split(command)).output == expected_output
