"""A session's node assignments, in the form of onnxruntime's `get_provider_graph_assignment_info`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenonrt._planning.assignments import Assignment, NodeInfo

RECORD_ASSIGNMENTS_KEY = "session.record_ep_graph_assignment_info"


class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str

    def __init__(self, info: NodeInfo) -> None:
        self.name = info.name
        self.domain = info.domain
        self.op_type = info.op_type


class OrtEpAssignedSubgraph:
    ep_name: str

    def __init__(self, ep_name: str, nodes: Iterable[NodeInfo]) -> None:
        self.ep_name = ep_name
        self._nodes = tuple(nodes)

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(map(OrtEpAssignedNode, self._nodes))


def group_by_provider(assignments: Iterable[Assignment]) -> list[OrtEpAssignedSubgraph]:
    """Lists nodes of the optimized model. One whose expansion spans several providers appears under each."""
    nodes_by_provider: dict[str, dict[NodeInfo, None]] = {}
    for assignment in assignments:
        if assignment.provider:
            nodes_by_provider.setdefault(assignment.provider, {})[assignment.model_node] = None
    return [OrtEpAssignedSubgraph(provider, nodes) for provider, nodes in nodes_by_provider.items()]
