"""String work moves to the edges of a graph, with onnxruntime's results and the unedited model's errors."""

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._planning.plan_cache import PlanCache
from tests.support.models import assert_same, create_onnxruntime_session, create_session, parse_model

CPU = ["CPUExecutionProvider"]
COLUMNS = np.array([["a", "b"], ["", "c"], ["unknown", "other"], ["b", ""], ["é", "é"]], object)
TEXTS = np.array([["Red fox, red FOX"], [""], ["fox é red # blue fox"], ["the end"]], object)
COLUMN_CONSTANTS = {
    "first": np.array([0]),
    "second": np.array([1]),
    "flat": np.array([-1]),
    "fill": np.array(["c"], object),
    "labels": np.array(["no", "yes"], object),
}
COLUMN_GRAPHS = {
    "one_hot": """(float[n,1,3] y, float[n,1,2] z) {
        p = Gather<axis=1>(x, first) q = ai.onnx.ml.ArrayFeatureExtractor(x, second)
        y = ai.onnx.ml.OneHotEncoder<cats_strings=["b", "a", "é"]>(p)
        z = ai.onnx.ml.OneHotEncoder<cats_strings=["c", "b"]>(q) }""",
    "imputer": """(float[n,2,2] y) {
        m = ai.onnx.ml.LabelEncoder<keys_strings=[""], values_int64s=[1], default_int64=0>(x) b = Cast<to=9>(m)
        w = Where(b, fill, x) y = ai.onnx.ml.OneHotEncoder<cats_strings=["c", "a"]>(w) }""",
    "constant_comparison": """(bool[n,2] y, int64[n,2] z) {
        y = Equal(x, fill) z = ai.onnx.ml.CategoryMapper<cats_strings=["a", "c"], cats_int64s=[7, 9]>(x) }""",
    "split": """(float[n,2] y) { p, q = Split<axis=1, num_outputs=2>(x) c = Concat<axis=1>(q, p)
        y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_floats=[0.5, 2.0], default_float=-3.0>(c) }""",
    "labels": """(string[m] y) {
        i = ai.onnx.ml.LabelEncoder<keys_strings=["a"], values_int64s=[1], default_int64=0>(x)
        l = ai.onnx.ml.ArrayFeatureExtractor(labels, i) y = Reshape(l, flat) }""",
    "chained_encoders": """(int64[n,2] y) {
        s = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_strings=["u", "v"], default_string="w">(x)
        y = ai.onnx.ml.LabelEncoder<keys_strings=["w", "u"], values_int64s=[4, 5]>(s) }""",
}
UNKNOWN_STRING_GRAPH = """(string[n,1] p, bool[n,1] y, float[n,1,1] z) {
    p = Gather<axis=1>(x, first) q = Gather<axis=1>(x, second) y = Equal(p, q)
    z = ai.onnx.ml.OneHotEncoder<cats_strings=["a"]>(p) }"""


def build_column_model(graph):
    constants = {name: array for name, array in COLUMN_CONSTANTS.items() if name in graph}
    return parse_model(f"g (string[n,2] x) => {graph}", **constants)


