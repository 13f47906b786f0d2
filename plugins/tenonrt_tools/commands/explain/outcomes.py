"""Derives each original node's outcome from the passes' log, the providers' assignments and the profile."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from tenonrt import get_all_providers
from tenonrt.plugin import Assignment, subgraphs_of
from tenonrt_tools.commands.explain.report import KernelRecord, NodeRecord, Outcome, Rejection
from tenonrt_tools.model_queries import get_node_name


class OutcomeTracker:
    def __init__(self, model: ir.Model) -> None:
        """Records the structure of `model`, which no pass may have changed yet."""
        parents = dict(_iterate_with_parents(model.graph, None))
        self._graphs = [node.graph for node in parents]
        self._indices = {node: index for index, node in enumerate(parents)}
        self._records = [self._create_record(node, parent) for node, parent in parents.items()]
        self._optimized_op_types: dict[str, str] = {}
        """By the values of `NodeRecord.runs_as`."""
        self.node_indices = {get_node_name(node): index for node, index in self._indices.items()}

    def _create_record(self, node: ir.Node, parent: ir.Node | None) -> NodeRecord:
        operands = [value for value in node.inputs if value is not None]
        subgraph_outputs = [value for graph in subgraphs_of(node) for value in graph.outputs]
        producers = {value.producer() for value in operands + subgraph_outputs}
        return NodeRecord(
            name=get_node_name(node),
            op_type=node.op_type,
            inputs=[value.name for value in operands],
            outputs=[value.name for value in node.outputs if value.name],
            producers=sorted(self._indices[producer] for producer in producers if producer is not None),
            parent=None if parent is None else self._indices[parent],
        )

    def resolve_outcomes(
        self,
        removing_passes: Mapping[ir.Node, str],
        assignments: Iterable[Assignment],
        kernels: Sequence[KernelRecord],
        has_run: bool,
    ) -> list[NodeRecord]:
        """Call it once, after the passes have run on the model. It also sets `operators` and `fused` of `kernels`."""
        for node, record in zip(self._indices, self._records):
            if node.graph is None:
                record.removed_by = removing_passes.get(node, "a pass")
        for assignment in assignments:
            self._apply_assignment(assignment)
        for kernel_index, kernel in enumerate(kernels):
            self._link_kernel(kernel_index, kernel)
        # A provider that does not profile its kernels reports a whole partition under its own name.
        profiled_providers = {kernel.provider for kernel in kernels if kernel.kernel != kernel.provider}
        self._inherit_providers(profiled_providers, has_run)
        for record in self._records:
            record.outcome = _get_outcome(record, has_run)
        return self._records

    def _apply_assignment(self, assignment: Assignment) -> None:
        rejections = _list_effective_rejections(assignment)
        model_node = assignment.model_node
        self._optimized_op_types[model_node.description] = model_node.op_type
        for source_name, _ in assignment.sources:
            if source_name not in self.node_indices:
                continue
            record = self._records[self.node_indices[source_name]]
            record.rejections += rejections
            record.runs_as = record.runs_as or model_node.description
            if assignment.provider and assignment.provider not in record.providers:
                record.providers.append(assignment.provider)

    def _link_kernel(self, kernel_index: int, kernel: KernelRecord) -> None:
        records = [self._records[index] for index in kernel.nodes]
        labels = dict.fromkeys(record.runs_as or record.op_type for record in records)
        op_types = dict.fromkeys(self._optimized_op_types.get(label, label) for label in labels)
        kernel.operators = "+".join(op_types) or kernel.kernel
        kernel.fused = len(labels) > 1
        for record in records:
            record.kernels.append(kernel_index)

    def _inherit_providers(self, profiled_providers: Collection[str], has_run: bool) -> None:
        """Gives the nodes of a subgraph that was compiled with its parent node the providers of that parent.

        Such a subgraph has no assignments, and one that never ran may have none. For `profiled_providers`, which report
        each kernel, the profile distinguishes the two cases. One that was planned but never ran loses its providers.
        """
        assigned_graphs = {graph for graph, record in zip(self._graphs, self._records) if record.providers}
        executed_graphs = self._find_executed_graphs()
        for graph, record in zip(reversed(self._graphs), reversed(self._records)):  # Parents come first.
            is_eliminated = record.removed_by and not record.kernels
            if is_eliminated or record.parent is None:
                continue
            if graph in assigned_graphs:
                if has_run and graph not in executed_graphs:
                    record.providers = []
                    record.rejections = []
                continue
            record.providers = [
                provider
                for provider in self._records[record.parent].providers
                if graph in executed_graphs or provider not in profiled_providers
            ]

    def _find_executed_graphs(self) -> set[ir.Graph | None]:
        """Returns the graphs in which a kernel ran, and the graphs that enclose them."""
        executed_graphs = set()
        for graph, record in zip(self._graphs, self._records):
            if record.kernels or graph in executed_graphs:
                executed_graphs.add(graph)
                if record.parent is not None:
                    executed_graphs.add(self._graphs[record.parent])
        return executed_graphs


def _list_effective_rejections(assignment: Assignment) -> list[Rejection]:
    """Returns the refusals that moved the node to a later provider.

    A node without a provider was expanded, or was in an expansion that was discarded. The runner of operators' own
    kernels refuses every other node, and is not an installed provider.
    """
    if assignment.provider is None:
        return []
    return [
        Rejection(provider, assignment.node, reason)
        for provider, reason in assignment.refusals.items()
        if provider in get_all_providers()
    ]


def _get_outcome(record: NodeRecord, has_run: bool) -> Outcome:
    if record.removed_by:
        return Outcome.MERGED if record.providers else Outcome.REMOVED
    if not record.providers:
        return Outcome.NOT_RUN
    return Outcome.RAN if has_run else Outcome.ASSIGNED


def _iterate_with_parents(graph: ir.Graph, parent: ir.Node | None) -> Iterator[tuple[ir.Node, ir.Node | None]]:
    """Yields each node and its parent in post-order, so a node follows the nodes of its subgraphs."""
    for node in graph:
        for subgraph in subgraphs_of(node):
            yield from _iterate_with_parents(subgraph, node)
        yield node, parent
