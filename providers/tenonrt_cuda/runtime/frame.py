"""One run's sizes and addresses, and the guards under which another run makes the same launches.

A CUDA graph is specialized only on the variables that a library or the host reads. Its kernels load every other
variable from the argument table in device memory, so the graph serves any run that passes its guards.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tenonrt.dims import Symbol
from tenonrt_cuda.libraries.driver import Stream
from tenonrt_cuda.runtime.stream_queue import ARGUMENT_BYTES, ARGUMENT_SLOT_COUNT, StreamQueue
from tenonrt_loops.ir.loop_ir import Buffer

STATUS = "status"
IS_PADDED = "is_padded"

type Variable = Symbol | Buffer | int | str
"""A size, an input or output, the index of a region of the workspace, `STATUS` or `IS_PADDED`."""
type FrameValues = dict[Any, int]


@dataclass(frozen=True)
class Guard:
    """A function of `variables` that determines launches. Guards with equal keys are equivalent, and deduplicated."""

    key: Hashable
    variables: frozenset[Variable] = field(compare=False)
    evaluate: Callable[[FrameValues], Hashable] = field(compare=False)


class GuardSet(NamedTuple):
    specialized: frozenset[Variable]
    guards: frozenset[Guard]

    def compile_signature(self) -> Callable[[FrameValues], Hashable]:
        """Returns a function of a run's values. Runs with equal results can share a CUDA graph."""
        specialized = tuple(self.specialized)
        evaluators = tuple(guard.evaluate for guard in self.guards)
        return lambda values: (
            *[values[variable] for variable in specialized],
            *[evaluate(values) for evaluate in evaluators],
        )


class Frame:
    def __init__(
        self, values: FrameValues, regions: Mapping[Buffer, int], weights: Mapping[Buffer, int], queue: StreamQueue
    ) -> None:
        """`regions` maps each temporary to its workspace region, and `weights` maps each weight to its address."""
        self.values = values
        self.sizes: FrameValues = values
        """`values`, and the counters of sequential loops."""
        self.queue = queue
        self.stream: Stream = queue.stream
        self.slots: dict[Variable, int] | None = None
        """During graph capture, the index of each indirect variable in the argument table."""
        self._regions = regions
        self._weights = weights
        self._specialized: set[Variable] = set()
        self._guards: set[Guard] = set()

    def get_argument(self, operand: Variable) -> int:
        """Returns the kernel argument for `operand`: its value, or the negated address of its argument table slot."""
        if isinstance(operand, Buffer) and operand in self._weights:
            return self._weights[operand]
        variable = self._regions.get(operand, operand) if isinstance(operand, Buffer) else operand
        if self.slots is None or variable in self._specialized or variable not in self.values:
            return self.sizes[variable]
        slot = self.slots.setdefault(variable, len(self.slots))
        return -(self.queue.argument_table.address + slot * ARGUMENT_BYTES)

    def specialize_address(self, buffer: Buffer) -> int:
        """Returns the address for a library call. Specializing on one temporary specializes on the whole workspace."""
        if buffer in self._weights:
            return self._weights[buffer]
        if buffer not in self._regions:
            self._specialized.add(buffer)
            return self.values[buffer]
        if self._regions[buffer] not in self._specialized:
            self._specialized.update(self._regions.values())
        return self.values[self._regions[buffer]]

    def can_pad(self, buffers: Iterable[Buffer], symbols: Iterable[Symbol]) -> bool:
        """Whether `buffers` are temporaries that are allocated for the bucketed values of `symbols`."""
        self._specialized.add(IS_PADDED)
        is_known = all(symbol in self.values for symbol in symbols)
        return bool(self.values[IS_PADDED]) and is_known and all(buffer in self._regions for buffer in buffers)

    def specialize_variables(self, variables: Iterable[Variable]) -> None:
        self._specialized.update(variable for variable in variables if variable in self.values)

    def set_counter(self, counter: Symbol, value: int) -> None:
        if self.sizes is self.values:
            self.sizes = dict(self.values)
        self.sizes[counter] = value

    def add_guard(self, guard: Guard) -> None:
        if self.sizes is self.values or guard.variables <= self.values.keys():
            self._guards.add(guard)
        else:  # The guard depends on a loop counter.
            self.specialize_variables(guard.variables)

    def get_guards(self) -> GuardSet:
        """Returns the guards of the launches so far."""
        if len(self.values) > ARGUMENT_SLOT_COUNT:
            self._specialized.update(self.values)
        guards = frozenset(guard for guard in self._guards if not guard.variables <= self._specialized)
        return GuardSet(frozenset(self._specialized), guards)
