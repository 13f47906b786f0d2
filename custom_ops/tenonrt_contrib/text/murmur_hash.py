"""MurmurHash3: the 32-bit hash of each element's bytes, which for a string are its UTF-8."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import Array, Namespace, TensorType
from tenonrt_contrib.schema import Formal, array_operator

Keys = Annotated[TensorType, Formal("object int32 uint32 int64 uint64 float32 float64")]

_WORD_MASK = 0xFFFFFFFF
_TAIL_MASKS = np.array([0, 0xFF, 0xFFFF, 0xFFFFFF], np.uint32)
"""By the number of bytes after a string's last whole word."""
_MIN_VECTORIZED_STRINGS = 24
"""For fewer strings, Python's integers are faster than NumPy's calls."""


def infer_hash_shape(x: Keys, *, seed: int = 0, positive: int = 1) -> TensorType:
    return TensorType(np.uint32 if positive == 1 else np.int32, x.shape)


def _wrap_word(x: Array) -> Array:
    """This and the next functions take uint32 arrays, which wrap around, or Python integers, which need the mask."""
    return x & _WORD_MASK if type(x) is int else x


def _rotate_left(x: Array, bit_count: int) -> Array:
    return _wrap_word(x << bit_count | x >> (32 - bit_count))


def _scramble_word(word: Array) -> Array:
    return _wrap_word(_rotate_left(_wrap_word(word * 0xCC9E2D51), 15) * 0x1B873593)


def _advance_state(state: Array) -> Array:
    return _wrap_word(_rotate_left(state, 13) * 5 + 0xE6546B64)


def _finalize_state(state: Array) -> Array:
    state = _wrap_word((state ^ state >> 16) * 0x85EBCA6B)
    state = _wrap_word((state ^ state >> 13) * 0xC2B2AE35)
    return state ^ state >> 16


def _absorb_numbers(xp: Namespace, state: Array, x: Array) -> Array:
    byte_count = x.dtype.itemsize
    bits = xp.bitcast(x, f"u{byte_count}")
    for shift in range(0, 8 * byte_count, 32):
        state = _advance_state(state ^ _scramble_word(xp.cast(bits >> shift, np.uint32)))
    return state ^ byte_count


def _hash_string(seed: int, text: str) -> int:
    data = text.encode()
    *words, tail = struct.unpack_from(f"<{len(data) // 4 + 1}I", data + b"\0\0\0\0")
    state = seed
    for word in words:
        state = _advance_state(state ^ _scramble_word(word))
    return int(_finalize_state(state ^ _scramble_word(tail) ^ (len(data) & _WORD_MASK)))


def _encode_strings(texts: list[str]) -> tuple[Array, Array, Array]:
    """Returns the UTF-8 of all `texts` with at least four more bytes, and the start and the length of each."""
    data = np.frombuffer("\0".join([*texts, "end"]).encode(), np.uint8)
    stops = (data == 0).nonzero()[0]
    if len(stops) != len(texts):  # A string holds NUL.
        stops = np.cumsum([len(text.encode()) + 1 for text in texts]) - 1
    starts = np.zeros(len(texts), np.int64)
    np.add(stops[:-1], 1, out=starts[1:])
    return data, starts, stops - starts


def _hash_many_strings(seed: int, texts: list[str]) -> Array:
    """Absorbs one word of every string in each step."""
    data, starts, lengths = _encode_strings(texts)
    words: Array = np.ndarray(len(data) - 3, "<u4", data, strides=1)  # The word that starts at each byte.
    whole_lengths = lengths & -4
    state = np.full(len(texts), seed, np.uint32)
    min_length = whole_lengths.min()
    for offset in range(0, whole_lengths.max(), 4):
        active = slice(None) if offset < min_length else (whole_lengths > offset).nonzero()
        state[active] = _advance_state(state[active] ^ _scramble_word(words[starts[active] + offset]))
    state ^= _scramble_word(words[starts + whole_lengths] & _TAIL_MASKS.take(lengths & 3))
    return _finalize_state(state ^ lengths.astype(np.uint32))


def _hash_strings(seed: int, dtype: Any, x: Array) -> Array:
    texts = x.ravel().tolist()
    if x.size < _MIN_VECTORIZED_STRINGS:
        hashes = np.array([_hash_string(seed, text) for text in texts], np.uint32)
    else:
        hashes = _hash_many_strings(seed, texts)
    return np.ndarray(x.shape, dtype, hashes)


def specialize_hash(x: TensorType, *, prepared: dict[str, Any]) -> Callable[..., Array] | None:
    dtype = infer_hash_shape(x, positive=prepared["positive"]).dtype
    return partial(_hash_strings, prepared["seed"] & _WORD_MASK, dtype) if x.dtype.kind == "O" else None


@array_operator("MurmurHash3", shape=infer_hash_shape, specialize=specialize_hash)
def murmur_hash3(xp: Namespace, x: Array, *, prepared: dict[str, Any]) -> Array:
    seed = prepared["seed"] & _WORD_MASK
    if x.dtype.kind == "O":
        hashes = xp.library.asarray(_hash_strings(seed, np.uint32, x))
    else:
        state = _absorb_numbers(xp, xp.constant([seed], np.uint32), xp.reshape(x, [product(x.shape)]))
        hashes = xp.reshape(_finalize_state(state), x.shape)
    return hashes if prepared["positive"] == 1 else xp.bitcast(hashes, np.int32)
