"""Masks attention scores with a range of keys for each query, in the form that `match_key_range` recognizes."""

from __future__ import annotations

import math

from tenonrt.plugin import Array, Namespace, TensorType
from tenonrt_loops.ir.extern import KeyRangeParams


def supports_key_ranges(xp: Namespace) -> bool:
    """Whether the provider skips the keys that `apply_key_range` masks. Any other gets an additive mask."""
    zero = xp.constant(0, "int64")
    # The result of the extern call is never used, so no kernel is generated for it.
    return xp.call_extern_kernel(KeyRangeParams(), lambda *_: zero, TensorType(zero.dtype, ()), zero) is not zero


def apply_key_range(xp: Namespace, scores: Array, start: Array, stop: Array) -> Array:
    """Returns `scores` with -inf for the keys outside `[start, stop)`. The bounds are int64, and broadcast."""
    # Broadcasting before the comparisons lets them fuse into the attention kernel.
    keys = xp.broadcast_to(xp.arange(scores.shape[-1]), scores.shape)
    return xp.where((start <= keys) & (keys < stop), scores, -math.inf)
