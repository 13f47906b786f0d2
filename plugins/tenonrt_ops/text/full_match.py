"""Tests whether strings match a pattern in RE2's syntax."""

import re
from collections.abc import Iterable
from itertools import starmap
from typing import Any

import numpy as np

from tenonrt.plugin import InvalidArgument
from tenonrt_ops.attributes import HostArray
from tenonrt_ops.text.class_sequence import ClassSequenceMatcher, Repetition

_ESCAPE = r"\\[dDwW!-/:-@\[-`{-~]"
_CLASS_MEMBER = rf"[a-zA-Z0-9]-[a-zA-Z0-9]|[\w .,:;@/%+#=!?*]|{_ESCAPE}"
_CHARACTER = rf"(?:[^\\^$*+?()\[\]{{}}|]|{_ESCAPE}|\[\^?(?:{_CLASS_MEMBER})++-?\])"
_COUNT = r"(?:0|[1-9]\d*)"
_FIXED_WIDTH = rf"(?:{_CHARACTER}(?:\{{{_COUNT}\}})?)*"
_VARIABLE_WIDTH = rf"{_CHARACTER}(?:[*+?]|\{{{_COUNT},{_COUNT}?\}})"
_LINEAR_PATTERN = re.compile(rf"\^?({_FIXED_WIDTH}(?:{_VARIABLE_WIDTH}{_FIXED_WIDTH})?)\$?", re.ASCII)
"""Sequences of character classes with at most one variable repetition, in syntax that `re` and RE2 read alike.

Backtracking takes linear time on these.
"""
_REPETITION = re.compile(rf"({_CHARACTER})([*+?]|\{{[\d,]+\}})?", re.ASCII)
_QUANTIFIER_COUNTS = {"": (1, 1), "?": (0, 1), "*": (0, None), "+": (1, None)}


class FullMatcher:
    """`re` evaluates the patterns that it safely can, since RE2's Python wrapper makes many calls for each string."""

    def __init__(self, pattern: str) -> None:
        self._re2_pattern = _compile_re2_pattern(pattern)
        self._linear_pattern = None
        self._bulk_matcher = None
        linear_match = _LINEAR_PATTERN.fullmatch(pattern)
        if linear_match:
            self._linear_pattern = re.compile(pattern, re.ASCII)
            repetitions = list(starmap(_parse_repetition, _REPETITION.findall(linear_match[1])))
            self._bulk_matcher = ClassSequenceMatcher(repetitions)

    def match_tensor(self, x: HostArray) -> HostArray:
        texts = x.ravel().tolist()
        bulk_matches = self._bulk_matcher.match_strings(texts) if self._bulk_matcher else None
        if bulk_matches is not None:
            return bulk_matches.reshape(x.shape)
        matches: Iterable[Any]
        if self._linear_pattern:
            matches = map(self._linear_pattern.fullmatch, texts)
        else:
            distinct_texts = set(texts)
            distinct_matches = map(self._re2_pattern.fullmatch, map(str.encode, distinct_texts))
            matches = map(dict(zip(distinct_texts, map(bool, distinct_matches))).get, texts)
        return np.fromiter(matches, bool, x.size).reshape(x.shape)


def _parse_repetition(character_class: str, quantifier: str) -> Repetition:
    if quantifier in _QUANTIFIER_COUNTS:
        return Repetition(character_class, *_QUANTIFIER_COUNTS[quantifier])
    counts = quantifier.strip("{}").split(",")
    return Repetition(character_class, int(counts[0]), int(counts[-1]) if counts[-1] else None)


def _compile_re2_pattern(pattern: str) -> Any:
    """It matches UTF-8 bytes, for which the wrapper converts no offsets."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise InvalidArgument(f"its pattern {pattern!r} is not in RE2's syntax: {error}") from None
