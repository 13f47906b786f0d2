"""WordConvEmbedding: a word's embedding is a max-pooled convolution over the embeddings of its characters."""

from typing import Annotated

import numpy as np

from tenonrt.plugin import Array, Namespace, TensorType, require_at_least, require_shape
from tenonrt_contrib.bounds_checks import check_bounds
from tenonrt_contrib.schema import FloatArray, Formal, expansion


def _infer_word_embedding_shape(
    words: TensorType,
    filters: TensorType,
    bias: TensorType,
    characters: TensorType,
    *,
    embedding_size: int | None = None,
    conv_window_size: int | None = None,
    char_embedding_size: int | None = None,
) -> TensorType:
    word_count, word_length = require_shape(words, [None, None], "the words")
    character_size = require_shape(characters, [None, char_embedding_size], "the character embeddings")[1]
    filter_shape = [embedding_size, 1, conv_window_size, character_size]
    filter_count, _, window_size, _ = require_shape(filters, filter_shape, "the filters")
    require_shape(bias, [filter_count], "the bias")
    require_at_least(word_length, window_size, "for these filters, the padded word length")
    return TensorType(filters.dtype, [word_count, filter_count])


@expansion("WordConvEmbedding", shape=_infer_word_embedding_shape)
def word_conv_embedding(
    xp: Namespace,
    words: Annotated[Array, Formal("int32")],
    filters: FloatArray,
    bias: FloatArray,
    characters: FloatArray,
) -> Array:
    """Each row of `words` holds character indices, padded with 0. An empty word gives zeros."""
    word_count, word_length = words.shape
    filter_count, _, window_size, character_size = filters.shape
    window_count = word_length - window_size + 1
    indices = check_bounds(xp, words, characters.shape[0] - 1, "a character index")
    embedded = xp.take(characters, xp.windows(indices, 1, window_count, window_size, 1, 1), 0)
    patches = xp.reshape(embedded, [word_count, window_count, window_size * character_size])
    weights = xp.transpose(xp.reshape(filters, [filter_count, window_size * character_size]), [1, 0])
    responses = xp.matmul(patches, weights)
    lengths = xp.sum(xp.cast(indices > 0, np.int64), [1])
    is_in_word = xp.arange(window_count) <= xp.maximum(lengths - window_size, 0)
    pooled = xp.max(xp.where(xp.reshape(is_in_word, [word_count, window_count, 1]), responses, -np.inf), [1])
    y = xp.tanh(xp.reshape(pooled, [word_count, filter_count]) + bias)
    return xp.where(xp.slice(indices, 1, 0, 1) > 0, y, 0)
