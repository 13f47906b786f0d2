"""Common first calls, and classifiers with steps in Python, import neither onnx nor a compiler."""

import pickle

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._cache.entry_key import scan_installation
from tenonrt._plugins import registry
from tenonrt._plugins.provider_listing import load_provider_factories
from tests.support.compiler import generate_floats
from tests.support.models import assert_same
from tests.support.plan_cache import is_served_by_cache, load_from_cache
from tests.support.plugin_installation import run_python

pytestmark = pytest.mark.usefixtures("plans_directory")

_CLASSIFIER = """(float[n,2] x) => ({0}[n] label, seq(map({0}, float)) probabilities) {{
    label, scores = ai.onnx.ml.LinearClassifier<coefficients = [1.0, 2.0, -3.0, 1.0], intercepts = [0.5, 0.0], {1}>(x)
    probabilities = ai.onnx.ml.ZipMap<{2}>(scores) }}"""
_STRING_LABELS = 'classlabels_strings = ["a", "b"]'
_VECTORIZER = """TfIdfVectorizer<mode = "TFIDF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 0,
    pool_strings = ["aa", "bb", "aa", "bb"], ngram_counts = [0, 2], ngram_indexes = [0, 1, 2],
    weights = [0.5, 2.0, 3.0]>"""
_TEXT_PIPELINE = """(string[n] x) => (float[n,3] y) {{
    words = StringNormalizer<case_change_action = "LOWER", stopwords = ["the"]>(x)
    tokens = com.microsoft.Tokenizer<mark = 0, mincharnum = 1, pad_value = "#", {0}>(words)
    y = {1}(tokens) }}"""
_TEXTS = {"x": np.array(["Aa bb, aa", "cc BB " * 30], object)}
CASES = {
    "tokens": (
        f"(string[n,m] x) => (float[n,3] y) {{ y = {_VECTORIZER}(x) }}",
        {"x": np.array([["aa", "bb", "cc"], ["bb", "bb", "aa"]], object)},
    ),
    "text by a pattern": (_TEXT_PIPELINE.format('tokenexp = "[a-z]+"', _VECTORIZER), _TEXTS),
    "text by separators": (_TEXT_PIPELINE.format('separators = [" ", ",+"]', _VECTORIZER), _TEXTS),
    "integer labels": (
        _CLASSIFIER.format("int64", "classlabels_ints = [3, 7]", "classlabels_int64s = [3, 7]"),
        {"x": generate_floats(5, 2)},
    ),
    "string labels": (_CLASSIFIER.format("string", _STRING_LABELS, _STRING_LABELS), {"x": generate_floats(5, 2)}),
    "string inputs": (
        """(string[n] x) => (float[n] y) {
        y = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_floats = [1.0, 2.0]>(x) }""",
        {"x": np.array(["b", "c", "a"], object)},
    ),
    "map input": (
        """(map(string, float) x) => (float[1,2] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }""",
        {"x": {"b": 2.0, "c": 1.0}},
    ),
}
_SCRIPT = """
import pickle, sys, tenonrt
results = [tenonrt.get_available_providers(), tenonrt.get_all_providers(), tenonrt.get_device()]
for path, feeds in pickle.loads(open(sys.argv[1], "rb").read()):
    session = tenonrt.InferenceSession(path)
    results += [session.run(None, feeds), session.run(None, feeds), session.run(None, feeds, tenonrt.RunOptions())]
assert not {"onnx", "onnx_ir", "llvmlite"} & sys.modules.keys()
open(sys.argv[1], "wb").write(pickle.dumps(results))
"""
_COUNT_SCRIPT = """
import logging, pickle, sys, numpy
initial = set(sys.modules)
import tenonrt
print(*sys.modules.keys() - initial)
tenonrt.InferenceSession(sys.argv[1]).run(None, {"x": numpy.ones(3, numpy.float32)})
print(*sys.modules.keys() - initial)
modules = [module for name, module in sys.modules.items() if name.startswith("tenonrt")]
values = [value for module in modules for value in vars(module).values()]
print(*(value.__name__ for value in values if isinstance(value, type) and hasattr(value, "__dataclass_fields__")))
"""
_WARM_LIBRARIES = set("array concurrent copy ctypes dataclasses gc heapq importlib mmap numpy queue zlib".split())
"""Besides what NumPy, `pickle` and `logging` import."""


