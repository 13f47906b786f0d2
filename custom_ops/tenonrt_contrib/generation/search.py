"""The search loop that all generation operators share. Traced, it is one loop in generated code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, Turn, assume_at_least, require_choice
from tenonrt_contrib.generation.decoder_only import DecoderOnlyModel
from tenonrt_contrib.generation.encoder_decoder import EncoderDecoderModel
from tenonrt_contrib.generation.language_model import LanguageModel, Subgraphs
from tenonrt_contrib.generation.logits_processors import build_logits_processors
from tenonrt_contrib.generation.parameters import MAX_SEQUENCE_LENGTH, ModelType, SearchAttributes, SearchInputs
from tenonrt_contrib.generation.row_operations import repeat_rows


class Selection(NamedTuple):
    """The result of one step."""

    tokens: Array
    """As `[rows, 1]` int32."""
    is_active: Array
    """Whether each batch entry needs another step, as `[batch, 1]`."""
    state: Sequence[Array]
    records: Sequence[Array] = ()
    """Each is stacked over the steps."""


class SearchStrategy(ABC):
    """Selects the next token of each row. What changes between steps is in its state, which is a list of arrays."""

    beam_count: Dim = 1

    @abstractmethod
    def create_state(self, xp: Namespace, logits: Array, batch_size: Dim, max_length: Dim) -> Sequence[Array]:
        """`logits` are those of the first step."""

    def compute_scores(self, xp: Namespace, logits: Array) -> Array:
        """Returns the input of the logits processors."""
        return logits

    @abstractmethod
    def select_tokens(
        self, xp: Namespace, state: Sequence[Array], scores: Array, sequences: Array, length: Array
    ) -> Selection:
        """`sequences` is `[rows, max_length]`, with padding from `length` on."""

    def get_source_rows(self, state: Sequence[Array]) -> Array | None:
        """Returns the row that each token of the latest selection extends, or None if each extends its own."""
        return None


class SearchResult(NamedTuple):
    sequences: Array
    """The rows of the last step, padded to `max_length`."""
    length: Array
    state: Sequence[Array]
    """That of the strategy."""
    records: list[Array]
    """With a leading axis for every step up to `max_length`. Those that did not run have zeros."""


def create_model(subgraphs: Subgraphs, attributes: SearchAttributes) -> LanguageModel:
    require_choice("model_type", attributes.model_type, list(ModelType))
    model_class = DecoderOnlyModel if attributes.model_type == ModelType.GPT else EncoderDecoderModel
    return model_class(subgraphs, attributes)


def run_search(
    xp: Namespace, strategy: SearchStrategy, subgraphs: Subgraphs, inputs: SearchInputs, attributes: SearchAttributes
) -> SearchResult:
    model = create_model(subgraphs, attributes)
    prompt = model.read_prompt(xp, inputs)
    batch_size, prompt_length = prompt.shape
    step_limit = _read_step_limit(xp, inputs, prompt_length)
    max_length = prompt_length + step_limit
    _validate_input_ids(inputs.input_ids, attributes)

    first_logits, first_model_state = model.prefill(xp, inputs, prompt, strategy.beam_count, max_length)
    vocab_size = _get_vocab_size(attributes, first_logits.shape[1])
    processors = build_logits_processors(xp, inputs, attributes, vocab_size, prompt_length, strategy.beam_count)

    def select_vocabulary(logits: Array) -> Array:
        return xp.cast(xp.slice(logits, 1, 0, vocab_size), np.float32)

    def extend_sequences(logits: Array, sequences: Array, length: Array, state: Sequence[Array]) -> Turn:
        """The states that it returns are the loop's, up to those of the model."""
        scores = strategy.compute_scores(xp, select_vocabulary(logits))
        for processor in processors:
            scores = processor(scores, sequences, length)
        tokens, is_active, state, records = strategy.select_tokens(xp, state, scores, sequences, length)
        source_rows = strategy.get_source_rows(state)
        if source_rows is not None:
            sequences = xp.take(sequences, source_rows, 0)
        sequences = xp.where(xp.equal(xp.arange(max_length), length), tokens, sequences)
        return xp.max(is_active, [0]), [sequences, length + 1, tokens, *state], records

    def run_step(index: Dim, *loop_state: Array) -> Turn:
        sequences, length, tokens, *state = loop_state[:model_state_start]
        source_rows = strategy.get_source_rows(state)
        logits, model_state = model.decode(xp, loop_state[model_state_start:], source_rows, tokens, length - 1)
        is_active, next_state, records = extend_sequences(logits, sequences, length, state)
        return is_active, [*next_state, *model_state], records

    padding = xp.constant(attributes.pad_token_id, np.int32)
    padded_prompt = repeat_rows(xp, xp.pad(prompt, [0, 0], [0, step_limit], padding), strategy.beam_count)
    initial_length = xp.reshape(xp.constant(prompt_length, np.int64), [1])
    initial_state = strategy.create_state(xp, select_vocabulary(first_logits), batch_size, max_length)
    is_active, first_state, first_records = extend_sequences(first_logits, padded_prompt, initial_length, initial_state)
    model_state_start = len(first_state)
    last_state, later_records = xp.loop(step_limit - 1, is_active, [*first_state, *first_model_state], run_step)

    sequences, length, _, *state = last_state[:model_state_start]
    record_pairs = zip_longest(first_records, later_records or ())
    records = [_stack_records(xp, first, later, step_limit) for first, later in record_pairs]
    return SearchResult(sequences, length, state, records)


def _stack_records(xp: Namespace, first: Array, later: Array | None, step_limit: Dim) -> Array:
    first = xp.reshape(first, [1, *first.shape])
    zeros = xp.broadcast_to(xp.constant(0, first.dtype), first.shape)
    stacked = xp.concatenate([first, zeros] if later is None else [first, later, zeros], 0)
    return xp.take(stacked, xp.minimum(xp.arange(step_limit), xp.constant(stacked.shape[0] - 1, np.int64)), 0)


def _read_step_limit(xp: Namespace, inputs: SearchInputs, prompt_length: Dim) -> Dim:
    """Returns the number of tokens that `max_length` allows after the prompt, which is at least 1."""
    if not assume_at_least(prompt_length, 1):
        raise InvalidArgument("its prompt has length 0, but must have at least one token")
    max_prompt_length = inputs.read_size(xp, "max_length", MAX_SEQUENCE_LENGTH) - 1
    message = "its prompt has length {0}, but its input 'max_length' allows at most {1}, as it must exceed that length"
    checked_length = xp.check_range(xp.reshape(xp.constant(prompt_length, np.int64), [1]), max_prompt_length, message)
    return 1 + xp.bind_size(xp.constant(max_prompt_length, np.int64) - checked_length, max_prompt_length)


def _validate_input_ids(input_ids: Array, attributes: SearchAttributes) -> None:
    takes_features = attributes.model_type == ModelType.WHISPER
    if takes_features != (input_ids.dtype.kind == "f"):
        expected = "float features" if takes_features else "int32 tokens"
        raise InvalidArgument(
            f"its input 'input_ids' is {input_ids.dtype}, but model_type {attributes.model_type} takes {expected}"
        )


def _get_vocab_size(attributes: SearchAttributes, logits_width: Dim) -> Dim:
    """An exporter may pad the logits beyond the attribute `vocab_size`."""
    if not assume_at_least(logits_width, attributes.vocab_size):
        raise InvalidArgument(
            f"its attribute 'vocab_size' is {attributes.vocab_size}, but its decoder has only {logits_width} logits"
        )
    return attributes.vocab_size if attributes.vocab_size > 0 else logits_width
