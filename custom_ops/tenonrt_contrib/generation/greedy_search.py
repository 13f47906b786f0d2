"""Greedy search: one sequence for each batch entry, extended by its best token."""

from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace
from tenonrt_contrib.generation.parameters import SearchAttributes
from tenonrt_contrib.generation.row_operations import find_smallest_keys
from tenonrt_contrib.generation.scores import to_descending_keys
from tenonrt_contrib.generation.search import SearchStrategy, Selection


class GreedySearch(SearchStrategy):
    """Its state is whether each entry is active."""

    def __init__(self, attributes: SearchAttributes) -> None:
        self._attributes = attributes

    def create_state(self, xp: Namespace, logits: Array, batch_size: Dim, max_length: Dim) -> Sequence[Array]:
        return [xp.broadcast_to(xp.constant(True, bool), [batch_size, 1])]

    def select_tokens(
        self, xp: Namespace, state: Sequence[Array], scores: Array, sequences: Array, length: Array
    ) -> Selection:
        return self._pad_finished_entries(xp, state[0], find_smallest_keys(xp, to_descending_keys(xp, scores), 1))

    def _pad_finished_entries(self, xp: Namespace, was_active: Array, tokens: Array) -> Selection:
        """The pad token replaces the EOS token and all later ones."""
        is_active = was_active & ~xp.equal(tokens, self._attributes.eos_token_id)
        padded_tokens = xp.cast(xp.where(is_active, tokens, self._attributes.pad_token_id), np.int32)
        return Selection(padded_tokens, is_active, [is_active])
