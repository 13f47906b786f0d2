"""The data cache sizes that the kernel generators derive their block sizes from. They are part of the code key."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tenonrt.platform import CacheSizes, get_cache_sizes

BASELINE_CACHE_SIZES = CacheSizes(32 << 10, 512 << 10)
"""For a host that reports none, and for an x86-64 level, whose code must suit any processor."""
MIN_CACHE_SIZES = CacheSizes(16 << 10, 256 << 10)
MAX_CACHE_SIZES = CacheSizes(64 << 10, 2 << 20)
"""Larger blocks would lengthen float sums, and overflow a kernel's scratch."""

_target: ContextVar[str] = ContextVar("target", default="")


def get_target_cache_sizes() -> CacheSizes:
    """One core's caches on the processor that code is being generated for."""
    host_sizes = get_cache_sizes()
    if _target.get() or host_sizes is None:
        return BASELINE_CACHE_SIZES
    bounds = zip(host_sizes, MIN_CACHE_SIZES, MAX_CACHE_SIZES)
    return CacheSizes._make(min(max(size, lower), upper) for size, lower, upper in bounds)


def compute_max_intermediate_bytes() -> int:
    """The largest part of an intermediate tensor that a fused kernel keeps in scratch, where it stays in L2."""
    return get_target_cache_sizes().l2_bytes // 4


@contextmanager
def use_target_cache_sizes(target: str) -> Iterator[None]:
    """Kernels must be scheduled and emitted inside it. `target` is an x86-64 level, or empty for the host."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)
