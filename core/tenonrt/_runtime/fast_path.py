"""Generates the fast path: one Python function that checks a plan's guards and runs its steps.

The executor's layers cost more than a small model's arithmetic, and a large run evicts them from the CPU's caches. So
runs without options call this function first, with or without a binding. For `y = Softmax(x)` it is, in effect:

    def run_fast_path(feeds, buffers=(None,)):
        if type(feeds) is not dict or len(feeds) != 1: return None
        v0 = feeds.get("x")
        ...  # The guards on types and shapes, which assign the symbol s0.
        [b0] = buffers
        if b0 is not None and (b0.shape != (s0, 30) or b0.dtype != float32): return None
        direct_call = get_direct_call(s0)
        ...  # The guards on values.
        v2 = empty((s0, 30), float32) if b0 is None else b0
        if direct_call is None or not direct_call(v0, v2): compute_into(get_sizes(s0), [v0], [v2])
        return [v2]

The feeds have not been validated, so those with strings or containers go through their validators.
Whatever does not match the plan gets None, and the general path raises its error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt._memory.device import HOST
from tenonrt._plugins.executable import Entry, WholePlan
from tenonrt._runtime.execution_plan import Step
from tenonrt._runtime.executor import Executor
from tenonrt._runtime.input_matcher import emit_guard_checks, format_dtype_mismatch
from tenonrt._runtime.source_builder import SourceBuilder
from tenonrt._runtime.step_runner import StepRunner
from tenonrt._shapes.containers import MapType, SequenceType
from tenonrt._shapes.types import TensorType
from tenonrt.errors import InvalidArgument

_CONTIGUOUS_AND_ALIGNED_FLAGS = 0x101
_MIN_ALIGNED_BYTES = 64 << 10
"""A smaller array comes straight from NumPy, which is faster than the allocator but does not align to cache lines."""


type BoundFastPath = Callable[[], list[Any] | None]
type SubgraphFastPath = Callable[[Sequence[Any]], list[Any] | None]
"""Maps a plan's inputs to its results, which may alias them, or to None if they fail its guards."""
type FeedValidator = Callable[[Any], Any]
"""Returns the converted feed, or raises `InvalidArgument`."""


@dataclass(slots=True, eq=False, repr=False)
class FastPath:
    """Two entry points to the same generated code. Each takes the feeds, and optionally the output buffers.

    Those are, for each result, None or a contiguous array that overlaps no feed and no other buffer. If
    `can_overwrite`, a buffer may also be the very feed that `in_place` names for its result.
    """

    run: Callable[..., list[Any] | None]
    """Returns the results, which alias nothing but the buffers, or None to leave the run to the executor."""
    bind: Callable[..., BoundFastPath | None]
    """Returns `run` applied to its arguments, or None if their types do not match.

    A bound array keeps its dtype, shape and strides, so the guards on those are hoisted out of the returned
    function. Its elements can change, so the guards on values are checked in every run.
    """
    in_place: Mapping[int, str]
    """For the index of each result that updates a feed, as a KV cache's present updates its past, that feed's name."""
    can_overwrite: bool
    """False if a run may return None after it has written a buffer, or if it never writes those results directly."""


def generate_fast_path(
    executor: Executor, validators: Mapping[str, FeedValidator], *, is_speculative: bool = False
) -> FastPath | None:
    """Returns None if an input is an optional, or if a step needs a `Call`.

    `validators` has the plan's inputs, in order. If `is_speculative`, an `InvalidArgument` from a step gives None.
    """
    plan = executor.plan
    if not all(isinstance(input_type, TensorType | MapType | SequenceType) for input_type in plan.input_types):
        return None
    for runner in executor.step_runners[1:]:
        if not runner.step.executable.shortcut and (executor.is_parallel or not runner.supports_compute_into):
            return None
    entry = None
    first_runner = next(iter(executor.step_runners), None)  # A plan that returns only constants and feeds has none.
    if first_runner and not first_runner.supports_compute_into:
        entry = _create_entry(executor, list(validators))
        if not (entry or first_runner.step.executable.shortcut):
            return None

    generator = _FastPathGenerator(executor)
    generator.emit_feed_checks(validators)
    generator.emit_buffer_checks()
    for runner in executor.step_runners:
        if runner.supports_compute_into:
            generator.emit_direct_call(runner)
        elif entry and runner is first_runner:
            generator.emit_entry_call(runner, entry)
        else:
            generator.emit_shortcut_call(runner)
        if runner is not executor.step_runners[-1]:
            generator.emit_releases(runner.step)
    return generator.build(list(validators), is_speculative=is_speculative)


