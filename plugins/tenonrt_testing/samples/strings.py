"""The string operators, and TfIdfVectorizer."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor

WORDS = np.array(["Monday", "tuesday", "THE", "the", "Größe"])
TEXTS = np.array([["a,b,,c", "größe,木"], [",", " two  words "]])
NEEDS_A_LOCALE = "onnxruntime needs the locale to be installed, but the result is defined without one"
POOL = {"pool_int64s": [0, 1, 2, 0, 1, 1, 1, 2, 0, 0, 1, 2, 1, 1, 1], "ngram_counts": [0, 3, 9]}


def make_tfidf_sample(x: Any, low: int = 1, high: int = 3, skip: int = 0, **changes: Any) -> Sample:
    attributes = {"mode": "TF", "min_gram_length": low, "max_gram_length": high, "max_skip_count": skip}
    attributes |= {**POOL, "ngram_indexes": [4, 0, 7, 1, 9, 2, 3, 5]} | changes
    sample = Sample("TfIdfVectorizer", x, **{name: value for name, value in attributes.items() if value is not None})
    return sample if isinstance(x, np.ndarray) else sample.over(np.int64, np.int32)


def make_tokens(*shape: int) -> Any:
    return tensor(*shape, low=0, high=3)


SAMPLES = [
    *(Sample("StringConcat", tensor(*a), tensor(*b)) for a, b in [((2, 1, 3), (4, 1)), ((), ()), ((0, 2), (2,))]),
    Sample("StringConcat", tensor(2), tensor(3)).refused("do not broadcast"),
    *(
        Sample("RegexFullMatch", tensor(*shape), pattern=pattern)
        for shape in [(5, 6), (0,)]
        for pattern in ("a|te", "(?i)a.*", r"[a-z]+ \S+", ".")
    ),
    *(
        Sample("RegexFullMatch", x, pattern=pattern).trusting("onnxruntime", because="'RE2 regex syntax is used'")
        for x in (tensor(5, 6), tensor())
        for pattern in (r"\w+", r"\pL+", "[[:upper:]].", r"\p{Han}", r"\Qa\E")
    ),
    Sample("RegexFullMatch", tensor(2), pattern=r"(a)\1").refused("not in RE2's syntax"),
    *(Sample("StringSplit", TEXTS, delimiter=delimiter).outputs(2) for delimiter in (",", ",,", "", "ö")),
    *(Sample("StringSplit", TEXTS, delimiter=",", maxsplit=limit).outputs(2) for limit in (0, 1, 9)),
    Sample("StringSplit", tensor(0, 2)).outputs(2),
    Sample("StringSplit", np.array("a b")).gives(
        np.array(["a", "b"], object), 2, because="it 'has one additional rank'"
    ),
    Sample("StringSplit", np.array([" a\tb c ", ""]), maxsplit=1).gives(
        np.array([["a", "b c"], ["", ""]], object),
        [2, 0],
        because="any whitespace separates, and 'leading or trailing whitespace is removed'",
    ),
    *(
        Sample("StringNormalizer", WORDS.reshape(*rows, -1), **attributes).gives(
            np.array(words, object).reshape(*rows, -1), because=NEEDS_A_LOCALE
        )
        for rows in [(), (1,)]
        for attributes, words in list[tuple[dict[str, Any], list[str]]](
            [
                ({}, WORDS.tolist()),
                ({"stopwords": ["The", "GRÖßE"], "locale": "xx_YY"}, ["Monday", "tuesday"]),
                ({"stopwords": ["the", "monday"], "is_case_sensitive": 1}, ["Monday", "tuesday", "THE", "Größe"]),
                ({"stopwords": ["the"], "case_change_action": "UPPER"}, ["MONDAY", "TUESDAY", "GRÖßE"]),
                ({"stopwords": WORDS.tolist()}, [""]),
            ]
        )
    ),
    *(
        Sample(
            "StringNormalizer", np.array(["Straße", "İΣΑΣ", "", "ᾳŉ é"]), case_change_action=action, locale="C.UTF-8"
        ).trusting("onnxruntime", because="it only changes case: the reference also drops accents and empty strings")
        for action in ("LOWER", "UPPER")
    ),
    Sample("StringNormalizer", tensor(2, 2)).refused("number of rows"),
    Sample("StringNormalizer", WORDS, case_change_action="TITLE").refused("case_change_action is 'TITLE'"),
    *(
        make_tfidf_sample(make_tokens(3, 40), low, high, skip)
        for low, high in [(1, 1), (1, 3), (2, 2), (2, 5), (3, 3)]
        for skip in (0, 2)
    ),
    *(make_tfidf_sample(make_tokens(*shape), skip=5) for shape in [(12,), (1,), (2, 2)]),
    *(
        make_tfidf_sample(x).gives(
            lambda x: np.zeros((*x.shape[:-1], 10)), because="the shape is [N, max(ngram_indexes) + 1]"
        )
        for x in (make_tokens(0), make_tokens(2, 0), make_tokens(0, 3))
    ),
    *(
        make_tfidf_sample(make_tokens(3, 20), mode=mode, **weights).trusting(
            "onnxruntime", because="weights are of 'each n-gram in pool'"
        )
        for mode in ("TF", "IDF", "TFIDF")
        for weights in list[dict[str, Any]]([{}, {"weights": [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5]}])
    ),
    make_tfidf_sample(make_tokens(2, 30), ngram_counts=[0, 0], pool_int64s=[0, 1, 2, 2], ngram_indexes=[1, 0]),
    make_tfidf_sample(
        tensor(2, 60),
        skip=1,
        pool_int64s=None,
        pool_strings=["a", "木", "a", "Ab", "", "a"],
        ngram_counts=[0, 2],
        ngram_indexes=[3, 1, 0, 2],
    ).over(object),
    make_tfidf_sample(WORDS).refused("its keys are"),
    make_tfidf_sample(make_tokens(2, 2, 2)).refused(r"must be \[rows, tokens\]"),
    make_tfidf_sample(make_tokens(4), ngram_counts=[0, 2, 9]).refused("whole n-grams"),
    make_tfidf_sample(make_tokens(4), ngram_indexes=[0, 1]).refused("'ngram_indexes' has 2 entries, but must have 8"),
    make_tfidf_sample(make_tokens(4), 2, 1).refused("max_gram_length must be at least 2"),
    make_tfidf_sample(make_tokens(4), mode="BM25").refused("mode is 'BM25'"),
]
