"""The function of StringNormalizer. A cached plan needs it, so this module defines no operator."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from operator import not_

from tenonrt_ops.attributes import Attributes, read_choice


# Unicode's simple case mapping is one-to-one and independent of context, so "ß" does not become "SS".
def _to_lowercase(text: str) -> str:
    return text.lower() if text.isascii() else "".join(character.lower()[0] for character in text)


def _to_uppercase(text: str) -> str:
    uppercase = text.upper()
    if len(uppercase) == len(text):
        return uppercase
    return "".join(min(character.upper(), character.title(), character, key=len) for character in text)


CASE_CONVERSIONS: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _to_lowercase, "UPPER": _to_uppercase}


_ASCII_CASE_CONVERSIONS: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
"""These make no Python call for each word."""

type WordNormalizer = Callable[[list[str]], list[str]]


def build_normalizer(attributes: Attributes) -> WordNormalizer:
    case_change_action = read_choice(attributes, "case_change_action", CASE_CONVERSIONS)
    case_folding = "NONE" if attributes["is_case_sensitive"] else "LOWER"
    stopwords = frozenset(map(CASE_CONVERSIONS[case_folding], attributes["stopwords"] or ()))
    return partial(_normalize_words, stopwords, case_folding, case_change_action)


def _normalize_words(
    stopwords: frozenset[str], case_folding: str, case_change_action: str, words: list[str]
) -> list[str]:
    conversions = _ASCII_CASE_CONVERSIONS if "".join(words).isascii() else CASE_CONVERSIONS
    if stopwords:
        is_stopword = map(stopwords.__contains__, map(conversions[case_folding], words))
        words = list(compress(words, map(not_, is_stopword)))
    return list(map(conversions[case_change_action], words))
