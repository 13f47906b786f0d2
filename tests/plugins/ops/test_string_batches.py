"""Each string operator's bulk algorithms agree with onnxruntime, on the executor and on the fast path."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt_ops.text.full_match import FullMatcher

ALPHABET = "ab1_ .-\n\v]é٣😀"


def draw_strings(count, max_length):
    generator = random.Random(count)
    return np.array(
        ["".join(generator.choices(ALPHABET, k=generator.randint(0, max_length))) for _ in range(count)], object
    )


def assert_matches_onnxruntime(op_type, x, domain="", **attributes):
    node = onnx.helper.make_node(op_type, ["x"], ["y"], domain=domain, **attributes)
    x_info = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.STRING, [None] * x.ndim)
    graph = onnx.helper.make_graph([node], "g", [x_info], [onnx.ValueInfoProto(name="y")])
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    (expected,) = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"x": x})
    session = tenonrt.InferenceSession(model, providers=["CPUExecutionProvider"])
    for options in (tenonrt.RunOptions(), None):
        np.testing.assert_array_equal(session.run(None, {"x": x}, options)[0], expected, strict=True)


@pytest.mark.parametrize(
    "pattern",
    [
        *("", "a.*", r"\d+", r"^\w{1,2}b?", r"\W*a$", "[^a-b]+", r"[\d.-]{2}", r"[\]a]*", "é.", r"\D{2,}", "a{,1}"),
        *(r"\s+", "[[:alpha:]]+", r"\pL+", "(a|b)*1?", "(?i)A.*", "a$\n", ".*a.*", "[]a]+", "[a-b-1]+"),
    ],
)
def test_regex_full_match(pattern):
    assert_matches_onnxruntime("RegexFullMatch", draw_strings(3000, 3).reshape(2, -1), pattern=pattern)


@pytest.mark.parametrize(
    "pattern",
    ["", "^$", "ab", "a.*", r"\d+", r"^\w{1,2}b$", r"a?\W", "[^a-b]{2,}1", r"[\d.-]{2}", r"[\]a]*", "é?a", "a{0}b"],
)
def test_regex_full_match_of_many_ascii_strings(pattern):
    x = np.array([text.encode("ascii", "ignore").decode() for text in draw_strings(3000, 5)], object)
    assert FullMatcher(pattern)._bulk_matcher.match_strings(x.tolist()).any()
    assert_matches_onnxruntime("RegexFullMatch", x, pattern=pattern)
    x[7] = "a\0b"
    assert_matches_onnxruntime("RegexFullMatch", x, pattern=pattern)


@pytest.mark.parametrize("pattern", ["(a+)+b", "a*a*a*b", ".*.{1,9}b", "(a|a)b"])
def test_a_pattern_that_could_backtrack_is_left_to_re2(pattern):
    assert FullMatcher(pattern)._linear_pattern is None


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("prefix", ["", "01234567"])
def test_murmur_hash(count, positive, prefix):
    x = prefix + draw_strings(count, 13)
    ascii_strings = np.array([text.encode("ascii", "ignore").decode() for text in x], object)
    for strings in (x, ascii_strings, np.array([text.replace("a", "\0") for text in x], object)):
        assert_matches_onnxruntime("MurmurHash3", strings, "com.microsoft", positive=positive, seed=-7)


@pytest.mark.parametrize("mode", ["TF", "IDF"])
def test_tfidf_of_unigrams(mode):
    unigrams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    x = draw_strings(120, 1).reshape(4, -1)
    assert_matches_onnxruntime(
        "TfIdfVectorizer", x, mode=mode, pool_strings=["a", "é", "b"], ngram_indexes=[3, 0, 1], **unigrams
    )
