"""Runs the plans of a cache entry, and leaves a run that none of them matches to a planner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tenonrt._config.run_context import current_run
from tenonrt._planning.plan_entry import Fetches, PlanEntry, PlanKey, PlanSet, PlanSource, compute_plan_key
from tenonrt._planning.session_state import SessionState
from tenonrt._plugins.executable import BaseExecutable
from tenonrt._runtime.execution_plan import ExecutionPlan
from tenonrt._runtime.executor import Executor
from tenonrt._runtime.fast_path import FastPath, FeedValidator
from tenonrt._runtime.output_bindings import OutputBindings
from tenonrt._support.fork_safety import defer_fork
from tenonrt.errors import GraphRequired

_MAX_STORED = 32
"""The limit on an entry's keys, and on the plans for each. The newest are kept."""

type PlanTree = list[tuple[ExecutionPlan, PlanTree | None]]
"""A `PlanSet` as plain data."""


class StoredEntry(NamedTuple):
    """A `PlanEntry` as plain data."""

    input_names: list[str]
    plans: PlanTree
    fallback_plans: PlanTree | None


def export_plans(entries: Iterable[tuple[PlanKey, PlanEntry[Any]]]) -> dict[PlanKey, StoredEntry]:
    """Omits each plan that has a step without `serialize`, and each key that then has no plan."""
    exported: dict[PlanKey, StoredEntry] = {}
    for key, entry in entries:
        earlier = exported.get(key, StoredEntry([], [], None))
        plans = [*earlier.plans, *_export_tree(entry.planner)][-_MAX_STORED:]
        fallback_plans = None
        if entry.fallback_planner is not None:
            fallback_plans = [*(earlier.fallback_plans or ()), *_export_tree(entry.fallback_planner)][-_MAX_STORED:]
        if plans:
            exported[key] = StoredEntry(entry.input_names, plans, fallback_plans)
    return dict(list(exported.items())[-_MAX_STORED:])


def identify_plans(entries: Mapping[PlanKey, StoredEntry]) -> set[int]:
    """Returns the `id` of each plan of every stage."""
    pending = [tree for entry in entries.values() for tree in (entry.plans, entry.fallback_plans)]
    plan_ids = set()
    while pending:
        for plan, next_tree in pending.pop() or ():
            plan_ids.add(id(plan))
            pending.append(next_tree)
    return plan_ids


def _export_tree(plan_set: PlanSet) -> PlanTree:
    tree: PlanTree = []
    for executor, next_set in plan_set.plans.items():
        if any(type(step.executable).serialize is BaseExecutable.serialize for step in executor.plan.steps):
            continue
        next_tree = None if next_set is None else _export_tree(next_set)
        if next_tree != []:
            tree.append((executor.plan, next_tree))
    return tree


class _NoStoredPlan(Exception):
    pass


class _StoredPlanSet:
    def __init__(self, tree: PlanTree, state: SessionState) -> None:
        self.plans: Mapping[Executor, _StoredPlanSet | None] = {
            Executor(plan, state.memory.allocators, state.inter_op_thread_count): (
                None if next_tree is None else _StoredPlanSet(next_tree, state)
            )
            for plan, next_tree in tree
        }

    def run(
        self, inputs: Sequence[Any], *, unaliased: bool = False, bindings: OutputBindings | None = None
    ) -> list[Any]:
        """Raises `_NoStoredPlan` before it writes to any bound buffer."""
        current_run.get().check()
        for executor, next_set in self.plans.items():
            sizes = executor.match_inputs(inputs)
            if sizes is None:
                continue
            if next_set is None:
                if bindings:
                    return executor.run_bound(inputs, sizes, bindings)
                return executor.run(inputs, sizes, unaliased=unaliased)
            next_inputs = executor.run_stage(inputs, sizes)
            next_bindings = OutputBindings(bindings.outputs, next_inputs) if bindings else None
            try:
                return next_set.run(next_inputs, unaliased=unaliased, bindings=next_bindings)
            except _NoStoredPlan:
                # A planner starts from the first stage, so this one would otherwise run twice in each such run.
                self.plans = {other: stage for other, stage in self.plans.items() if other is not executor}
                raise
        raise _NoStoredPlan

    def find_unbroken_executor(self) -> Executor | None:
        return next((executor for executor, next_set in self.plans.items() if next_set is None), None)


class StoredPlans:
    """The `PlanSource` of a session that was loaded from the cache."""

    def __init__(
        self,
        entries: Mapping[PlanKey, StoredEntry],
        scalar_names: Sequence[str],
        state: SessionState,
        create_planned_source: Callable[[], PlanSource],
    ) -> None:
        """`create_planned_source` reads the graph and starts the providers. It is called at the first miss."""
        self.scalar_names = scalar_names
        self.state = state
        self._create_planned_source = create_planned_source
        self._planned_source: PlanSource | None = None
        self._lock = state.planning_lock
        self._entries: dict[PlanKey, PlanEntry[_StoredPlanSet]] = {}
        for key, (input_names, plans, fallback_plans) in entries.items():
            fallback_set = None if fallback_plans is None else _StoredPlanSet(fallback_plans, state)
            self._entries[key] = PlanEntry(input_names, _StoredPlanSet(plans, state), fallback_set)

    def run(self, fetches: Fetches, feeds: Mapping[str, Any], bindings: OutputBindings | None = None) -> list[Any]:
        entry = self._entries.get(compute_plan_key(fetches, feeds, self.scalar_names))
        if entry:
            try:
                return entry.run(self.state.memory, [feeds[name] for name in entry.input_names], bindings)
            except _NoStoredPlan:
                pass
            except GraphRequired:
                if bindings and bindings.aliased_feeds:  # A run that overwrites its inputs cannot be repeated.
                    raise
        return (self._planned_source or self._start_planning()).run(fetches, feeds, bindings)

    def generate_fast_path(
        self, fetches: Fetches, feeds: Mapping[str, Any], validators: Mapping[str, FeedValidator]
    ) -> FastPath | None:
        entry = self._entries.get(compute_plan_key(fetches, feeds, self.scalar_names))
        if entry:
            return entry.generate_fast_path(feeds, validators, is_stored=True)
        assert self._planned_source is not None, "a run with these feeds must precede this call"
        return self._planned_source.generate_fast_path(fetches, feeds, validators)

    def list_entries(self) -> list[tuple[PlanKey, PlanEntry[Any]]]:
        planned_entries = self._planned_source.list_entries() if self._planned_source else []
        return [*self._entries.items(), *planned_entries]

    def _start_planning(self) -> PlanSource:
        with defer_fork(in_run=True), self._lock.hold():
            if self._planned_source is None:
                self._planned_source = self._create_planned_source()
            return self._planned_source
