"""The patterns that Tokenizer matches without RE2, and their near misses, give onnxruntime's tokens."""

import numpy as np
import onnx
import pytest

from tenonrt_contrib.text import splitters
from tests.support.models import assert_matches_onnxruntime, parse_model

PATTERNS = [
    *(r"[a-zA-Z0-9_]+", r"\w+", r"\b\w\w+\b", r"\b\w+\b", r"\d{2,}", r"[\w'\-]+", r"[a-c][a-c]{2,}", r"[!-/]+"),
    *(r"[a-z ]+", r"[^a]+", r"\b\d+\b", r"\b\w+", r"\w\d+", r"[a-zé]+", r"[[:alpha:]]+"),
    *(r"\S+", r"\pL{2,}", r"[^\s,]+", r"\p{Han}+", r"[^]a]+", r"\W+"),
    *(r"\w+|[^\w\s]", r"a|ab|abc", r"\w+(?:'\w+)?", r"(?i)z\B|\b[ab]*", r"[[:digit:].]+|\pL\PZ", r"\^|\.\S"),
    *(r"^\w+", r"\w+$", r"\A.", r"a.", r"a \w", r"a\ ?", r"a\x20?", r"a\040?", r"a\s?", r"a[[:space:]]?", r"a[] ]?"),
]
SEPARATORS = [[" "], [" ", r"\.", ",", "-", "é", "\n", r"\^", r"\\"], ["."], [", ", " "], [r"\d"]]
SEPARATORS += [[" ", "[.]", "^a", "b$"], [" ", "a*"]]
ALPHABET = list("aabbcZ019_  .,-'^\\\n\x1cé語")
TEXTS = np.array(["".join(row) for row in np.random.default_rng(0).choice(ALPHABET, (30, 40))], object)


@pytest.mark.parametrize("min_length", [1, 3])
@pytest.mark.parametrize("pattern", [*PATTERNS, *SEPARATORS], ids=str)
def test_tokens_match_onnxruntime(pattern, min_length):
    model = parse_model(f"""g (string[n] x) => (string[n,m] y) {{
        y = com.microsoft.Tokenizer<mark=0, mincharnum={min_length}, pad_value="#">(x) }}""")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    name = "tokenexp" if isinstance(pattern, str) else "separators"
    model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, pattern))
    assert_matches_onnxruntime(model, {"x": TEXTS})


def test_word_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(splitters, "_MAX_CACHED_WORDS", 4)
    cache = splitters._WordCache(list)
    text = " ".join([*map(str, range(50)), "x" * 100])
    assert cache.split_text(text) == list(text.replace(" ", ""))
    assert 0 < len(cache) <= 4
    assert "x" * 100 not in cache
