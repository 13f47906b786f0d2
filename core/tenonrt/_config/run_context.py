"""The state of one run, in a context variable that follows it into subgraphs and onto other threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Protocol

from tenonrt._config.settings import RunOptions
from tenonrt.errors import Fail


class KernelRecorder(Protocol):
    def __call__(
        self, kernel: str, nodes: Sequence[str], start: int, nanoseconds: int, cost: Mapping[str, int] | None = None
    ) -> None:
        """`nodes` holds each node's `str`, `start` is from `time.perf_counter_ns`, and `cost` is added to the trace."""


class Run:
    __slots__ = ("options", "record", "stop_word")

    def __init__(self, options: RunOptions, record: KernelRecorder | None = None) -> None:
        self.options = options
        self.record = record
        """None unless kernel times are being profiled or logged."""
        self.stop_word = options.stop_word
        """The cancellation flag: one int64 for native code to read. Once nonzero it stays so, and `check` raises."""

    def check(self) -> None:
        """Raises `Fail` if the run was terminated. A long-running executable calls it several times a second."""
        if self.stop_word[0]:
            raise Fail("Exiting due to terminate flag being set to true.")


DEFAULT_RUN = Run(RunOptions())
current_run = ContextVar("run", default=DEFAULT_RUN)
