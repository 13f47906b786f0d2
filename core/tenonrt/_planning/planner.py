"""Builds and caches the plans of one graph: a model, a subgraph, or the stage after a graph break.

The first plan assumes that dimensions are equal if they share a name in the file, or if an operator combines them. A
valid input that violates such a guard gets another plan. Dimensions stay symbolic in every plan.

Any sequence of inputs needs finitely many plans. After `MAX_PLANS`, a general plan leaves broadcasts to the run.
If other guards keep failing, the graph is bisected, so that the plan counts of its halves add instead of multiplying.
A single node is finally planned without types.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import onnx_ir as ir

from tenonrt import errors
from tenonrt._config.run_context import current_run
from tenonrt._graph.expansion import walk_nested_nodes
from tenonrt._graph.node import Node
from tenonrt._graph.partition import Partition
from tenonrt._graph.scope import ScopedNode
from tenonrt._graph.shape_inference import TypedGraph, infer_graph
from tenonrt._graph.subgraph import Body
from tenonrt._memory.device import HOST
from tenonrt._memory.tensor import to_host
from tenonrt._memory.weights import share_weights
from tenonrt._planning.graph_breaks import bisect_graph, extract_first_stage, list_scoped_nodes
from tenonrt._planning.node_order import order_nodes
from tenonrt._planning.partition_compiler import allows_fallback, compile_with_fallback, log_fallback
from tenonrt._planning.partitioner import (
    NodeAssigner,
    get_unsupported_reason,
    partition_graph,
    require_definition,
    split_into_branches,
)
from tenonrt._planning.plan_builder import PlanBuilder
from tenonrt._planning.session_state import SessionState
from tenonrt._planning.specialization import (
    MAX_SPECIALIZED_ELEMENTS,
    InputTypes,
    InputValues,
    find_specialization_candidates,
    generalize_input_types,
    get_input_symbols,
    get_value_guards,
    list_flag_values,
    select_specialized_values,
    solve_equalities,
    specialize_on_values,
    substitute_symbols,
)
from tenonrt._planning.subgraph_runner import SubgraphRunner
from tenonrt._runtime.execution_plan import Guards
from tenonrt._runtime.executor import Executor
from tenonrt._runtime.output_bindings import OutputBindings
from tenonrt._shapes.containers import OptionalType
from tenonrt._shapes.guards import ShapeEnv, use_shape_env
from tenonrt._shapes.symbolic import Symbol
from tenonrt._shapes.types import TensorType
from tenonrt._support.bounded_cache import insert_bounded
from tenonrt._support.fork_safety import defer_fork
from tenonrt._support.gc_tuning import suspend_full_collections

MAX_PLANS = 32
MAX_GENERAL_PLANS = 4
"""The plans with dynamic broadcasts, which follow the first `MAX_PLANS`."""
MAX_SPECIALIZED_PLANS = 4
"""After this many plans that are specialized on values, a general plan handles the rest, if providers support it."""

type _Match = tuple[Executor | Planner, Planner | None, Mapping[Symbol, int]]
"""What runs the first stage, the planner of the next stage, and the values of the first stage's symbols."""


class _Inference(NamedTuple):
    graph: TypedGraph
    shape_env: ShapeEnv


class _CompiledPlan(NamedTuple):
    executor: Executor
    next_planner: Planner | None
    subgraph_planners: list[Planner]
    """Those of the subgraphs that its steps call from Python."""


