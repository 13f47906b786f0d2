from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from tenonrt import InferenceSession
from tenonrt_tools.batch import score
from tenonrt_tools.cli import app
from tests.plugins.tools.batch.small_jobs import score_csv, serialize_model

CITIES = ["Paris ", "Paris", " Oslo\N{NO-BREAK SPACE}", "Rome"]
CONTENT = "city\n" + "\n".join(CITIES)


def build_encoder(first_category):
    return f"""(string[N] city) => (int64[N] y) {{
        y = ai.onnx.ml.LabelEncoder<keys_strings = ["{first_category}", "Oslo"], values_int64s = [1, 2]>(city)
    }}"""


def test_a_category_is_trimmed_for_the_model_and_kept_unchanged(caplog, small_chunks):
    result = score_csv("city\n" + "\n".join(CITIES * 500), build_encoder("Paris"), keep="city")
    assert result == {"city": CITIES * 500, "y": [1, 1, 2, -1] * 500}
    assert len(caplog.records) == 1
    assert "row 1, column 'city': the model gets 'Paris '" in caplog.text


def test_accents_are_composed_unless_a_category_is_decomposed():
    composed = "Z\N{LATIN SMALL LETTER U WITH DIAERESIS}rich"
    decomposed = "Zu\N{COMBINING DIAERESIS}rich"
    Path("rows.csv").write_text(f"city\n{decomposed}\n", "utf-8")
    for category in (composed, decomposed):
        score(serialize_model(build_encoder(category)), "rows.csv", "scores.parquet")
        assert pq.read_table("scores.parquet")["y"].to_pylist() == [1]


@pytest.mark.parametrize(
    ("category", "options", "expected"),
    [
        ("Paris", "", [1, 1, 2, -1]),
        ("Paris", "--no-trim", [-1, 1, -1, -1]),
        ("Paris ", "", [1, -1, -1, -1]),
        ("Paris ", "--trim", [-1, -1, 2, -1]),
    ],
)
def test_the_command_trims_unless_the_model_was_trained_with_whitespace(category, options, expected):
    Path("model.onnx").write_bytes(serialize_model(build_encoder(category)))
    Path("rows.csv").write_text(CONTENT, "utf-8")
    CliRunner().invoke(app, f"batch model.onnx rows.csv scores.parquet {options}", catch_exceptions=False)
    assert pq.read_table("scores.parquet")["y"].to_pylist() == expected


@pytest.mark.parametrize(("category", "expected"), [("Paris", [1, 1, 2, -1]), ("Paris ", [1, -1, -1, -1])])
def test_the_categories_of_an_existing_session_control_trimming(category, expected):
    Path("rows.csv").write_text(CONTENT, "utf-8")
    score(InferenceSession(serialize_model(build_encoder(category))), "rows.csv", "scores.parquet")
    assert pq.read_table("scores.parquet")["y"].to_pylist() == expected


@pytest.mark.parametrize(
    "body",
    [
        '<string key = {"Paris "}> { y = Equal(city, key) }',
        '{ key = Constant<value = string {"Paris "}>() y = Equal(city, key) }',
        '{ key = Constant<value_string = "Paris ">() y = Equal(city, key) }',
    ],
)
def test_a_string_constant_with_whitespace_disables_trimming(body):
    Path("rows.csv").write_text(CONTENT, "utf-8")
    score(serialize_model(f"(string[N] city) => (bool[N] y) {body}", opset=19), "rows.csv", "scores.parquet")
    assert pq.read_table("scores.parquet")["y"].to_pylist() == [True, False, False, False]
