"""Builds an execution plan from compiled partitions: assigns slots, and inserts transfers and releases."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tenonrt._graph.partition import Partition
from tenonrt._graph.shape_inference import TypedGraph
from tenonrt._memory.device import HOST, Device
from tenonrt._memory.weights import get_weight
from tenonrt._plugins.executable import BaseExecutable
from tenonrt._runtime.execution_plan import Buffer, ExecutionPlan, Guards, InputTransfer, Step, Transfer
from tenonrt._shapes.types import TensorType
from tenonrt._support.liveness import compute_last_uses


class PlanBuilder:
    def __init__(self, graph: TypedGraph, inputs: Sequence[ir.Value]) -> None:
        self._graph = graph
        self._input_indices = {value: index for index, value in enumerate(inputs)}
        self._buffers = [Buffer(HOST, self._get_static_type(value)) for value in inputs]
        self._input_transfers: list[InputTransfer] = []
        self._steps: list[Step] = []
        self._slots: dict[ir.Value, dict[Device, int]] = {}
        """The slot of each copy of a value. Its producer's comes first."""

    def add_partition(self, provider_name: str, part: Partition, device: Device, executable: BaseExecutable) -> None:
        inputs = [self._get_slot_on_device(value, device) for value in part.inputs]
        outputs = [self._add_buffer(value, Buffer(device, self._get_static_type(value))) for value in part.outputs]
        use_counts = part.count_uses()
        shape_only_inputs = frozenset(slot for value, slot in zip(part.inputs, inputs) if value not in use_counts)
        description = f"{provider_name}, running the nodes from {part.nodes[0]} on,"
        self._steps.append(Step(executable, device, inputs, outputs, description, shape_only_inputs))

    def build(self, outputs: Sequence[ir.Value], guards: Guards) -> ExecutionPlan:
        output_slots = [self._get_source_slot(value) for value in outputs]
        releases = compute_last_uses([(*step.inputs, *step.outputs) for step in self._steps], set(output_slots))
        return ExecutionPlan(
            input_types=[self._graph.get_type(value) for value in self._input_indices],
            guards=guards,
            buffers=self._buffers,
            input_transfers=self._input_transfers,
            steps=[step._replace(releases=slots) for step, slots in zip(self._steps, releases)],
            outputs=output_slots,
        )

    def _get_static_type(self, value: ir.Value) -> TensorType | None:
        graph = self._graph
        return None if value in graph.data_dependent or value in graph.unbacked_values else graph.types.get(value)

    def _add_buffer(self, value: ir.Value, buffer: Buffer) -> int:
        slot = len(self._buffers)
        self._buffers.append(buffer)
        self._slots.setdefault(value, {})[buffer.device] = slot
        return slot

    def _get_source_slot(self, value: ir.Value) -> int:
        """Returns the slot in which `value` first exists: as an input, a step's output, or a constant."""
        if value in self._input_indices:
            return self._input_indices[value]
        if value not in self._slots:
            self._add_buffer(value, Buffer(HOST, self._get_static_type(value), get_weight(value).numpy()))
        return next(iter(self._slots[value].values()))

    def _get_slot_on_device(self, value: ir.Value, device: Device) -> int:
        """Adds a transfer if `value` has no copy on `device` yet."""
        source_slot = self._get_source_slot(value)
        if device in self._slots.get(value, ()):
            return self._slots[value][device]
        if value in self._input_indices:
            slot = self._add_buffer(value, Buffer(device, self._get_static_type(value)))
            self._input_transfers.append(InputTransfer(source_slot, slot))
            return slot
        source = self._buffers[source_slot].device
        if device is not HOST and source.memory != device.memory:  # A transfer between memories goes through the host.
            source = HOST
            source_slot = self._get_slot_on_device(value, HOST)
        slot = self._add_buffer(value, Buffer(device, self._get_static_type(value)))
        description = f"The copy of {value.name!r} from {source.memory} to {device.memory}"
        self._steps.append(Step(Transfer(source, device), device, [source_slot], [slot], description))
        return slot
