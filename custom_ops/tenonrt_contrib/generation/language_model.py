"""The interface between the search loop and a node's subgraphs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, Subgraph, assume_at_least, assume_equal
from tenonrt_contrib.generation.parameters import SearchAttributes, SearchInputs


class Subgraphs(NamedTuple):
    decoder: Subgraph
    encoder: Subgraph | None
    init_decoder: Subgraph | None


class Prediction(NamedTuple):
    logits: Array
    """Of the next token, as `[rows, width]`."""
    state: list[Array]
    """What the next step needs, such as the KV cache."""


class LanguageModel(ABC):
    """Runs the subgraphs for one search. A row is one beam of one batch entry, and an entry's rows are adjacent.

    The constructor validates the subgraphs' signatures, and needs no input.
    """

    def __init__(self, subgraphs: Subgraphs, attributes: SearchAttributes) -> None:
        self._subgraphs = subgraphs
        self._attributes = attributes

    @abstractmethod
    def declare_input_types(self) -> None:
        """Gives each subgraph symbolic row counts and lengths, so that one plan serves every step."""

    @abstractmethod
    def read_prompt(self, xp: Namespace, inputs: SearchInputs) -> Array:
        """Validates the model's inputs, and returns the tokens that the sequences start with: `[batch, length]`."""

    @abstractmethod
    def prefill(
        self, xp: Namespace, inputs: SearchInputs, prompt: Array, beam_count: Dim, max_length: Dim
    ) -> Prediction:
        """Predicts the first generated token."""

    @abstractmethod
    def decode(
        self, xp: Namespace, state: Sequence[Array], source_rows: Array | None, tokens: Array, past_length: Array
    ) -> Prediction:
        """Predicts the token after `tokens`, of shape `[rows, 1]`, whose row `i` extends `source_rows[i]` of `state`.

        If `source_rows` is None, each row extends itself. `past_length` has the number of earlier tokens.
        """


def select_last_logits(xp: Namespace, logits: Array, row_count: Dim) -> Array:
    if logits.ndim != 3 or not assume_equal(logits.shape[0], row_count) or not assume_at_least(logits.shape[1], 1):
        raise InvalidArgument(
            f"its subgraph's logits have shape {list(logits.shape)}, but must have [rows={row_count}, length, vocab]"
        )
    _, length, width = logits.shape
    return xp.reshape(xp.slice(logits, 1, length - 1, 1), [row_count, width])
