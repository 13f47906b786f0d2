"""The functions of Tokenizer. A cached plan needs them, so this module defines no operator, which would import onnx."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

from tenonrt.plugin import InvalidArgument, require_at_least

_CLASS_RUN = re.compile(
    r"(?P<boundary>\\b(?=\\w))?"
    r"(?P<class>\\[wWdDS]|\\p[A-Z]|\\p\{\w+\}|\[\^?+(?:[^\[\]\\]|\\.)+\])"
    r"(?P<repeats>(?P=class)*)"
    r"(?:\+|\{(?P<count>[1-9]),\})"
    r"(?(boundary)\\b)"
)
r"""Patterns such as `[a-z]+` and `\b\w\w+\b`, which match the maximal runs of one character class."""
_VISIBLE_ASCII_CLASS = re.compile(r"\\[wd]|\[(?!\^)(?:[!-Z^-~]|\\[wd.\-])+\]")
_MAX_CACHED_CHARACTERS = 1 << 16
_LITERAL_CHARACTER = re.compile(r"[^\\.^$*+?()\[\]{}|]|\\[!-/:-@\[-`{-~]")
_CHARACTER_SET = re.compile(r"\[\^?+\]?+(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]|\\[pP](?:\{[^}]*\}|.)|\\[dDsSwW]|\.")
_WORD_LOCAL_SYNTAX = re.compile(r"\\[bBfnrtv!-/:-@\[-`{-~]|[^\\^$ ]")
"""Syntax that neither matches a space nor anchors to an end of the text."""
_MAX_CACHED_WORDS = 1 << 16
_MAX_CACHED_WORD_LENGTH = 32
_MAX_REPEAT_COUNT = (1 << 31) - 1  # A limit of `re`.

type Splitter = Callable[[str], list[str]]


def _compile_pattern(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.longest_match = True
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise InvalidArgument(f"its pattern {pattern!r} is not in RE2's syntax: {error}") from None


def _find_next_character(text: bytes, offset: int) -> int:
    """Skips the UTF-8 character at `offset`. Searches use bytes, since re2 would encode a `str` each time."""
    lead_byte = text[offset] if offset < len(text) else 0
    if lead_byte < 0xC0:
        return offset + 1
    if lead_byte < 0xE0:
        return offset + 2
    return offset + (3 if lead_byte < 0xF0 else 4)


def _find_tokens(pattern: Any, text: bytes, min_length: int) -> Iterator[str]:
    offset = 0
    while offset < len(text):
        match = pattern.search(text, offset)
        if not match:
            break
        token = match[0].decode()
        if len(token) >= min_length:
            yield token
            offset = match.end()
        else:
            offset = _find_next_character(text, match.start())


def _split_at(separator: Any, text: bytes) -> Iterator[str]:
    """An empty match of `separator` consumes the character after it."""
    offset = 0
    while offset < len(text):
        match = separator.search(text, offset)
        if not match:
            break
        yield text[offset : match.start()].decode()
        offset = match.end() if match[0] else _find_next_character(text, match.start())
    yield text[offset:].decode()


class _BlankingTable(dict[int, int]):
    """A table for `str.translate` that replaces each character outside a class with a space."""

    def __init__(self, character_class: Any) -> None:
        self._character_class = character_class

    def __missing__(self, code_point: int) -> int:
        is_member = self._character_class.fullmatch(chr(code_point).encode("utf-8", "surrogatepass"))
        replacement = code_point if is_member else ord(" ")
        if len(self) < _MAX_CACHED_CHARACTERS:
            self[code_point] = replacement
        return replacement


def _build_run_splitter(class_run: re.Match[str], min_length: int) -> Splitter | None:
    """Blanks all that is outside the class, and splits at spaces, which is faster than any regex engine."""
    character_class = _compile_pattern(class_run["class"])
    if character_class.fullmatch(b" "):
        return None
    table = _BlankingTable(character_class)
    repeat_count = len(class_run["repeats"]) // len(class_run["class"])
    min_length = max(min_length, repeat_count + int(class_run["count"] or 1))
    if not _VISIBLE_ASCII_CLASS.fullmatch(class_run["class"]):
        return lambda text: [token for token in text.translate(table).split(" ") if len(token) >= min_length]
    byte_table = bytes(table[byte] for byte in range(0x80)) + b" " * 0x80

    def split_bytes(text: str) -> list[str]:
        tokens = text.encode("utf-8", "surrogatepass").translate(byte_table).decode().split()
        return tokens if min_length == 1 else [token for token in tokens if len(token) >= min_length]

    return split_bytes


def _is_word_local(pattern: str) -> bool:
    """Whether `pattern` finds the same tokens in a text as in each of its space-separated words."""
    offset = 0
    while offset < len(pattern):
        character_set = _CHARACTER_SET.match(pattern, offset)
        element = character_set or _WORD_LOCAL_SYNTAX.match(pattern, offset)
        if not element or (character_set and _compile_pattern(character_set[0]).fullmatch(b" ")):
            return False
        offset = element.end()
    return True


class _WordCache(dict[str, list[str]]):
    """The tokens of recent words. A lookup costs a small fraction of a search through RE2's Python wrapper."""

    def __init__(self, split_word: Splitter) -> None:
        self._split_word = split_word

    def __missing__(self, word: str) -> list[str]:
        tokens = self._split_word(word)
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            if len(self) >= _MAX_CACHED_WORDS:
                self.clear()
            self[word] = tokens
        return tokens

    def split_text(self, text: str) -> list[str]:
        return list(chain.from_iterable(map(self.__getitem__, text.split(" "))))


