"""The execution plan: plain data that `Executor` interprets, and from which `fast_path` generates code.

A run keeps its values in numbered slots, one for each entry of the buffer table. The inputs fill the first slots.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tenonrt._memory.device import Device
from tenonrt._memory.tensor import to_device, wrap_device_tensor
from tenonrt._plugins.executable import BaseExecutable, Call
from tenonrt._shapes.containers import ValueType
from tenonrt._shapes.guards import Condition
from tenonrt._shapes.symbolic import Dim, Symbol
from tenonrt._shapes.types import TensorType


class Guards(NamedTuple):
    """What must hold for a plan to be valid, besides its input types."""

    conditions: Mapping[Condition, bool]
    """The required result of each condition on the symbols."""
    values: Mapping[int, bytes]
    """The bytes of each input on whose value the plan is specialized, by input index."""
    derived_symbols: Sequence[tuple[Symbol, Dim]] = ()
    """Each with its definition, which uses only the symbols of the input types and earlier derived ones."""


class Buffer(NamedTuple):
    """An entry of the buffer table: one value on one device."""

    device: Device
    type: TensorType | None
    """None for a container, and for a tensor whose shape depends on data."""
    constant: Any = None
    """The value of an initializer that the plan returns."""


class InputTransfer(NamedTuple):
    """Makes an input, wherever it is, available in `slot`, on that buffer's device."""

    input_index: int
    slot: int


class Step(NamedTuple):
    """One call of an executable."""

    executable: BaseExecutable
    device: Device
    inputs: Sequence[int]
    outputs: Sequence[int]
    description: str
    """The subject of its error messages."""
    shape_only_inputs: frozenset[int] = frozenset()
    """The input slots whose elements it does not read."""
    releases: Sequence[int] = ()
    """The slots of which it is the last use."""


class Transfer(BaseExecutable):
    """The executable of a step that copies a value between devices."""

    def __init__(self, source: Device, target: Device) -> None:
        self.source = source
        self.target = target

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        return [to_device(wrap_device_tensor(inputs[0], self.source), self.target)]

    def serialize(self) -> object:
        return self.source, self.target

    @classmethod
    def deserialize(cls, data: Any) -> BaseExecutable:
        return cls(*data)


class ExecutionPlan(NamedTuple):
    input_types: Sequence[ValueType | None]
    """Each dimension is an integer or a symbol."""
    guards: Guards
    buffers: Sequence[Buffer]
    input_transfers: Sequence[InputTransfer]
    steps: Sequence[Step]
    outputs: Sequence[int]
    """The slot of each result."""

    @property
    def symbols(self) -> list[Symbol]:
        """The symbols of the input types, in order of first occurrence, and then the derived ones."""
        tensor_types = [input_type for input_type in self.input_types if isinstance(input_type, TensorType)]
        dims = [dim for tensor_type in tensor_types for dim in tensor_type.shape]
        input_symbols = dict.fromkeys(dim for dim in dims if isinstance(dim, Symbol))
        return [*input_symbols, *(symbol for symbol, _ in self.guards.derived_symbols)]

    @property
    def input_indices(self) -> dict[int, int]:
        """For each slot that an input is transferred to, the index of that input."""
        return {transfer.slot: transfer.input_index for transfer in self.input_transfers}