class Planner:
    def __init__(
        self, nodes: Sequence[ScopedNode], input_types: InputTypes, outputs: Sequence[ir.Value], state: SessionState
    ) -> None:
        """`input_types` are only the expected ones, but any constant value in them must hold for every run."""
        self._nodes = nodes
        self._input_types = input_types
        self._outputs = outputs
        self._state = state
        self._plans: dict[Executor, Planner | None] = {}
        """The executor of each plan, with the planner of the stage after its graph break, if it has one."""
        self._specialized_plan_count = 0
        self._unguarded_match: _Match | None = None
        """Serves the inputs that match no plan, once there are too many plans."""

    @property
    def plans(self) -> Mapping[Executor, Planner | None]:
        return self._plans

    def build_default_plan(self) -> None:
        """Plans for the expected input types, so that compile time and errors come before the first run."""
        # After a MemoryError the first run plans again, and reports it if it recurs.
        with suppress(MemoryError), defer_fork(), self._state.planning_lock.hold():
            inference = self._infer_expected_types()
            for node in walk_nested_nodes(inference.graph.nodes):
                require_definition(node, self._state.providers)
            feeds = self._input_types.keys()
            pending = self._add_expected_plan(inference, feeds, {})
            while pending:
                planner = pending.pop()
                with suppress(
                    errors.Error
                ):  # A subgraph may never run, or run on other types. If it runs, it fails then.
                    inference = planner._infer_expected_types()
                    if not inference.graph.has_errors:
                        pending += planner._add_expected_plan(inference, feeds, {})

    def run(
        self, inputs: Sequence[Any], *, unaliased: bool = False, bindings: OutputBindings | None = None
    ) -> list[Any]:
        """Runs every stage. `unaliased` is that of `Executor.run`."""
        current_run.get().check()  # A loop whose body has no steps has no other check.
        planner = self
        while True:
            stage, next_planner, sizes = planner._find_plan(inputs) or planner._replan(inputs)
            if next_planner is None:
                assert isinstance(stage, Executor)
                if bindings:
                    return stage.run_bound(inputs, sizes, bindings)
                return stage.run(inputs, sizes, unaliased=unaliased)
            inputs = stage.run_stage(inputs, sizes) if isinstance(stage, Executor) else stage.run(inputs)
            planner = next_planner
            if bindings:
                bindings = OutputBindings(bindings.outputs, inputs)

    def find_unbroken_executor(self) -> Executor | None:
        """Returns the executor of the oldest plan that has no graph break."""
        return next((executor for executor, next_planner in self._plans.items() if next_planner is None), None)

    def _find_plan(self, inputs: Sequence[Any]) -> _Match | None:
        for executor, next_planner in self._plans.items():
            sizes = executor.match_inputs(inputs)
            if sizes is not None:
                return executor, next_planner, sizes
        return self._unguarded_match

    @suspend_full_collections()
    def _replan(self, inputs: Sequence[Any]) -> _Match:
        with defer_fork(in_run=True), self._state.planning_lock.hold():
            match = self._find_plan(inputs)  # Another thread may have built it meanwhile.
            if match is None:
                self._state.log.info("No plan matches the inputs of this run, so another is built")
                self._add_plan_for(inputs)
                match = self._find_plan(inputs)
        assert match is not None, "a plan must match the inputs that it was built for"
        return match

    def _add_plan_for(self, inputs: Sequence[Any]) -> None:
        plan_count = len([executor for executor in self._plans if not executor.plan.guards.values])
        is_general = plan_count >= MAX_PLANS and self._supports_unbacked_symbols()
        input_types, hints = generalize_input_types(self._input_types, inputs, share_symbols=not is_general)
        general = self._infer_and_validate(input_types, hints, is_general)
        if plan_count >= MAX_PLANS + (MAX_GENERAL_PLANS if is_general else 0):
            try:
                self._unguarded_match = self._build_unguarded_match(general.graph)
                return
            except errors.NotImplemented:
                self._state.log.info("No provider supports a plan without types, so the oldest plans are evicted")
        candidates = set(find_specialization_candidates(general.graph, input_types))
        if not candidates:
            self._add_plan(general, {})
            return
        if is_general or self._specialized_plan_count >= MAX_SPECIALIZED_PLANS:
            try:
                self._add_plan(general, {})
                return
            except errors.NotImplemented:
                self._state.log.info("No provider supports the general plan, so each new value gets its own plan")
        candidate_values = {
            value: to_host(tensor)
            for value, tensor in zip(input_types, inputs)
            if value in candidates and tensor.size <= MAX_SPECIALIZED_ELEMENTS
        }
        values = select_specialized_values(
            candidate_values,
            lambda subset: self._infer_and_validate(specialize_on_values(input_types, subset), hints).graph,
        )
        value_guards = get_value_guards(input_types, values)
        self._add_plan(self._infer_types(specialize_on_values(input_types, values), general.shape_env), value_guards)
        if values:
            self._specialized_plan_count += 1

    def _build_unguarded_match(self, graph: TypedGraph) -> _Match:
        halves = bisect_graph(graph, self._input_types, self._outputs)
        if halves:
            first, second = (Planner(*half, self._state) for half in halves)
            return first, second, {}
        untyped_graph = infer_graph(self._nodes, dict.fromkeys(self._input_types), lenient=True)
        compiled = self._compile_plan(_Inference(untyped_graph, ShapeEnv({})), {})
        return compiled.executor, None, {}

    def _infer_expected_types(self) -> _Inference:
        input_types, _ = generalize_input_types(self._input_types, None)
        return self._infer_types(input_types, ShapeEnv({}))

    def _add_expected_plan(
        self, inference: _Inference, feeds: Collection[ir.Value], value_guards: Mapping[int, bytes]
    ) -> list[Planner]:
        """Returns the planners that the plan calls. It adds none if the first run would specialize on unknown values.

        That is so if a small feed other than a flag decides a shape, or if any value that may be small causes a graph
        break.
        """
        input_types = self._get_input_types(inference.graph)
        if any(isinstance(input_type, OptionalType | None) for input_type in input_types.values()):
            return []
        static_feed_types: InputTypes = {
            value: input_type
            for value, input_type in input_types.items()
            if value in feeds and isinstance(input_type, TensorType) and isinstance(input_type.size, int)
        }
        if find_specialization_candidates(inference.graph, static_feed_types):
            flag_values = list_flag_values(inference.graph, static_feed_types, MAX_SPECIALIZED_PLANS)
            return [] if value_guards else self._add_flag_plans(flag_values, feeds)
        unbacked_inference = self._infer_with_unbacked_symbols(inference)
        if find_specialization_candidates((unbacked_inference or inference).graph, input_types):
            return []
        return self._add_preferred_plan(unbacked_inference, inference, value_guards)

    def _add_flag_plans(self, flag_values: Sequence[InputValues], feeds: Collection[ir.Value]) -> list[Planner]:
        """Adds a specialized plan for each of `flag_values`. Returns the planners that those plans call.

        Dimensions are not equated by name, since an input that only the other branch reads may be a placeholder.
        """
        input_types, _ = generalize_input_types(self._input_types, None, share_symbols=False)
        planners = []
        for values in flag_values:
            with suppress(errors.Error):  # No run may use these values. If one does, it fails then.
                inference = self._infer_types(specialize_on_values(input_types, values), ShapeEnv({}))
                if not inference.graph.has_errors:
                    planners += self._add_expected_plan(inference, feeds, get_value_guards(input_types, values))
        return planners

    def _get_input_types(self, graph: TypedGraph) -> InputTypes:
        return {value: graph.get_type(value) for value in self._input_types}

    def _supports_unbacked_symbols(self) -> bool:
        """Whether the first provider does. It then handles dynamic broadcasts too."""
        first_provider = next(iter(self._state.providers.values()), None)
        return first_provider is not None and first_provider.supports_unbacked_symbols

    def _infer_and_validate(
        self, input_types: InputTypes, hints: Mapping[Symbol, int], has_dynamic_broadcasts: bool = False
    ) -> _Inference:
        """Raises `InvalidArgument` for inputs that no plan could run, before anything is compiled."""
        inference = self._infer_types(input_types, ShapeEnv(hints, has_dynamic_broadcasts))
        if inference.graph.has_errors:
            self._validate_concrete_types(substitute_symbols(input_types, hints))
        return inference

    def _validate_concrete_types(self, input_types: InputTypes) -> None:
        try:
            infer_graph(self._nodes, input_types, allow_graph_breaks=True)
        except errors.InvalidArgument as error:
            shapes = ", ".join(
                f"{value.name!r} {list(input_type.shape)}"
                for value, input_type in input_types.items()
                if isinstance(input_type, TensorType)
            )
            raise errors.InvalidOperand(f"{error}. It cannot run on values of these sizes: {shapes}.") from None

    def _infer_types(
        self, input_types: InputTypes, prototype: ShapeEnv, claim_unbacked: Callable[[Node], bool] | None = None
    ) -> _Inference:
        """Repeats shape inference while a guard eliminates a symbol, since fewer symbols give simpler indices.

        The result's `ShapeEnv` has the settings of `prototype`, and none of its guards.
        """
        while True:
            shape_env = ShapeEnv(prototype.size_hints, prototype.has_dynamic_broadcasts, get_input_symbols(input_types))
            with use_shape_env(shape_env):
                graph = infer_graph(
                    self._nodes, input_types, lenient=True, allow_graph_breaks=True, claim_unbacked=claim_unbacked
                )
            replacements = solve_equalities(shape_env, input_types)
            if not replacements:
                return _Inference(graph, shape_env)
            input_types = substitute_symbols(input_types, replacements)

    def _add_plan(self, inference: _Inference, value_guards: Mapping[int, bytes]) -> None:
        """Replaces as many graph breaks as the first provider can with unbacked symbols."""
        self._add_preferred_plan(self._infer_with_unbacked_symbols(inference), inference, value_guards)

    def _add_preferred_plan(
        self, preferred: _Inference | None, inference: _Inference, value_guards: Mapping[int, bytes]
    ) -> list[Planner]:
        """Compiles `inference` only if no `preferred` one compiles. Returns the planners that the plan calls."""
        compiled = None
        if preferred:
            try:
                compiled = self._compile_plan(preferred, value_guards)
            except errors.CompileError as error:
                if not allows_fallback(self._state):
                    raise
                log_fallback(self._state, error)
        executor, next_planner, subgraph_planners = compiled or self._compile_plan(inference, value_guards)
        capacity = MAX_PLANS + MAX_GENERAL_PLANS + MAX_SPECIALIZED_PLANS
        self._plans = insert_bounded(self._plans, executor, next_planner, capacity)
        return [*subgraph_planners, next_planner] if next_planner else subgraph_planners

    def _infer_with_unbacked_symbols(self, inference: _Inference) -> _Inference | None:
        """Returns None if that removes no graph break from `inference`."""
        graph, shape_env = inference
        if not graph.data_dependent or not self._supports_unbacked_symbols():
            return None
        provider_name, provider = next(iter(self._state.providers.items()))

        def claim_unbacked(node: Node) -> bool:
            return get_unsupported_reason(provider_name, provider, node) is None

        unbacked_inference = self._infer_types(self._get_input_types(graph), shape_env, claim_unbacked)
        return unbacked_inference if unbacked_inference.graph.unbacked_nodes else None

    def _compile_plan(self, inference: _Inference, value_guards: Mapping[int, bytes]) -> _CompiledPlan:
        """Assigns, partitions and compiles the first stage. Providers may add guards meanwhile."""
        graph, shape_env = inference
        state = self._state
        builder = PlanBuilder(graph, list(self._input_types))
        with use_shape_env(shape_env), share_weights(state.options.shares_weights):
            assigner = NodeAssigner(graph, state.providers, state.log, state.assignment_log)
            assigned = assigner.assign(graph.nodes, list(state.providers))
            stage = extract_first_stage(assigned, graph, self._input_types, self._outputs)
            body_planners = {
                body: self._attach_subgraph_planner(body, graph)
                for node, _ in stage.nodes
                for body in node.bodies.values()
            }
            ordered = order_nodes(stage.nodes, state.options.execution_order)
            for provider_name, part in partition_graph(ordered, graph, self._input_types, stage.outputs):
                self._compile_partition(builder, provider_name, part)
        derived_symbols = [(symbol, definition) for definition, symbol in shape_env.derived_symbols.items()]
        plan = builder.build(stage.outputs, Guards(dict(shape_env.guards), value_guards, derived_symbols))
        next_planner = None
        if stage.deferred_nodes:
            next_input_types = {value: graph.get_type(value) for value in stage.outputs}
            next_planner = Planner(list_scoped_nodes(stage.deferred_nodes), next_input_types, self._outputs, state)
        executor = Executor(plan, state.memory.allocators, state.inter_op_thread_count)
        subgraph_planners = [planner for body, planner in body_planners.items() if not body.is_inlined]
        return _CompiledPlan(executor, next_planner, subgraph_planners)

    def _compile_partition(self, builder: PlanBuilder, provider_name: str, part: Partition) -> None:
        """In parallel mode, each heavy branch of a partition in main memory becomes a step of its own."""
        state = self._state
        provider = state.providers[provider_name]
        may_split = state.inter_op_thread_count != 1 and provider.device is HOST
        for branch in split_into_branches(part, provider.is_heavy) if may_split else [part]:
            for compiled in compile_with_fallback(state, provider_name, branch):
                device = state.providers[compiled.provider_name].device
                builder.add_partition(compiled.provider_name, compiled.part, device, compiled.executable)

    def _attach_subgraph_planner(self, body: Body, graph: TypedGraph) -> Planner:
        parameter_types = [
            TensorType(input_type.dtype, input_type.shape) if isinstance(input_type, TensorType) else input_type
            for input_type in body.inferred_input_types
        ]
        input_types = dict(zip(body.inputs, [*parameter_types, *map(graph.get_type, body.captured)]))
        planner = Planner(body.scope.bind_nodes(body.graph), input_types, list(body.graph.outputs), self._state)
        body.run = SubgraphRunner(planner).run
        body.is_inlined = False  # A claim may have traced it.
        return planner
