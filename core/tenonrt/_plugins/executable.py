"""The run-time half of the provider contract: a compiled partition, and the context in which it is called."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from tenonrt._config.run_context import Run
from tenonrt._memory.device import HOST, Allocator, Block
from tenonrt._shapes.guards import Condition
from tenonrt._shapes.symbolic import Symbol
from tenonrt._shapes.types import DType, TensorType


class Call:
    """The context of one call of an executable: symbol values, output buffers and scratch memory."""

    in_place: Collection[int] = ()
    """The indices of the outputs that this call computes in the memory of their inputs."""
    unbacked_sizes: dict[Symbol, int] | None = None
    """The unbacked symbols that this run has computed. An executable adds those in the types of its outputs.

    It is None if no other step of the plan needs them.
    """
    replay: Callable[[], bool] | None = None
    """An executable on a device may set it to a function that repeats this call on the same tensors.

    Later runs of a binding call that function instead. If it cannot repeat the call, it does nothing and returns False.
    """

    def __init__(
        self, sizes: Mapping[Symbol, int], run: Run, allocator: Allocator, outputs: Sequence[Any] = ()
    ) -> None:
        self.sizes = sizes
        """The value of each symbol in the partition's types. It is immutable, and calls of one shape may share it."""
        self.run = run
        """The run's `options`, its `check` for `terminate`, and where to `record` kernel times."""
        self.allocator = allocator
        """For memory on the provider's device that must outlive the call."""
        self._outputs = outputs
        self._workspaces: list[Block] = []

    def output(self, index: int) -> Any:
        """Returns a contiguous tensor for output `index`, whose type must be static.

        The tensor aliases an input only if `index` is in `in_place`.
        """
        return self._outputs[index]

    def list_outputs(self, count: int) -> list[Any]:
        """Returns `output(index)` for each index below `count`, without a Python call for each where it can."""
        if self._outputs:
            return list(self._outputs[:count])
        return list(map(self.output, range(count)))

    def allocate_output(self, index: int, shape: Sequence[int], dtype: DType) -> Any:
        """Returns a new contiguous tensor for output `index`, whose type has unbacked symbols."""
        return HOST.empty(shape, dtype)

    def workspace(self, size: int) -> Block:
        """Returns `size` bytes of scratch memory on the provider's device, which are valid until the call ends."""
        block = self.allocator.take(size)
        self._workspaces.append(block)
        return block

    def release_workspaces(self) -> None:
        """Ends the call. Its creator calls this, not the executable."""
        for block in self._workspaces:
            self.allocator.give_back(block)


Executable = Callable[[Sequence[Any], Call], Sequence[Any]]
"""What `Provider.compile` returns: a `BaseExecutable`, or any function with the signature of its `__call__`."""

DirectCall = Callable[..., bool]
"""A function `(*inputs, *outputs) -> bool` that fills `outputs` without a `Call`.

The arrays are contiguous and aligned. If it returns False, the core calls the executable, which raises any error.
"""

AllocatingCall = Callable[..., list[Any] | None]
"""Like a `DirectCall`, but it gets None for each output that has unbacked symbols, and returns all the outputs.

If it returns None, the core calls the executable.
"""

Entry = Callable[[Mapping[str, Any]], list[Any] | None]
"""Maps a run's feeds to new arrays, or returns None to leave the run to the executor."""


class WholePlan(NamedTuple):
    """Describes a plan to `BaseExecutable.entry`."""

    feeds: Mapping[str, TensorType]
    """Each dimension is an integer or a symbol."""
    guards: Mapping[Condition, bool]
    inputs: Sequence[int]
    """For each input of the partition, its index in `feeds`."""
    outputs: Sequence[TensorType]
    fetches: Sequence[int]
    """For each result of the entry, its index in `outputs`."""
    pins: Sequence[tuple[int, bytes]]
    """The index and the bytes of each feed on whose value the plan is specialized."""
    allocator: Allocator


class BaseExecutable:
    """A compiled partition. Only `__call__` is required.

    The other hooks lower the cost of small runs in main memory. Only runs without `RunOptions` use them.
    """

    in_place: Mapping[int, int] = MappingProxyType({})
    """Maps the index of an output to the index of an input that the executable can overwrite with it.

    The core requests that, through `Call.in_place`, when both are bound to one buffer and the input has no other use.
    """
    shortcut: Callable[[Sequence[Any]], Sequence[Any]] | None = None
    """Maps the inputs to the outputs without a `Call`."""
    unaliased_outputs: Collection[int] = ()
    """The indices of the results of `shortcut` that alias nothing, so that the fast path need not copy them."""

    def __call__(self, inputs: Sequence[Any], call: Call) -> Sequence[Any]:
        """Returns the partition's outputs. It must not modify `inputs`, and must be reentrant."""
        raise NotImplementedError

    def supports_direct_call(self) -> bool:
        """Returns whether the core may use `create_direct_call`. If so, `__call__` must write into `Call.output`."""
        return False

    def create_direct_call(self, sizes: Mapping[Symbol, int], input_count: int) -> DirectCall | None:
        """Returns a direct call for those symbol values, which the core caches, or None to have `__call__` run."""
        return None

    def create_allocating_call(self, sizes: Mapping[Symbol, int], input_count: int) -> AllocatingCall | None:
        """Takes the role of `create_direct_call` if the type of an output has unbacked symbols."""
        return None

    def entry(self, plan: WholePlan) -> Entry | None:
        """Returns a function that the fast path calls in place of this executable, if that is a plan's first step."""
        return None

    def serialize(self) -> object | None:
        """Returns data that `pickle` can store and that holds no node or graph, or None if the plan cache must not.

        It may hold dims, the `SessionSettings`, and NumPy arrays, which return as read-only views of the entry. If its
        provider has a device, it may also hold that provider, its device and a `Weight`.
        """
        return None

    @classmethod
    def deserialize(cls, data: Any) -> BaseExecutable:
        """The inverse of `serialize`, maybe before its provider has started. If it raises, the session compiles."""
        raise NotImplementedError
