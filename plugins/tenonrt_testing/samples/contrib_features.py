"""The operators of com.microsoft that converters of scikit-learn's models write. Only onnxruntime knows them."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

TEXTS = np.array([["The cat's 2 hats; a cat.", "größe 木木, ß"], ["", " a;;bc  def "]])


def make_tokenizer_sample(x: Any, **attributes: Any) -> Sample:
    return Sample("com.microsoft::Tokenizer", x, **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes)


SAMPLES = [
    *(
        make_tokenizer_sample(TEXTS, tokenexp=pattern, mincharnum=shortest, mark=shortest - 1)
        for pattern in (r"[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\pL+", "c|cat|a", "^.|.$")
        for shortest in (1, 2)
    ),
    *(
        make_tokenizer_sample(TEXTS, separators=separators, mincharnum=shortest)
        for separators in ([" "], [" ", r"\.", "[;,]"], [";|; a", "木"])
        for shortest in (1, 3)
    ),
    make_tokenizer_sample(TEXTS[0], tokenexp="."),
    make_tokenizer_sample(TEXTS, separators=[""], mark=1),
    make_tokenizer_sample(TEXTS, tokenexp="z", mark=1),
    make_tokenizer_sample(np.array(["baab a"]), tokenexp="a*").gives(
        np.array([["aa", "a"]], object), because="a token is not empty"
    ),
    *(make_tokenizer_sample(np.empty(shape, str), separators=[" "]) for shape in [(0,), (2, 0), (0, 2)]),
    make_tokenizer_sample(TEXTS).refused("exactly one of"),
    make_tokenizer_sample(TEXTS, tokenexp="(").refused("not in RE2's syntax"),
    make_tokenizer_sample(TEXTS, tokenexp=".", mincharnum=2).refused("mincharnum must be 1"),
    make_tokenizer_sample(TEXTS, separators=[1]).refused("'separators' is"),
    make_tokenizer_sample(TEXTS[None], tokenexp="a").refused("rank 1 or 2"),
    *(
        Sample("com.microsoft::CDist", tensor(rows, 4), tensor(3, 4, low=0), metric=metric).over(np.float32, np.float64)
        for metric in ("euclidean", "sqeuclidean")
        for rows in (1, 5)
    ),
    Sample("com.microsoft::CDist", [[1e4, 1]], [[1e4, 1.5]]).gives(
        np.array([[0.25]], np.float32), because="0.5 squared"
    ),
    Sample("com.microsoft::CDist", tensor(2, 4), tensor(3, 5)).refused("numbers of columns"),
    Sample("com.microsoft::CDist", tensor(2, 4), tensor(3, 4), metric="cosine").refused("'metric' is 'cosine'"),
    *(
        Sample("com.microsoft::MurmurHash3", x, seed=seed, positive=positive).over(*dtypes)
        for x, dtypes in [(extremes(3, 4), ["i4", "u4", "i8", "u8", "f4", "f8"]), (tensor(5, 6), ["O"]), (TEXTS, [])]
        for seed, positive in [(0, 0), (42, 1)]
    ),
    *(Sample("com.microsoft::MurmurHash3", tensor(*shape), positive=1).over("i8", "O") for shape in [(), (0, 2)]),
]
