"""Counts n-grams for TfIdfVectorizer. A cached plan needs it, so it defines no operator, which would import onnx."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from tenonrt.plugin import InvalidArgument, require_at_least
from tenonrt_ops.attributes import Attributes, HostArray, read_array, read_choice, read_typed_array, require_indices
from tenonrt_ops.text.ngram_trie import NgramTrie

_ONE = np.float32(1)  # `add.at` is far slower when it must cast.
_MIN_TRIE_TOKENS = 48
"""For fewer tokens, hashing each tuple is faster than the trie's NumPy calls."""


class NgramCounter:
    """The pool of n-grams as a hash table, whose keys are tokens for unigrams and tuples of tokens otherwise."""

    def __init__(self, attributes: Attributes) -> None:
        self._mode = read_choice(attributes, "mode", ("TF", "IDF", "TFIDF"))
        require_at_least(attributes["min_gram_length"], 1, "min_gram_length")
        require_at_least(attributes["max_gram_length"], attributes["min_gram_length"], "max_gram_length")
        require_at_least(attributes["max_skip_count"], 0, "max_skip_count")
        self._max_stride = attributes["max_skip_count"] + 1
        self.pool = read_typed_array(attributes, "pool_")
        starts, lengths = _locate_ngrams(read_array(attributes, "ngram_counts", np.int64), len(self.pool))
        columns = read_array(attributes, "ngram_indexes", np.int64, len(starts))
        require_indices(columns, np.inf, "ngram_indexes")
        self.output_size = int(columns.max()) + 1
        weights = read_array(attributes, "weights", np.float32, len(columns), 0)
        self._weights = np.ones(self.output_size, np.float32)
        self._weights[columns[: len(weights)]] = weights

        is_counted = (lengths >= attributes["min_gram_length"]) & (lengths <= attributes["max_gram_length"])
        self._tuple_lengths = np.unique(lengths[is_counted & (lengths > 1)]).tolist()
        tokens = self.pool.tolist()
        self._columns: dict[Any, int] = {}
        """Each column is stored plus 1, so that `filter(None, ...)` drops only absent n-grams."""
        for start, length, column in np.stack([starts, lengths, columns], 1)[is_counted].tolist():
            key = tokens[start] if length == 1 else tuple(tokens[start : start + length])
            self._columns[key] = column + 1
        self._trie = None
        if self._tuple_lengths:
            self._trie = NgramTrie(tokens, starts[is_counted], lengths[is_counted], columns[is_counted] + 1)

    def vectorize_rows(self, rows: Iterable[Sequence[Any]], row_count: int) -> HostArray:
        """Returns one row of weighted counts for each sequence of tokens."""
        if self._trie is None:
            offsets = self._find_offsets(rows)
        else:
            rows = list(rows)
            if sum(map(len, rows)) < _MIN_TRIE_TOKENS:
                offsets = self._find_offsets(rows)
            else:
                offsets = self._trie.find_offsets(rows, self._max_stride, self.output_size)
        return self._count_offsets(offsets, row_count)

    def _count_offsets(self, offsets: HostArray, row_count: int) -> HostArray:
        padded_counts = np.zeros(1 + row_count * self.output_size, np.float32)
        np.add.at(padded_counts, offsets, _ONE)
        counts = padded_counts[1:].reshape(row_count, self.output_size)
        return counts if self._mode == "TF" else self._apply_weights(counts)

    def _find_offsets(self, rows: Iterable[Sequence[Any]]) -> HostArray:
        """Returns `row_index * output_size + column + 1` for each occurrence of an n-gram."""
        get_column = self._columns.get
        columns: list[int] = []
        row_ends = []
        for tokens in rows:
            columns += filter(None, map(get_column, tokens))
            for length in self._tuple_lengths:
                for stride in range(1, min(self._max_stride, len(tokens)) + 1):
                    ngrams = zip(*[tokens[offset:] for offset in range(0, length * stride, stride)])
                    columns += filter(None, map(get_column, ngrams))
            row_ends.append(len(columns))
        offsets = np.fromiter(columns, np.int64, len(columns))
        if len(row_ends) > 1:
            offsets += np.repeat(np.arange(len(row_ends)) * self.output_size, np.diff(row_ends, prepend=0))
        return offsets

    @np.errstate(all="ignore")
    def _apply_weights(self, counts: HostArray) -> HostArray:
        return (np.minimum(counts, 1) if self._mode == "IDF" else counts) * self._weights

    def _find_unigram_offsets(self, x: HostArray) -> HostArray:
        """Like `_find_offsets` for the rows of a matrix, without a loop over them."""
        columns = np.fromiter(map(self._columns.get, x.ravel().tolist(), repeat(0)), np.int64, x.size).reshape(x.shape)
        row_offsets = np.arange(len(x))[:, None] * self.output_size
        return (columns + row_offsets)[columns > 0]

    def vectorize_tensor(self, x: HostArray) -> HostArray:
        if x.ndim == 2 and len(x) > 1 and not self._tuple_lengths:
            return self._count_offsets(self._find_unigram_offsets(x), len(x))
        return (
            self.vectorize_rows(x.tolist(), len(x)) if x.ndim == 2 else self.vectorize_rows([x.ravel().tolist()], 1)[0]
        )


def _locate_ngrams(ngram_counts: HostArray, pool_size: int) -> tuple[HostArray, HostArray]:
    """Returns the offset of each n-gram in the pool, and its length."""
    section_sizes = np.diff(ngram_counts, append=pool_size)
    lengths = np.arange(1, len(ngram_counts) + 1)
    if (
        not ngram_counts.size
        or not 0 <= ngram_counts[0] < pool_size
        or (section_sizes < 0).any()
        or (section_sizes % lengths).any()
    ):
        raise InvalidArgument(
            f"its ngram_counts {ngram_counts.tolist()} do not divide a pool of {pool_size} into whole n-grams"
        )
    lengths = np.repeat(lengths, section_sizes // lengths)
    return ngram_counts[0] + np.cumsum(lengths) - lengths, lengths
