"""Runs a subgraph that an operator calls from Python, such as the decoder of a search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tenonrt._config.run_context import DEFAULT_RUN, current_run
from tenonrt._planning.plan_entry import PlanSet
from tenonrt._runtime.executor import Executor
from tenonrt._runtime.fast_path import SubgraphFastPath, generate_subgraph_fast_path


class SubgraphRunner:
    def __init__(self, plan_set: PlanSet) -> None:
        self._plan_set = plan_set
        self._fast_paths: dict[Executor, SubgraphFastPath | None] = {}
        """For each plan as of the latest run on an executor. It is replaced, so threads read it without a lock."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The results may alias `inputs`. Only a run without options or profiling takes a fast path."""
        if current_run.get() is not DEFAULT_RUN:
            return self._plan_set.run(inputs)
        for fast_path in filter(None, self._fast_paths.values()):
            results = fast_path(inputs)
            if results is not None:
                return results
        results = self._plan_set.run(inputs)
        if self._fast_paths.keys() != self._plan_set.plans.keys():
            self._update_fast_paths()
        return results

    def _update_fast_paths(self) -> None:
        previous = self._fast_paths
        fast_paths = {}
        for executor, next_plan_set in self._plan_set.plans.items():
            if executor in previous:
                fast_paths[executor] = previous[executor]
            else:
                fast_paths[executor] = generate_subgraph_fast_path(executor) if next_plan_set is None else None
        self._fast_paths = fast_paths