def generate_subgraph_fast_path(executor: Executor) -> SubgraphFastPath | None:
    """Returns None unless every step writes into buffers in main memory."""
    if executor.is_parallel or not all(runner.supports_compute_into for runner in executor.step_runners):
        return None
    generator = _FastPathGenerator(executor)
    generator.emit_input_checks()
    for runner in executor.step_runners:
        generator.emit_direct_call(runner)
        generator.emit_releases(runner.step)
    return generator.build_subgraph_function()


def _create_entry(executor: Executor, feed_names: Sequence[str]) -> Entry | None:
    """An entry reads the caller's feeds, so they must be numeric tensors, which need no conversion."""
    plan = executor.plan
    feed_types = {}
    for name, input_type in zip(feed_names, plan.input_types):
        if not isinstance(input_type, TensorType) or input_type.dtype.hasobject:
            return None
        feed_types[name] = input_type
    runner = executor.step_runners[0]
    output_types = [output_type for output_type in runner.output_types if output_type]
    if len(output_types) < len(runner.output_types):
        return None
    input_indices = plan.input_indices
    description = WholePlan(
        feeds=feed_types,
        guards=plan.guards.conditions,
        inputs=[input_indices[slot] for slot in runner.step.inputs],
        outputs=output_types,
        fetches=range(len(output_types)),
        pins=list(plan.guards.values.items()),
        allocator=runner.allocator,
    )
    return runner.step.executable.entry(description)


