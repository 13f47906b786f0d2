"""The plans for one combination of fetches and feeds, whether a planner or the cache on disk provides them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from tenonrt._planning.session_state import SessionState
from tenonrt._runtime.executor import Executor
from tenonrt._runtime.fast_path import FastPath, FeedValidator, generate_fast_path
from tenonrt._runtime.output_bindings import OutputBindings
from tenonrt._runtime.working_memory import WorkingMemory
from tenonrt.errors import InvalidArgument

type Fetches = tuple[int, ...]
"""Indices of values. Those past the model's outputs are intermediate values."""
type InputShapes = tuple[tuple[str, tuple[int | None, ...] | None], ...]
"""Pairs of an input's name and its shape, in which None is a dynamic dimension. A shape of None has any rank."""
type PlanKey = tuple[Fetches, frozenset[str], InputShapes]
"""The fetches, the names of the feeds, and the shapes that scalar inputs are fed."""


class PlanSet(Protocol):
    """The plans of one graph."""

    @property
    def plans(self) -> Mapping[Executor, PlanSet | None]:
        """The executor of each plan, with the plans of the stage after its graph break, if it has one."""

    def run(
        self, inputs: Sequence[Any], *, unaliased: bool = False, bindings: OutputBindings | None = None
    ) -> list[Any]: ...

    def find_unbroken_executor(self) -> Executor | None: ...


class PlanEntry[Plans: PlanSet](NamedTuple):
    input_names: list[str]
    planner: Plans
    fallback_planner: Plans | None
    """For the model without internal passes, if they changed it. It compiles nothing until a run needs it."""

    def run(self, memory: WorkingMemory, inputs: Sequence[Any], bindings: OutputBindings | None) -> list[Any]:
        if self.fallback_planner is None:
            return memory.run(self.planner.run, inputs, bindings)
        if not (bindings and bindings.aliased_feeds):  # A run that overwrites its inputs cannot be repeated.
            with suppress(InvalidArgument):
                return memory.run(self.planner.run, inputs, bindings)
        return memory.run(self.fallback_planner.run, inputs, bindings)

    def generate_fast_path(
        self, feeds: Mapping[str, Any], validators: Mapping[str, FeedValidator], *, is_stored: bool = False
    ) -> FastPath | None:
        executor = self.planner.find_unbroken_executor()
        if executor is None or not all(name in feeds for name in self.input_names):
            return None
        input_validators = {name: validators[name] for name in self.input_names}
        may_require_graph = is_stored and any(step.executable.shortcut for step in executor.plan.steps)
        is_speculative = may_require_graph or self.fallback_planner is not None
        return generate_fast_path(executor, input_validators, is_speculative=is_speculative)


class PlanSource(Protocol):
    """Runs a whole model."""

    scalar_names: Sequence[str]
    state: SessionState

    def run(self, fetches: Fetches, feeds: Mapping[str, Any], bindings: OutputBindings | None = None) -> list[Any]: ...

    def generate_fast_path(
        self, fetches: Fetches, feeds: Mapping[str, Any], validators: Mapping[str, FeedValidator]
    ) -> FastPath | None: ...

    def list_entries(self) -> list[tuple[PlanKey, PlanEntry[Any]]]:
        """A key may occur twice. Its earlier plans are then tried first."""


def compute_plan_key(fetches: Fetches, feeds: Mapping[str, Any], scalar_names: Sequence[str]) -> PlanKey:
    return fetches, frozenset(feeds), _get_fed_shapes(scalar_names, feeds) if scalar_names else ()


def _get_fed_shapes(scalar_names: Iterable[str], feeds: Mapping[str, Any]) -> InputShapes:
    """Returns the shapes of the feeds for scalar inputs that are no scalars. Only a dimension of 1 is static."""
    shapes = []
    for name in scalar_names:
        if name in feeds and feeds[name].ndim:
            shapes.append((name, tuple(1 if size == 1 else None for size in feeds[name].shape)))
    return tuple(shapes)
