"""`tenonrt compare`: finds the first node at which two sessions of one model disagree.

A fetched value cannot be fused or rewritten away, so fetching all values would hide bugs in fusions and passes. The
search therefore also fetches one node's values at a time, together with the graph outputs.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

import tenonrt
from tenonrt.plugin import nodes_needed, values_read
from tenonrt_tools.commands.explain import explain_model
from tenonrt_tools.config import SessionConfig
from tenonrt_tools.model_queries import get_node_name
from tenonrt_tools.sessions import build_session_options, create_session, run_session, to_short_name
from tenonrt_tools.terminal import format_names, print_line, print_table
from tenonrt_tools.value_comparison import Comparison, compare_values


class SessionPair(NamedTuple):
    tested: tenonrt.InferenceSession
    baseline: tenonrt.InferenceSession


@dataclass(frozen=True)
class TestCase:
    path: Path
    feeds: dict[str, Any]
    seed: int
    tolerance: float | None

    def compare_outputs(self, sessions: SessionPair, extra_names: Iterable[str] = ()) -> dict[str, Comparison]:
        """Runs both sessions, and compares the graph outputs and the intermediate values in `extra_names`."""
        output_names = [arg.name for arg in sessions.tested.get_outputs()]
        names = list(dict.fromkeys([*output_names, *extra_names]))
        actual = run_session(sessions.tested, names, self.feeds, self.seed)
        expected = run_session(sessions.baseline, names, self.feeds, self.seed)
        return {name: compare_values(name, actual[name], expected[name], self.tolerance) for name in names}


def compare_sessions(
    case: TestCase, tested_config: SessionConfig, baseline_config: SessionConfig, every_value: bool
) -> dict[str, Any]:
    """With `every_value`, intermediate values are searched even if the graph outputs agree."""
    sessions = SessionPair(create_session(case.path, tested_config), create_session(case.path, baseline_config))
    outputs = case.compare_outputs(sessions)
    outputs_agree = _all_agree(outputs)
    report = {
        "tested": {"providers": sessions.tested.get_providers(), "level": tested_config.level},
        "baseline": {"providers": sessions.baseline.get_providers(), "level": baseline_config.level},
        "outputs": list(outputs.values()),
        "first": None,
        "agree": outputs_agree,
    }
    if outputs_agree and not every_value:
        return report
    search = _MismatchSearch(case, sessions, outputs)
    node = search.find_first_mismatch()
    if node is None:
        return report
    mismatch = search.describe_mismatch(node) | _describe_placement(case, tested_config, node)
    mismatch["passes"] = []
    if not outputs_agree:
        mismatch["passes"] = _find_faulty_passes(case, tested_config, baseline_config, sessions.baseline)
    return report | {"first": mismatch, "agree": False}


def _all_agree(comparisons: Mapping[str, Comparison]) -> bool:
    return all(comparison["agrees"] for comparison in comparisons.values())


def _find_disagreement(comparisons: Iterable[Comparison]) -> Comparison | None:
    return next((comparison for comparison in comparisons if not comparison["agrees"]), None)


class _MismatchSearch:
    def __init__(self, case: TestCase, sessions: SessionPair, outputs: dict[str, Comparison]) -> None:
        self._case = case
        self._sessions = sessions
        self._outputs = outputs
        self._graph = tenonrt.load_model(case.path).graph
        self._mismatches: dict[ir.Node, Comparison | None] = {}
        """The first mismatching output of each checked node, or None if all its outputs agree."""

    def find_first_mismatch(self) -> ir.Node | None:
        """Returns a node whose output mismatches although the outputs of all its producers agree."""
        live_nodes = self._find_ancestors(self._graph.outputs)
        all_names = [name for node in live_nodes for name in _get_used_output_names(node)]
        unfused = self._case.compare_outputs(self._sessions, all_names)
        for node in live_nodes:
            for name in _get_used_output_names(node):
                comparisons = [self._outputs[name], unfused[name]] if name in self._outputs else [unfused[name]]
                mismatch = _find_disagreement(comparisons)
                if mismatch:
                    self._mismatches[node] = mismatch
                    return self._bisect_ancestors(node)
        return None

    def _bisect_ancestors(self, node: ir.Node) -> ir.Node:
        """The ancestors of a node that agrees are assumed to agree, except for the producers of a mismatching node."""
        candidates = self._find_ancestors(values_read(node))
        while True:
            unchecked_producers = [producer for producer in _get_producers(node) if producer not in self._mismatches]
            if not candidates and not unchecked_producers:
                return node
            pivot = candidates[len(candidates) // 2] if candidates else unchecked_producers[0]
            pivot_ancestors = self._find_ancestors(values_read(pivot))
            if self._has_mismatch(pivot):
                node = pivot
                candidates = [ancestor for ancestor in pivot_ancestors if ancestor not in self._mismatches]
            else:
                excluded_nodes = {pivot, *pivot_ancestors}
                candidates = [candidate for candidate in candidates if candidate not in excluded_nodes]

    def _has_mismatch(self, node: ir.Node) -> bool:
        names = _get_used_output_names(node)
        comparisons = self._case.compare_outputs(self._sessions, names)
        self._mismatches[node] = _find_disagreement(comparisons[name] for name in names)
        return self._mismatches[node] is not None

    def _find_ancestors(self, values: Iterable[ir.Value | None]) -> list[ir.Node]:
        """Returns the backward slice of `values`, without the Constant nodes that are not graph outputs."""
        ancestors = nodes_needed(self._graph, values)
        return [node for node in ancestors if node.op_type != "Constant" or node.outputs[0].is_graph_output()]

    def describe_mismatch(self, node: ir.Node) -> dict[str, Any]:
        """Also tests whether `node` agrees when its inputs are fetched, which prevents fusion with its producers."""
        mismatch = self._mismatches[node]
        assert mismatch is not None
        producers = _get_producers(node)
        input_names = [name for producer in producers for name in _get_used_output_names(producer)]
        unfused = self._case.compare_outputs(self._sessions, [*input_names, mismatch["name"]])
        agrees_unfused = unfused[mismatch["name"]]["agrees"]
        return {
            "node": get_node_name(node),
            "op_type": node.op_type,
            "value": mismatch,
            "only_joined_with": list(map(get_node_name, producers)) if agrees_unfused else [],
        }


def _get_used_output_names(node: ir.Node) -> list[str]:
    return [value.name for value in node.outputs if value.name and (value.uses() or value.is_graph_output())]


def _get_producers(node: ir.Node) -> list[ir.Node]:
    """Excludes Constant nodes."""
    producers = dict.fromkeys(value.producer() for value in values_read(node) if value is not None)
    return [producer for producer in producers if producer is not None and producer.op_type != "Constant"]


def _describe_placement(case: TestCase, config: SessionConfig, node: ir.Node) -> dict[str, Any]:
    """Returns the providers that ran `node`, and the other nodes of its kernels."""
    report = explain_model(case.path, case.feeds, config, run_count=1)
    output_name = _get_used_output_names(node)[0]
    for node_index, record in enumerate(report.nodes):
        if record.parent is None and output_name in record.outputs:
            fused_indices = {index for kernel_index in record.kernels for index in report.kernels[kernel_index].nodes}
            fused_names = [report.nodes[index].name for index in sorted(fused_indices - {node_index})]
            return {"providers": record.providers, "fused_with": fused_names}
    return {"providers": [], "fused_with": []}


def _find_faulty_passes(
    case: TestCase, tested_config: SessionConfig, baseline_config: SessionConfig, baseline: tenonrt.InferenceSession
) -> list[str]:
    """Returns each pass for which disabling it alone makes the outputs agree."""

    def agrees_with_baseline(session: tenonrt.InferenceSession) -> bool:
        return _all_agree(case.compare_outputs(SessionPair(session, baseline)))

    if not agrees_with_baseline(create_session(case.path, replace(tested_config, level=baseline_config.level))):
        return []
    changes = tenonrt.optimize_model(case.path, build_session_options(tested_config)).changes
    faulty_passes = []
    for pass_name in dict.fromkeys(pass_name for pass_name, _ in changes):
        options = build_session_options(tested_config)
        options.add_session_config_entry("optimization.disable_specified_optimizers", pass_name)
        if agrees_with_baseline(create_session(case.path, tested_config, options)):
            faulty_passes.append(pass_name)
    return faulty_passes


def print_report(report: dict[str, Any]) -> None:
    print_line(f"Comparing {_describe_session(report['tested'])} against {_describe_session(report['baseline'])}.")
    print_line()
    print_table(["output", ">relative error", "result"], map(_format_output_row, report["outputs"]))
    if report["first"]:
        _print_mismatch(report["first"])
    elif report["agree"]:
        print_line("They agree.")
    else:
        print_line("They differ in an output that no node computes.")


def _describe_session(session: dict[str, Any]) -> str:
    return f"{to_short_name(session['providers'][0])} at level {session['level']}"


def _format_output_row(comparison: Comparison) -> tuple[str, str, str]:
    error = "-" if comparison["error"] is None else f"{comparison['error']:.1e}"
    return comparison["name"], error, "agrees" if comparison["agrees"] else "differs"


def _print_mismatch(mismatch: dict[str, Any]) -> None:
    print_line(f"The first node that disagrees is {mismatch['op_type']} {mismatch['node']!r}.")
    print_line(f"In its output {mismatch['value']['name']!r}, {mismatch['value']['detail']}.")
    if mismatch["providers"]:
        fusion = f", in one kernel with {format_names(mismatch['fused_with'])}" if mismatch["fused_with"] else ""
        print_line(f"It runs on {' and '.join(map(to_short_name, mismatch['providers']))}{fusion}.")
    if mismatch["only_joined_with"]:
        producer_names = format_names(mismatch["only_joined_with"], 3)
        print_line(f"It agrees when it is not fused with {producer_names}, so the cause is a fusion or a rewrite.")
    for pass_name in mismatch["passes"]:
        print_line(f"Without the pass {pass_name}, the outputs agree.")
