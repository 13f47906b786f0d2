"""The driver: generated code, shared by all models, that executes a step table.

Python handles no signal during a native call, so the driver returns after a time slice, if necessary in the middle of
a step. No thread is inside a kernel then, so an exception may free the run's memory.
"""

from __future__ import annotations

from typing import Any

from tenonrt.limits import MAX_STACK_BYTES
from tenonrt.plugin import ARRAY_DATA_FIELD
from tenonrt_cpu.abi import (
    CANCEL_FLAG_SLOT,
    CHUNK_COUNT_QUERY,
    ENTRY_FRAME_WORDS,
    ENTRY_WORKSPACE_BYTES,
    ERROR_VALUES_SLOT,
    FIRST_OPERAND_SLOT,
    FLUSH_DENORMALS_SLOT,
    NO_SCRATCH,
    RESUME_SLOT,
    STATUS_SLOT,
    THREAD_COUNT_SLOT,
)
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import BOOL, INT64, Val
from tenonrt_cpu.runtime.scratch import build_get_scratch
from tenonrt_cpu.runtime.work_stealing import (
    FAILED,
    FINISHED,
    SchedulerFunctionBuilder,
    build_thread_group_functions,
    emit_kernel_call,
)
from tenonrt_cpu.runtime.worker_loop import build_worker_functions

JUMP = 0
"""The first word of a jump step, in place of a kernel's address. Six words follow:

- 1 for the jump at the end of a loop's body, and 0 for the one before it;
- the frame slots of the loop's counter, of its trip count, and of the address of its condition (0 for none);
- the indices of the first step of the body, and of the step after the loop.
"""

_UNTIMED = -1  # In place of the address of the step times, for a run that is too short to need the clock.
_TIME_SLICE_NANOSECONDS = 50_000_000


def build_driver_module(triple: str) -> Any:
    """Its entry points are `run_steps`, `run_inline` and `run_worker`."""
    module = ir.Module()
    module.triple = triple
    get_scratch = build_get_scratch(module, MAX_STACK_BYTES + ENTRY_WORKSPACE_BYTES)
    serve_queue, run_parallel_step = build_thread_group_functions(module)
    wake_group = build_worker_functions(module, serve_queue, get_scratch)
    run_kernel_step = _build_run_kernel_step(module, run_parallel_step)
    dispatch_steps = _build_dispatch_steps(module, run_kernel_step)
    _build_run_steps(module, dispatch_steps, wake_group, get_scratch)
    _build_run_inline(module, dispatch_steps, get_scratch)
    return module


def _build_run_steps(
    module: Any, dispatch_steps: FunctionBuilder, wake_group: FunctionBuilder, get_scratch: FunctionBuilder
) -> None:
    """run_steps(group, frame, steps, start, stop, times): wakes the group's workers, and calls `dispatch_steps`."""
    builder = FunctionBuilder(module, "run_steps", 6)
    group, frame_address, _, start, _, _ = builder.arguments
    frame = Pointer.from_address(frame_address, INT64)
    scratch = builder.call(get_scratch)
    with builder.emit_if(scratch.eq(0), likely=False):
        frame[STATUS_SLOT] = NO_SCRATCH
        builder.emit_return(start)
    with builder.emit_if(frame[THREAD_COUNT_SLOT] > 1):
        builder.call(wake_group, group, frame[THREAD_COUNT_SLOT])
    builder.emit_return(builder.call(dispatch_steps, *builder.arguments, scratch))


def _build_dispatch_steps(module: Any, run_kernel_step: FunctionBuilder) -> FunctionBuilder:
    """dispatch_steps(group, frame, steps, start, stop, times, scratch): returns the index of the first unfinished step.

    Unless `times` is 0 or `_UNTIMED`, each step's nanoseconds are added to its element.
    """
    builder = SchedulerFunctionBuilder(module, "dispatch_steps", 7)
    group, frame_address, steps, start, stop, times, scratch = builder.arguments
    frame = Pointer.from_address(frame_address, INT64)
    clock = builder.variable(0)
    deadline = builder.variable(0)
    is_timed = times.ne(_UNTIMED)
    with builder.emit_if(is_timed):
        clock.set(builder.read_clock())
        deadline.set(clock.get() + _TIME_SLICE_NANOSECONDS)
    next_index = builder.variable(start)
    with builder.loop_forever():
        with builder.emit_if((next_index.get() >= stop) | (clock.get() > deadline.get()) | frame[STATUS_SLOT].ne(0)):
            builder.emit_return(next_index.get())
        index = next_index.get()
        step = Pointer.from_address(Pointer.from_address(steps, INT64)[index], INT64)
        for is_kernel in builder.emit_cases(step[0].ne(JUMP).to(INT64), [False, True]):
            if is_kernel:
                increment = builder.call(
                    run_kernel_step, group, frame_address, step.to_address(), deadline.get(), scratch
                )
                next_index.set(index + increment)
            else:
                next_index.set(_emit_jump(builder, frame, step))
        with builder.emit_if(is_timed):
            now = builder.read_clock()
            with builder.emit_if(times.ne(0)):
                Pointer.from_address(times, INT64)[index] += now - clock.get()
            clock.set(now)
    return builder


