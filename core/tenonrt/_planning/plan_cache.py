"""Runs a whole model, with one planner for each set of outputs, overridden initializers and scalar inputs' ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tenonrt._graph.scope import Scope
from tenonrt._graph.shape_inference import get_named_type
from tenonrt._graph.traversal import nodes_needed
from tenonrt._memory.weights import get_weight
from tenonrt._ops.operator import OperatorSet
from tenonrt._planning.plan_entry import Fetches, InputShapes, PlanEntry, PlanKey, compute_plan_key
from tenonrt._planning.planner import Planner
from tenonrt._planning.scalar_inputs import list_scalar_inputs
from tenonrt._planning.session_state import SessionState
from tenonrt._runtime.fast_path import FastPath, FeedValidator
from tenonrt._runtime.output_bindings import OutputBindings
from tenonrt._support.bounded_cache import insert_bounded
from tenonrt._support.fork_safety import defer_fork

MAX_PLANNERS = 32
"""After this many, a new combination of feeds gets the general planner for its fetches."""

type VariantBuilder = Callable[[Sequence[int], InputShapes], ir.Model]
"""Returns an optimized model that has those fetches as its outputs, and those shapes for its inputs."""


class PlanCache:
    def __init__(
        self,
        model: ir.Model,
        operators: OperatorSet,
        state: SessionState,
        build_variant: VariantBuilder,
        run_internal_passes: Callable[[ir.Model], ir.Model],
    ) -> None:
        self._model = model
        self._operators = operators
        self.state = state
        self._build_variant = build_variant
        self._run_internal_passes = run_internal_passes
        self.scalar_names: Sequence[str] = list_scalar_inputs(model.graph)
        self._entries: dict[PlanKey, PlanEntry[Planner]] = {}
        self._initializers = {value.name or "": value for value in model.graph.inputs if value.is_initializer()}
        self._overridden_names: frozenset[str] = frozenset()
        """The initializers that a general planner takes as inputs."""
        self._any_rank_names: frozenset[str] = frozenset()
        """The scalar inputs for which a general planner takes any rank."""

    def build_default_plan(self) -> None:
        """Plans the run that feeds the required inputs and fetches all outputs."""
        graph = self._model.graph
        feed_names = frozenset(value.name or "" for value in graph.inputs if not value.is_initializer())
        self._add_entry(tuple(range(len(graph.outputs))), feed_names, ()).planner.build_default_plan()

    def run(self, fetches: Fetches, feeds: Mapping[str, Any], bindings: OutputBindings | None = None) -> list[Any]:
        entry = self._get_entry(fetches, feeds)
        inputs = [feeds[name] if name in feeds else self._get_default(name) for name in entry.input_names]
        return entry.run(self.state.memory, inputs, bindings)

    def generate_fast_path(
        self, fetches: Fetches, feeds: Mapping[str, Any], validators: Mapping[str, FeedValidator]
    ) -> FastPath | None:
        return self._get_entry(fetches, feeds).generate_fast_path(feeds, validators)

    def list_entries(self) -> list[tuple[PlanKey, PlanEntry[Any]]]:
        return list(self._entries.items())

    def _get_entry(self, fetches: Fetches, feeds: Mapping[str, Any]) -> PlanEntry[Planner]:
        key = compute_plan_key(fetches, feeds, self.scalar_names)
        entry = self._entries.get(key)
        if entry is None and len(self._entries) >= MAX_PLANNERS:
            key = self._generalize_key(*key)
            entry = self._entries.get(key)
        return entry or self._add_entry(*key)

    def _generalize_key(self, fetches: Fetches, feed_names: frozenset[str], input_shapes: InputShapes) -> PlanKey:
        """Covers the feeds of every earlier call too, so the key changes at most twice for each input."""
        overridden_names = self._overridden_names | feed_names.intersection(self._initializers)
        any_rank_names = self._any_rank_names.union(name for name, _ in input_shapes)
        self._overridden_names = overridden_names
        self._any_rank_names = any_rank_names
        return fetches, feed_names | overridden_names, tuple((name, None) for name in sorted(any_rank_names))

    def _get_default(self, name: str) -> Any:
        return get_weight(self._initializers[name]).numpy()

    @defer_fork(in_run=True)
    def _add_entry(self, fetches: Fetches, feed_names: frozenset[str], input_shapes: InputShapes) -> PlanEntry[Planner]:
        model = self._model
        output_indices = fetches
        if input_shapes or any(index >= len(model.graph.outputs) for index in fetches):
            distinct_fetches = list(dict.fromkeys(fetches))
            model = self._build_variant(distinct_fetches, input_shapes)
            output_indices = tuple(map(distinct_fetches.index, fetches))
        internal_model = self._run_internal_passes(model)
        fallback_planner = None if internal_model is model else self._create_planner(model, output_indices, feed_names)
        planner = self._create_planner(internal_model, output_indices, feed_names)
        input_names = [value.name or "" for value in model.graph.inputs if value.name in feed_names]
        entry = PlanEntry(input_names, planner, fallback_planner)
        self._entries = insert_bounded(self._entries, (fetches, feed_names, input_shapes), entry, MAX_PLANNERS)
        return entry

    def _create_planner(self, model: ir.Model, output_indices: Fetches, feed_names: frozenset[str]) -> Planner:
        if self.state.assignment_log:
            self.state.assignment_log.provenance.record_optimized_model(model)
        outputs = [model.graph.outputs[index] for index in output_indices]
        input_types = {value: get_named_type(value) for value in model.graph.inputs if value.name in feed_names}
        nodes = Scope.from_model(model, self._operators).bind_nodes(nodes_needed(model.graph, outputs))
        return Planner(nodes, input_types, outputs, self.state)