class _PicklableSplitter(partial[list[str]]):
    """Calls a closure without a Python frame, and pickles as the `attributes` that it is built from."""

    attributes: Mapping[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return build_splitter, (self.attributes,)


def build_splitter(attributes: Mapping[str, Any]) -> Splitter:
    """The result is the node's `prepared`, which the pass that fuses a tokenizer into a vectorizer calls too."""
    function = _select_splitter(attributes)
    if function is list:  # The vectorizer omits this call.
        return function
    splitter = _PicklableSplitter(function)
    splitter.attributes = {name: attributes[name] for name in ("tokenexp", "separators", "mincharnum")}
    return splitter


def _select_splitter(attributes: Mapping[str, Any]) -> Splitter:
    tokenexp = attributes["tokenexp"]
    separators = tuple(attributes["separators"])
    min_length = attributes["mincharnum"]
    if bool(tokenexp) == bool(separators):
        raise InvalidArgument("exactly one of its attributes 'separators' and 'tokenexp' must be set")
    require_at_least(min_length, 1, "mincharnum")
    if tokenexp == "." or separators == ("",):
        if min_length > 1:
            raise InvalidArgument(f"its tokens are single characters, so mincharnum must be 1, but is {min_length}")
        return list
    patterns = [_compile_pattern(pattern) for pattern in separators or [tokenexp]]
    class_run = _CLASS_RUN.fullmatch(tokenexp)
    run_splitter = _build_run_splitter(class_run, min_length) if class_run else None
    if run_splitter:
        return run_splitter
    if separators and all(map(_LITERAL_CHARACTER.fullmatch, separators)):
        characters = "".join(separator[-1] for separator in separators)
        return re.compile(f"[^{re.escape(characters)}]{{{min(min_length, _MAX_REPEAT_COUNT)},}}").findall

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [
                piece for token in tokens for piece in _split_at(pattern, token.encode()) if len(piece) >= min_length
            ]
        return tokens

    def find_tokens(text: str) -> list[str]:
        return list(_find_tokens(patterns[0], text.encode(), min_length))

    if separators:
        return _WordCache(split).split_text if separators[0] == " " else split
    return _WordCache(find_tokens).split_text if _is_word_local(tokenexp) else find_tokens
