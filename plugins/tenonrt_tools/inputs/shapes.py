"""Parses `--dim` and `--shape`, and chooses the shapes of synthetic inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt_tools.errors import CommandError
from tenonrt_tools.inputs.images import DeclaredDim, get_default_image_sizes

SAMPLE_RATE = 16000
_DEFAULT_LENGTH = 16
_DEFAULT_CHANNEL_COUNT = 3
_AUDIO_DIM_NAMES = ("samples", "num_samples", "audio_length")
_SIZE_PATTERN = "[0-9]{1,18}"


class ShapeResolver:
    def __init__(
        self, inputs: Mapping[str, ir.Value], dims: Sequence[str], shapes: Sequence[str], feeds: Mapping[str, Any]
    ) -> None:
        """A dynamic dim takes its size from `dims`, or else from a dim of the same name in `shapes` or `feeds`."""
        self._requested_shapes = parse_shapes(shapes)
        requested_sizes = parse_dims(dims)
        _validate_names(inputs, self._requested_shapes, requested_sizes)
        feed_shapes = {name: feed.shape for name, feed in feeds.items() if isinstance(feed, np.ndarray)}
        self._dim_names = _find_dim_names(inputs)
        self._sizes: dict[str, int] = {}
        for name, shape in (feed_shapes | self._requested_shapes).items():
            for dim, size in zip(_get_declared_shape(inputs[name]), shape):
                if isinstance(dim, str):
                    self._sizes[dim] = size
        self._sizes |= requested_sizes

    def resolve_shape(self, graph_input: ir.Value) -> Sequence[int]:
        if graph_input.name in self._requested_shapes:
            return self._requested_shapes[graph_input.name]
        if graph_input.shape is None:
            return [_DEFAULT_LENGTH]
        shape = _get_declared_shape(graph_input)
        default_sizes = {axis: _get_default_size(dim, axis) for axis, dim in enumerate(shape)}
        default_sizes |= get_default_image_sizes(graph_input, shape)
        return [self._resolve_dim(dim, default_sizes[axis]) for axis, dim in enumerate(shape)]

    def get_sequence_length(self) -> int:
        """Returns the element value for an input that holds sequence lengths."""
        for name, size in self._sizes.items():
            if size > 1 and "batch" not in name.lower():
                return size
        return _DEFAULT_LENGTH

    def _resolve_dim(self, dim: DeclaredDim, default_size: int) -> int:
        if not isinstance(dim, str):
            return default_size if dim is None else dim
        if dim in self._sizes:
            return self._sizes[dim]
        terms = self._split_total(dim) or _split_sum(dim)
        if len(terms) > 1:
            return sum(self._resolve_term(term, default_size) for term in terms)
        if "batch" in dim.lower():
            self._sizes[dim] = 1
        elif dim.lower() in _AUDIO_DIM_NAMES:
            self._sizes[dim] = SAMPLE_RATE  # One second.
        else:
            self._sizes[dim] = default_size
        return self._sizes[dim]

    def _split_total(self, dim_name: str) -> list[str]:
        """A decoder's `total_length` is `past_length + length`, if its inputs have dims of those names."""
        suffix = dim_name.removeprefix("total_")
        terms = [f"past_{suffix}", suffix]
        return terms if suffix != dim_name and set(terms) <= set(self._dim_names) else []

    def _resolve_term(self, term: str, default_size: int) -> int:
        return int(term) if re.fullmatch(_SIZE_PATTERN, term) else self._resolve_dim(term, default_size)


def parse_dims(texts: Sequence[str]) -> dict[str, int]:
    assignments = [_parse_assignment(text, _SIZE_PATTERN, "--dim batch=8") for text in texts]
    return {name: int(size) for name, size in assignments}


def parse_shapes(texts: Sequence[str]) -> dict[str, Sequence[int]]:
    shape_pattern = f"({_SIZE_PATTERN}([,x]{_SIZE_PATTERN})*)?"
    assignments = [_parse_assignment(text, shape_pattern, "--shape image=1,3,224,224") for text in texts]
    return {name: list(map(int, re.findall(_SIZE_PATTERN, shape))) for name, shape in assignments}


def _parse_assignment(text: str, value_pattern: str, example: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name or not re.fullmatch(value_pattern, value):
        raise CommandError(f"{text!r} is not of the form {example}.")
    return name, value


def _validate_names(inputs: Mapping[str, ir.Value], shapes: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    for name in shapes:
        if name not in inputs:
            raise CommandError(f"--shape names {name!r}, but the inputs are {list(inputs)}.")
    dim_names = _find_dim_names(inputs)
    for name in sizes:
        if name not in dim_names:
            raise CommandError(f"--dim names {name!r}, but the dynamic dims are {dim_names}.")


def _find_dim_names(inputs: Mapping[str, ir.Value]) -> list[str]:
    """Returns the distinct names of dynamic dims. For a name that is a sum, its symbolic terms are included too."""
    names = []
    for graph_input in inputs.values():
        for dim in _get_declared_shape(graph_input):
            if isinstance(dim, str):
                names.append(dim)
                names += [term for term in _split_sum(dim) if not term.isdecimal()]
    return list(dict.fromkeys(names))


def _get_declared_shape(value: ir.Value) -> list[DeclaredDim]:
    return [_to_declared_dim(dim) for dim in value.shape or ()]


def _to_declared_dim(dim: int | ir.SymbolicDim) -> DeclaredDim:
    if isinstance(dim, ir.SymbolicDim):
        return dim.value
    return dim if dim >= 0 else None


def _split_sum(dim_name: str) -> list[str]:
    """Exporters name the length of a decoder's attention mask with a sum, such as `past + length`."""
    return [term.strip() for term in dim_name.split("+")]


def _get_default_size(dim: DeclaredDim, axis: int) -> int:
    if axis == 0:
        return _DEFAULT_LENGTH if re.search("seq|len|time", str(dim)) else 1
    return _DEFAULT_CHANNEL_COUNT if "channel" in str(dim).lower() else _DEFAULT_LENGTH
