"""Runs one step of a plan: provides its buffers, calls its executable, and validates the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from operator import is_
from typing import Any, NoReturn

import numpy as np

from tenonrt._config.run_context import DEFAULT_RUN, Run, current_run
from tenonrt._memory.arena import Lease
from tenonrt._memory.device import HOST, Allocator
from tenonrt._memory.tensor import is_contiguous
from tenonrt._plugins.executable import Call
from tenonrt._runtime.execution_plan import ExecutionPlan, Step
from tenonrt._shapes.symbolic import Symbol, evaluator
from tenonrt._shapes.types import DType
from tenonrt.errors import Error, Fail, RuntimeException

_MAX_DIRECT_CALLS = 128
_MIN_ARENA_BYTES = 64 << 10
"""For a smaller temporary, the arena costs more than it saves."""


@dataclass(slots=True, eq=False, repr=False)
class Frame:
    """The state of one run of a plan."""

    values: list[Any]
    """By slot."""
    sizes: Mapping[Symbol, int]
    bound_buffers: Mapping[int, Any]
    """The caller's buffers that executables may write into, by slot."""
    in_place_slots: Collection[int]
    """The slots whose bound buffers are also inputs."""
    unaliased_slots: set[int]
    """The slots whose values are buffers that the core provided."""
    replay: Callable[[], bool] | None = None
    """The `Call.replay` of the latest step."""
    unbacked_sizes: dict[Symbol, int] = field(default_factory=dict)


class StepRunner:
    def __init__(self, plan: ExecutionPlan, step: Step, allocator: Allocator) -> None:
        self.step = step
        self.allocator = allocator
        self.output_types = [plan.buffers[slot].type for slot in step.outputs]
        self.shape_evaluators = [evaluator(output.shape) if output else None for output in self.output_types]
        self._temporary_slots = set(step.outputs).difference(plan.outputs)
        self.shares_unbacked_sizes = len(plan.steps) > 1
        has_static_inputs = all(plan.buffers[slot].type for slot in step.inputs)
        self.supports_compute_into = (
            step.device is HOST and has_static_inputs and step.executable.supports_direct_call()
        )
        self.supports_direct_call = self.supports_compute_into and all(self.output_types)
        executable = step.executable
        create_call = executable.create_direct_call if all(self.output_types) else executable.create_allocating_call
        self.get_direct_call = _cache_calls(create_call, len(step.inputs), plan.symbols)
        """Maps the values of the plan's symbols to None or a call: an allocating one unless `supports_direct_call`."""
        # A step with no temporaries is usually a whole plan, whose direct call the fast path makes.
        self._tries_direct_call = self.supports_direct_call and bool(self._temporary_slots)

    def run(self, frame: Frame) -> None:
        step = self.step
        values = frame.values
        inputs = list(map(values.__getitem__, step.inputs))
        run = current_run.get()
        may_skip_call = run is DEFAULT_RUN and not frame.bound_buffers
        shortcut = step.executable.shortcut
        if may_skip_call and shortcut:
            try:
                results = shortcut(inputs)
            except Exception as error:
                self._raise_annotated(error)
            results = self._validate_results(results, frame, {})
        elif may_skip_call and self._tries_direct_call and all(map(is_contiguous, inputs)):
            results = [self.allocate_output(index, frame.sizes) for index in range(len(step.outputs))]
            direct_call = self.get_direct_call(*frame.sizes.values())
            if not (direct_call and direct_call(*inputs, *results)):
                self.compute_into(frame.sizes, inputs, results)
            frame.unaliased_slots.update(step.outputs)
        else:
            call = _StepCall(self, frame, run)
            run.check()
            results = self._validate_results(self._call_executable(inputs, call), frame, call.provided_buffers)
            frame.replay = call.replay
        for slot, result in zip(step.outputs, results):
            values[slot] = result

    def compute_into(self, sizes: Mapping[Symbol, int], inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """Calls an executable that supports direct calls, when it has none for `sizes` or that has returned False.

        An output with unbacked symbols is None in `outputs`, and a new array in the result.
        """
        call = Call(sizes, DEFAULT_RUN, self.allocator, outputs)
        in_place = self.step.executable.in_place
        if in_place:
            is_shared = map(is_, map(outputs.__getitem__, in_place), map(inputs.__getitem__, in_place.values()))
            call.in_place = list(compress(in_place, is_shared))
        return self._call_executable(inputs, call)

    def allocate_output(self, index: int, sizes: Mapping[Symbol, int]) -> Any:
        output_type = self.output_types[index]
        evaluate_shape = self.shape_evaluators[index]
        if output_type is None or evaluate_shape is None:
            raise ValueError(f"the type of output {index} is not known before it is computed")
        return self.allocate_tensor(index, evaluate_shape(sizes), output_type.dtype)

    def allocate_tensor(self, index: int, shape: Sequence[int], dtype: DType) -> Any:
        """A large temporary comes from the allocator. A result of the plan never does, since the caller keeps it."""
        step = self.step
        if step.outputs[index] in self._temporary_slots:
            byte_count = math.prod(shape) * dtype.itemsize
            if byte_count >= _MIN_ARENA_BYTES and not dtype.hasobject:
                lease = Lease(self.allocator, self.allocator.take(byte_count))
                return step.device.wrap(lease.block.address, shape, dtype, lease)
        return step.device.empty(shape, dtype)

    def conform_result(self, index: int, result: Any, sizes: Mapping[Symbol, int]) -> Any:
        """Validates output `index` of a shortcut, which has a static type, and returns it contiguous and aligned."""
        output_type = self.output_types[index]
        evaluate_shape = self.shape_evaluators[index]
        assert output_type is not None and evaluate_shape is not None
        array = _validate_tensor(self.step, result, output_type.dtype, evaluate_shape(sizes))
        return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])

    def _call_executable(self, inputs: Sequence[Any], call: Call) -> Sequence[Any]:
        try:
            return self.step.executable(inputs, call)
        except Exception as error:
            self._raise_annotated(error)
        finally:
            call.release_workspaces()

    def _raise_annotated(self, error: Exception) -> NoReturn:
        if isinstance(error, Error | MemoryError):  # tenonrt's errors already name their node.
            raise error
        raise RuntimeException(f"{self.step.description} failed: {type(error).__name__}: {error}") from error

    def _validate_results(self, results: Any, frame: Frame, provided_buffers: Mapping[int, Any]) -> list[Any]:
        """The next step's machine code relies on every dtype and shape."""
        step = self.step
        if not isinstance(results, (list, tuple)) or len(results) != len(step.outputs):
            actual = f"{len(results)} results" if isinstance(results, list | tuple) else f"a {type(results).__name__}"
            raise Fail(f"{step.description} returned {actual}, but must return a list of {len(step.outputs)}.")
        validated = []
        for slot, result, output_type, evaluate_shape in zip(
            step.outputs, results, self.output_types, self.shape_evaluators
        ):
            if result is not None and provided_buffers.get(slot) is result:
                frame.unaliased_slots.add(slot)
            elif output_type and evaluate_shape:
                result = _validate_tensor(step, result, output_type.dtype, evaluate_shape(frame.sizes))
            validated.append(result)
        return validated


