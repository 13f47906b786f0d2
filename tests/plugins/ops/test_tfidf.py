"""TfIdfVectorizer gives onnxruntime's counts for few tokens, which it hashes, and for many, which go through a trie."""

import numpy as np
import onnx
import pytest

from tests.support.models import REFERENCE, assert_matches_onnxruntime, parse_model


@pytest.mark.parametrize("rare_token_count", [0, 1100], ids=["dense transitions", "sparse transitions"])
@pytest.mark.parametrize(("min_length", "max_length", "skip_count"), [(1, 3, 0), (2, 2, 2), (3, 3, 1), (1, 1, 1)])
def test_counts_match_onnxruntime(min_length, max_length, skip_count, rare_token_count):
    rng = np.random.default_rng(0)
    unigrams = np.arange(1, 4 + rare_token_count)
    bigrams, trigrams = (np.unique(rng.integers(0, 5, (12, length)), axis=0) for length in (2, 3))
    pool = np.concatenate([unigrams, bigrams.ravel(), trigrams.ravel()])
    attributes = {
        "mode": "TF",
        "min_gram_length": min_length,
        "max_gram_length": max_length,
        "max_skip_count": skip_count,
        "pool_int64s": pool.tolist(),
        "ngram_counts": [0, len(unigrams), len(unigrams) + bigrams.size],
        "ngram_indexes": rng.permutation(len(unigrams) + len(bigrams) + len(trigrams)).tolist(),
    }
    model = parse_model("g (int64[n,m] x) => (float[n,k] y) { y = TfIdfVectorizer(x) }")
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*pair) for pair in attributes.items())
    feeds = [{"x": rng.integers(-1, 6, shape)} for shape in [(1, 30), (3, 12), (1, 200), (40, 9), (60, 1)]]
    assert_matches_onnxruntime(model, *feeds, providers=[REFERENCE])
