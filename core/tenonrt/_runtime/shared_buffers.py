"""Runs a decode loop's binding, in which a few tensors change in each step and the KV cache stays in its buffers."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from operator import attrgetter, is_
from typing import Any

import numpy as np

from tenonrt._memory.device import HOST
from tenonrt._memory.tensor import get_byte_range, is_contiguous
from tenonrt._runtime.fast_path import FastPath
from tenonrt._runtime.output_bindings import OutputBinding, OutputBindings

_get_buffer = attrgetter("buffer")
_owns_data = attrgetter("flags.owndata")


class SharedBuffers:
    """The arrays that are each bound to an input, and to the output that `fast_path` computes in its memory.

    Their alias analysis is kept, so a run analyzes only the other tensors, and makes no Python call for these.
    """

    def __init__(self, fast_path: FastPath, feeds: Mapping[str, Any], bindings: OutputBindings) -> None:
        self.fast_path = fast_path
        self.output_indices = bindings.find_in_place_indices(fast_path.in_place, feeds)
        self._feed_names = [fast_path.in_place[index] for index in self.output_indices]
        self._feeds = [feeds[name] for name in self._feed_names]
        self._buffers = [bindings.outputs[index].buffer for index in self.output_indices]
        self.overwritten_feeds = dict(zip(self._feed_names, self._buffers))
        """The fast path updates a feed in place if it is the same object as the output's buffer."""
        self._other_indices = sorted(set(range(len(bindings.outputs))).difference(self.output_indices))
        byte_ranges = sorted(get_byte_range(buffer)[1:] for buffer in self._buffers if buffer is not None)
        self._starts = [start for start, _ in byte_ranges]
        self._stops = [stop for _, stop in byte_ranges]

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[OutputBinding]) -> list[Any] | None:
        """Returns None, with nothing written, unless the arrays are bound as before and no other buffer is aliased."""
        buffers = list(map(_get_buffer, outputs))
        if not all(map(is_, map(feeds.get, self._feed_names), self._feeds)):
            return None
        if not all(map(is_, map(buffers.__getitem__, self.output_indices), self._buffers)):
            return None
        other_feeds = [feeds[name] for name in feeds.keys() - self.overwritten_feeds.keys()]
        other_outputs = [outputs[index] for index in self._other_indices]
        other_buffers = [output.buffer for output in other_outputs if output.buffer is not None]
        if any(output.device is not HOST for output in other_outputs):
            return None
        if not all(map(self._is_disjoint_array, other_feeds + other_buffers)):
            return None
        if other_buffers and len(OutputBindings(other_outputs, other_feeds).disjoint_indices) < len(other_buffers):
            return None
        return self.fast_path.run({**feeds, **self.overwritten_feeds}, buffers)

    def _is_disjoint_array(self, tensor: Any) -> bool:
        if type(tensor) is not np.ndarray:
            return False
        _, start, stop = get_byte_range(tensor)
        next_index = bisect_right(self._stops, start)
        return next_index == len(self._starts) or stop <= self._starts[next_index]


def run_on_separate_arrays(
    fast_path: FastPath, feeds: Mapping[str, Any], outputs: Sequence[OutputBinding]
) -> list[Any] | None:
    """Runs a new binding without comparing addresses, if each of its arrays is in its own NumPy allocation.

    An output's buffer may also be the feed that it updates. For any other binding it returns None, and writes nothing.
    """
    if not fast_path.can_overwrite:
        return None
    arrays = list(feeds.values())
    for index, (_, device, buffer) in enumerate(outputs):
        if device is not HOST or (buffer is not None and not is_contiguous(buffer)):
            return None
        is_updated_feed = index in fast_path.in_place and buffer is feeds.get(fast_path.in_place[index])
        if buffer is not None and not is_updated_feed:
            arrays.append(buffer)
    if set(map(type, arrays)) != {np.ndarray}:
        return None
    owners = [array if array.base is None else array.base for array in arrays]
    if set(map(type, owners)) != {np.ndarray} or not all(map(_owns_data, owners)):
        return None
    if len(set(map(id, owners))) < len(owners):
        return None
    return fast_path.run(feeds, list(map(_get_buffer, outputs)))
