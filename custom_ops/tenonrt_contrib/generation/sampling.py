"""Top-p (nucleus) sampling, with the random stream of onnxruntime's Linux builds."""

from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, assume_at_least
from tenonrt_contrib.generation.greedy_search import GreedySearch
from tenonrt_contrib.generation.parameters import SearchAttributes, SearchInputs, check_condition
from tenonrt_contrib.generation.row_operations import argsort_rows, compute_cumulative_sums, count_true, take_from_rows
from tenonrt_contrib.generation.scores import compute_softmax, to_descending_keys
from tenonrt_contrib.generation.search import Selection

# Park and Miller's minimal standard generator, which C++ names `minstd_rand0`.
_MULTIPLIER = 16807
_MODULUS = 2**31 - 1
_NO_FINITE_SCORE = "no token has a finite score, so none can be sampled. Do its masks exclude them all?"


def _compute_multiplier_powers(xp: Namespace, count: Dim) -> Array:
    """Returns the factors that advance the generator by 0 to `count` draws."""
    (powers,) = xp.iterate(count, [xp.constant([1], np.int64)], lambda _, power: [_multiply(xp, power, _MULTIPLIER)])
    return xp.reshape(powers, [count + 1])


def _multiply(xp: Namespace, a: Array, b: Array | int) -> Array:
    return xp.fmod(a * b, xp.constant(_MODULUS, np.int64))


class Sampling(GreedySearch):
    """Its state is whether each entry is active, the generator's state, and the latest filtered scores."""

    def __init__(
        self, xp: Namespace, inputs: SearchInputs, attributes: SearchAttributes, *, records_logits: bool
    ) -> None:
        super().__init__(attributes)
        self._seed = inputs.read_natural_number(xp, "seed")
        self._records_logits = records_logits

    def create_state(self, xp: Namespace, logits: Array, batch_size: Dim, max_length: Dim) -> Sequence[Array]:
        vocab_size = logits.shape[1]
        keep_count = self._attributes.min_tokens_to_keep
        if keep_count < 0 or not assume_at_least(vocab_size, keep_count + 1):
            raise InvalidArgument(
                f"its attribute 'min_tokens_to_keep' is {keep_count}, but must be in [0, {vocab_size})"
            )
        self._multiplier_powers = _compute_multiplier_powers(xp, 2 * batch_size)
        generator_state = xp.maximum(_multiply(xp, self._seed, 1), xp.constant(1, np.int64))
        return [*super().create_state(xp, logits, batch_size, max_length), generator_state]

    def select_tokens(
        self, xp: Namespace, state: Sequence[Array], scores: Array, sequences: Array, length: Array
    ) -> Selection:
        was_active, generator_state, *_ = state
        row_count, vocab_size = scores.shape
        scores = self._filter_top_p(xp, scores)
        finite_scores = xp.where(xp.abs(scores) < np.inf, scores, -np.inf)
        maxima = xp.max(finite_scores, [1])
        maxima = check_condition(xp, maxima, maxima > -np.inf, _NO_FINITE_SCORE)
        distributions = compute_cumulative_sums(xp, xp.cast(xp.exp(finite_scores - maxima), np.float64))
        samples, generator_state = self._draw_uniform(xp, generator_state, row_count)
        tokens = count_true(xp, distributions <= samples * xp.slice(distributions, 1, vocab_size - 1, 1))
        selection = self._pad_finished_entries(xp, was_active, tokens)
        recorded_scores = scores if self._records_logits else xp.slice(scores, 1, 0, 0)
        return selection._replace(state=[*selection.state, generator_state, recorded_scores])

    def get_filtered_logits(self, state: Sequence[Array]) -> Array:
        """Returns the scores that the latest step sampled from. They have no columns unless `records_logits` is set."""
        return state[-1]

    def _draw_uniform(self, xp: Namespace, generator_state: Array, row_count: Dim) -> tuple[Array, Array]:
        """Returns `[row_count, 1]` floats in [0, 1) and the next state. Each takes two draws, as in C++'s library."""
        states = _multiply(xp, self._multiplier_powers, generator_state)
        low_digits, high_digits = (xp.slice(states, 0, start, row_count, 2) - 1 for start in (1, 2))
        base = _MODULUS - 1
        samples = xp.cast(low_digits + high_digits * base, np.float64) / float(base**2)
        return xp.reshape(samples, [row_count, 1]), xp.slice(states, 0, 2 * row_count, 1)

    def _filter_top_p(self, xp: Namespace, scores: Array) -> Array:
        """Sets `filter_value` for all but the most probable tokens that together reach `top_p`. One always remains."""
        attributes = self._attributes
        vocab_size = scores.shape[1]
        top_p = np.float32(attributes.top_p)
        is_descending = attributes.custom == 1
        keys = to_descending_keys(xp, scores) if is_descending else ~to_descending_keys(xp, scores)
        order = argsort_rows(xp, keys)
        cumulative = compute_cumulative_sums(xp, compute_softmax(xp, take_from_rows(xp, scores, order)))
        keep_count = 1 if is_descending else max(attributes.min_tokens_to_keep, 1)
        threshold = float(top_p if is_descending else 1 - top_p)
        boundary_rank = count_true(xp, xp.slice(cumulative, 1, 0, vocab_size - keep_count) <= threshold)

        # The boundary is the least probable token that remains. The sort breaks a tie by the token's id.
        boundary_token = take_from_rows(xp, order, boundary_rank)
        boundary = (xp.cast(take_from_rows(xp, keys, boundary_token), np.int64) << 32) + boundary_token
        unique_keys = (xp.cast(keys, np.int64) << 32) + xp.arange(vocab_size)
        is_filtered = unique_keys > boundary if is_descending else unique_keys < boundary
        return xp.where(is_filtered, attributes.filter_value, scores)
