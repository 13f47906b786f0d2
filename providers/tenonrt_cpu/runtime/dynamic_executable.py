"""The executable of a CPU partition that computes unbacked symbols.

A buffer whose size has such a symbol is in a dynamic region. A small region gets its upper bound before the run. For
any other, and for an output, a `CheckCapacity` step pauses the driver until the region is large enough.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tenonrt.dims import evaluator, floordiv, format_dim, get_symbols, get_unbacked_symbols
from tenonrt.limits import MAX_ELEMENTS
from tenonrt.plugin import (
    CACHE_LINE,
    AllocatingCall,
    Call,
    DirectCall,
    SessionSettings,
    Shape,
    Symbol,
    TensorType,
    address_of,
)
from tenonrt_cpu.abi import ERROR_VALUES_SLOT, FIRST_OPERAND_SLOT, NO_SCRATCH, STATUS_SLOT
from tenonrt_cpu.runtime.direct_call import AllocatingCallFactory, count_array_slots, fits_inline
from tenonrt_cpu.runtime.executable import (
    MAX_IN_FRAME_BYTES,
    MIN_PARALLEL_WORK,
    CompiledPartition,
    ensure_contiguous,
    locate_in_frame_block,
)
from tenonrt_cpu.runtime.steps import DynamicRegion
from tenonrt_loops.workspace import compute_region_offsets

if TYPE_CHECKING:
    from tenonrt_cpu.runtime.step_table import StepTable

MAX_PREALLOCATED_BYTES = 256 << 10
"""Of one region. A pause takes about as long as writing this much."""
_INITIAL_REGION_BYTES = 32 << 10
"""Preallocated for each larger region if a size has no upper bound, as in a loop's state, to spare a pause."""
_UNBOUNDED_SIZE_HINT = 1 << 20
_UNALLOCATED = -1  # As a capacity, it pauses the driver even for an empty buffer.


class _Preallocation(NamedTuple):
    """The parts of a run that depend only on `symbol_values`."""

    symbol_values: Mapping[Symbol, int] | None
    bounds: Mapping[Symbol, int]
    """`symbol_values`, and an upper bound of each unbacked symbol."""
    work: int
    frame: array[int]
    """Complete but for the addresses."""
    region_sizes: dict[int, int]
    """The bytes of each static or preallocated region, by the slot of its address."""
    region_offsets: list[int]
    """The start of each of those in one block, and then the end of the last."""


class _DynamicFrame(array[int]):
    """A frame, with the outputs of its run. Those that have not been allocated are None."""

    outputs: list[Any]


