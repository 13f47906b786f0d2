"""The generated code that runs the chunks of a step on a thread group, with work stealing.

A thread group is shared memory with a work queue for each thread. A queue is a range of chunks in one word, with its
start in the low half and its stop in the high half. Its thread takes chunks from the front, so that it accesses the
same data from step to step, and a thread with an empty queue steals from the back of its victims': the queues 1, 2,
4 and so on after its own. Only the calling thread visits the others, and only while its barrier is overdue.

A step ends with a barrier on the count of completed chunks, so it does not wait for a thread that never arrived. A
thread reads the rest of a step's state only after it has claimed a chunk, so a late thread can do no harm.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tenonrt_cpu.abi import (
    CANCEL_FLAG_SLOT,
    FLUSH_DENORMALS_SLOT,
    GROUP_COMPLETED_COUNT,
    GROUP_FIRST_QUEUE,
    GROUP_HAS_FAILED,
    QUEUE_FRAME,
    QUEUE_GROUP,
    QUEUE_INDEX,
    QUEUE_PAUSED_RANGE,
    QUEUE_STEP,
    QUEUE_THREAD_COUNT,
    QUEUE_WORDS,
    RESUME_SLOT,
    THREAD_COUNT_SLOT,
)
from tenonrt_cpu.codegen.denormals import flush_denormals_if
from tenonrt_cpu.llvm.atomics import compare_and_swap, load_acquire, store_release, update_atomically
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.spin_wait import emit_spin_hint
from tenonrt_cpu.llvm.values import INT64, Operand, Val

# The results of `run_parallel_step`.
FINISHED = 0
FAILED = 1
PAUSED = -1

_RANGE_STOP_SHIFT = 32
_RANGE_START_MASK = (1 << _RANGE_STOP_SHIFT) - 1
_SPINS_PER_YIELD = 128
_SPINS_BEFORE_SWEEP = 32  # Fewer than `_SPINS_PER_YIELD`, so that the caller never yields while a chunk is unclaimed.
_CHUNKS_PER_DEADLINE_CHECK = 8  # A chunk takes from a microsecond to a few milliseconds.


class SchedulerFunctionBuilder(FunctionBuilder):
    """Builds a function that reads the clock or spin-waits."""

    def __init__(self, module: Any, name: str, argument_count: int) -> None:
        super().__init__(module, name, argument_count)
        self._timespec = self.allocate_scratch(INT64, 2)
        self._spin_count = self.variable(0)

    def read_clock(self) -> Val:
        """In nanoseconds."""
        self.call("clock_gettime", time.CLOCK_MONOTONIC, self._timespec.to_address())
        return self._timespec[0] * 1_000_000_000 + self._timespec[1]

    @contextmanager
    def emit_if_past_deadline(self, deadline: Val, completed_chunk: Val) -> Iterator[None]:
        """It reads the clock only after every few chunks. A `deadline` of 0 never passes."""
        should_check = deadline.ne(0) & ((completed_chunk + 1) & (_CHUNKS_PER_DEADLINE_CHECK - 1)).eq(0)
        with self.emit_if(should_check), self.emit_if(self.read_clock() > deadline, likely=False):
            yield

    def emit_spin(self) -> Val:
        """One iteration of a spin wait. Every few microseconds it yields the core, and then returns true."""
        emit_spin_hint(self)
        self._spin_count.set(self._spin_count.get() + 1)
        should_yield = (self._spin_count.get() % _SPINS_PER_YIELD).eq(0)
        with self.emit_if(should_yield):
            self.call("sched_yield")
        return should_yield


def build_thread_group_functions(module: Any) -> tuple[FunctionBuilder, FunctionBuilder]:
    """Returns `serve_queue` for the workers, and `run_parallel_step` for the calling thread."""
    drain_queue = _build_drain_queue(module, _build_claim_chunk(module))
    return _build_serve_queue(module, drain_queue), _build_run_parallel_step(module, drain_queue)


def emit_kernel_call(
    builder: FunctionBuilder, frame_address: Val, step: Val, chunk: Operand, error_values: Pointer, scratch: Val
) -> Val:
    """Calls the kernel of `step`, which is its address followed by its operands. A cancelled run gets 0 and no call."""
    frame = Pointer.from_address(frame_address, INT64)
    result = builder.variable(0)
    is_running = load_acquire(Pointer.from_address(frame[CANCEL_FLAG_SLOT], INT64)).eq(0)
    with builder.emit_if(is_running), flush_denormals_if(builder, frame[FLUSH_DENORMALS_SLOT].ne(0)):
        kernel = Pointer.from_address(step, INT64)[0]
        operands = step + INT64.itemsize
        result.set(builder.call(kernel, frame_address, operands, chunk, error_values.to_address(), scratch))
    return result.get()


def _count_chunks(chunk_range: Val) -> Val:
    return (chunk_range >> _RANGE_STOP_SHIFT) - (chunk_range & _RANGE_START_MASK)


def locate_queue(group: Pointer, index: Val) -> Pointer:
    return group + GROUP_FIRST_QUEUE + index * QUEUE_WORDS


def _emit_queue_loop(builder: FunctionBuilder, own_queue: Pointer) -> Iterator[tuple[Val, Val]]:
    """A loop over `own_queue` and then its victims. Yields each one's address, and whether it is `own_queue`."""
    group = Pointer.from_address(own_queue[QUEUE_GROUP], INT64)
    own_index = own_queue[QUEUE_INDEX]
    thread_count = load_acquire(own_queue + QUEUE_THREAD_COUNT)
    distance = builder.variable(0)
    with builder.do_while() as has_next:
        index = (own_index + distance.get()) % thread_count
        yield locate_queue(group, index).to_address(), distance.get().eq(0).to(INT64)
        distance.set((distance.get() * 2).max(1))
        has_next.set(distance.get() < thread_count)