def build_text_model(*, stopwords="", mark=0, pad="#", mode="TF", skip_count=0):
    model = parse_model(
        f"""g (string[n,1] x) => (float[n,5] y) {{
        r = Reshape(x, flat) s = StringNormalizer<case_change_action="LOWER", locale="C.utf8" {stopwords}>(r)
        t = com.microsoft.Tokenizer<mark={mark}, mincharnum=1, pad_value="{pad}", tokenexp="[a-z]+">(s) f = Flatten(t)
        y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=2, max_skip_count={skip_count},
            ngram_counts=[0, 3], ngram_indexes=[0, 1, 2, 3, 4], weights=[0.5, 1.0, 2.0, 3.0, 4.0],
            pool_strings=["red", "fox", "the", "red", "fox", "fox", "red"]>(f) }}""",
        flat=np.array([-1]),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.fixture
def executor_runs(monkeypatch):
    """Gets an element for each run that does not take the fast path."""
    runs = []
    run = PlanCache.run
    monkeypatch.setattr(PlanCache, "run", lambda *arguments: runs.append(1) or run(*arguments))
    return runs


def assert_matches_on_each_path(model, x, session):
    oracle = create_onnxruntime_session(model)
    for rows, options in [(x, None), (x[:1], None), (x[::-1], None), (x, tenonrt.RunOptions())]:
        assert_same(session.run(None, {"x": rows}, options), oracle.run(None, {"x": rows}))


@pytest.mark.parametrize("name", COLUMN_GRAPHS)
def test_only_one_lookup_and_the_labels_stay_uncompiled(name, caplog, executor_runs):
    model = build_column_model(COLUMN_GRAPHS[name])
    session = create_session(model, CPU, tenonrt.SessionOptions(log_severity_level=1))
    refused = [record.args[1].op_type for record in caplog.records if "refused" in record.msg]
    assert refused == (["FindIndices", "Gather"] if name == "labels" else ["FindIndices"])
    assert_matches_on_each_path(model, COLUMNS, session)
    assert len(executor_runs) == 2  # The first run, and the one with options.


@pytest.mark.parametrize("length", [4, 90])
def test_character_ngrams_match_onnxruntime(length):
    model = parse_model("""g (string[n,1] x) => (float[n,6] y) {
        t = com.microsoft.Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp=".">(x) f = Flatten(t)
        y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1, ngram_counts=[0, 4],
            ngram_indexes=[0, 1, 2, 3, 4, 5], pool_strings=["a", "é", "ab", " ", "a", "é", "語", "a"]>(f) }""")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    characters = np.random.default_rng(0).choice(list("aabé 語😀"), (3, length))
    texts = np.array([["".join(row)] for row in characters], object)
    assert_matches_on_each_path(model, texts, create_session(model, CPU))


def test_unknown_strings_are_still_returned_and_compared():
    model = build_column_model(UNKNOWN_STRING_GRAPH)
    assert_matches_on_each_path(model, COLUMNS, create_session(model))


def test_an_unknown_category_is_named_with_its_node():
    graph = COLUMN_GRAPHS["one_hot"].replace('<cats_strings=["c"', '<zeros=0, cats_strings=["c"')
    session = create_session(build_column_model(graph), CPU)
    for _ in range(2):  # The second iteration starts on the fast path.
        with pytest.raises(tenonrt.InvalidArgument, match=r"makes 'z'.*'a' is not among its categories"):
            session.run(None, {"x": np.array([["b", "b"], ["b", "a"]], object)})
        assert session.run(None, {"x": COLUMNS[:1]})[1].tolist() == [[[0, 1]]]


@pytest.mark.parametrize("attributes", [{}, {"mode": "IDF"}, {"mode": "TFIDF", "skip_count": 2}], ids=str)
def test_a_text_pipeline_takes_the_fast_path(attributes, executor_runs):
    model = build_text_model(**attributes)
    assert_matches_on_each_path(model, TEXTS, create_session(model))
    assert len(executor_runs) == 2


@pytest.mark.parametrize("attributes", [{"mark": 1}, {"pad": "red"}], ids=str)
def test_marks_and_padding_that_could_be_counted_prevent_fusion(attributes):
    model = build_text_model(**attributes)
    assert tenonrt.apply_passes(model, "TextVectorizerFusion").changes == []
    assert_matches_on_each_path(model, TEXTS, create_session(model))


def test_only_a_run_that_drops_a_stop_word_leaves_the_fast_path(executor_runs):
    model = build_text_model(stopwords=', stopwords=["the"]')
    session = create_session(model)
    oracle = create_onnxruntime_session(model)
    for texts in (TEXTS, TEXTS, np.array([["red"], ["THE"], ["fox"]], object), TEXTS):
        assert_same(session.run(None, {"x": texts}), oracle.run(None, {"x": texts}))
    assert len(executor_runs) == 2


@pytest.mark.parametrize(
    ("model", "x"),
    [(build_text_model(), TEXTS), (build_column_model(COLUMN_GRAPHS["imputer"]), COLUMNS)],
    ids=["text", "columns"],
)
def test_a_saved_model_has_no_internal_operator(model, x, tmp_path):
    path = tmp_path / "optimized.onnx"
    session = create_session(model, settings=tenonrt.SessionOptions(optimized_model_filepath=str(path)))
    assert_same(session.run(None, {"x": x}), create_onnxruntime_session(path).run(None, {"x": x}))
    for optimized in (session.get_optimized_model(), tenonrt.optimize_model(model).model):
        assert "tenonrt.internal" not in {node.domain for node in optimized.graph}


def test_a_model_file_cannot_use_an_internal_operator():
    model = parse_model("g (string[n] x) => (int64[n] y) { y = tenonrt.internal.FindIndices(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("tenonrt.internal", 1))
    with pytest.raises(tenonrt.errors.Error, match="its operator is internal"):
        create_session(model)
