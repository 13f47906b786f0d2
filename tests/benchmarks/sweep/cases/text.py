"""Strings and categories."""

import numpy as np

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.operands import (
    draw_choices,
    draw_integers,
)

WORDS = [f"word{index}" for index in range(200)]
_SENTENCES = [" ".join(WORDS[start : start + 12]).capitalize() for start in range(0, 180, 3)]


def list_cases(size):
    words = draw_choices(WORDS, size.samples)
    sentences = draw_choices(_SENTENCES, size.samples)
    indices = range(len(WORDS))
    unigrams = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    return [
        Case("RegexFullMatch", words, pattern=r"word1\d+"),
        Case("StringConcat", words, words),
        Case("StringNormalizer", words, case_change_action="UPPER", stopwords=["the"], locale="C"),
        Case("StringSplit", sentences).replace(output_count=2),
        Case(
            "TfIdfVectorizer",
            draw_choices(WORDS, size.samples, 12),
            mode="TF",
            pool_strings=WORDS,
            ngram_indexes=indices,
            **unigrams,
        ),
        make_contrib_case("Tokenizer", sentences, tokenexp="[a-zA-Z0-9_]+", mark=0, mincharnum=1, pad_value="#"),
        make_contrib_case("MurmurHash3", words, positive=1),
        make_contrib_case("MurmurHash3", draw_integers(8 * size.samples, dtype=np.int32), positive=1).replace(
            variant="integers"
        ),
    ]
