"""The attributes and inputs of the generation operators, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import IntEnum
from itertools import starmap
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from tenonrt.dims import product
from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, assume_at_least, assume_equal

MAX_SEQUENCE_LENGTH = 16384
MAX_BEAM_COUNT = 128
_MAX_INT32 = np.iinfo(np.int32).max


class ModelType(IntEnum):
    GPT = 0
    T5 = 1
    WHISPER = 2


@dataclass(frozen=True)
class SearchAttributes:
    """A node's attributes other than its subgraphs. A default applies if the operator has no such attribute."""

    eos_token_id: int
    pad_token_id: int
    model_type: int
    decoder_start_token_id: int
    no_repeat_ngram_size: int
    vocab_size: int
    early_stopping: int = 0

    temperature: float = 1.0
    presence_penalty: float = 0.0
    top_p: float = 0.0
    filter_value: float = 0.0
    min_tokens_to_keep: int = 0
    custom: int = 0

    beginning_timestamp_token_id: int = -1
    no_speech_token_id: int = -1
    no_timestamps_token_id: int = -1
    start_of_lm_token_id: int = -1
    transcribe_token_id: int = -1
    translate_token_id: int = -1

    @classmethod
    def from_mapping(cls, attributes: Mapping[str, Any]) -> Self:
        return cls(**{field.name: attributes[field.name] for field in fields(cls) if field.name in attributes})


class SearchInputs(NamedTuple):
    """A node's inputs. One that the node omits, or that the operator lacks, is None."""

    input_ids: Array
    max_length: Array
    min_length: Array | None
    repetition_penalty: Array | None
    vocab_mask: Array | None
    prefix_vocab_mask: Array | None
    attention_mask: Array | None
    num_beams: Array | None = None
    num_return_sequences: Array | None = None
    length_penalty: Array | None = None
    decoder_input_ids: Array | None = None
    logits_processor: Array | None = None
    temperature: Array | None = None
    presence_mask: Array | None = None
    seed: Array | None = None

    @property
    def batch_size(self) -> Dim:
        return self.input_ids.shape[0]

    def read_scalar(self, xp: Namespace, name: str, dtype: DTypeLike, default: float = 0) -> Array:
        """Returns the input `name` with shape [1], or `default` if the input is omitted."""
        x = getattr(self, name)
        if x is None:
            return xp.constant([default], dtype)
        if not assume_equal(product(x.shape), 1):
            raise InvalidArgument(f"its input {name!r} has shape {list(x.shape)}, but must have exactly one element")
        return xp.cast(xp.reshape(x, [1]), dtype)

    def read_natural_number(self, xp: Namespace, name: str) -> Array:
        """Like `read_scalar`, for an int64 value that must not be negative."""
        message = f"its input {name!r} is {{0}}, but must be in [0, {{1}}]"
        return xp.check_range(self.read_scalar(xp, name, np.int64), _MAX_INT32, message)

    def read_size(self, xp: Namespace, name: str, maximum: Dim) -> Dim:
        """Returns the input `name` as a dim, which must be in `[1, maximum]`."""
        message = f"its input {name!r} is {{0}}, but must be in [1, {{1}}]"
        size = xp.check_range(self.read_scalar(xp, name, np.int64, 1), maximum, message)
        # A check fails on -1 but not on 0, so this message has the value as text.
        return 1 + xp.bind_size(xp.check_range(size - 1, maximum, message.replace("{0}", "0")), maximum - 1)

    def read_tensor(self, name: str, **dims: Dim | None) -> Array | None:
        """Returns the input `name`. `dims` has the name and size of each axis, where None matches any size."""
        x = getattr(self, name)
        if x is None:
            return None
        size_pairs = [(size, expected) for size, expected in zip(x.shape, dims.values()) if expected is not None]
        if x.ndim != len(dims) or not all(starmap(assume_equal, size_pairs)):
            expected_shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in dims.items())
            raise InvalidArgument(f"its input {name!r} has shape {list(x.shape)}, but must have [{expected_shape}]")
        return x


def check_condition(xp: Namespace, x: Array, is_valid: Array, error_message: str) -> Array:
    """Returns `x` once all of `is_valid` is true. Generated code makes a check only if a result depends on it."""
    violations = xp.check_range(xp.cast(~is_valid, np.int64), 0, error_message)
    return x + xp.cast(violations, x.dtype)


def require_token_id(name: str, token_id: int, vocab_size: Dim, minimum: int = 0) -> int:
    if token_id < minimum or not assume_at_least(vocab_size, token_id + 1):
        raise InvalidArgument(
            f"its attribute {name!r} is {token_id}, but must be at least {minimum} and below the vocabulary size "
            f"({vocab_size})"
        )
    return token_id
