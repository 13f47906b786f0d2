"""The operators of the domain "com.acme"."""

import zlib
from typing import Annotated

import numpy as np

from tenonrt.plugin import Array, Builder, Formal, Namespace, Operator, TensorType, hookimpl, operator

TENONRT_CONTRACT = 1
Real = Annotated[Array, Formal("float16 bfloat16 float32 float64", "T")]
Text = Annotated[Array, Formal("string")]


@operator("SmoothGate", domain="com.acme")
def smooth_gate(xp: Namespace, x: Real, bias: Real | None = None, *, slope: float = 1.5, limit: float = 6.0) -> Real:
    """`x` times a logistic gate, softly clipped to `limit`."""
    if bias is not None:
        x = x + bias
    gate = 1 / (1 + xp.exp(-slope * x))
    return limit * xp.tanh(x * gate / limit)


@operator("HashBucket", domain="com.acme", shape=lambda x: TensorType(np.int64, x.shape))
def hash_bucket(xp: Namespace, x: Text, *, buckets: int = 1 << 32) -> Array:
    """Each string's CRC-32, modulo `buckets`."""
    return np.array([zlib.crc32(text.encode()) % buckets for text in x.flat], np.int64).reshape(x.shape)


@operator("HashEmbedding", domain="com.acme")
def hash_embedding(op: Builder, x: Text, table: Real) -> Real:
    """Each string's row of `table`."""
    rows = op.Squeeze(op.Shape(table, end=1))
    return op.Gather(table, op.Mod(op.HashBucket(x, domain="com.acme"), rows))


@hookimpl
def tenonrt_operators() -> list[Operator]:
    return [smooth_gate, hash_bucket, hash_embedding]