class _StepCall(Call):
    """Provides each output on request: the caller's buffer if one is bound, and otherwise a new one."""

    def __init__(self, runner: StepRunner, frame: Frame, run: Run) -> None:
        Call.__init__(self, frame.sizes, run, runner.allocator)
        self._runner = runner
        self._bound_buffers = frame.bound_buffers
        if runner.shares_unbacked_sizes:
            self.unbacked_sizes = frame.unbacked_sizes
        self.provided_buffers: dict[int, Any] = {}
        """By slot."""
        if frame.in_place_slots:
            self.in_place = [index for index, slot in enumerate(runner.step.outputs) if slot in frame.in_place_slots]

    def output(self, index: int) -> Any:
        slot = self._runner.step.outputs[index]
        if slot in self._bound_buffers:
            buffer = self._bound_buffers[slot]
        else:
            buffer = self._runner.allocate_output(index, self.sizes)
        self.provided_buffers[slot] = buffer
        return buffer

    def allocate_output(self, index: int, shape: Sequence[int], dtype: DType) -> Any:
        slot = self._runner.step.outputs[index]
        buffer = self._bound_buffers.get(slot)
        if buffer is None or buffer.shape != tuple(shape) or buffer.dtype != dtype:
            buffer = self._runner.allocate_tensor(index, shape, dtype)
        self.provided_buffers[slot] = buffer
        return buffer


def _cache_calls(create_call: Callable[..., Any], input_count: int, symbols: Sequence[Symbol]) -> Callable[..., Any]:
    @lru_cache(_MAX_DIRECT_CALLS)
    def get_direct_call(*symbol_values: int) -> Any:
        return create_call(dict(zip(symbols, symbol_values)), input_count)

    return get_direct_call


def _validate_tensor(step: Step, result: Any, dtype: DType, shape: Sequence[int]) -> Any:
    if step.device is HOST and isinstance(result, np.generic):  # NumPy's arithmetic turns a 0-d array into a scalar.
        result = np.asarray(result, dtype if isinstance(result, np.str_) else None)
    is_tensor = isinstance(result, np.ndarray) if step.device is HOST else hasattr(result, "shape")
    if not is_tensor:
        expected = "a NumPy array" if step.device is HOST else f"a tensor on {step.device.memory}"
        raise Fail(f"{step.description} returned a {type(result).__name__}, but must return {expected}.")
    if result.dtype != dtype or result.shape != tuple(shape):
        actual = f"{result.dtype}{list(result.shape)}"
        raise Fail(f"{step.description} returned {actual}, but must return {dtype}{list(shape)}.")
    return result
