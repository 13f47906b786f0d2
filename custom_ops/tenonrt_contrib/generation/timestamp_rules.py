"""Whisper's timestamp rules. The vocabulary holds text tokens, EOS, special tokens and timestamps, in that order."""

from functools import reduce
from operator import or_

import numpy as np

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace
from tenonrt_contrib.generation.parameters import SearchAttributes, check_condition, require_token_id
from tenonrt_contrib.generation.row_operations import take_from_rows
from tenonrt_contrib.generation.scores import MASKED_SCORE

_MAX_INITIAL_TIMESTAMP_INDEX = 50  # One second, in steps of 20 ms.


class TimestampRules:
    def __init__(self, xp: Namespace, attributes: SearchAttributes, vocab_size: Dim, is_enabled: Array) -> None:
        """A run in which `is_enabled` is true fails if `attributes` lacks a token id that the rules need."""
        self._xp = xp
        self._attributes = attributes
        self._is_enabled = is_enabled
        self._first_timestamp_id = attributes.beginning_timestamp_token_id
        self._error_message = None
        try:
            require_token_id("eos_token_id", attributes.eos_token_id, vocab_size)
            require_token_id("beginning_timestamp_token_id", self._first_timestamp_id, vocab_size, minimum=1)
        except InvalidArgument as error:
            self._error_message = str(error)

    def apply(self, scores: Array, sequences: Array, length: Array) -> Array:
        xp = self._xp
        if self._error_message:
            return check_condition(xp, scores, ~self._is_enabled, self._error_message)

        def apply_rules() -> list[Array]:
            is_invalid = self._find_invalid_tokens(xp.arange(scores.shape[1]), sequences, length)
            return [self._force_probable_timestamp(xp.where(is_invalid, MASKED_SCORE, scores))]

        return xp.branch(self._is_enabled, apply_rules, lambda: [scores])[0]

    def _find_invalid_tokens(self, ids: Array, sequences: Array, length: Array) -> Array:
        """Timestamps never decrease. After the first they come in pairs, which end a segment and start the next."""
        xp = self._xp
        attributes = self._attributes
        indices = xp.arange(sequences.shape[1])
        timestamp_indices = xp.where(sequences >= self._first_timestamp_id, indices, -1)
        latest_index = xp.max(xp.where(indices < length, timestamp_indices, -1), [1])
        earlier_index = xp.max(xp.where(indices < length - 1, timestamp_indices, -1), [1])
        latest_id = xp.cast(take_from_rows(xp, sequences, xp.maximum(latest_index, xp.constant(0, np.int64))), np.int64)

        has_started = earlier_index >= 0
        ends_with_timestamp = xp.equal(latest_index, length - 1)
        is_inside_segment = has_started & ~ends_with_timestamp
        ends_segment = has_started & ends_with_timestamp & (earlier_index < length - 2)
        starts_segment = ends_with_timestamp & ~ends_segment
        is_timestamp = ids >= self._first_timestamp_id
        prompt_only_ids = (
            attributes.decoder_start_token_id,
            attributes.translate_token_id,
            attributes.transcribe_token_id,
        )
        violations = [
            xp.equal(ids, attributes.no_timestamps_token_id) | xp.equal(ids, attributes.start_of_lm_token_id),
            has_started & reduce(or_, [xp.equal(ids, token_id) for token_id in prompt_only_ids]),
            ~has_started & (ids > self._first_timestamp_id + _MAX_INITIAL_TIMESTAMP_INDEX),
            is_inside_segment & is_timestamp & (ids <= latest_id),  # A segment has a positive duration.
            ends_segment & ((ids < attributes.eos_token_id) | (is_timestamp & (ids < latest_id))),
            starts_segment & is_timestamp,
        ]
        return reduce(or_, violations)

    def _force_probable_timestamp(self, scores: Array) -> Array:
        """Masks all other tokens if the timestamps together are more probable than each of them."""
        xp = self._xp
        vocab_size = scores.shape[1]
        other_scores = xp.slice(scores, 1, 0, self._first_timestamp_id)
        timestamp_scores = xp.slice(scores, 1, self._first_timestamp_id, vocab_size - self._first_timestamp_id)
        maxima = xp.max(timestamp_scores, [1])
        total_scores = maxima + xp.log(xp.sum(xp.exp(timestamp_scores - maxima), [1]))
        is_forced = (maxima > MASKED_SCORE) & (total_scores > xp.max(other_scores, [1]))
        return xp.where(is_forced & (xp.arange(vocab_size) < self._first_timestamp_id), MASKED_SCORE, scores)
