"""A mapping of bounded size."""

from __future__ import annotations

from collections import OrderedDict


class LruCache[Key, Value](OrderedDict[Key, Value]):
    """Evicts the least recently used entry when it exceeds `capacity`."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def find(self, key: Key) -> Value | None:
        """Returns the value for `key`, or None, and marks it as most recently used."""
        if key in self:
            self.move_to_end(key)
        return self.get(key)

    def put(self, key: Key, value: Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self.capacity:
            self.popitem(last=False)
