"""TfIdfVectorizer: counts the n-grams of a pool in rows of tokens."""

from functools import partial

import numpy as np

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, operator, type_name
from tenonrt_ops.text.ngram_counter import NgramCounter


def infer_tfidf_shape(x: TensorType, *, prepared: NgramCounter) -> TensorType:
    if x.ndim > 2:
        raise InvalidArgument(f"its input has shape {list(x.shape)}, but must be [rows, tokens] or [tokens]")
    if x.dtype.kind != prepared.pool.dtype.kind:
        raise InvalidArgument(f"its input is {type_name(x.dtype)}, but its keys are {type_name(prepared.pool.dtype)}")
    return TensorType(np.float32, [*x.shape[:-1], prepared.output_size])


@operator(
    "TfIdfVectorizer",
    since=9,
    shape=infer_tfidf_shape,
    prepare=NgramCounter,
    specialize=lambda x, *, prepared: partial(prepared.vectorize_tensor),
)
def tfidf_vectorizer(xp: Namespace, x: Array, *, prepared: NgramCounter) -> Array:
    np = xp.library
    return np.asarray(prepared.vectorize_tensor(x))
