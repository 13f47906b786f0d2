"""Assigns each node to the first provider that claims it, and groups the nodes into acyclic partitions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tenonrt import errors
from tenonrt._graph.expansion import expand_node
from tenonrt._graph.node import Node
from tenonrt._graph.partition import Partition
from tenonrt._graph.shape_inference import TypedGraph
from tenonrt._memory.weights import Weight, get_weight
from tenonrt._planning.assignments import AssignmentLog
from tenonrt._plugins.claim import Claim
from tenonrt._plugins.provider import Provider
from tenonrt._shapes.containers import MapType, ValueType
from tenonrt._shapes.guards import track_undecided_conditions
from tenonrt._shapes.types import TensorType


class AssignedNode(NamedTuple):
    node: Node
    provider: str | None
    """None for a node after a graph break."""


class NodeAssigner:
    """Offers each provider a node and then its expansion, before it asks the next provider."""

    def __init__(
        self,
        graph: TypedGraph,
        providers: Mapping[str, Provider],
        log: logging.Logger,
        assignment_log: AssignmentLog | None = None,
    ) -> None:
        self._graph = graph
        self._providers = providers
        self._log = log
        self._assignment_log = assignment_log
        self._cached_claims: set[Hashable] = set()

    def assign(self, nodes: Iterable[Node], provider_names: Sequence[str]) -> list[AssignedNode]:
        return [assigned for node in nodes for assigned in self._assign_node(node, provider_names)]

    def _assign_node(self, node: Node, provider_names: Sequence[str]) -> list[AssignedNode]:
        if self._graph.is_deferred(node):
            return [AssignedNode(node, None)]
        if node in self._graph.unbacked_nodes:
            return [AssignedNode(node, next(iter(self._providers)))]
        if node.expansion is not None and self._graph.unbacked_nodes and node.has_unbacked_symbols:
            return self.assign(node.expansion, provider_names)
        reasons = {}
        for rank, name in enumerate(provider_names):
            if node.bodies and 0 < rank < len(provider_names) - 1:
                reason = "it would take the nodes inside too, which a provider before it may want"
                self._record_refusal(name, node, reason)
                continue
            unsupported_reason = self._get_unsupported_reason(name, node)
            if unsupported_reason is None:
                expansion = self._assign_expansion(node, provider_names[:rank]) if rank else None
                return expansion or [AssignedNode(node, name)]
            reasons[name] = unsupported_reason
            self._record_refusal(name, node, unsupported_reason)
        if node.expansion is not None:
            return self.assign(node.expansion, provider_names)
        expansion = self._assign_expansion(node, provider_names)
        if not expansion:
            raise _make_unsupported_error(node, reasons)
        return expansion

    def _record_refusal(self, provider_name: str, node: Node, reason: str) -> None:
        self._log.info("%s refused %s: %s", provider_name, node, reason)
        if self._assignment_log:
            self._assignment_log.record_refusal(node, provider_name, reason)

    def _get_unsupported_reason(self, provider_name: str, node: Node) -> str | None:
        key = provider_name, node.cache_key
        if key in self._cached_claims:
            return None
        provider = self._providers[provider_name]
        reason = get_unsupported_reason(provider_name, provider, node)
        if reason is None and node.cache_key and provider.claims_by_types:
            self._cached_claims.add(key)
        return reason

    def _assign_expansion(self, node: Node, provider_names: Sequence[str]) -> list[AssignedNode] | None:
        """Returns the expansion of `node`, if those providers claim all of it."""
        try:
            expansion = node.expansion or self._find_equivalent_expansion(node)
            return self.assign(expansion, provider_names) if expansion else None
        except errors.EPFail:
            raise
        except errors.Error:
            return None

    def _find_equivalent_expansion(self, node: Node) -> list[Node] | None:
        """Returns the function body of a node that has a definition too, if it infers to the same output types."""
        graph = self._graph
        if node.operator and not node.operator.expandable:
            return None
        if not graph.data_dependent.isdisjoint(node.outputs):
            return None
        scoped_nodes = expand_node(node)
        if scoped_nodes is None:
            return None
        expanded_graph = TypedGraph(allow_graph_breaks=True)
        for value, value_type in zip(node.inputs, node.operand_types):
            if value is not None:
                expanded_graph.set_type(value, value_type)
        expansion = expanded_graph.add_nodes(scoped_nodes)
        if expanded_graph.data_dependent:
            return None
        for value, output_type in zip(node.outputs, node.output_types):
            if value.name and not _is_same_type(expanded_graph.types.get(value), output_type):
                return None
        graph.types.update(expanded_graph.types)
        graph.containers.update(expanded_graph.containers)
        return expansion


def get_unsupported_reason(provider_name: str, provider: Provider, node: Node) -> str | None:
    """Returns None if `provider` claims `node`."""
    try:
        with track_undecided_conditions() as undecided_conditions:
            claim = provider.claim(node)
    except MemoryError:
        raise
    except Exception as error:
        raise errors.EPFail(f"{provider_name} failed in its claim for {node}: {error!r}") from error
    if not isinstance(claim, Claim) or not isinstance(claim.refusal, str | None):
        raise errors.EPFail(f"{provider_name} returned {claim!r} for {node}, but must return Claim() or Claim(reason).")
    if claim.refusal is None and undecided_conditions:
        return "it is valid for only some values of a size that depends on data"
    return claim.refusal


def require_definition(node: Node, providers: Mapping[str, Provider]) -> None:
    """Rejects an unknown operator when the session is created, although its node may be assigned only at run time."""
    has_schema_body = node.schema and node.schema.body_versions
    if providers and (node.operator or node.expander or node.function or has_schema_body):
        return
    reasons = {name: get_unsupported_reason(name, provider, node) for name, provider in providers.items()}
    if None not in reasons.values():
        raise _make_unsupported_error(node, reasons)


def _is_same_type(first: TensorType | None, second: TensorType | None) -> bool:
    return first is not None and second is not None and (first.dtype, first.shape) == (second.dtype, second.shape)


def _make_unsupported_error(node: Node, reasons: Mapping[str, str | None]) -> errors.NotImplemented:
    details = [f"{name} refused it: {reason}." for name, reason in reasons.items()]
    if not details:
        details.append("No execution provider is installed.")
    hint = "write it with tenonrt.plugin.operator, for register_custom_ops_library or a tenonrt_operators hook."
    if node.inference_error and not isinstance(node.inference_error, errors.Unknown):
        details.append(f"Its types cannot be inferred: {node.inference_error}.")
    elif node.unknown_attributes:
        details = [f"Its definition is older than its attributes {node.unknown_attributes}. Update it, or {hint}"]
    elif not (node.operator or node.expander or node.function):
        cause = f"No installed plugin defines that operator. Install one that does, or {hint}"
        details = [cause] if reasons else [*details, cause]
    version = node.scope.opsets.get(node.domain)
    opset = f"version {version}" if version else "which is not imported"
    domain = node.domain or "ai.onnx"
    is_defined = node.schema or node.operator or node.expander or node.function
    error_class = errors.NotImplemented if is_defined else errors.UndefinedOperator
    return error_class(f"Nothing can run {node} (domain {domain!r}, {opset}). {' '.join(details)}")


class _PartitionKey(NamedTuple):
    level: int
    provider: str


def partition_graph(
    assigned: Iterable[AssignedNode], graph: TypedGraph, inputs: Collection[ir.Value], outputs: Collection[ir.Value]
) -> list[tuple[str, Partition]]:
    """Returns the partitions in topological order, each with the name of its provider.

    A node has the level of its latest input, or the next level if another provider produces that input. The nodes of
    one level and provider form a partition, so no edge leads to an earlier partition. Nodes that read string or map
    inputs come first, so that the numeric nodes after them share a partition with those that read numeric inputs.
    """
    producers: dict[ir.Value | None, _PartitionKey] = {}
    groups: dict[_PartitionKey, list[Node]] = {}
    live_out: set[ir.Value | None] = set(outputs)
    for node, provider in assigned:
        assert provider is not None
        sources = {value: producers[value] for value in node.inputs if value in producers}
        levels = [source.level if source.provider == provider else source.level + 1 for source in sources.values()]
        first_level = -1 if any(map(_has_strings_or_maps, node.operand_types)) else 0
        key = _PartitionKey(max(levels, default=first_level), provider)
        live_out.update(value for value, source in sources.items() if source != key)
        producers.update(dict.fromkeys(node.outputs, key))
        groups.setdefault(key, []).append(node)
    computed = {*inputs, *producers}

    def find_weight(value: ir.Value) -> Weight | None:
        return None if value in computed else get_weight(value)

    return [
        (key.provider, Partition.from_nodes(nodes, live_out, find_weight, graph.types))
        for key, nodes in sorted(groups.items())
    ]


def _has_strings_or_maps(value_type: ValueType | None) -> bool:
    return value_type.dtype.hasobject if isinstance(value_type, TensorType) else isinstance(value_type, MapType)


def split_into_branches(part: Partition, is_heavy: Callable[[Node], bool]) -> list[Partition]:
    """Splits `part` into partitions that can run concurrently, in topological order.

    A split prevents fusion across it, so only a segment that forks into several heavy branches is split. The GEMMs of
    an attention layer join again in heavy nodes, and so stay together.
    """
    heavy_nodes = set(filter(is_heavy, part.nodes))
    groups: list[list[Node]] = [[]]
    for segment in _split_into_segments(part):
        branches, join_nodes = _find_heavy_branches(segment, heavy_nodes)
        if len(branches) > 1:
            groups += [*branches, join_nodes]
        else:
            groups[-1] += segment
    return [part.extract_subset(group) for group in groups if group] if len(groups) > 1 else [part]


def _split_into_segments(part: Partition) -> Iterator[list[Node]]:
    """A segment ends at a node whose output is the only live value."""
    last_consumers = {value: node for node in part.nodes for value in node.inputs}
    live: set[ir.Value | None] = set(part.inputs)
    segment: list[Node] = []
    for node in part.nodes:
        segment.append(node)
        live.difference_update(value for value in node.inputs if last_consumers[value] is node)
        live.update(value for value in node.outputs if value in last_consumers or value in part.outputs)
        if len(live) == 1 and not live.isdisjoint(node.outputs):
            yield segment
            segment = []
    yield segment


def _find_heavy_branches(segment: Sequence[Node], heavy_nodes: set[Node]) -> tuple[list[list[Node]], list[Node]]:
    """Returns the branches that contain a heavy node, and the remaining nodes, which run after them."""
    tail_nodes = _find_tail_nodes(segment, heavy_nodes)
    producers: dict[ir.Value | None, Node] = {}
    components: dict[Node, set[Node]] = {}
    join_nodes: set[Node] = set()
    for node in segment:
        predecessors = {producers[value] for value in node.inputs if value in producers}
        producers.update(dict.fromkeys(node.outputs, node))
        incoming = list({id(components[other]): components[other] for other in predecessors - join_nodes}.values())
        heavy_incoming = [component for component in incoming if not heavy_nodes.isdisjoint(component)]
        if predecessors & join_nodes or (node in tail_nodes and len(heavy_incoming) > 1):
            join_nodes.add(node)
            continue
        largest = max(incoming, key=len, default=set())  # Union by size.
        added = {node}.union(*(component for component in incoming if component is not largest))
        largest |= added
        components.update(dict.fromkeys(added, largest))
    branches: dict[int, list[Node]] = {}
    for node in segment:
        if node not in join_nodes:
            branches.setdefault(id(components[node]), []).append(node)
    heavy_branches = [branch for branch in branches.values() if not heavy_nodes.isdisjoint(branch)]
    branch_nodes = {node for branch in heavy_branches for node in branch}
    return heavy_branches, [node for node in segment if node not in branch_nodes]


def _find_tail_nodes(segment: Sequence[Node], heavy_nodes: set[Node]) -> set[Node]:
    """Returns the last node, and the light nodes on which no other heavy node depends."""
    tail_nodes = set(segment[-1:])
    required: set[ir.Value | None] = set()
    for node in reversed(segment[:-1]):
        if node in heavy_nodes or not required.isdisjoint(node.outputs):
            required.update(node.inputs)
        else:
            tail_nodes.add(node)
    return tail_nodes
