"""Generates a synthetic feed from an input's type, name and consumers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt.plugin import DType, MapType, SequenceType, from_ir, spell
from tenonrt_tools.errors import CommandError
from tenonrt_tools.inputs.shapes import SAMPLE_RATE, ShapeResolver
from tenonrt_tools.values import is_float

_CONTAINER_LENGTH = 3
_DEFAULT_STRINGS = ("the quick fox", "jumps over", "a lazy dog")
_FORWARDING_OP_TYPES = frozenset(
    "ArrayFeatureExtractor Cast Concat Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split()
)
"""The operators whose first output contains elements of their first input."""
_VOCABULARY_ATTRIBUTE_PATTERNS = ("cats_{}s", "keys_{}s", "pool_{}s", "{}_vocabulary")


class FeedGenerationError(CommandError):
    """An input has a type or a size for which no feed can be generated."""


class FeedGenerator:
    def __init__(self, shape_resolver: ShapeResolver, rng: np.random.Generator) -> None:
        self._shape_resolver = shape_resolver
        self._rng = rng

    def generate_feed(self, graph_input: ir.Value) -> Any:
        try:
            return self._generate_value(from_ir(graph_input.type), graph_input)
        except ValueError as error:
            raise FeedGenerationError(f"The input {graph_input.name!r} cannot be generated: {error}") from None

    def _generate_value(self, value_type: Any, graph_input: ir.Value) -> Any:
        if isinstance(value_type, SequenceType):
            return [self._generate_value(value_type.element, graph_input) for _ in range(_CONTAINER_LENGTH)]
        if isinstance(value_type, MapType) and value_type.key is not None and isinstance(value_type.value, np.dtype):
            default_keys = _DEFAULT_STRINGS if value_type.key.kind == "O" else range(_CONTAINER_LENGTH)
            keys = _find_vocabulary(graph_input, value_type.key) or default_keys
            return dict(zip(keys, self._generate_elements(value_type.value, graph_input, [len(keys)]).tolist()))
        if not isinstance(value_type, np.dtype):
            raise ValueError(f"it is of type {spell(value_type)}.")
        shape = self._shape_resolver.resolve_shape(graph_input)
        return np.array(self._generate_elements(value_type, graph_input, shape), value_type, order="C")

    def _generate_elements(self, dtype: DType, graph_input: ir.Value, shape: Sequence[int]) -> NDArray[Any]:
        name = (graph_input.name or "").lower()
        if dtype.kind == "O":
            vocabulary = np.array(_find_vocabulary(graph_input, dtype) or _DEFAULT_STRINGS, object)
            return np.asarray(self._rng.choice(vocabulary, shape), object)
        if dtype.kind == "b" or "mask" in name:
            return np.full(shape, "cache" not in name, dtype)
        if is_float(dtype):
            return np.asarray(self._rng.random(shape))  # Positive, so valid for logarithms, roots and scales.
        if dtype in (np.uint8, np.int8):
            return np.asarray(self._rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True))
        return self._generate_integers(name, graph_input, shape)

    def _generate_integers(self, name: str, graph_input: ir.Value, shape: Sequence[int]) -> NDArray[Any]:
        if "token_type" in name or "segment" in name:
            return np.zeros(shape, np.int64)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if name == "max_length":  # The limit of a generation search includes the prompt.
            return np.full(shape, 2 * self._shape_resolver.get_sequence_length())
        if name.endswith(("length", "lengths", "_len", "_lens")):
            return np.full(shape, self._shape_resolver.get_sequence_length())
        if name in ("sr", "sample_rate", "sampling_rate"):
            return np.full(shape, SAMPLE_RATE)
        vocabulary = _find_vocabulary(graph_input, np.dtype(np.int64))
        if vocabulary:
            return np.asarray(self._rng.choice(vocabulary, shape))
        index_limit = min(_find_gathered_dims(graph_input), default=0)
        if index_limit:
            return np.asarray(self._rng.integers(0, index_limit, shape))
        return np.ones(shape, np.int64)  # 1 is a valid count, divisor and size, and usually a valid index.


def _find_transitive_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yields each node that receives elements of `value`, with the index of the input that holds them."""
    worklist = [value]
    visited = set()
    while worklist:
        for node, input_index in worklist.pop().uses():
            yield node, input_index
            if node.op_type in _FORWARDING_OP_TYPES and input_index == 0 and node not in visited:
                visited.add(node)
                worklist += node.outputs[:1]


def _find_gathered_dims(indices: ir.Value) -> Iterator[int]:
    """Yields the size of each static axis that a Gather indexes with `indices`."""
    for node, input_index in _find_transitive_uses(indices):
        table = node.inputs[0]
        if node.op_type not in ("Gather", "GatherBlockQuantized") or input_index != 1 or not (table and table.shape):
            continue
        axis = node.attributes.get_int("axis", 0) or 0
        if -len(table.shape) <= axis < len(table.shape):
            dim = table.shape[axis]
            if isinstance(dim, int):
                yield dim


def _find_vocabulary(value: ir.Value, dtype: DType) -> list[Any]:
    """Returns the distinct categories of the encoders that consume `value`, as in a converted classical model."""
    type_name = "string" if dtype.kind == "O" else "int64"
    attribute_names = [pattern.format(type_name) for pattern in _VOCABULARY_ATTRIBUTE_PATTERNS]
    categories: list[Any] = []
    for node, _ in _find_transitive_uses(value):
        for name in attribute_names:
            if name in node.attributes:
                categories += node.attributes[name].value
    return list(dict.fromkeys(categories))
