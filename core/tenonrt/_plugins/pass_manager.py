"""The contract of a graph pass, and the manager that runs passes to a fixed point."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenonrt._config.config_entries import list_disabled_passes
from tenonrt._config.settings import GraphOptimizationLevel, SessionSettings
from tenonrt._graph.node import Node
from tenonrt._graph.rewriter import Rewrite
from tenonrt._graph.validation import find_use_before_definition, validate_types
from tenonrt._shapes.guards import use_shape_env
from tenonrt.errors import Error, Fail, InvalidGraph

EVERY_NODE = ("*",)
_DISABLE_HINT = " Name it in disabled_optimizers to skip it."

type _Interface = dict[str, list[str | None]]
"""The names of a graph's inputs and outputs."""


@dataclass(frozen=True)
class Pass:
    """A graph rewrite that is valid for any provider. `run` modifies the model in place and returns whether it did.

    It is called as `run(rewrite)`, or with `roots` as `run(rewrite, node)`. Its parameters follow as keywords.
    """

    name: str
    run: Callable[..., bool]
    level: GraphOptimizationLevel | None = GraphOptimizationLevel.ORT_ENABLE_BASIC
    """The lowest level at which sessions run it. With None it runs only on request."""
    order: int = 50
    """Within a round, lower values run first."""
    roots: tuple[str, ...] = ()
    """The standard operators that it is called for, or `EVERY_NODE`. Adjacent passes with roots share a traversal."""
    aliases: tuple[str, ...] = ()
    """onnxruntime's names for equivalent passes."""
    keeps_types: bool = False
    """Whether it invalidates the type of each value that it changes. If not, a change invalidates all types."""
    needs_order: bool = True
    """Whether it needs every value to be defined before its uses. A pass that repairs a model may not."""
    lowers: tuple[tuple[str, str], ...] = ()
    """The domain and name of each operator that has no definition, and runs because this pass replaces its nodes."""
    internal_for: tuple[str, ...] = ()
    """If not empty, the pass is internal: it runs, after the others, if a graph has one of these operators.

    It edits a copy that is never saved, so it may emit operators that only tenonrt has. It may also speculate: a run
    that raises `InvalidArgument` is repeated on the model without internal passes.
    """

    @property
    def names(self) -> frozenset[str]:
        return frozenset([self.name, *self.aliases])


class Change(NamedTuple):
    name: str
    """The name of the pass."""
    description: str


def select_passes(passes: Iterable[Pass], options: SessionSettings, disabled: Collection[str]) -> list[Pass]:
    """Returns, in order, those of `passes` that the optimization level enables, and that are not `disabled`."""
    disabled = {*disabled, *list_disabled_passes(options.get_config_entry)}
    level = options.graph_optimization_level
    enabled = [
        graph_pass
        for graph_pass in passes
        if graph_pass.level is not None and graph_pass.level <= level and graph_pass.names.isdisjoint(disabled)
    ]
    return sorted(enabled, key=lambda graph_pass: (graph_pass.order, graph_pass.name))


def run_session_passes(
    rewrite: Rewrite, passes: Iterable[Pass], options: SessionSettings, disabled: Collection[str], log: logging.Logger
) -> list[Change]:
    """Runs the enabled `passes` that are not internal."""
    pipeline = [graph_pass for graph_pass in select_passes(passes, options, disabled) if not graph_pass.internal_for]
    return run_pipeline(rewrite, pipeline, options, log)


def run_pipeline(
    rewrite: Rewrite, pipeline: Sequence[Pass], options: SessionSettings, log: logging.Logger
) -> list[Change]:
    """Runs `pipeline` to a fixed point, checks the order of the nodes, and logs the changes."""
    changes = list(run_passes(rewrite, pipeline, options.max_num_graph_transformation_steps))
    violation = find_use_before_definition(rewrite.model.graph) if changes else None
    if violation:
        names = ", ".join(dict.fromkeys(repr(change.name) for change in changes))
        raise Fail(f"One of the passes {names} left the model invalid: {violation}.{_DISABLE_HINT}")
    for change in changes:
        log.debug("The pass %s %s", *change)
    for name, count in Counter(change.name for change in changes).items():
        log.info("The pass %s made %d changes", name, count)
    return changes


