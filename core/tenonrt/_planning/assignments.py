"""Records which provider each node was assigned to, for a session that is profiled or asks for the record."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import onnx_ir as ir

from tenonrt._graph.expansion import walk_nested_nodes
from tenonrt._graph.node import Node
from tenonrt._graph.partition import Partition
from tenonrt._graph.provenance import Provenance, SourceNode
from tenonrt._graph.resolved_node import describe_node
from tenonrt._plugins.executable import BaseExecutable
from tenonrt._runtime.profile import Profile, ProfiledExecutable


class NodeInfo(NamedTuple):
    name: str
    domain: str
    op_type: str
    description: str
    """How errors and logs name the node. Unlike `name`, it is never empty."""

    @classmethod
    def from_node(cls, node: ir.Node) -> NodeInfo:
        return cls(node.name or "", node.domain, node.op_type, describe_node(node))


@dataclass
class Assignment:
    """The provider of a node of the optimized model, or of an expansion."""

    node: str
    sources: list[SourceNode]
    """The nodes of the original model that it computes."""
    provider: str | None = None
    """None if it was not assigned by itself: it was expanded, or its subgraph is unplanned or was compiled whole."""
    refusals: dict[str, str] = field(default_factory=dict)
    """For each earlier provider that does not support it, the reason."""
    model_node: NodeInfo = field(kw_only=True)
    """The node of the optimized model that it is, or in whose expansion it is."""


class AssignmentLog:
    def __init__(self, provenance: Provenance, profile: Profile | None) -> None:
        self.provenance = provenance
        self.assignments: dict[tuple[str | None, ...], Assignment] = {}
        """By description and output names, since the unnamed nodes of an expansion can share a description."""
        self._profile = profile

    def record_refusal(self, node: Node, provider_name: str, reason: str) -> None:
        self._get_assignment(node).refusals[provider_name] = reason

    def record_partition(self, provider_name: str, part: Partition, executable: BaseExecutable) -> BaseExecutable:
        """Returns `executable`, wrapped so that its calls appear in the profile if there is one."""
        nested_assignments = list(map(self._get_assignment, walk_nested_nodes(part.nodes)))
        for assignment in map(self._get_assignment, part.nodes):
            assignment.provider = provider_name
            # An earlier plan may have known less about the node. Refusals are in the providers' order.
            assignment.refusals = dict(takewhile(lambda item: item[0] != provider_name, assignment.refusals.items()))
        if self._profile is None:
            return executable
        for assignment in nested_assignments:
            self._profile.register_node(assignment.node, provider_name, assignment.sources)
        return ProfiledExecutable(executable, provider_name, list(map(str, part.nodes)), self._profile)

    def _get_assignment(self, node: Node) -> Assignment:
        key = str(node), *(value.name for value in node.source.outputs)
        if key not in self.assignments:
            self.assignments[key] = Assignment(
                str(node),
                self.provenance.get_source_nodes(node),
                model_node=NodeInfo.from_node(node.model_node),
            )
        return self.assignments[key]