class DynamicPartition(CompiledPartition):
    def __init__(
        self,
        table: StepTable,
        options: SessionSettings,
        in_place: Mapping[int, int],
        output_types: Sequence[TensorType],
    ) -> None:
        super().__init__(table, options, in_place)
        self._output_types = output_types
        self._array_count = count_array_slots(table)
        shape_symbols = get_symbols(*(dim for tensor in output_types for dim in tensor.shape))
        self._shape_symbols = list(shape_symbols.difference(table.computed_slots))
        """The backed symbols of the outputs, whose values follow the table's slots."""
        slot_count = FIRST_OPERAND_SLOT + self._array_count + table.workspace.region_count + len(table.sizes)
        slots = table.computed_slots | {symbol: slot for slot, symbol in enumerate(self._shape_symbols, slot_count)}
        self._symbol_slots = slots
        self._allocating_call_factory: AllocatingCallFactory | None = None
        self._shape_readers = [_generate_shape_reader(tensor.shape, slots) for tensor in output_types]
        self._evaluate_output_sizes = evaluator([tensor.size for tensor in output_types])
        self._static_outputs = [index for index, tensor in enumerate(output_types) if not tensor.unbacked_symbols]
        checked_outputs = {region.output_index for region in table.dynamic_regions}
        unchecked_outputs = [
            index
            for index, tensor in enumerate(output_types)
            if tensor.unbacked_symbols and index not in checked_outputs
        ]
        self._early_outputs = [
            index for index in unchecked_outputs if not get_unbacked_symbols(*output_types[index].shape)
        ]
        """Those with unbacked symbols only in their static values."""
        self._late_outputs = [index for index in unchecked_outputs if get_unbacked_symbols(*output_types[index].shape)]
        """Those that are empty whatever their unbacked dims are, so that no step writes them."""
        exported_symbols = frozenset[Symbol]().union(*(tensor.unbacked_symbols for tensor in output_types))
        self._exported_slots = {symbol: slots[symbol] for symbol in exported_symbols}
        self._imported_symbols = [binding.symbol for binding in table.size_bindings if binding.is_import]
        self._has_unbounded_size = any(binding.upper_bound is None for binding in table.size_bindings)
        self._bound_evaluators = [
            (binding.symbol, evaluator([_UNBOUNDED_SIZE_HINT if binding.upper_bound is None else binding.upper_bound]))
            for binding in table.size_bindings
        ]
        self._temporary_regions = [
            (region, evaluator(region.byte_sizes)) for region in table.dynamic_regions if region.output_index is None
        ]
        self._last_preallocation = _Preallocation(None, {}, 0, array("q"), {}, [])

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        table = self._table
        arrays = [ensure_contiguous(inputs[index]) for index in table.input_indices]
        preallocation = self._get_preallocation(call)
        frame = _DynamicFrame("q", preallocation.frame)
        for slot, tensor in enumerate(arrays, FIRST_OPERAND_SLOT):
            frame[slot] = address_of(tensor)
        outputs: list[Any] = [None] * table.output_count
        frame.outputs = outputs
        for index in self._static_outputs:
            self._set_output(frame, index, call.output(index))
        self._preallocate_regions(frame, preallocation, call)
        for index in self._early_outputs:
            self._allocate_output(frame, index, call)
        self._run_frame(frame, preallocation.work, call)
        for index in self._late_outputs:
            self._allocate_output(frame, index, call)
        if call.unbacked_sizes is not None:
            call.unbacked_sizes.update({symbol: frame[slot] for symbol, slot in self._exported_slots.items()})
        return outputs

    def create_direct_call(self, sizes: Mapping[Symbol, int], input_count: int) -> DirectCall | None:
        return cast("DirectCall | None", self.create_allocating_call(sizes, input_count))  # Its list is never empty.

    def create_allocating_call(self, sizes: Mapping[Symbol, int], input_count: int) -> AllocatingCall | None:
        """`run_inline` can neither pause nor be interrupted, so each unbacked symbol must have a small upper bound."""
        table = self._table
        if self._imported_symbols or self._has_unbounded_size:
            return None
        preallocation = self._plan_preallocation(sizes)
        word_count = FIRST_OPERAND_SLOT + self._array_count + table.workspace.region_count
        word_count += len(table.sizes) + len(self._shape_symbols)
        if preallocation.work >= MIN_PARALLEL_WORK or not fits_inline(word_count, preallocation.region_offsets[-1]):
            return None
        frame = preallocation.frame[:word_count].tolist()
        for slot, offset in zip(preallocation.region_sizes, preallocation.region_offsets):
            frame[slot] = offset
        for region, evaluate_sizes in self._temporary_regions:
            if frame[region.capacity_slot] < max(*evaluate_sizes(preallocation.bounds), 0):
                return None
        capacities = [max(size, 0) for size in self._evaluate_output_sizes(preallocation.bounds)]
        for region in table.dynamic_regions:
            if region.output_index is not None:
                byte_count = capacities[region.output_index] * self._output_types[region.output_index].dtype.itemsize
                if byte_count > MAX_PREALLOCATED_BYTES:
                    return None
                frame[region.capacity_slot] = byte_count
        if self._allocating_call_factory is None:
            self._allocating_call_factory = AllocatingCallFactory(
                table, input_count, self._output_types, self._symbol_slots
            )
        return self._allocating_call_factory.create_call(frame[FIRST_OPERAND_SLOT + self._array_count :], capacities)

    def _get_preallocation(self, call: Call) -> _Preallocation:
        if self._imported_symbols:
            assert call.unbacked_sizes is not None
            imported_sizes = {symbol: call.unbacked_sizes[symbol] for symbol in self._imported_symbols}
            return self._plan_preallocation({**call.sizes, **imported_sizes})
        preallocation = self._last_preallocation
        if preallocation.symbol_values is not call.sizes:
            preallocation = self._plan_preallocation(call.sizes)
            self._last_preallocation = preallocation
        return preallocation

    def _plan_preallocation(self, symbol_values: Mapping[Symbol, int]) -> _Preallocation:
        """The upper bounds need not hold, since the driver checks every capacity."""
        table = self._table
        bounds = dict(symbol_values)
        for symbol, evaluate_bound in self._bound_evaluators:
            bounds[symbol] = min(max(evaluate_bound(bounds)[0], 0), MAX_ELEMENTS)
        work, *sizes = self._evaluate_work_and_sizes(bounds)
        static_sizes = table.workspace.compute_region_sizes(symbol_values)
        frame = array("q", [*self._header, *[0] * (self._array_count + len(static_sizes)), *sizes])
        frame.extend(symbol_values[symbol] for symbol in self._shape_symbols)
        for symbol in self._imported_symbols:
            frame[table.computed_slots[symbol]] = symbol_values[symbol]
        for region in table.dynamic_regions:
            frame[region.capacity_slot] = _UNALLOCATED
        region_sizes = dict(enumerate(static_sizes, FIRST_OPERAND_SLOT + self._array_count))
        for region, evaluate_sizes in self._temporary_regions:
            capacity = max(evaluate_sizes(bounds))
            if (region.keeps_contents or self._has_unbounded_size) and capacity > MAX_PREALLOCATED_BYTES:
                capacity = _INITIAL_REGION_BYTES
            if 0 <= capacity <= MAX_PREALLOCATED_BYTES:
                frame[region.capacity_slot] = capacity
                region_sizes[region.address_slot] = capacity
        offsets = compute_region_offsets(region_sizes.values(), CACHE_LINE)
        if offsets[-1] <= MAX_IN_FRAME_BYTES:
            frame.frombytes(bytes(offsets[-1] + CACHE_LINE))
        return _Preallocation(symbol_values, bounds, work, frame, region_sizes, offsets)

    def _preallocate_regions(self, frame: array[int], preallocation: _Preallocation, call: Call) -> None:
        block_size = preallocation.region_offsets[-1]
        if block_size <= MAX_IN_FRAME_BYTES:
            block_address = locate_in_frame_block(frame, block_size)
        elif self._uses_one_block:
            block_address = self._allocate_block(call, block_size)
        else:
            for slot, byte_count in preallocation.region_sizes.items():
                frame[slot] = self._allocate_block(call, byte_count)
            return
        for slot, offset in zip(preallocation.region_sizes, preallocation.region_offsets):
            frame[slot] = block_address + offset

    def _allocate_block(self, call: Call, byte_count: int) -> int:
        return call.workspace(byte_count).address

    def _handle_status(self, frame: array[int], step_index: int, call: Call) -> None:
        region = self._table.checked_regions.get(step_index)
        if region is None or frame[STATUS_SLOT] == NO_SCRATCH:
            super()._handle_status(frame, step_index, call)
            return
        assert isinstance(frame, _DynamicFrame)
        if region.output_index is None:
            self._grow_region(frame, region, call)
        else:
            byte_count = self._allocate_output(frame, region.output_index, call)
            assert byte_count >= frame[ERROR_VALUES_SLOT], "an output's type and its buffer must have one size"
            frame[region.capacity_slot] = byte_count
        frame[STATUS_SLOT] = 0

    def _grow_region(self, frame: array[int], region: DynamicRegion, call: Call) -> None:
        """Doubling amortizes the copies, and keeps the blocks of a loop, which all last until the call ends, few."""
        old_capacity = frame[region.capacity_slot]
        capacity = max(frame[ERROR_VALUES_SLOT], 0)
        if old_capacity != _UNALLOCATED:
            capacity = max(capacity, 2 * old_capacity, MAX_PREALLOCATED_BYTES)
        address = self._allocate_block(call, capacity)
        if region.keeps_contents and old_capacity > 0:
            ctypes.memmove(address, frame[region.address_slot], old_capacity)
        frame[region.address_slot] = address
        frame[region.capacity_slot] = capacity

    def _allocate_output(self, frame: _DynamicFrame, index: int, call: Call) -> int:
        """Returns its size in bytes."""
        shape = self._shape_readers[index](frame)
        output = call.allocate_output(index, shape, self._output_types[index].dtype)
        self._set_output(frame, index, output)
        return int(output.nbytes)

    def _set_output(self, frame: _DynamicFrame, index: int, output: Any) -> None:
        frame.outputs[index] = output
        frame[FIRST_OPERAND_SLOT + len(self._table.input_indices) + index] = address_of(output)


def _generate_shape_reader(shape: Shape, slots: Mapping[Symbol, int]) -> Callable[[array[int]], Sequence[int]]:
    """Returns a function from a frame to the value of `shape`. Unlike `evaluator`, it hashes no symbol."""
    dims = [format_dim(dim, lambda symbol: f"frame[{slots[symbol]}]") for dim in shape]
    reader: Callable[[array[int]], Sequence[int]] = eval(f"lambda frame: [{', '.join(dims)}]", {"floordiv": floordiv})
    return reader
