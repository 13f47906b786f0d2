"""Selects a library algorithm by timing the candidates on the operands of the first run that needs one."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable
from functools import cache

from tenonrt_cuda.libraries.problem import MAX_CANDIDATES, Algorithm, AlgorithmCandidates
from tenonrt_loops.disk_cache import load_or_build

_TUNING_TIMEOUT_SECONDS = 0.1
"""No further candidate is built after this time, because some take a second to compile."""
_MIN_SPEEDUP = 1.03
"""A smaller speedup is measurement noise, so the order of the library's heuristics decides."""


def select_algorithm(
    candidates: AlgorithmCandidates, problem: str, measure: Callable[[Algorithm], float] | None
) -> Algorithm | None:
    """Returns the fastest algorithm, or the first if `measure` is None. The choice is cached on disk."""
    build_algorithm = cache(lambda index: candidates.builders[index]())
    supported_indices = (index for index in range(len(candidates.builders)) if build_algorithm(index))
    if measure is None or len(candidates.builders) < 2:
        return next(map(build_algorithm, supported_indices), None)

    def find_fastest() -> bytes:
        best_index = 0
        best_seconds = math.inf
        deadline = math.inf
        for measured_count, index in enumerate(supported_indices, 1):
            algorithm = build_algorithm(index)
            assert algorithm is not None
            seconds = measure(algorithm)
            if seconds * _MIN_SPEEDUP < best_seconds:
                best_index = index
                best_seconds = seconds
            deadline = min(deadline, time.monotonic() + _TUNING_TIMEOUT_SECONDS)
            if measured_count == MAX_CANDIDATES or time.monotonic() > deadline:
                break
        return str(best_index).encode()

    key = hashlib.sha256(f"{candidates.library_version} {len(candidates.builders)} {problem}".encode()).hexdigest()
    return build_algorithm(int(load_or_build(key, find_fastest))) or next(map(build_algorithm, supported_indices), None)
