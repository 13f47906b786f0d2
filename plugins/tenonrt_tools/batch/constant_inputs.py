"""The inputs that have the same value for all rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tenonrt import InferenceSession, NodeArg
from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.feed_builder import Feeds, get_input_dtype
from tenonrt_tools.terminal import format_names

type _DimSizes = dict[str | int | None, int]
"""Maps the name of a dynamic dim to its size. An axis index is the fallback key, for a dim with another name."""


class ConstantInputs:
    def __init__(self, session: InferenceSession, values: Mapping[str, ArrayLike]) -> None:
        self._inputs = {arg.name: arg for arg in session.get_inputs() + session.get_overridable_initializers()}
        for name in values:
            if name not in self._inputs:
                input_names = format_names(list(self._inputs))
                raise InvalidArgument(f"The model has no input {name!r}. Its inputs are {input_names}.")
        self._arrays = {name: _convert_constant(value, self._inputs[name]) for name, value in values.items()}

    def extend_feeds(self, batch: Feeds) -> Feeds:
        """A scalar is broadcast to its input's shape, with the dynamic dims of `batch`. So 1 is an attention mask."""
        if not self._arrays:
            return batch
        dim_sizes = self._get_dim_sizes(batch)
        feeds = dict(batch)
        for name, array in self._arrays.items():
            feeds[name] = array if array.ndim else np.full(_resolve_shape(self._inputs[name], dim_sizes), array)
        return feeds

    def _get_dim_sizes(self, batch: Feeds) -> _DimSizes:
        """Where the feeds of `batch` conflict, the first has priority."""
        dim_sizes: _DimSizes = {}
        for name, feed in batch.items():
            for axis, size in enumerate(feed.shape):
                dim_sizes.setdefault(axis, size)
            named_sizes = {dim: size for dim, size in zip(self._inputs[name].shape, feed.shape) if isinstance(dim, str)}
            for dim, size in named_sizes.items():
                dim_sizes.setdefault(dim, size)
        return dim_sizes


def _resolve_shape(arg: NodeArg, dim_sizes: _DimSizes) -> list[int]:
    return [
        dim if isinstance(dim, int) else dim_sizes.get(dim, dim_sizes.get(axis, 1))
        for axis, dim in enumerate(arg.shape)
    ]


def _convert_constant(value: ArrayLike, arg: NodeArg) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            array = np.array(value, get_input_dtype(arg))
        if array.dtype.kind in "iub" and not (array == np.array(value)).all():
            raise ValueError("the conversion would change it")
    except (ValueError, TypeError, OverflowError, FloatingPointError) as error:
        raise InvalidArgument(f"{value!r} is not a valid {arg.type} for the input {arg.name!r}: {error}.") from None
    return array
