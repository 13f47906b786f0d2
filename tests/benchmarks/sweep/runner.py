"""Runs cases in a worker process, so that a crash or a very slow case costs only its own result."""

import multiprocessing
from collections import deque

from tests.benchmarks.sweep.measurement import Result, measure_case


def run_cases(keys, config, timeout_seconds, measure=measure_case):
    """Yields the result of each (case name, size name) in `keys`. A worker that fails is replaced."""
    pending_keys = deque(keys)
    while pending_keys:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_wait_for_imports)
            while pending_keys:
                key = pending_keys.popleft()
                try:
                    yield pool.apply_async(measure, (*key, config)).get(timeout_seconds)
                except multiprocessing.TimeoutError:
                    yield Result(*key, failure=f"the worker crashed, or gave no result in {timeout_seconds:g} s")
                    break


def _wait_for_imports():
    """Unpickling this function imports both runtimes, which must not count toward the first case's timeout."""
