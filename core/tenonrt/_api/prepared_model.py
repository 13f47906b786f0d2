"""The part of a session that does not depend on its providers."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tenonrt._api.signature import ModelMetadata, Signature
from tenonrt._config.locks import InterruptibleLock
from tenonrt._runtime.profiler import Profiler
from tenonrt._support.fork_safety import defer_fork
from tenonrt.options import SessionOptions

if TYPE_CHECKING:
    from tenonrt._api.model_source import ModelGraph


@dataclass(eq=False, repr=False)
class PreparedModel:
    """`set_providers` keeps it."""

    metadata: ModelMetadata
    signature: Signature
    options: SessionOptions
    disabled_passes: tuple[str, ...]
    log: logging.Logger
    profiler: Profiler
    graph: ModelGraph | None = None
    """A session from the plan cache has None, until something calls `load_graph`."""
    restore_graph: Callable[[], ModelGraph] | None = None
    _lock: InterruptibleLock = field(default_factory=InterruptibleLock)

    def load_graph(self) -> ModelGraph:
        if self.graph is None:
            assert self.restore_graph is not None
            with defer_fork(in_run=True), self._lock.hold():
                self.graph = self.graph or self.restore_graph()
        return self.graph
