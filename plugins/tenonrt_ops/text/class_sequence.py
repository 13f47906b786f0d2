"""Matches many short ASCII strings at once against a sequence of character classes, with NumPy."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenonrt_ops.attributes import HostArray

_ASCII_CHARACTERS = list(map(chr, range(128)))
_MIN_STRINGS_PER_PASS = 24
"""A pass over all strings has the fixed cost of matching this many with `re`."""
_MAX_FIXED_WIDTH = 24
_MAX_MEAN_LENGTH = 48
"""`re` is faster for longer strings, as it stops at the first mismatch."""


class Repetition(NamedTuple):
    character_class: str
    """A pattern that matches one character."""
    min_count: int
    max_count: int | None


class ClassSequenceMatcher:
    def __init__(self, repetitions: Sequence[Repetition]) -> None:
        """At most one of `repetitions` may have a variable count."""
        self._prefix: list[HostArray] = []
        self._suffix: list[HostArray] = []
        self._middle: HostArray | None = None
        """The class of the optional characters between the prefix and the suffix."""
        self._max_middle_length: int | None = 0
        for character_class, min_count, max_count in repetitions:
            is_member = np.fromiter(map(re.compile(character_class, re.ASCII).fullmatch, _ASCII_CHARACTERS), bool)
            fixed_classes = self._prefix if self._middle is None else self._suffix
            fixed_classes += [is_member] * min_count
            if max_count != min_count:
                self._middle = is_member
                self._max_middle_length = None if max_count is None else max_count - min_count

    def match_strings(self, texts: list[str]) -> HostArray | None:
        """Returns None for `texts` that `re` matches faster, or that hold NUL or non-ASCII characters."""
        fixed_width = len(self._prefix) + len(self._suffix)
        if fixed_width > _MAX_FIXED_WIDTH or len(texts) < _MIN_STRINGS_PER_PASS * (fixed_width + 8):
            return None
        joined = "\0".join(texts)
        if len(joined) > _MAX_MEAN_LENGTH * len(texts) or not joined.isascii():
            return None
        data = np.frombuffer(f"\0{joined}\0".encode(), np.uint8)
        separators = (data == 0).nonzero()[0]
        if len(separators) != len(texts) + 1:
            return None

        starts = separators[:-1] + 1
        middle_starts = starts + len(self._prefix)
        middle_stops = separators[1:] - len(self._suffix)
        is_match: HostArray = middle_starts <= middle_stops
        if self._max_middle_length is not None:
            is_match &= middle_stops - middle_starts <= self._max_middle_length
        # An index is out of range only for a string that is too short.
        for classes, indices in ((self._prefix, starts), (self._suffix, middle_stops)):
            for offset, is_member in enumerate(classes):
                is_match &= is_member.take(data.take(indices + offset, mode="clip"))
        if self._middle is not None:
            member_counts = self._middle.take(data).cumsum()
            counts = member_counts.take(middle_stops - 1, mode="clip") - member_counts.take(
                middle_starts - 1, mode="clip"
            )
            is_match &= counts == middle_stops - middle_starts
        return is_match
