"""Loaded machine code, whichever linker has loaded it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class ObjectCode(NamedTuple):
    code: bytes
    symbols: Sequence[str]


class LoadedFunctions(list[int]):
    """The addresses of the symbols of `source`, which are valid for the lifetime of this object."""

    def __init__(self, source: ObjectCode, addresses: Iterable[int], owner: object) -> None:
        """`owner` unloads the code when it is collected."""
        super().__init__(addresses)
        self.source = source
        self._owner = owner
