"""Sends kernel times to a session's log and to its profile."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from tenonrt._config.logging import get_child_logger, get_verbosity
from tenonrt._config.run_context import DEFAULT_RUN, Run
from tenonrt._config.settings import RunOptions, SessionSettings
from tenonrt._memory.tensor import TENSOR_TYPES

if TYPE_CHECKING:
    from tenonrt._runtime.profile import Profile


class Profiler:
    """Sends a session's timings to its log and, with `enable_profiling`, to its profile."""

    def __init__(self, options: SessionSettings, log: logging.Logger, start_ns: int) -> None:
        self.profile: Profile | None = None
        if options.enable_profiling:
            from tenonrt._runtime import profile

            self.profile = profile.Profile(options.profile_file_prefix, start_ns, log)
        self._options = options
        self._log = log

    @property
    def is_active(self) -> bool:
        """Whether a run without options is timed."""
        return (self.profile is not None and not self.profile.has_ended) or self._log.isEnabledFor(logging.DEBUG)

    def create_run(self, options: RunOptions | None, feeds: Mapping[str, Any]) -> Run:
        if options is None:
            if not self.is_active:
                return DEFAULT_RUN
            options = DEFAULT_RUN.options
        elif not isinstance(options, RunOptions):
            raise TypeError(f"run_options must be a RunOptions or None, not {type(options).__name__}.")
        log = get_child_logger(self._log, options)
        if not log.isEnabledFor(logging.DEBUG):
            return Run(options, self.profile.record_kernel if self.profile and not self.profile.has_ended else None)
        if get_verbosity(self._options, options):
            shapes = {name: list(feed.shape) for name, feed in feeds.items() if isinstance(feed, TENSOR_TYPES)}
            log.debug("A run begins, with feeds of the shapes %s", shapes)
        return Run(options, partial(self._log_kernel, log))

    def record_span(self, name: str, start_ns: int) -> None:
        """Adds an event that ends now."""
        if self.profile:
            self.profile.record_span(name, start_ns)

    @contextmanager
    def measure_span(self, name: str) -> Iterator[None]:
        start_ns = time.perf_counter_ns()
        yield
        self.record_span(name, start_ns)

    def _log_kernel(
        self,
        log: logging.Logger,
        kernel: str,
        nodes: Sequence[str],
        start: int,
        nanoseconds: int,
        cost: Mapping[str, int] | None = None,
    ) -> None:
        log.debug("%9.1f us  %s", nanoseconds / 1000, f"{kernel}: {', '.join(nodes)}")
        if self.profile:
            self.profile.record_kernel(kernel, nodes, start, nanoseconds, cost)