def save_model(path, text):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1]> model '
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path


def test_a_new_process_lists_providers_and_runs_classifiers_without_onnx(tmp_path):
    jobs = [(save_model(tmp_path / f"{name}.onnx", text), feeds) for name, (text, feeds) in CASES.items()]
    expected = [tenonrt.InferenceSession(path).run(None, feeds) for path, feeds in jobs]
    exchange_path = tmp_path / "exchange.pickle"
    exchange_path.write_bytes(pickle.dumps(jobs))
    run_python("-c", _SCRIPT, exchange_path)
    available, installed, device, *results = pickle.loads(exchange_path.read_bytes())
    assert available == tenonrt.get_available_providers()
    assert installed == tenonrt.get_all_providers()
    assert device == tenonrt.get_device()
    assert len(results) == 3 * len(expected)
    for index, actual in enumerate(results):
        assert_same(actual, expected[index // 3])


def test_a_stored_text_pipeline_plans_again_for_a_stop_word(tmp_path):
    path = save_model(tmp_path / "model.onnx", CASES["text by a pattern"][0])
    tenonrt.InferenceSession(path)
    feeds = {"x": np.array(["the", "aa bb"], object)}
    assert_same(load_from_cache(path).run(None, feeds), [np.array([[0.5, 2, 3]], np.float32)])


@pytest.mark.parametrize("variable", ["TENONRT_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_warm_start_imports_few_modules(tmp_path, monkeypatch, plans_directory, variable):
    """Each module costs a few tenths of a millisecond, and each data class about one."""
    path = save_model(tmp_path / "model.onnx", "(float[n] x) => (float[n] y) { y = Relu(x) }")
    tenonrt.InferenceSession(path)
    if variable == "XDG_CACHE_HOME":
        (tmp_path / "tenonrt").symlink_to(plans_directory.parent)
        monkeypatch.setenv(variable, str(tmp_path))
        monkeypatch.delenv("TENONRT_CACHE_DIR")
    imported, added, data_classes = (set(line.split()) for line in run_python("-c", _COUNT_SCRIPT, path).splitlines())
    own_modules = {name for name in added if name.startswith("tenonrt")}
    assert {name.partition(".")[0] for name in added - own_modules if not name.startswith("_")} <= _WARM_LIBRARIES
    assert len(imported & own_modules) <= 50
    assert len(own_modules) <= 105
    assert len(data_classes) <= 17


def test_a_stored_step_that_fails_raises_the_operators_error(tmp_path):
    text = '(int64[n] x) => (string[n] y) <string[2] labels = {"a", "b"}> { y = Gather(labels, x) }'
    path = save_model(tmp_path / "model.onnx", text)
    with pytest.raises(tenonrt.InvalidArgument) as expected:
        tenonrt.InferenceSession(path).run(None, {"x": np.array([2])})
    session = load_from_cache(path)
    assert session.run(None, {"x": np.array([1])})[0].tolist() == ["b"]
    assert is_served_by_cache(session)
    with pytest.raises(type(expected.value)) as actual:
        session.run(None, {"x": np.array([2])})
    assert str(actual.value) == str(expected.value)


def test_the_listing_agrees_with_the_registry_or_defers_to_it(monkeypatch):
    entry_points = scan_installation().entry_points
    assert list(load_provider_factories(entry_points)) == list(registry.get_registry().providers)
    assert load_provider_factories([*entry_points, ("broken", "missing_plugin_module")]) is None
    assert load_provider_factories([*entry_points, ("twin", "tenonrt_cpu")]) is None
    monkeypatch.setenv("TENONRT_DISABLED_PLUGINS", "cpu")
    assert "CPUExecutionProvider" not in load_provider_factories(entry_points)
