"""The executor, which interprets an execution plan. It handles every run; `fast_path` accelerates the common ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tenonrt._memory.device import HOST, Allocator, Memory
from tenonrt._memory.tensor import all_to_host, copy_value, get_device, to_device, wrap_device_tensor
from tenonrt._runtime.execution_plan import ExecutionPlan
from tenonrt._runtime.input_matcher import generate_input_matcher
from tenonrt._runtime.output_bindings import DirectOutputs, OutputBindings
from tenonrt._runtime.step_runner import Frame, StepRunner
from tenonrt._shapes.symbolic import Symbol
from tenonrt._shapes.types import TensorType


class Executor:
    """Each `run` method takes inputs for which `match_inputs` has returned `sizes`."""

    def __init__(self, plan: ExecutionPlan, allocators: Mapping[Memory, Allocator], thread_count: int = 1) -> None:
        """Independent steps run concurrently unless `thread_count` is 1. A count of 0 sets no limit."""
        self.plan = plan
        self.match_inputs = generate_input_matcher(plan)
        self.step_runners = [StepRunner(plan, step, allocators[step.device.memory]) for step in plan.steps]
        self.is_parallel = thread_count != 1 and len(plan.steps) > 1
        self._parallel_executor = None
        if self.is_parallel:
            from tenonrt._runtime.parallel_executor import ParallelExecutor

            self._parallel_executor = ParallelExecutor(self.step_runners, thread_count)
        input_count = len(plan.input_types)
        self._initial_values = [buffer.constant for buffer in plan.buffers[input_count:]]
        self._input_transfers = [(index, slot, plan.buffers[slot].device) for index, slot in plan.input_transfers]
        self._output_devices = [plan.buffers[slot].device for slot in plan.outputs]
        self._has_only_host_outputs = all(device is HOST for device in self._output_devices)
        self._returns_input = any(slot < input_count for slot in plan.outputs)
        self._has_only_tensor_inputs = all(isinstance(input_type, TensorType) for input_type in plan.input_types)
        self.first_output_indices: dict[int, int] = {}
        """For each slot in `plan.outputs`, the index of its first occurrence."""
        for index, slot in enumerate(plan.outputs):
            self.first_output_indices.setdefault(slot, index)

    def run(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], *, unaliased: bool) -> list[Any]:
        """Returns the results in main memory. If `unaliased`, none aliases an input, a weight or another result."""
        results, unaliased_indices = self._execute(inputs, Frame([], sizes, {}, (), set()))
        if self._has_only_host_outputs and len(unaliased_indices) == len(results):
            return results
        is_on_host = self._has_only_host_outputs and not self._returns_input
        host_results = results if is_on_host else all_to_host(results)
        if unaliased:
            for index, result in enumerate(results):
                if host_results[index] is result and index not in unaliased_indices:
                    host_results[index] = self.copy_result(result)
        return host_results

    def run_stage(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        """Returns the results on the devices that computed them, for the plan after a graph break."""
        results, _ = self._execute(inputs, Frame([], sizes, {}, (), set()))
        return results

    def run_bound(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], bindings: OutputBindings) -> list[Any]:
        """Returns the results in the buffers, or on the devices, that `bindings` names."""
        direct_outputs = bindings.direct_outputs
        if direct_outputs is None or direct_outputs.plan is not self.plan:
            direct_outputs = bindings.direct_outputs = self._find_direct_outputs(inputs, sizes, bindings)
        frame = Frame([], sizes, direct_outputs.buffers, direct_outputs.in_place_slots, set())
        results, unaliased_indices = self._execute(inputs, frame)
        # A result whose shape depends on data is in its bound buffer only if that had the same shape.
        written_slots = {slot for slot, buffer in frame.bound_buffers.items() if frame.values[slot] is buffer}
        written_indices = {index for index in unaliased_indices if self.plan.outputs[index] in written_slots}
        if frame.replay and len(written_indices) == len(results) and self._is_replayable(inputs):
            bindings.replay = frame.replay
        return bindings.store_results(results, unaliased_indices, written_indices)

    def copy_result(self, result: Any) -> Any:
        """Returns a value equal to `result` that aliases nothing."""
        if type(result) is np.ndarray:
            return result.copy()
        # With no container among the inputs, a list of maps was created by this run.
        is_new = self._has_only_tensor_inputs and type(result) is list and result and type(result[0]) is dict
        return result if is_new else copy_value(result)

    def _execute(self, inputs: Sequence[Any], frame: Frame) -> tuple[list[Any], set[int]]:
        """Returns the results, and the indices of those that alias nothing."""
        values = frame.values = [*inputs, *self._initial_values]
        for index, slot, device in self._input_transfers:
            value = inputs[index]
            values[slot] = value if device is HOST and type(value) is np.ndarray else to_device(value, device)
        if self._parallel_executor:
            self._parallel_executor.run(frame)
        else:
            for runner in self.step_runners:
                runner.run(frame)
                for slot in runner.step.releases:
                    values[slot] = None
        results = list(map(values.__getitem__, self.plan.outputs))
        if not self._has_only_host_outputs:
            results = list(map(wrap_device_tensor, results, self._output_devices))
        return results, {index for slot, index in self.first_output_indices.items() if slot in frame.unaliased_slots}

    def _is_replayable(self, inputs: Sequence[Any]) -> bool:
        """Returns whether repeating one call is a whole run, for any elements that the tensors `inputs` may hold.

        A bound tensor keeps its type, so only the guards on values could fail later.
        """
        if len(self.plan.steps) != 1 or self.plan.guards.values:
            return False
        return all(get_device(inputs[index]).memory == device.memory for index, _, device in self._input_transfers)

    def _find_direct_outputs(
        self, inputs: Sequence[Any], sizes: Mapping[Symbol, int], bindings: OutputBindings
    ) -> DirectOutputs:
        """Raises `InvalidArgument` if a bound buffer differs from the static type of its output."""
        direct_outputs = DirectOutputs(self.plan, {}, set())
        for index, (slot, binding) in enumerate(zip(self.plan.outputs, bindings.outputs)):
            if binding.buffer is None or slot not in self._producers:
                continue
            runner, output_index = self._producers[slot]
            output_type = runner.output_types[output_index]
            evaluate_shape = runner.shape_evaluators[output_index]
            if output_type is not None and evaluate_shape is not None:
                binding.validate_type(output_type.dtype, evaluate_shape(sizes))
            device = runner.step.device
            if self.first_output_indices[slot] != index or binding.device.memory != device.memory:
                continue
            input_index = self.overwritable_inputs.get(slot)
            if input_index is not None and bindings.aliased_feeds.get(index) is inputs[input_index]:
                direct_outputs.in_place_slots.add(slot)
            elif input_index is not None and index not in bindings.disjoint_indices:
                binding.validate_overlap(inputs[input_index])
            if slot in direct_outputs.in_place_slots or (output_type and index in bindings.disjoint_indices):
                direct_outputs.buffers[slot] = to_device(binding.buffer, device)
        return direct_outputs

    @cached_property
    def _producers(self) -> dict[int, tuple[StepRunner, int]]:
        """For each slot that a step writes, that step and the index of the slot among its outputs."""
        return {slot: (runner, index) for runner in self.step_runners for index, slot in enumerate(runner.step.outputs)}

    @cached_property
    def overwritable_inputs(self) -> dict[int, int]:
        """For each slot that a step can compute in place, the index of the input, which has no other use."""
        plan = self.plan
        input_indices = plan.input_indices
        use_counts: Counter[int | None] = Counter(plan.outputs)  # An input's index is also its slot.
        for step in plan.steps:
            use_counts.update(input_indices.get(slot) for slot in step.inputs if slot not in step.shape_only_inputs)
        overwritable = {}
        for step in plan.steps:
            for output_index, operand_index in step.executable.in_place.items():
                input_index = input_indices.get(step.inputs[operand_index])
                if input_index is not None and use_counts[input_index] == 1:
                    overwritable[step.outputs[output_index]] = input_index
        return overwritable
