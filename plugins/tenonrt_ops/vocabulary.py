"""Vectorized lookup of keys in a fixed list."""

import struct
from functools import cached_property
from itertools import repeat

import numpy as np

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, type_name
from tenonrt_ops.attributes import HostArray

_ABSENT = repeat(-1)
_INT64 = np.dtype(np.int64)
_MIN_TABLE_SIZE = 1024
_TABLE_ENTRIES_PER_KEY = 8
"""Integer keys that would need a larger table than these two limits allow are found by binary search."""


class Vocabulary:
    """A list of strings or of numbers. The last of duplicate keys takes precedence, and NaN matches NaN."""

    def __init__(self, keys: HostArray) -> None:
        self.keys = keys
        self.indices = {key: index for index, key in enumerate(keys.tolist()) if key == key}
        """The index of each key but NaN."""

    def require_key_type(self, x: TensorType) -> None:
        if x.dtype.kind != self.keys.dtype.kind:
            raise InvalidArgument(f"its input is {type_name(x.dtype)}, but its keys are {type_name(self.keys.dtype)}")

    def find_indices(self, xp: Namespace, x: Array) -> Array:
        """Returns the index in `keys` of each element of `x`, or -1 if it is absent. Numeric lookups compile."""
        if self.keys.dtype == object:
            return xp.library.asarray(self.find_string_indices(x))
        if not self.indices:
            indices = xp.broadcast_to(xp.constant(-1, np.int64), x.shape)
        elif self._dense_table is not None:
            indices = self._index_table(xp, xp.cast(x, np.int64), self._dense_table)
        else:
            indices = self._search_sorted_keys(xp, xp.cast(x, np.result_type(x.dtype, self.keys.dtype)))
        nan_indices = np.flatnonzero(self.keys != self.keys)
        return xp.where(xp.equal(x, x), indices, int(nan_indices[-1])) if nan_indices.size else indices

    def find_string_indices(self, x: HostArray) -> HostArray:
        """The result is read-only. `struct` converts integers faster than `np.fromiter` does."""
        indices = map(self.indices.get, x.ravel().tolist(), _ABSENT)
        return np.ndarray(x.shape, _INT64, struct.pack(f"{x.size}q", *indices))

    def _index_table(self, xp: Namespace, x: Array, table: HostArray) -> Array:
        first_key, last_key = self._sorted_entries[0][[0, -1]].tolist()
        is_in_range = (x >= first_key) & (x <= last_key)
        offsets = xp.where(is_in_range, x, first_key) - first_key
        return xp.where(is_in_range, xp.take(xp.constant(table, np.int64), offsets, 0), -1)

    def _search_sorted_keys(self, xp: Namespace, x: Array) -> Array:
        """A branchless binary search, unrolled since the number of keys is static."""
        sorted_keys, key_indices = self._sorted_entries
        keys = xp.constant(sorted_keys, x.dtype)
        ranks = xp.broadcast_to(xp.constant(0, np.int64), x.shape)
        remaining_count = len(sorted_keys)
        while remaining_count > 1:
            step = remaining_count // 2
            midpoints = ranks + step
            ranks = xp.where(xp.take(keys, midpoints, 0) <= x, midpoints, ranks)
            remaining_count -= step
        is_match = xp.equal(xp.take(keys, ranks, 0), x)
        return xp.where(is_match, xp.take(xp.constant(key_indices, np.int64), ranks, 0), -1)

    @cached_property
    def _sorted_entries(self) -> tuple[HostArray, HostArray]:
        """The distinct keys in ascending order, and the index of each."""
        key_indices = np.fromiter(self.indices.values(), np.int64)
        key_indices = key_indices[np.argsort(self.keys[key_indices])]
        return self.keys[key_indices], key_indices

    @cached_property
    def _dense_table(self) -> HostArray | None:
        """The index of each integer from the least key to the greatest, or None if the keys are sparse or floats."""
        if self.keys.dtype.kind != "i":
            return None
        sorted_keys, key_indices = self._sorted_entries
        size = int(sorted_keys[-1]) - int(sorted_keys[0]) + 1
        if size > max(_MIN_TABLE_SIZE, _TABLE_ENTRIES_PER_KEY * len(sorted_keys)):
            return None
        table = np.full(size, -1, np.int64)
        table[sorted_keys.astype(np.int64) - int(sorted_keys[0])] = key_indices
        return table