def run_passes(rewrite: Rewrite, passes: Sequence[Pass], rounds: int) -> Iterator[Change]:
    """Runs `passes` in order, `rounds` times or to a fixed point. The model is valid whenever a change is yielded."""
    stages = _group_into_stages(passes)
    rewrite.invalidate_types(keep_nodes=True)  # The types of Constant nodes would keep alive what the passes free.
    if any(graph_pass.keeps_types for graph_pass in passes):
        rewrite.rename_shadowing_values()
    unchanged_stage_count = 0
    for stage in stages * rounds:
        unchanged_stage_count += 1
        for change in _run_node_passes(rewrite, stage) if stage[0].roots else _run_pass(rewrite, stage[0]):
            unchanged_stage_count = 0
            yield change
        if unchanged_stage_count == len(stages):
            break
    rewrite.invalidate_types()


def _group_into_stages(passes: Sequence[Pass]) -> list[list[Pass]]:
    """Adjacent passes with roots form one stage. Every other pass is a stage by itself."""
    stages: list[list[Pass]] = []
    for has_roots, group in itertools.groupby(passes, lambda graph_pass: bool(graph_pass.roots)):
        if has_roots:
            stages.append(list(group))
        else:
            stages += [[graph_pass] for graph_pass in group]
    return stages


def _run_node_passes(rewrite: Rewrite, rules: Sequence[Pass]) -> Iterator[Change]:
    """Visits each node, and tries the `rules` for its operator until one changes the model."""
    generic_rules = [rule for rule in rules if rule.roots == EVERY_NODE]
    rules_by_op_type = {}
    for op_type in {root for rule in rules for root in rule.roots}:
        rules_by_op_type[op_type] = [rule for rule in rules if op_type in rule.roots or rule.roots == EVERY_NODE]
    for node in rewrite.walk():
        is_standard = node.schema or not node.domain
        for rule in rules_by_op_type.get(node.op_type, generic_rules) if is_standard else generic_rules:
            changes = _run_pass(rewrite, rule, node)
            if changes:
                yield from changes
                break


def _run_pass(rewrite: Rewrite, graph_pass: Pass, node: Node | None = None) -> list[Change]:
    # A change by such a pass invalidates all types anyway, so validating the model adds little time.
    must_validate = graph_pass.level is not None and not graph_pass.keeps_types
    interface = _get_interface(rewrite) if must_validate else None
    rewrite.current_pass = graph_pass.name
    try:
        with use_shape_env(None):
            changed = graph_pass.run(rewrite) if node is None else graph_pass.run(rewrite, node)
        if not isinstance(changed, bool | np.bool_):
            actual = type(changed).__name__
            raise TypeError(f"it must return True or False, for whether it changed the model, but returned a {actual}")
        if not changed:
            return []
        rewrite.invalidate_types(keep_nodes=graph_pass.keeps_types)
        if interface:
            _validate_model(rewrite, interface)
    except Exception as error:
        if graph_pass.level is None and isinstance(error, Error):
            raise type(error)(f"{graph_pass.name}: {error}") from None
        location = "" if node is None else f" at {node}"
        hint = "" if graph_pass.level is None else _DISABLE_HINT
        raise Fail(f"The pass {graph_pass.name!r} failed{location}: {error}.{hint}") from error
    notes = rewrite.notes or [f"rewrote {node or 'the model'}"]
    rewrite.notes = []
    return [Change(graph_pass.name, note) for note in notes]


def _get_interface(rewrite: Rewrite) -> _Interface:
    graph = rewrite.model.graph
    return {"inputs": [value.name for value in graph.inputs], "outputs": [value.name for value in graph.outputs]}


def _validate_model(rewrite: Rewrite, expected_interface: _Interface) -> None:
    interface = _get_interface(rewrite)
    if interface != expected_interface:
        raise InvalidGraph(f"it changed the model's {expected_interface} to {interface}")
    try:
        violation = find_use_before_definition(rewrite.model.graph)
        if violation:
            raise InvalidGraph(violation)
        validate_types(rewrite)
    except InvalidGraph as error:
        raise InvalidGraph(f"it left the model invalid: {error}") from None
