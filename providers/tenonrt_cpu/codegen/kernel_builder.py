"""The function of a kernel: its prologue, its parallel loop and its runtime checks. `abi` has the signature."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tenonrt.dims import Symbol
from tenonrt_cpu.abi import CHUNK_COUNT_QUERY, KERNEL_SYMBOL, RESUME_SLOT, THREAD_COUNT_SLOT
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT64, Val
from tenonrt_cpu.target import GRAIN_SIZE
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.loop_ir import Buffer, RuntimeCheck

MIN_ITEMS_PER_THREAD = 4
"""A kernel that chooses the size of its work items makes at least this many per thread, for load balancing."""
_CHUNKS_PER_THREAD = 64
_MAX_GRAINS_PER_CHUNK = 1 << 14  # A run can be cancelled only between chunks.


class KernelBuilder(FunctionBuilder):
    """`buffers` and `sizes` map the buffers and symbols of `key` to their values in this run."""

    def __init__(self, module: Any, key: KernelKey) -> None:
        super().__init__(module, KERNEL_SYMBOL, 4, takes_scratch=True)
        frame_address, operands_address, self._chunk, error_values_address = self.arguments
        frame = Pointer.from_address(frame_address, INT64)
        operands = Pointer.from_address(operands_address, INT64)
        self._error_values = Pointer.from_address(error_values_address, INT64)
        operand_count = len(key.buffers) + len(key.sizes)
        values = [frame[operands[2 * index]] + operands[2 * index + 1] for index in range(operand_count)]
        self.buffers = {buffer: Pointer.from_address(value, buffer.dtype) for buffer, value in zip(key.buffers, values)}
        self.sizes = dict(zip(key.sizes, values[len(key.buffers) :]))
        self.thread_count = frame[THREAD_COUNT_SLOT]
        self.step_prologues: list[Callable[[], None]] = []
        """They emit code that runs once, on the calling thread, before any chunk of `parallel_for`. It cannot fail."""
        self.chunk_epilogues: list[Callable[[], None]] = []
        """They emit code that ends each chunk of `parallel_for`."""
        self.result_observers: dict[Buffer, Callable[[Val, Val | None], None]] = {}
        """Each emits code for the results that are stored in a buffer, given those and the mask of active lanes."""
        self._key = key
        self._frame = frame
        self._operands = operands
        self._is_in_parallel_for = False

    @contextmanager
    def parallel_for(self, item_count: Val, item_work: Val) -> Iterator[Val]:
        """Ends the kernel with a loop over this chunk's share of `item_count` work items, each costing `item_work`.

        Inside another `parallel_for`, it is a serial loop over all the items.
        """
        if self._is_in_parallel_for:
            with self.loop(0, item_count) as work_item:
                yield work_item
            return
        self._is_in_parallel_for = True
        max_chunk_size = self.constant(GRAIN_SIZE * _MAX_GRAINS_PER_CHUNK).ceil_div(item_work.max(1))
        balanced_chunk_size = item_count.ceil_div(self.thread_count * _CHUNKS_PER_THREAD)
        min_chunk_size = max_chunk_size.ceil_div(_MAX_GRAINS_PER_CHUNK)
        chunk_size = balanced_chunk_size.max(min_chunk_size).min(max_chunk_size)
        chunk = self._chunk
        with self.emit_if(chunk.eq(CHUNK_COUNT_QUERY)):
            self._emit_step_prologues()
            self.emit_return(item_count.ceil_div(chunk_size))
        with self.loop(chunk * chunk_size, (chunk * chunk_size + chunk_size).min(item_count)) as work_item:
            yield work_item
        for emit_epilogue in self.chunk_epilogues:
            emit_epilogue()
        self.emit_return(0)

    def _emit_step_prologues(self) -> None:
        if self.step_prologues:
            with self.emit_if(self._frame[RESUME_SLOT].eq(0)):  # A paused step is queried again when it resumes.
                for emit_prologue in self.step_prologues:
                    emit_prologue()

    @contextmanager
    def single_chunk(self) -> Iterator[None]:
        """Ends the kernel with code that runs once, on the calling thread."""
        with self.emit_if(self._chunk.eq(CHUNK_COUNT_QUERY)):
            self.emit_return(1)
        yield
        self.emit_return(0)

    def store_size(self, symbol: Symbol, value: Val) -> None:
        """Writes the frame slot of the unbacked `symbol`, for later steps and for scopes that are created later."""
        operand_index = len(self._key.buffers) + self._key.sizes[symbol]
        self._frame[self._operands[2 * operand_index]] = value
        self.sizes[symbol] = value

    def fail_if(self, condition: Val, check: RuntimeCheck, *values: Val) -> None:
        """Returns the status of `check` if `condition` holds in any lane, and reports the first lane's `values`."""
        with self.emit_if(condition.any(), likely=False):
            for index, value in enumerate(values):
                first_failure = value.extract(value.lanes - 1)
                for lane in reversed(range(value.lanes - 1)):
                    first_failure = condition.extract(lane).select(value.extract(lane), first_failure)
                self._error_values[index] = first_failure.to(INT64)
            self.emit_return(self._key.checks[check] + 1)
