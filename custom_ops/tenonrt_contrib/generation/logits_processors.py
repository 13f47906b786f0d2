"""The penalties and masks that every search applies to the scores of the next token."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace
from tenonrt_contrib.generation.parameters import ModelType, SearchAttributes, SearchInputs, check_condition
from tenonrt_contrib.generation.row_operations import mark_columns, repeat_rows
from tenonrt_contrib.generation.scores import MASKED_SCORE
from tenonrt_contrib.generation.timestamp_rules import TimestampRules

type LogitsProcessor = Callable[[Array, Array, Array], Array]
"""Maps `[rows, vocab_size]` scores, the `[rows, max_length]` sequences and their length so far to new scores."""

_TIMESTAMP_PROCESSOR = 1
"""The value of the input `logits_processor` that selects Whisper's timestamp rules."""


def build_logits_processors(
    xp: Namespace,
    inputs: SearchInputs,
    attributes: SearchAttributes,
    vocab_size: Dim,
    prompt_length: Dim,
    beam_count: Dim,
) -> list[LogitsProcessor]:
    """Returns the processors that the node has an input or an attribute for, in the order of their application."""
    processors: list[LogitsProcessor] = []
    if inputs.repetition_penalty is not None:
        penalty = inputs.read_scalar(xp, "repetition_penalty", np.float32)
        penalty = check_condition(xp, penalty, penalty > 0, "its input 'repetition_penalty' must be positive")
        processors.append(partial(_penalize_repetitions, xp, penalty))

    if attributes.no_repeat_ngram_size > 0:
        processors.append(partial(_mask_repeated_ngrams, xp, attributes.no_repeat_ngram_size))

    vocab_mask = inputs.read_tensor("vocab_mask", vocab_size=vocab_size)
    if vocab_mask is not None:
        processors.append(partial(_mask_tokens, xp, xp.equal(vocab_mask, 0)))

    prefix_mask = inputs.read_tensor("prefix_vocab_mask", batch_size=inputs.batch_size, vocab_size=vocab_size)
    if prefix_mask is not None:
        is_masked = repeat_rows(xp, xp.equal(prefix_mask, 0), beam_count)
        processors.append(partial(_mask_early_tokens, xp, is_masked, xp.constant(prompt_length + 1, np.int64)))

    if inputs.min_length is not None:
        is_eos = xp.equal(xp.arange(vocab_size), attributes.eos_token_id)
        processors.append(partial(_mask_early_tokens, xp, is_eos, inputs.read_scalar(xp, "min_length", np.int64)))

    if inputs.temperature is not None or attributes.temperature != 1:
        temperature = inputs.read_scalar(xp, "temperature", np.float32, attributes.temperature)
        processors.append(partial(_apply_temperature, xp.where(temperature > 0, temperature, 1)))

    presence_mask = inputs.read_tensor("presence_mask", batch_size=inputs.batch_size, vocab_size=vocab_size)
    if presence_mask is not None and attributes.presence_penalty != 0:
        penalties = xp.cast(presence_mask, np.float32) * attributes.presence_penalty
        processors.append(partial(_subtract_penalties, penalties))

    if inputs.logits_processor is not None:
        is_selected = xp.equal(inputs.read_natural_number(xp, "logits_processor"), _TIMESTAMP_PROCESSOR)
        has_timestamps = attributes.model_type == ModelType.WHISPER
        processors.append(TimestampRules(xp, attributes, vocab_size, is_selected & has_timestamps).apply)
    return processors


def _penalize_repetitions(xp: Namespace, penalty: Array, scores: Array, sequences: Array, length: Array) -> Array:
    is_repeated = mark_columns(xp, sequences, xp.arange(sequences.shape[1]) < length, scores.shape[1])
    return xp.where(is_repeated, xp.where(scores < 0, scores * penalty, scores / penalty), scores)


def _mask_repeated_ngrams(xp: Namespace, ngram_size: int, scores: Array, sequences: Array, length: Array) -> Array:
    """Masks the last token of each n-gram whose other tokens equal the end of the sequence."""
    row_count, max_length = sequences.shape
    last_indices = xp.arange(max_length)
    distances = xp.arange(ngram_size - 1) + 1
    zero = xp.constant(0, np.int64)
    prefixes = xp.take(sequences, xp.maximum(xp.reshape(last_indices, [max_length, 1]) - distances, zero), 1)
    suffix = xp.take(sequences, xp.maximum(xp.reshape(length, [1, 1]) - distances, zero), 1)
    has_equal_prefix = xp.reshape(xp.min(xp.equal(prefixes, suffix), [2]), [row_count, max_length])
    is_match = has_equal_prefix & (last_indices >= ngram_size - 1) & (last_indices < length)
    return xp.where(mark_columns(xp, sequences, is_match, scores.shape[1]), MASKED_SCORE, scores)


def _mask_tokens(xp: Namespace, is_masked: Array, scores: Array, sequences: Array, length: Array) -> Array:
    return xp.where(is_masked, MASKED_SCORE, scores)


def _mask_early_tokens(
    xp: Namespace, is_masked: Array, min_length: Array, scores: Array, sequences: Array, length: Array
) -> Array:
    return xp.where(is_masked & (length < min_length), MASKED_SCORE, scores)


def _apply_temperature(temperature: Array, scores: Array, sequences: Array, length: Array) -> Array:
    return scores / temperature


def _subtract_penalties(penalties: Array, scores: Array, sequences: Array, length: Array) -> Array:
    return scores - penalties
