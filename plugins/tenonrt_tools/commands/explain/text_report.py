"""Prints a `Report` as tables."""

from collections import Counter, defaultdict
from operator import attrgetter

from tenonrt_tools.commands.explain.report import NodeRecord, Outcome, Report
from tenonrt_tools.sessions import to_short_name
from tenonrt_tools.terminal import format_duration, format_list, print_line, print_table


def print_report(report: Report, row_limit: int, list_nodes: bool) -> None:
    """`row_limit` applies to the two tables of times."""
    _print_summary(report)
    _print_outcomes(report.nodes)
    _print_rejections(report.nodes)
    _print_operator_times(report, row_limit)
    _print_kernel_times(report, row_limit)
    if list_nodes:
        print_table(["node", "operator", "outcome", "kernels", "unsupported by"], map(_format_node_row, report.nodes))


def _print_summary(report: Report) -> None:
    if report.run_error:
        print_line(f"{len(report.nodes):,} nodes were loaded. No run was profiled, so there are no kernels or times.")
        print_line()
        return
    fused_kernels = [kernel for kernel in report.kernels if kernel.fused]
    print_line(f"{len(report.nodes):,} nodes ran as {len(report.kernels):,} kernels ({len(fused_kernels):,} fused).")
    kernel_time = format_duration(sum(kernel.seconds for kernel in report.kernels))
    print_line(f"A profiled run takes {format_duration(report.run_seconds)}, and its kernels {kernel_time}.")
    print_line()


def _print_outcomes(nodes: list[NodeRecord]) -> None:
    op_type_counts = defaultdict[str, Counter[str]](Counter)
    for node in sorted(nodes, key=lambda node: list(Outcome).index(node.outcome)):
        op_type_counts[_describe_outcome(node)][node.op_type] += 1
    rows = []
    for outcome, counts in op_type_counts.items():
        operators = format_list([f"{count} {op_type}" for op_type, count in counts.most_common()])
        rows.append((outcome, counts.total(), operators))
    print_table(["outcome", ">nodes", "operators"], rows)


def _print_rejections(nodes: list[NodeRecord]) -> None:
    rejected_nodes = defaultdict[tuple[str, str], list[str]](list)
    for node in nodes:
        for rejection in node.rejections:
            rejected_nodes[to_short_name(rejection.provider), rejection.reason].append(rejection.node)
    rows = [(provider, len(set(labels)), reason, labels[0]) for (provider, reason), labels in rejected_nodes.items()]
    print_table(["unsupported by", ">nodes", "reason", "example"], rows)


def _print_operator_times(report: Report, row_limit: int) -> None:
    durations = defaultdict[str, list[float]](list)
    for kernel in report.kernels:
        durations[kernel.operators].append(kernel.seconds)
    rows = []
    for operators in sorted(durations, key=lambda operators: sum(durations[operators]), reverse=True)[:row_limit]:
        time_cells = _format_time_cells(sum(durations[operators]), report.run_seconds)
        rows.append((*time_cells, len(durations[operators]), operators))
    print_table([">time", ">percent", ">kernels", "operators"], rows)


def _print_kernel_times(report: Report, row_limit: int) -> None:
    rows = []
    for kernel in sorted(report.kernels, key=attrgetter("seconds"), reverse=True)[:row_limit]:
        nodes = [report.nodes[index] for index in kernel.nodes]
        nodes.sort(key=lambda node: node.outcome != Outcome.RAN)
        node_names = format_list([node.name for node in nodes], 2)
        time_cells = _format_time_cells(kernel.seconds, report.run_seconds)
        rows.append((*time_cells, to_short_name(kernel.provider), kernel.kernel, node_names))
    print_table([">time", ">percent", "provider", "kernel", "nodes"], rows)


def _format_time_cells(seconds: float, run_seconds: float) -> tuple[str, str]:
    return format_duration(seconds), f"{seconds / run_seconds:.0%}"


def _format_node_row(node: NodeRecord) -> tuple[str, ...]:
    reasons = dict.fromkeys(f"{to_short_name(rejection.provider)}: {rejection.reason}" for rejection in node.rejections)
    return node.name, node.op_type, _describe_outcome(node), " ".join(map(str, node.kernels)), "; ".join(reasons)


def _describe_outcome(node: NodeRecord) -> str:
    provider_names = " and ".join(map(to_short_name, node.providers))
    if node.outcome == Outcome.RAN:
        return f"ran on {provider_names}"
    if node.outcome == Outcome.ASSIGNED:
        return f"assigned to {provider_names}"
    return f"{node.outcome} by {node.removed_by}" if node.removed_by else node.outcome
