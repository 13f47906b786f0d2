"""The interface through which an operator uses a graph attribute."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import onnx_ir as ir

from tenonrt._ops.namespace import Namespace
from tenonrt._shapes.containers import ValueType


class Subgraph(ABC):
    """A graph attribute. A shape rule infers its output types, and an operator's function calls it."""

    graph: ir.Graph

    @abstractmethod
    def infer(self, *types: ValueType | None, always_runs: bool = False) -> list[ValueType | None]:
        """Returns the output types for these input types. An output of an invalid node is None, as it may never run.

        Guards are recorded only if `always_runs` is true.
        """

    @abstractmethod
    def declare_input_types(self, *types: ValueType | None) -> None:
        """Sets the types that the graph's plan expects, as `infer` does, for a shape rule that needs no output type.

        The dtypes and ranks must hold in every call. A call with other dims gets another plan.
        """

    @abstractmethod
    def __call__(self, *values: Any) -> list[Any]:
        """Runs the graph on the session's providers. The results may share memory with `values`."""

    @abstractmethod
    def apply(self, xp: Namespace, *arrays: Any) -> list[Any]:
        """Calls each node's function on `xp`, whose arrays must expose their elements as `static_value`."""
