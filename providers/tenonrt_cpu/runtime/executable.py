"""The executable of a CPU partition: builds a frame for each run, and passes it to the driver."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from ctypes import c_size_t
from functools import reduce
from itertools import accumulate, pairwise
from operator import and_, attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy.typing import NDArray

from tenonrt.dims import evaluator
from tenonrt.errors import InvalidOperand
from tenonrt.plugin import (
    ARRAY_DATA_FIELD,
    CACHE_LINE,
    BaseExecutable,
    Call,
    DirectCall,
    SessionSettings,
    Symbol,
)
from tenonrt_cpu.abi import (
    CANCEL_FLAG_SLOT,
    ERROR_VALUES_SLOT,
    FIRST_OPERAND_SLOT,
    FLUSH_DENORMALS_SLOT,
    NO_SCRATCH,
    STATUS_SLOT,
    THREAD_COUNT_SLOT,
)
from tenonrt_cpu.runtime.direct_call import count_array_slots, create_direct_call, fits_inline
from tenonrt_cpu.runtime.driver_entry import get_driver
from tenonrt_cpu.runtime.serialization import deserialize_table, serialize_table
from tenonrt_cpu.runtime.thread_pool import get_shared_pool
from tenonrt_loops.workspace import compute_region_offsets

if TYPE_CHECKING:
    from tenonrt_cpu.runtime.step_table import StepTable

MIN_PARALLEL_WORK = 1 << 20
"""In elementwise operations. Below this, waking a worker costs more than it saves, and so does releasing the GIL."""
MAX_IN_FRAME_BYTES = 16 << 10
"""A workspace of up to this size follows the slots of the frame, since copying it costs less than the arena does."""
_MAX_CACHED_LAYOUTS = 256
_CONTIGUOUS_AND_ALIGNED_FLAGS = 0x101

_get_flags = attrgetter("flags.num")
_get_value = attrgetter("value")


class _FrameLayout(NamedTuple):
    """The parts of a frame that depend only on the values of the symbols."""

    work: int
    sizes: list[int]
    region_offsets: list[int]
    """The start of each workspace region, and then the end of the last."""


class CompiledPartition(BaseExecutable):
    _arguments: tuple[Any, ...]

    def __new__(cls, table: StepTable, *arguments: Any) -> Self:
        """Keeps the constructor's arguments, a subclass's too, since with the table they are the serialized form."""
        executable = super().__new__(cls)
        executable._arguments = arguments
        return executable

    def __init__(self, table: StepTable, options: SessionSettings, in_place: Mapping[int, int]) -> None:
        self.in_place = in_place
        self._table = table
        self._driver = get_driver()
        self._thread_count = options.intra_op_num_threads
        self._pool_size = 0 if options.use_per_session_threads else self._thread_count
        self._allows_spinning = options.get_config_entry("session.intra_op.allow_spinning") != "0"
        self._uses_one_block = options.enable_mem_pattern
        self._header = [0] * FIRST_OPERAND_SLOT
        self._header[FLUSH_DENORMALS_SLOT] = int(options.get_config_entry("session.set_denormal_as_zero") == "1")
        self._workspace = table.workspace
        self._evaluate_work_and_sizes = evaluator([table.work, *table.sizes])
        self._evaluate_costs = evaluator(amount for step in table.steps for amount in step.cost.values())
        self._layouts: dict[Hashable, _FrameLayout] = {}
        self._last_layout: tuple[Mapping[Symbol, int] | None, _FrameLayout] = (None, _FrameLayout(0, [], []))

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        table = self._table
        arrays = list(map(inputs.__getitem__, table.input_indices))
        if reduce(and_, map(_get_flags, arrays), _CONTIGUOUS_AND_ALIGNED_FLAGS) != _CONTIGUOUS_AND_ALIGNED_FLAGS:
            arrays = list(map(ensure_contiguous, arrays))
        outputs = call.list_outputs(table.output_count)
        work, sizes, offsets = self._get_layout(call.sizes)
        frame = array("q", [*self._header, *_get_addresses(arrays + outputs), *offsets[:-1], *sizes])
        if len(offsets) > 1:
            first_slot = FIRST_OPERAND_SLOT + len(arrays) + len(outputs)
            frame[first_slot : first_slot + len(offsets) - 1] = array("q", self._allocate_regions(frame, offsets, call))
        self._run_frame(frame, work, call)
        return outputs

    def _run_frame(self, frame: array[int], work: int, call: Call) -> None:
        if work < MIN_PARALLEL_WORK:
            self._run_steps(self._driver.run_steps_with_gil, 0, 1, frame, call)
        elif self._thread_count == 1:
            self._run_steps(self._driver.run_steps, 0, 1, frame, call)
        else:
            pool = get_shared_pool(self._pool_size)
            try:
                max_threads = self._thread_count or pool.core_count
                thread_group, thread_count = pool.acquire_workers(frame, max_threads, self._allows_spinning)
                self._run_steps(self._driver.run_steps, thread_group, thread_count, frame, call)
                pool.release_workers(frame)
            except BaseException:  # Unlike `finally`, this also completes a release that Ctrl-C interrupted.
                pool.release_workers(frame)
                raise

    def serialize(self) -> object | None:
        table = serialize_table(self._table)
        return None if table is None else (table, self._arguments)

    @classmethod
    def deserialize(cls, data: Any) -> Self:
        table, arguments = data
        return cls(deserialize_table(table), *arguments)

    def supports_direct_call(self) -> bool:
        return not self._header[FLUSH_DENORMALS_SLOT]  # `run_inline` does not set the floating-point mode.

    def create_direct_call(self, sizes: Mapping[Symbol, int], input_count: int) -> DirectCall | None:
        work, size_values, offsets = self._get_layout(sizes)
        trailer_words = [*offsets[:-1], *size_values]
        word_count = FIRST_OPERAND_SLOT + count_array_slots(self._table) + len(trailer_words)
        if work >= MIN_PARALLEL_WORK or not fits_inline(word_count, offsets[-1]):
            return None
        return create_direct_call(self._table, input_count, trailer_words)

    def _get_layout(self, symbol_values: Mapping[Symbol, int]) -> _FrameLayout:
        """A decoder's sizes differ in each step, but recur in each sequence."""
        last_symbol_values, layout = self._last_layout
        if last_symbol_values is symbol_values:
            return layout
        key = tuple(symbol_values.items())
        cached_layout = self._layouts.get(key)
        if cached_layout is None:
            work, *sizes = self._evaluate_work_and_sizes(symbol_values)
            offsets = compute_region_offsets(self._workspace.compute_region_sizes(symbol_values), CACHE_LINE)
            cached_layout = _FrameLayout(work, sizes, offsets)
            if len(self._layouts) >= _MAX_CACHED_LAYOUTS:
                self._layouts = {}
            self._layouts[key] = cached_layout
        self._last_layout = symbol_values, cached_layout
        return cached_layout

    def _allocate_regions(self, frame: array[int], offsets: Sequence[int], call: Call) -> Iterable[int]:
        """Returns the address of each workspace region. It may extend `frame`, which must not be resized later."""
        if not self._uses_one_block:
            return [call.workspace(stop - start).address for start, stop in pairwise(offsets)]
        block_size = offsets[-1]
        if block_size <= MAX_IN_FRAME_BYTES:
            frame.frombytes(bytes(block_size + CACHE_LINE))
            block_address = locate_in_frame_block(frame, block_size)
        else:
            block_address = call.workspace(block_size).address
        return map(block_address.__add__, offsets[:-1])

    def _run_steps(
        self, run_driver: Callable[..., int], thread_group: int, thread_count: int, frame: array[int], call: Call
    ) -> None:
        """The driver returns periodically, so that Python can handle signals, and is then resumed."""
        run = call.run
        frame[THREAD_COUNT_SLOT] = thread_count
        frame[CANCEL_FLAG_SLOT] = run.stop_word.buffer_info()[0]
        table_address, step_count = self._table.step_addresses.buffer_info()
        durations = array("q", [0] * step_count) if run.record else None
        durations_address = durations.buffer_info()[0] if durations else 0
        start_ns = time.perf_counter_ns() if run.record else 0
        step_index = 0
        while step_index < step_count:
            frame_address = frame.buffer_info()[0]
            step_index = run_driver(
                thread_group, frame_address, table_address, step_index, step_count, durations_address
            )
            run.check()
            if frame[STATUS_SLOT]:
                self._handle_status(frame, step_index, call)
        if durations:
            self._record_kernels(frame, call, start_ns, durations)

    def _handle_status(self, frame: array[int], step_index: int, call: Call) -> None:
        if frame[STATUS_SLOT] == NO_SCRATCH:
            raise MemoryError("the thread's scratch buffer could not be allocated")
        source_node, message_template = self._table.steps[step_index].checks[frame[STATUS_SLOT] - 1]
        message = message_template.format(*frame[ERROR_VALUES_SLOT : ERROR_VALUES_SLOT + 2])
        raise InvalidOperand(f"{source_node}: {message}")

    def _record_kernels(self, frame: array[int], call: Call, start_ns: int, durations: Sequence[int]) -> None:
        """A duration is the sum over a loop's iterations, so the loop's kernels appear to follow one another."""
        record = call.run.record
        assert record is not None
        computed_sizes = {symbol: frame[slot] for symbol, slot in self._table.computed_slots.items()}
        costs = iter(self._evaluate_costs({**call.sizes, **computed_sizes}))
        start_times = accumulate(durations, initial=start_ns)
        for step, step_start_ns, duration_ns in zip(self._table.steps, start_times, durations):
            record(step.kernel_name, step.nodes, step_start_ns, duration_ns, dict(zip(step.cost, costs)))


def _get_addresses(arrays: Iterable[NDArray[Any]]) -> Iterable[int]:
    """`map(address_of, arrays)` without a Python call for each array, since a decoder has over a hundred."""
    return map(_get_value, map(c_size_t.from_address, map(ARRAY_DATA_FIELD.__add__, map(id, arrays))))


def locate_in_frame_block(frame: array[int], block_size: int) -> int:
    """Returns an aligned address in the `block_size + CACHE_LINE` bytes at the end of `frame`."""
    frame_address, word_count = frame.buffer_info()
    return (frame_address + word_count * frame.itemsize - block_size) & -CACHE_LINE


def ensure_contiguous(tensor: NDArray[Any]) -> NDArray[Any]:
    return tensor if tensor.flags.c_contiguous and tensor.flags.aligned else tensor.copy()
