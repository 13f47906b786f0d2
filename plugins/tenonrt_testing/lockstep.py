"""Runs two functions on two threads, one line at a time, to expose any state that they share."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any

_UNTRACED_PACKAGES = {"numpy", "onnx", "onnx_ir", "tenonrt", "tenonrt_ops", "tenonrt_testing", *sys.stdlib_module_names}
_MAX_TRACED_LINES = 500
_TIMEOUT_SECONDS = 0.25
"""After this wait the other thread is assumed to be blocked on a lock, and both run unsynchronized."""


def run_in_lockstep[Result](first: Callable[[], Result], second: Callable[[], Result]) -> list[Result]:
    start = threading.Barrier(2)
    barrier = threading.Barrier(2, timeout=_TIMEOUT_SECONDS)

    def run(function: Callable[[], Result]) -> Result:
        start.wait()
        sys.settrace(_make_tracer(barrier))
        try:
            return function()
        finally:
            sys.settrace(None)
            barrier.abort()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, [first, second]))


def _make_tracer(barrier: threading.Barrier) -> Callable[[FrameType, str, Any], Any]:
    line_counter = itertools.count()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if (
            frame.f_globals.get("__name__", "").partition(".")[0] in _UNTRACED_PACKAGES
            or next(line_counter) > _MAX_TRACED_LINES
        ):
            return None
        try:
            barrier.wait()
        except threading.BrokenBarrierError:
            sys.settrace(None)
        return trace

    return trace
