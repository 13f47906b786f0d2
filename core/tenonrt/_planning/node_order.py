"""Implements `SessionOptions.execution_order`. The default is the order of the model's file."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from graphlib import TopologicalSorter

import onnx_ir as ir

from tenonrt._config.settings import ExecutionOrder
from tenonrt._graph.node import Node
from tenonrt._planning.partitioner import AssignedNode


def order_nodes(assigned: Sequence[AssignedNode], order: ExecutionOrder) -> Sequence[AssignedNode]:
    if order == ExecutionOrder.PRIORITY_BASED:
        return _sort_by_priority(assigned, lambda node, ready_time: 0 if _reads_only_shapes(node) else 1)
    if order == ExecutionOrder.MEMORY_EFFICIENT:  # Depth first, so that one branch ends before the next starts.
        return _sort_by_priority(assigned, lambda node, ready_time: -ready_time)
    return assigned


def _reads_only_shapes(node: Node) -> bool:
    """Running such a node early lets its input be freed."""
    return all(output is not None and output.static_value is not None for output in node.output_types)


def _sort_by_priority(assigned: Sequence[AssignedNode], get_priority: Callable[[Node, int], int]) -> list[AssignedNode]:
    """List scheduling: each iteration takes the ready node with the lowest `get_priority(node, ready_time)`.

    `ready_time` is the iteration in which the node became ready.
    """
    producers: dict[ir.Value | None, int] = {}
    for index, (node, _) in enumerate(assigned):
        producers.update(dict.fromkeys(node.outputs, index))
    sorter = TopologicalSorter[int]()
    for index, (node, _) in enumerate(assigned):
        sorter.add(index, *(producers[value] for value in node.inputs if value in producers))
    sorter.prepare()
    ready: list[tuple[int, int]] = []
    ordered = []
    for iteration in range(len(assigned)):
        for index in sorter.get_ready():
            heapq.heappush(ready, (get_priority(assigned[index].node, iteration), index))
        _, index = heapq.heappop(ready)
        ordered.append(assigned[index])
        sorter.done(index)
    return ordered