def _build_claim_chunk(module: Any) -> FunctionBuilder:
    """claim_chunk(queue, is_owner): removes and returns a chunk, or -1 if the queue is empty."""
    builder = FunctionBuilder(module, "claim_chunk", 2)
    queue = Pointer.from_address(builder.arguments[0], INT64)
    is_owner = builder.arguments[1].ne(0)
    with builder.loop_forever():
        chunk_range = load_acquire(queue)
        with builder.emit_if(_count_chunks(chunk_range) <= 0):
            builder.emit_return(-1)
        remaining_range = chunk_range + is_owner.select(1, -1 << _RANGE_STOP_SHIFT)
        with builder.emit_if(compare_and_swap(queue, chunk_range, remaining_range)):
            front = chunk_range & _RANGE_START_MASK
            back = (chunk_range >> _RANGE_STOP_SHIFT) - 1
            builder.emit_return(is_owner.select(front, back))
    return builder


def _build_drain_queue(module: Any, claim_chunk: FunctionBuilder) -> FunctionBuilder:
    """drain_queue(queue, is_owner, deadline, scratch): runs chunks, and returns their count, negated on a timeout."""
    builder = SchedulerFunctionBuilder(module, "drain_queue", 4)
    queue_address, is_owner, deadline, scratch = builder.arguments
    queue = Pointer.from_address(queue_address, INT64)
    ignored_error_values = builder.allocate_scratch(INT64, 2)
    completed_count = builder.variable(0)
    with builder.loop_forever():
        chunk = builder.call(claim_chunk, queue_address, is_owner)
        with builder.emit_if(chunk < 0):
            builder.emit_return(completed_count.get())
        status = emit_kernel_call(builder, queue[QUEUE_FRAME], queue[QUEUE_STEP], chunk, ignored_error_values, scratch)
        with builder.emit_if(status.ne(0), likely=False):
            Pointer.from_address(queue[QUEUE_GROUP], INT64)[GROUP_HAS_FAILED] = 1
        completed_count.set(completed_count.get() + 1)
        with builder.emit_if_past_deadline(deadline, chunk):
            builder.emit_return(completed_count.get() * -1)
    return builder


