"""Beam search. A beam's score is the sum of the processed log-probabilities of its tokens.

No result of a batch entry depends on another entry.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, assume_at_least
from tenonrt_contrib.generation.parameters import MAX_BEAM_COUNT, SearchAttributes, SearchInputs, require_token_id
from tenonrt_contrib.generation.row_operations import (
    find_smallest_keys,
    make_row_indices,
    take_from_rows,
)
from tenonrt_contrib.generation.scores import MAX_SORT_KEY, compute_log_softmax, compute_softmax, to_descending_keys
from tenonrt_contrib.generation.search import SearchResult, SearchStrategy, Selection

_DUPLICATE_BEAM_SCORE = -1e9
"""The initial score of all beams but an entry's first, so that the first step does not select one token repeatedly."""


class _Hypotheses(NamedTuple):
    """`beam_count` slots for each entry's finished sequences."""

    tokens: Array
    """`[batch, slot, max_length]`, with padding in place of the EOS token."""
    scores: Array
    """`[batch, slot]`, after the length penalty."""
    keys: Array
    """The sort keys of `scores`, with `MAX_SORT_KEY` for an empty slot."""


class BeamSearch(SearchStrategy):
    """Its state is the source rows, whether each entry is active, the beams' scores, and the best `_Hypotheses`."""

    def __init__(
        self,
        xp: Namespace,
        inputs: SearchInputs,
        attributes: SearchAttributes,
        *,
        records_scores: bool,
        records_no_speech_probs: bool,
    ) -> None:
        self.beam_count = inputs.read_size(xp, "num_beams", MAX_BEAM_COUNT)
        self._return_count = inputs.read_size(xp, "num_return_sequences", self.beam_count)
        self._length_penalty = inputs.read_scalar(xp, "length_penalty", np.float32, 1)
        self._attributes = attributes
        self._records_scores = records_scores
        self._records_no_speech_probs = records_no_speech_probs

    def create_state(self, xp: Namespace, logits: Array, batch_size: Dim, max_length: Dim) -> Sequence[Array]:
        row_count, vocab_size = logits.shape
        if not assume_at_least(vocab_size, 2):
            raise InvalidArgument(f"its vocabulary has {vocab_size} tokens, but beam search needs at least 2")
        self.no_speech_probs = xp.broadcast_to(xp.constant(0, np.float32), [batch_size])
        if self._records_no_speech_probs:
            token_id = require_token_id("no_speech_token_id", self._attributes.no_speech_token_id, vocab_size)
            probabilities = compute_softmax(xp, xp.take(logits, xp.arange(batch_size) * self.beam_count, 0))
            self.no_speech_probs = xp.reshape(xp.slice(probabilities, 1, token_id, 1), [batch_size])

        shape = [batch_size, self.beam_count]
        is_active = xp.broadcast_to(xp.constant(True, bool), [batch_size, 1])
        beam_scores = xp.where(xp.arange(self.beam_count) > 0, _DUPLICATE_BEAM_SCORE, xp.constant(0, np.float32))
        hypotheses = _Hypotheses(
            xp.broadcast_to(xp.constant(0, np.int32), [*shape, max_length]),
            xp.broadcast_to(xp.constant(0, np.float32), shape),
            xp.broadcast_to(xp.constant(MAX_SORT_KEY, np.int32), shape),
        )
        return [xp.arange(row_count), is_active, xp.broadcast_to(beam_scores, shape), *hypotheses]

    def get_source_rows(self, state: Sequence[Array]) -> Array:
        return state[0]

    def compute_scores(self, xp: Namespace, logits: Array) -> Array:
        return compute_log_softmax(xp, logits)

    def select_tokens(
        self, xp: Namespace, state: Sequence[Array], scores: Array, sequences: Array, length: Array
    ) -> Selection:
        """With `records_scores` it records the score of each continuation of each beam, or 0 in a finished entry."""
        _, was_active, beam_scores, *hypothesis_arrays = state
        batch_size, beam_count = beam_scores.shape
        row_count, vocab_size = scores.shape
        shape = [batch_size, beam_count, vocab_size]
        scores = xp.reshape(scores, shape) + xp.reshape(beam_scores, [batch_size, beam_count, 1])
        records = [xp.where(xp.reshape(was_active, [batch_size, 1, 1]), scores, 0)] if self._records_scores else []

        # Each beam has one EOS continuation, so at least `beam_count` of these candidates continue.
        flat_shape = [batch_size, beam_count * vocab_size]
        candidates = find_smallest_keys(xp, xp.reshape(to_descending_keys(xp, scores), flat_shape), 2 * beam_count)
        candidate_scores = take_from_rows(xp, xp.reshape(scores, flat_shape), candidates)
        candidate_beams = xp.divide(candidates, xp.constant(vocab_size, np.int64))
        candidate_rows = make_row_indices(xp, batch_size) * beam_count + candidate_beams
        candidate_tokens = candidates - candidate_beams * vocab_size
        is_eos = xp.equal(candidate_tokens, self._attributes.eos_token_id)

        # An EOS token finishes a sequence only if it is among the best `beam_count` candidates.
        best_rows, best_scores, is_finished = (
            xp.slice(x, 1, 0, beam_count) for x in (candidate_rows, candidate_scores, is_eos & was_active)
        )
        best_scores = self._apply_length_penalty(xp, best_scores, length)
        finished = _create_hypotheses(xp, xp.take(sequences, best_rows, 0), best_scores, is_finished)
        hypotheses = _merge_hypotheses(xp, _Hypotheses(*hypothesis_arrays), finished, beam_count)
        is_active = was_active & self._can_improve(xp, hypotheses, xp.slice(best_scores, 1, 0, 1))

        ranks = find_smallest_keys(xp, xp.cast(is_eos, np.int32), beam_count)  # Of the first that continue.
        tokens = xp.where(was_active, take_from_rows(xp, candidate_tokens, ranks), self._attributes.pad_token_id)
        source_rows = xp.reshape(take_from_rows(xp, candidate_rows, ranks), [row_count])
        next_state = [source_rows, is_active, take_from_rows(xp, candidate_scores, ranks), *hypotheses]
        return Selection(xp.reshape(xp.cast(tokens, np.int32), [row_count, 1]), is_active, next_state, records)

    def select_best_sequences(self, xp: Namespace, result: SearchResult) -> tuple[Array, Array]:
        """Ranks the finished hypotheses and the last beams of active entries. Returns the best and their scores."""
        _, is_active, beam_scores, *hypothesis_arrays = result.state
        tokens = xp.reshape(result.sequences, [*beam_scores.shape, result.sequences.shape[1]])
        beams = _create_hypotheses(xp, tokens, self._apply_length_penalty(xp, beam_scores, result.length), is_active)
        best = _merge_hypotheses(xp, _Hypotheses(*hypothesis_arrays), beams, self._return_count)
        return best.tokens, best.scores

    def _apply_length_penalty(self, xp: Namespace, scores: Array, length: Array) -> Array:
        return scores / xp.power(xp.cast(length, np.float32), self._length_penalty)

    def _can_improve(self, xp: Namespace, hypotheses: _Hypotheses, best_candidate_score: Array) -> Array:
        worst_key, worst_score = (xp.slice(x, 1, self.beam_count - 1, 1) for x in (hypotheses.keys, hypotheses.scores))
        has_empty_slot = xp.equal(worst_key, MAX_SORT_KEY)
        if self._attributes.early_stopping == 1:
            return has_empty_slot
        return has_empty_slot | (worst_score < best_candidate_score)


def _create_hypotheses(xp: Namespace, tokens: Array, scores: Array, is_present: Array) -> _Hypotheses:
    return _Hypotheses(tokens, scores, xp.where(is_present, to_descending_keys(xp, scores), MAX_SORT_KEY))


def _merge_hypotheses(xp: Namespace, earlier: _Hypotheses, later: _Hypotheses, count: Dim) -> _Hypotheses:
    """Returns the best `count` of each entry, in descending order. The earlier one wins a tie."""
    merged = _Hypotheses(*(xp.concatenate(pair, 1) for pair in zip(earlier, later)))
    order = find_smallest_keys(xp, merged.keys, count)
    return _Hypotheses(*(take_from_rows(xp, x, order) for x in merged))
