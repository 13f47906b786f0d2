"""The settings of an arena."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from tenonrt.errors import InvalidArgument


class ArenaExtendStrategy(IntEnum):
    kNextPowerOfTwo = 0
    kSameAsRequested = 1


_DEFAULTS = {
    "max_mem": 1 << 63,
    "arena_extend_strategy": ArenaExtendStrategy.kNextPowerOfTwo,
    "initial_chunk_size_bytes": 1 << 20,
    "max_dead_bytes_per_chunk": 128 << 20,
    "initial_growth_chunk_size_bytes": 2 << 20,
    "max_power_of_two_extend_bytes": 1 << 30,
}


def _is_unset(name: str, value: int) -> bool:
    return value == -1 or (name == "max_mem" and value == 0)


class OrtArenaCfg:
    """Takes the first four settings, or a dict of any. -1 selects the default, as 0 does for `max_mem`."""

    __slots__ = tuple(_DEFAULTS)
    max_mem: int
    """The maximum number of bytes that the arena reserves."""
    arena_extend_strategy: int
    initial_chunk_size_bytes: int
    max_dead_bytes_per_chunk: int
    """A gap smaller than twice the request is allocated whole, unless that wastes this many bytes."""
    initial_growth_chunk_size_bytes: int
    """Replaces `initial_chunk_size_bytes` once the arena has been shrunk."""
    max_power_of_two_extend_bytes: int
    """The chunk size at which doubling stops."""

    def __init__(self, *settings: Any) -> None:
        match settings:
            case (Mapping() as named,):
                overrides = dict(named)
            case (_, _, _, _):
                overrides = dict(zip(_DEFAULTS, settings))
            case _:
                raise TypeError(f"OrtArenaCfg takes a dict, or the four numbers {list(_DEFAULTS)[:4]}.")
        for name, value in (dict.fromkeys(_DEFAULTS, -1) | {"max_mem": 0} | overrides).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _DEFAULTS:
            raise InvalidArgument(f"An arena has no setting {name!r}. Its settings are {list(_DEFAULTS)}.")
        max_value = max(ArenaExtendStrategy) if name == "arena_extend_strategy" else 2**64 - 1
        if not hasattr(value, "__index__") or not -1 <= value <= max_value:
            raise InvalidArgument(
                f"The arena's {name} must be from 0 to {max_value}, or -1 for the default, not {value!r}."
            )
        object.__setattr__(self, name, int(value))

    def resolve_defaults(self) -> OrtArenaCfg:
        """A copy with the defaults filled in."""
        settings = {name: getattr(self, name) for name in _DEFAULTS}
        overrides = {name: value for name, value in settings.items() if not _is_unset(name, value)}
        return OrtArenaCfg(_DEFAULTS | overrides)

    def __repr__(self) -> str:
        return f"OrtArenaCfg({ {name: getattr(self, name) for name in _DEFAULTS} })"
