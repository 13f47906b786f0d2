"""Computes a layered graph layout, in which every edge points to a later row."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tenonrt_tools.commands.explain.report import NodeRecord, Outcome


@dataclass(frozen=True)
class Vertex:
    column: float
    row: int
    producers: list[int]
    """The nearest visible nodes on which it depends."""


def compute_layout(nodes: Sequence[NodeRecord], *, include_removed: bool) -> list[Vertex | None]:
    """Returns a vertex for each of `nodes`, or None if the node is hidden."""
    visible_indices = range(len(nodes)) if include_removed else _find_representatives(nodes)
    producers = _find_visible_producers(nodes, visible_indices)
    rows = _assign_rows(producers, [node.parent for node in nodes])
    columns = _assign_columns(producers, rows)
    return [
        Vertex(columns[index], rows[index], producers[index]) if index in producers else None
        for index in range(len(nodes))
    ]


def _find_representatives(nodes: Sequence[NodeRecord]) -> set[int]:
    """Returns the nodes that no pass removed and, for each node that a pass created, the last one merged into it."""
    retained_labels = {index: node.runs_as for index, node in enumerate(nodes) if not node.removed_by}
    last_merged = {node.runs_as: index for index, node in enumerate(nodes) if node.outcome == Outcome.MERGED}
    created_labels = last_merged.keys() - {None, *retained_labels.values()}
    return set(retained_labels) | {last_merged[label] for label in created_labels}


def _find_visible_producers(nodes: Sequence[NodeRecord], visible_indices: Collection[int]) -> dict[int, list[int]]:
    """Maps each visible node to its producers. Edges bypass a hidden node, unless it was folded to a constant."""
    visible_producers: dict[int, list[int]] = {}
    edge_sources: list[list[int]] = []  # For each node, the visible nodes at which its outgoing edges start.
    for index, node in enumerate(nodes):
        producers = sorted({source for producer in node.producers for source in edge_sources[producer]})
        if index in visible_indices:
            visible_producers[index] = producers
            edge_sources.append([index])
        elif node.removed_by == "ConstantFolding":
            edge_sources.append([])
        else:
            edge_sources.append(producers)
    return visible_producers


def _assign_rows(producers: Mapping[int, Sequence[int]], parents: Sequence[int | None]) -> dict[int, int]:
    """Schedules each node as late as possible, one row before its first consumer, so a constant is near its use."""
    rows: dict[int, int] = {}
    for index, node_producers in producers.items():
        rows[index] = max((rows[producer] + 1 for producer in node_producers), default=0)
    latest_rows: dict[int, int] = {}
    for index in reversed(list(producers)):
        rows[index] = latest_rows.get(index, rows[index])
        for producer in producers[index]:
            if parents[producer] != index:  # A subgraph's outputs do not move towards its parent node.
                latest_rows[producer] = min(latest_rows.get(producer, rows[index]), rows[index] - 1)
    return rows


def _assign_columns(producers: Mapping[int, Sequence[int]], rows: Mapping[int, int]) -> dict[int, float]:
    """Centers each row, sorted by the barycenter of each node's producers. Nodes with no producer come last."""
    columns: dict[int, float] = {}

    def compute_barycenter(index: int) -> float:
        if not producers[index]:
            return len(rows)
        return statistics.fmean(columns[producer] for producer in producers[index])

    indices_by_row = defaultdict[int, list[int]](list)
    for index, row in rows.items():
        indices_by_row[row].append(index)
    for _, indices in sorted(indices_by_row.items()):
        center = (len(indices) - 1) / 2
        for rank, index in enumerate(sorted(indices, key=compute_barycenter)):
            columns[index] = rank - center
    return columns
