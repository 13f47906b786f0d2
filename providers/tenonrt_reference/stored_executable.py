"""A partition of specialized nodes without its graph, which the plan cache can store."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tenonrt.errors import GraphRequired
from tenonrt.plugin import BaseExecutable, Call


class StoredNode(NamedTuple):
    description: str
    function: Callable[..., Any]
    inputs: Sequence[int]
    """Indices among the constants, followed by the partition's inputs and the result of each node."""


class StoredPartition(NamedTuple):
    constants: Sequence[Any]
    nodes: Sequence[StoredNode]
    outputs: Sequence[int]
    unaliased_outputs: Sequence[int]


class StoredExecutable(BaseExecutable):
    """A specialized function may raise for any unusual input, which only the node's operator can handle or explain."""

    def __init__(self, partition: StoredPartition) -> None:
        self._partition = partition
        self.shortcut = self._run_nodes
        self.unaliased_outputs = partition.unaliased_outputs

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        start_ns = time.perf_counter_ns()
        outputs = self._run_nodes(inputs)
        if call.run.record:
            descriptions = [node.description for node in self._partition.nodes]
            call.run.record("NumPy", descriptions, start_ns, time.perf_counter_ns() - start_ns)
        return outputs

    def serialize(self) -> object:
        return self._partition

    def _run_nodes(self, inputs: Sequence[Any]) -> list[Any]:
        constants, nodes, outputs, _ = self._partition
        values = [*constants, *inputs]
        for description, function, indices in nodes:
            try:
                values.append(function(*[values[index] for index in indices]))
            except Exception as error:
                raise GraphRequired(f"{description}: {type(error).__name__}: {error}") from error
        return [values[index] for index in outputs]

    @classmethod
    def deserialize(cls, data: Any) -> BaseExecutable:
        return cls(data)
