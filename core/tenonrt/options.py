"""The options of a session and of a run. docs/api.md describes each. Stored pickles name this module."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tenonrt._config.settings import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionSettings

if TYPE_CHECKING:
    from tenonrt._ops.libraries import Library
    from tenonrt._ops.operator import OperatorSet
    from tenonrt.libraries import RegisteredLibrary

__all__ = ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "RunOptions", "SessionOptions"]


@dataclass(slots=True, kw_only=True)
class SessionOptions(SessionSettings):
    """The options of a session, which copies them when it is created."""

    _libraries: dict[str, RegisteredLibrary] = field(default_factory=dict, repr=False)

    def register_custom_ops_library(self, library: Library) -> None:
        """Adds one operator, or those of a Python module, Python file or shared library. It runs the library's code."""
        from tenonrt.libraries import register_library

        registered = register_library(library)
        self._libraries = self._libraries | {registered.label: registered}

    @property
    def has_libraries(self) -> bool:
        return bool(self._libraries)

    def build_operator_set(self, installed: OperatorSet) -> OperatorSet:
        """Returns the operators of the registered libraries, followed by `installed`."""
        from tenonrt._ops.operator import OperatorSet

        return OperatorSet({label: library.operators for label, library in self._libraries.items()}, installed)