def _build_serve_queue(module: Any, drain_queue: FunctionBuilder) -> FunctionBuilder:
    """serve_queue(queue, scratch): if a worker's own queue has chunks, runs them and then those of its victims."""
    builder = FunctionBuilder(module, "serve_queue", 2)
    queue_address, scratch = builder.arguments
    own_queue = Pointer.from_address(queue_address, INT64)
    with builder.emit_if(_count_chunks(load_acquire(own_queue)) > 0):
        group = Pointer.from_address(own_queue[QUEUE_GROUP], INT64)
        for queue, is_owner in _emit_queue_loop(builder, own_queue):
            completed_count = builder.call(drain_queue, queue, is_owner, 0, scratch)
            with builder.emit_if(completed_count > 0):
                update_atomically("add", group + GROUP_COMPLETED_COUNT, completed_count)
    builder.emit_return(0)
    return builder


def _build_run_parallel_step(module: Any, drain_queue: FunctionBuilder) -> FunctionBuilder:
    """run_parallel_step(group, frame, step, chunk_count, deadline, scratch): runs or resumes a step on the group."""
    builder = SchedulerFunctionBuilder(module, "run_parallel_step", 6)
    group_address, frame, step, chunk_count, deadline, scratch = builder.arguments
    group = Pointer.from_address(group_address, INT64)
    thread_count = Pointer.from_address(frame, INT64)[THREAD_COUNT_SLOT].min(chunk_count)
    is_resumed = Pointer.from_address(frame, INT64)[RESUME_SLOT].eq(PAUSED)
    result = builder.variable(FINISHED)
    # The group's count of completed chunks at the barrier. It excludes the chunks that this thread runs.
    barrier_count = builder.variable(load_acquire(group + GROUP_COMPLETED_COUNT))

    with builder.loop(0, thread_count) as index:  # Fill the queues.
        queue = locate_queue(group, index)
        start, stop = ((chunk_count * bound).ceil_div(thread_count) for bound in (index, index + 1))
        queue[QUEUE_FRAME] = frame
        queue[QUEUE_STEP] = step
        queue[QUEUE_THREAD_COUNT] = thread_count
        chunk_range = is_resumed.select(queue[QUEUE_PAUSED_RANGE], start | (stop << _RANGE_STOP_SHIFT))
        store_release(queue, chunk_range)
        barrier_count.set(barrier_count.get() + _count_chunks(chunk_range))

    def emit_drain(queue_address: Val, is_owner: Operand) -> None:
        signed_count = builder.call(drain_queue, queue_address, is_owner, deadline, scratch)
        barrier_count.set(barrier_count.get() - (signed_count < 0).select(signed_count * -1, signed_count))
        # On a timeout, take back the chunks that no thread has claimed.
        with builder.emit_if(signed_count < 0, likely=False), builder.loop(0, thread_count) as index:
            queue = locate_queue(group, index)
            unclaimed_range = update_atomically("xchg", queue, builder.constant(0))
            queue[QUEUE_PAUSED_RANGE] = unclaimed_range
            barrier_count.set(barrier_count.get() - _count_chunks(unclaimed_range))
            result.set(PAUSED)

    for queue_address, is_owner in _emit_queue_loop(builder, group + GROUP_FIRST_QUEUE):
        emit_drain(queue_address, is_owner)

    # The sweep finds the chunks of workers that are absent, along with all that would steal from them.
    sweep_index = builder.variable(thread_count - 1 + _SPINS_BEFORE_SWEEP)
    with builder.loop_forever():  # The barrier.
        with builder.emit_if(load_acquire(group + GROUP_COMPLETED_COUNT).eq(barrier_count.get())):
            with builder.emit_if(group[GROUP_HAS_FAILED].ne(0), likely=False):
                group[GROUP_HAS_FAILED] = 0
                builder.emit_return(FAILED)
            builder.emit_return(result.get())
        index = sweep_index.get()
        is_sweeping = (index > 0) & (index < thread_count)
        with builder.emit_if(is_sweeping):
            emit_drain(locate_queue(group, index).to_address(), 0)
        with builder.emit_if(~is_sweeping):
            builder.emit_spin()
        sweep_index.set(index - 1)
    return builder