def _emit_jump(builder: FunctionBuilder, frame: Pointer, step: Pointer) -> Val:
    """Resets or increments a loop's counter, and returns the index of the next step."""
    back_edge_factor, counter_slot, trip_count_slot, condition_slot, body_index, exit_index = (
        step[word] for word in range(1, 7)
    )
    iteration = (frame[counter_slot] + 1) * back_edge_factor
    frame[counter_slot] = iteration
    enters_body = builder.variable(iteration < frame[trip_count_slot])
    with builder.emit_if(enters_body.get() & condition_slot.ne(0)):
        enters_body.set(Pointer.from_address(frame[condition_slot], BOOL)[iteration & 1])
    return enters_body.get().select(body_index, exit_index)


def _build_run_kernel_step(module: Any, run_parallel_step: FunctionBuilder) -> FunctionBuilder:
    """run_kernel_step(group, frame, step, deadline, scratch): runs or resumes a step. Returns 1 if it has finished."""
    builder = SchedulerFunctionBuilder(module, "run_kernel_step", 5)
    group, frame_address, step, deadline, scratch = builder.arguments
    frame = Pointer.from_address(frame_address, INT64)
    chunk_count = emit_kernel_call(builder, frame_address, step, CHUNK_COUNT_QUERY, frame + ERROR_VALUES_SLOT, scratch)
    resume_chunk = frame[RESUME_SLOT]
    with builder.emit_if((chunk_count > 1) & (frame[THREAD_COUNT_SLOT] > 1) & (resume_chunk <= 0)):
        result = builder.call(run_parallel_step, group, frame_address, step, chunk_count, deadline, scratch)
        # A step that failed is run again serially, so that the reported failure is always the first.
        with builder.emit_if(result.ne(FAILED)):
            frame[RESUME_SLOT] = result
            builder.emit_return(result.eq(FINISHED).to(INT64))
    with builder.loop(resume_chunk.max(0), chunk_count) as chunk:
        status = emit_kernel_call(builder, frame_address, step, chunk, frame + ERROR_VALUES_SLOT, scratch)
        with builder.emit_if(status.ne(0), likely=False):
            frame[STATUS_SLOT] = status
            builder.emit_return(0)
        with builder.emit_if_past_deadline(deadline, chunk):
            frame[RESUME_SLOT] = chunk + 1
            builder.emit_return(0)
    frame[RESUME_SLOT] = 0
    builder.emit_return(1)
    return builder


def _build_run_inline(module: Any, dispatch_steps: FunctionBuilder, get_scratch: FunctionBuilder) -> None:
    """run_inline(template): runs a table on the calling thread, with the workspace in its scratch. Returns the status.

    `template` is a frame with NumPy array objects in place of their data addresses, and with offsets in place of the
    regions' addresses. Its first slots hold its counts of words, arrays and static regions, the table and its length,
    and the first slot and the count of the dynamic regions. Its later slots receive the sizes that the steps computed,
    so it must be a new object.
    """
    builder = FunctionBuilder(module, "run_inline", 1)
    template = Pointer.from_address(builder.arguments[0], INT64)
    frame = builder.allocate_scratch(INT64, ENTRY_FRAME_WORDS)
    word_count, array_count, region_count, steps, step_count = (template[word] for word in range(5))
    first_dynamic_slot = template[5]
    dynamic_region_count = template[6]
    scratch = builder.call(get_scratch)
    with builder.emit_if(scratch.eq(0), likely=False):
        builder.emit_return(NO_SCRATCH)
    workspace = scratch + MAX_STACK_BYTES  # It follows the part that kernels use.
    first_region_slot = array_count + FIRST_OPERAND_SLOT
    frame[0] = 0
    frame[THREAD_COUNT_SLOT] = 1
    frame[STATUS_SLOT] = 0
    frame[CANCEL_FLAG_SLOT] = frame.to_address()  # Slot 0 is a flag that is never set.
    frame[FLUSH_DENORMALS_SLOT] = 0
    frame[RESUME_SLOT] = 0
    with builder.loop(FIRST_OPERAND_SLOT, first_region_slot) as slot:
        frame[slot] = Pointer.from_address(template[slot] + ARRAY_DATA_FIELD, INT64)[0]
    with builder.loop(first_region_slot, word_count) as slot:
        frame[slot] = template[slot] + (slot < first_region_slot + region_count).select(workspace, 0)
    with builder.loop(first_dynamic_slot, first_dynamic_slot + dynamic_region_count) as slot:
        frame[slot] = frame[slot] + workspace
    builder.call(dispatch_steps, 0, frame.to_address(), steps, 0, step_count, _UNTIMED, scratch)
    with builder.loop(first_region_slot + region_count, word_count) as slot:
        template[slot] = frame[slot]
    builder.emit_return(frame[STATUS_SLOT])
