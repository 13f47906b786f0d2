"""The random number generators of operators whose nodes have no seed."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Iterator

import numpy as np

from tenonrt._support.platform import register_fork_hooks

_seeds: Iterator[tuple[int, int] | None] = itertools.repeat(None)
_thread_state = threading.local()


def set_seed(seed: int) -> None:
    """Makes later runs reproducible, in every session. A node's `seed` attribute takes precedence."""
    global _seeds
    _seeds = zip(itertools.repeat(operator.index(seed) % (1 << 64)), itertools.count())


def new_generator() -> np.random.Generator:
    """Returns a generator for one run of a node. Unless `set_seed` was called, it is the calling thread's own."""
    seed = next(_seeds)
    if seed is not None:
        return np.random.default_rng(seed)
    # Seeding from the operating system costs more than a small node's draws.
    generator: np.random.Generator | None = getattr(_thread_state, "generator", None)
    if generator is None:
        generator = np.random.default_rng()
        _thread_state.generator = generator
    return generator


def _discard_generator() -> None:
    """A forked process must not repeat its parent's stream."""
    _thread_state.generator = None


register_fork_hooks(after_in_child=_discard_generator)