class _FastPathGenerator:
    """In the generated code, `v3` is the value in slot 3, and `b0` is the buffer for result 0."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._plan = executor.plan
        self._source = SourceBuilder(self._plan.symbols)
        self._input_indices = self._plan.input_indices
        self._buffer_names = [f"b{index}" for index in range(len(self._plan.outputs))]
        self._unaliased_slots: set[int] = set()
        self._directly_written_slots: set[int] = set()
        self._unvalidated_slots: dict[int, StepRunner] = {}
        """The producer of each result of a shortcut or an entry that no direct call has read yet."""

    def emit_feed_checks(self, validators: Mapping[str, FeedValidator]) -> None:
        source = self._source
        variables = [self._format_value(slot) for slot in range(len(validators))]
        source.prologue.emit_return_none_if("type(feeds) is not dict", f"len(feeds) != {len(validators)}")
        for variable, (name, validate), input_type in zip(variables, validators.items(), self._plan.input_types):
            source.prologue.emit(f"{variable} = feeds.get({source.add_constant(name)})")
            if not isinstance(input_type, TensorType):
                self._emit_feed_conversion(variable, validate, "True")
            elif input_type.dtype.hasobject:
                is_object_array = (
                    f"type({variable}) is {source.add_constant(np.ndarray)} and {variable}.dtype.hasobject"
                )
                elements = f"{variable}.ravel().tolist()"  # A list iterates faster than `flat` does.
                has_only_str = f"{source.add_constant(frozenset([str]).issuperset)}(map(type, {elements}))"
                self._emit_feed_conversion(variable, validate, f"not ({is_object_array} and {has_only_str})")
        self._emit_guard_checks(variables)

    def emit_input_checks(self) -> None:
        """For a subgraph, whose inputs are valid values in a list, and whose results have no buffers."""
        variables = [self._format_value(slot) for slot in range(len(self._plan.input_types))]
        self._source.prologue.emit(f"[{', '.join(variables)}] = inputs")
        self._emit_guard_checks(variables)
        for name in self._buffer_names:
            self._source.prologue.emit(f"{name} = None")

    def _emit_guard_checks(self, variables: Sequence[str]) -> None:
        source = self._source
        emit_guard_checks(source, self._plan, variables, only_numpy=True)
        direct_steps = [runner.step for runner in self._executor.step_runners if runner.supports_compute_into]
        direct_input_indices = {self._input_indices.get(slot) for step in direct_steps for slot in step.inputs}
        for index, variable in enumerate(variables):
            if index in direct_input_indices:
                source.prologue.emit_return_none_if(_format_layout_mismatch(variable))

    def emit_buffer_checks(self) -> None:
        source = self._source
        source.prologue.emit(f"[{', '.join(self._buffer_names)}] = buffers")
        for name, slot in zip(self._buffer_names, self._plan.outputs):
            output_type = self._plan.buffers[slot].type
            if output_type is None:
                source.prologue.emit_return_none_if(f"{name} is not None")
                continue
            shape_mismatch = f"{name}.shape != {source.hoist(source.format_shape(output_type.shape))}"
            dtype_mismatch = format_dtype_mismatch(source, name, output_type)
            source.prologue.emit_return_none_if(f"{name} is not None and ({shape_mismatch} or {dtype_mismatch})")

    def emit_direct_call(self, runner: StepRunner) -> None:
        source = self._source
        step = runner.step
        for slot in step.inputs:
            if slot in self._unvalidated_slots:
                self._emit_result_validation(slot, self._unvalidated_slots.pop(slot))
        for index, (slot, output_type) in enumerate(zip(step.outputs, runner.output_types)):
            if output_type is None:
                source.body.emit(f"{self._format_value(slot)} = None")
            else:
                self._emit_allocation(runner, index)
        self._directly_written_slots.update(step.outputs)
        outputs = self._format_values(step.outputs)
        arguments = f"{source.format_sizes()}, {self._format_values(step.inputs)}, {outputs}"
        compute_into = f"{source.add_constant(runner.compute_into)}({arguments})"
        direct_call = f"direct_call{self._executor.step_runners.index(runner)}"
        symbols = ", ".join(source.symbol_names.values())
        source.prologue.emit(f"{direct_call} = {source.add_constant(runner.get_direct_call)}({symbols})")
        operands = ", ".join(map(self._format_value, [*step.inputs, *step.outputs]))
        # A direct call that stops early is repeated, which would apply an update twice.
        overwrites = [
            f"{self._format_value(step.outputs[index])} is {self._format_value(step.inputs[operand])}"
            for index, operand in step.executable.in_place.items()
        ]
        if not runner.supports_direct_call:
            conditions = [f"{direct_call} is None", *overwrites]
            allocating_call = f"None if {' or '.join(conditions)} else {direct_call}({operands})"
            source.body.emit(f"{outputs} = ({allocating_call}) or {compute_into}")
            return
        conditions = [f"{direct_call} is None", *overwrites, f"not {direct_call}({operands})"]
        source.body.emit(f"if {' or '.join(conditions)}:")
        source.body.emit(f"    {compute_into}")

    def emit_entry_call(self, runner: StepRunner, entry: Entry) -> None:
        source = self._source
        step = runner.step
        source.body.emit(f"entry_results = {source.add_constant(entry)}(feeds)")
        source.body.emit_return_none_if("not entry_results")
        source.body.emit(f"{self._format_values(step.outputs)} = entry_results")
        self._unaliased_slots.update(step.outputs)
        self._unvalidated_slots.update(dict.fromkeys(step.outputs, runner))

    def emit_shortcut_call(self, runner: StepRunner) -> None:
        step = runner.step
        shortcut = self._source.add_constant(step.executable.shortcut)
        self._source.body.emit(f"{self._format_values(step.outputs)} = {shortcut}({self._format_values(step.inputs)})")
        self._unaliased_slots.update(step.outputs[index] for index in step.executable.unaliased_outputs)
        self._unvalidated_slots.update(dict.fromkeys(step.outputs, runner))

    def emit_releases(self, step: Step) -> None:
        for slot in step.releases:
            if slot not in self._input_indices and self._plan.buffers[slot].constant is None:
                self._source.body.emit(f"del {self._format_value(slot)}")

    def build(self, feed_names: Sequence[str], *, is_speculative: bool) -> FastPath:
        results = [self._format_result(index, slot) for index, slot in enumerate(self._plan.outputs)]
        self._source.body.emit(f"return [{', '.join(results)}]")
        if is_speculative:
            self._source.body.wrap_in_try(self._source.add_constant(InvalidArgument))
        parameters = f"feeds, buffers={(None,) * len(results)}"
        overwritable = self._executor.overwritable_inputs
        in_place = {
            index: feed_names[overwritable[slot]]
            for slot, index in self._executor.first_output_indices.items()
            if slot in overwritable
        }
        has_static_types = all(self._plan.buffers[slot].type for slot in overwritable)
        return FastPath(
            run=self._source.build_function("run_fast_path", parameters),
            bind=self._source.build_closure_factory("bind_fast_path", parameters),
            in_place=in_place,
            can_overwrite=not is_speculative
            and has_static_types
            and overwritable.keys() <= self._directly_written_slots,
        )

    def build_subgraph_function(self) -> SubgraphFastPath:
        self._source.body.emit(f"return {self._format_values(self._plan.outputs)}")
        function: SubgraphFastPath = self._source.build_function("run_subgraph_fast_path", "inputs")
        return function

    def _format_result(self, index: int, slot: int) -> str:
        source = self._source
        value = self._format_value(slot)
        is_first = self._executor.first_output_indices[slot] == index
        if is_first and slot in self._directly_written_slots:
            return value
        if is_first and slot in self._unaliased_slots:
            unaliased_value = value
        else:
            unaliased_value = f"{source.add_constant(self._executor.copy_result)}({value})"
        buffer = self._buffer_names[index]
        return f"{unaliased_value} if {buffer} is None else {source.add_constant(_fill_buffer)}({buffer}, {value})"

    def _emit_feed_conversion(self, variable: str, validate: FeedValidator, condition: str) -> None:
        source = self._source
        source.prologue.emit(f"if {condition}:")
        source.prologue.emit(f"    try: {variable} = {source.add_constant(validate)}({variable})")
        source.prologue.emit(f"    except {source.add_constant(InvalidArgument)}: return None")

    def _emit_result_validation(self, slot: int, producer: StepRunner) -> None:
        """A direct call relies on the dtype, the shape and the layout of each input."""
        source = self._source
        value = self._format_value(slot)
        tensor_type = self._plan.buffers[slot].type
        assert tensor_type is not None
        mismatches = [
            f"type({value}) is not {source.add_constant(np.ndarray)}",
            format_dtype_mismatch(source, value, tensor_type),
            f"{value}.shape != {source.format_shape(tensor_type.shape)}",
            _format_layout_mismatch(value),
        ]
        conform = source.add_constant(partial(producer.conform_result, producer.step.outputs.index(slot)))
        source.body.emit(f"if {' or '.join(mismatches)}: {value} = {conform}({value}, {source.format_sizes()})")

    def _emit_allocation(self, runner: StepRunner, index: int) -> None:
        source = self._source
        slot = runner.step.outputs[index]
        tensor_type = runner.output_types[index]
        assert tensor_type is not None
        shape = source.hoist(source.format_shape(tensor_type.shape))
        small_array = f"{source.add_constant(np.empty)}({shape}, {source.add_constant(tensor_type.dtype)})"
        large_array = f"{source.add_constant(runner.allocate_output)}({index}, {source.format_sizes()})"
        byte_count = source.format_dim(tensor_type.size * tensor_type.dtype.itemsize)
        is_small = source.hoist(f"{byte_count} < {_MIN_ALIGNED_BYTES}")
        if slot in self._executor.first_output_indices:  # The caller keeps a result, so it is never in the arena.
            large_array = f"{source.add_constant(HOST.empty)}({shape}, {source.add_constant(tensor_type.dtype)})"
        array = f"({small_array} if {is_small} else {large_array})"
        if slot in self._executor.first_output_indices:
            buffer = self._buffer_names[self._executor.first_output_indices[slot]]
            array = f"{array} if {buffer} is None else {buffer}"
        source.body.emit(f"{self._format_value(slot)} = {array}")

    def _format_value(self, slot: int) -> str:
        constant = self._plan.buffers[slot].constant
        if constant is not None:
            return self._source.add_constant(constant)
        return f"v{self._input_indices.get(slot, slot)}"  # In main memory an input needs no transfer.

    def _format_values(self, slots: Iterable[int]) -> str:
        return f"[{', '.join(map(self._format_value, slots))}]"


def _format_layout_mismatch(name: str) -> str:
    return f"~{name}.flags.num & {_CONTIGUOUS_AND_ALIGNED_FLAGS}"


def _fill_buffer(buffer: NDArray[Any], value: NDArray[Any]) -> NDArray[Any]:
    buffer[...] = value
    return buffer
