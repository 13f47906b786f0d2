"""Matches a pool of n-grams against many tokens at once, with a few NumPy calls for each n-gram length."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from tenonrt_ops.attributes import HostArray

_MAX_DENSE_TRANSITIONS = 1 << 20


class _Level:
    """The prefixes of one length. A prefix's state is its rank plus 1, and the state 0 stands for no match."""

    def __init__(self, sorted_keys: HostArray, key_limit: int) -> None:
        self.labels = np.zeros(len(sorted_keys) + 1, np.int64)
        """For each state, the label of the n-gram that ends there, or 0."""
        self._keys = np.append(sorted_keys, key_limit)  # The sentinel keeps every rank in range.
        self._dense_states = None
        if key_limit <= _MAX_DENSE_TRANSITIONS:
            self._dense_states = np.zeros(key_limit, np.int64)
            self._dense_states[sorted_keys] = np.arange(1, len(sorted_keys) + 1)

    def find_states(self, keys: HostArray) -> HostArray:
        if self._dense_states is not None:
            return self._dense_states.take(keys)
        ranks = self._keys.searchsorted(keys)
        return np.where(self._keys.take(ranks) == keys, ranks + 1, 0)


class NgramTrie:
    def __init__(self, pool: list[Any], starts: HostArray, lengths: HostArray, labels: HostArray) -> None:
        """N-gram `i` is `pool[starts[i] : starts[i] + lengths[i]]`, and has the positive label `labels[i]`."""
        self._token_ids = {token: index for index, token in enumerate(dict.fromkeys(pool), 1)}
        self._radix = len(self._token_ids) + 1
        pool_ids = self._encode_rows([pool], len(pool))
        states = pool_ids[starts]
        self._unigram_labels = np.zeros(self._radix, np.int64)
        self._unigram_labels[states[lengths == 1]] = labels[lengths == 1]
        self._levels: list[_Level] = []
        state_count = self._radix
        for depth in range(1, lengths.max()):
            is_longer = lengths > depth
            keys = states[is_longer] * self._radix + pool_ids[starts[is_longer] + depth]
            sorted_keys, ranks = np.unique(keys, return_inverse=True)
            states[is_longer] = ranks + 1
            level = _Level(sorted_keys, state_count * self._radix)
            level.labels[states[lengths == depth + 1]] = labels[lengths == depth + 1]
            self._levels.append(level)
            state_count = len(level.labels)

    def find_offsets(self, rows: Sequence[Sequence[Any]], max_stride: int, row_size: int) -> HostArray:
        """Returns `row_index * row_size + label` for each occurrence of an n-gram in `rows`."""
        token_counts = list(map(len, rows))
        token_ids = self._encode_rows(rows, sum(token_counts))
        row_offsets = np.arange(0, len(rows) * row_size, row_size).repeat(token_counts) if len(rows) > 1 else None
        matches = [self._unigram_labels.take(token_ids)]
        for stride in range(1, min(max_stride, max(token_counts)) + 1):
            matches += self._match_stride(token_ids, row_offsets, stride)
        if row_offsets is None:
            labels = np.concatenate(matches)
            return labels[labels.nonzero()]
        return np.concatenate([(row_offsets[: len(labels)] + labels).compress(labels > 0) for labels in matches])

    def _match_stride(self, token_ids: HostArray, row_offsets: HostArray | None, stride: int) -> Iterator[HostArray]:
        """Yields, for each length from 2, the label of the n-gram that starts at each token, or 0."""
        states = token_ids
        for depth, level in enumerate(self._levels, 1):
            next_ids = token_ids[depth * stride :]
            count = len(next_ids)
            if row_offsets is not None:
                next_ids = np.where(row_offsets[:count] == row_offsets[depth * stride :], next_ids, 0)
            states = level.find_states(states[:count] * self._radix + next_ids)
            yield level.labels.take(states)

    def _encode_rows(self, rows: Sequence[Sequence[Any]], token_count: int) -> HostArray:
        """A token that is not in the pool gets the id 0. The tokens of a row that is a string are its characters."""
        if isinstance(rows[0], str):
            text = "".join(map(str, rows))
            code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
            return self._character_ids.take(code_points, mode="clip")
        return np.fromiter(map(self._token_ids.get, chain.from_iterable(rows), repeat(0)), np.int64, token_count)

    @cached_property
    def _character_ids(self) -> HostArray:
        """The id of each code point, and a last 0 for all larger ones."""
        ids = {ord(token): token_id for token, token_id in self._token_ids.items() if len(token) == 1}
        table = np.zeros(max(ids, default=0) + 2, np.int64)
        table[list(ids)] = list(ids.values())
        return table
