"""A first-in, first-out cache that is copied on write, so that other threads read it without a lock."""

from collections.abc import Mapping


def insert_bounded[Key, Value](cache: Mapping[Key, Value], key: Key, value: Value, max_size: int) -> dict[Key, Value]:
    """Returns a copy of `cache` with `key` as its newest entry, without the oldest entries beyond `max_size`."""
    entries = [entry for entry in cache.items() if entry[0] != key]
    entries.append((key, value))
    return dict(entries[-max_size:])
