"""Operators on strings, which are object arrays of `str`. None depends on the host's locale."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from tenonrt.dims import maximum, product
from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    TensorType,
    like_broadcast,
    operator,
    require_equal,
    unknown_dim,
)
from tenonrt_ops.text.full_match import FullMatcher
from tenonrt_ops.text.word_normalizer import WordNormalizer, build_normalizer


def specialize_string_concat(a: TensorType, b: TensorType) -> Callable[..., Array] | None:
    return np.add if a.ndim or b.ndim else None  # For scalars it returns a `str`.


@operator("StringConcat", since=20, shape=like_broadcast, specialize=specialize_string_concat)
def string_concat(xp: Namespace, a: Array, b: Array) -> Array:
    np = xp.library
    return np.add(a, b, out=np.empty(np.broadcast_shapes(a.shape, b.shape), object))


def infer_regex_full_match_shape(x: TensorType, *, prepared: FullMatcher) -> TensorType:
    return TensorType(np.bool_, x.shape)


@operator(
    "RegexFullMatch",
    since=20,
    shape=infer_regex_full_match_shape,
    prepare=lambda attributes: FullMatcher(attributes["pattern"] or ""),
    specialize=lambda x, *, prepared: prepared.match_tensor,
)
def regex_full_match(xp: Namespace, x: Array, *, prepared: FullMatcher) -> Array:
    return xp.library.asarray(prepared.match_tensor(x))


def infer_string_split_shape(x: TensorType) -> list[TensorType]:
    return [TensorType(object, [*x.shape, unknown_dim()]), TensorType(np.int64, x.shape)]


@operator("StringSplit", since=20, shape=infer_string_split_shape)
def string_split(xp: Namespace, x: Array, *, delimiter: str | None, maxsplit: int | None) -> list[Array]:
    np = xp.library
    limit = -1 if maxsplit is None else maxsplit
    if delimiter:
        rows = [text.split(delimiter, limit) for text in x.flat]
    else:
        rows = [text.strip().split(None, limit) for text in x.flat]
    counts = list(map(len, rows))
    width = max(counts, default=0)
    for row, count in zip(rows, counts):
        row += [""] * (width - count)
    padded = np.fromiter(chain.from_iterable(rows), object, x.size * width)
    return [padded.reshape(*x.shape, width), np.array(counts, np.int64).reshape(x.shape)]


def infer_string_normalizer_shape(
    x: TensorType, *, stopwords: list[str] | None, prepared: WordNormalizer
) -> TensorType:
    if x.ndim not in (1, 2):
        raise InvalidArgument(f"its input has shape {list(x.shape)}, but must be [words] or [1, words]")
    require_equal(product(x.shape[:-1]), 1, "the input's number of rows and 1")
    return TensorType(object, [*x.shape[:-1], unknown_dim() if stopwords else maximum(x.shape[-1], 1)])


@operator("StringNormalizer", since=10, shape=infer_string_normalizer_shape, prepare=build_normalizer)
def string_normalizer(xp: Namespace, x: Array, *, prepared: WordNormalizer) -> Array:
    np = xp.library
    words = prepared(x.ravel().tolist()) or [""]
    return np.fromiter(words, object, len(words)).reshape(*x.shape[:-1], -1)
