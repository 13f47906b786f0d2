"""The generated code in which a worker thread spends its life: it serves a queue, spins, sleeps and is woken.

A worker sleeps on a native lock, so waking it needs no GIL. It sets `MAILBOX_IS_ASLEEP` first, and whichever other
thread clears that word releases the lock, so each release has exactly one acquire. Both sides exchange that word, so
either the waker sees it set, or the worker sees the queue that was assigned before.

A group's threads form a tree, in which a woken worker wakes its children. No thread makes a system call for each.
"""

from __future__ import annotations

from typing import Any

from tenonrt_cpu.abi import (
    GROUP_THREAD_COUNT,
    MAILBOX_ACQUIRE_FUNCTION,
    MAILBOX_IS_ASLEEP,
    MAILBOX_LOCK,
    MAILBOX_QUEUE,
    MAILBOX_RELEASE_FUNCTION,
    MAILBOX_SPIN_NANOSECONDS,
    QUEUE_GROUP,
    QUEUE_INDEX,
    QUEUE_MAILBOX,
)
from tenonrt_cpu.llvm.atomics import load_acquire, store_release, update_atomically
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT64
from tenonrt_cpu.runtime.work_stealing import SchedulerFunctionBuilder, locate_queue

_WAKE_FAN_OUT = 8  # A wake-up takes about as long as eight system calls that start one.
_WAIT_LOCK = 1
# After this many idle periods in a row that outlasted its spin time, a worker spins only briefly, until one does not.
_MAX_MISS_COUNT = 4
_BRIEF_SPIN_NANOSECONDS = 20_000


def build_worker_functions(module: Any, serve_queue: FunctionBuilder, get_scratch: FunctionBuilder) -> FunctionBuilder:
    """Adds `run_worker` for the workers, and returns `wake_group` for the calling thread."""
    wake_children = _build_wake_children(module)
    _build_run_worker(module, serve_queue, _build_sleep(module, wake_children), get_scratch)
    return _build_wake_group(module, wake_children)


def _build_wake_group(module: Any, wake_children: FunctionBuilder) -> FunctionBuilder:
    """wake_group(group, thread_count): wakes the workers that were assigned the group's queues."""
    builder = FunctionBuilder(module, "wake_group", 2)
    group_address, thread_count = builder.arguments
    store_release(Pointer.from_address(group_address, INT64) + GROUP_THREAD_COUNT, thread_count)
    builder.emit_return(builder.call(wake_children, group_address, 0))
    return builder


def _build_wake_children(module: Any) -> FunctionBuilder:
    """wake_children(group, index): wakes each child of a thread, or the child's children if it is awake already."""
    builder = FunctionBuilder(module, "wake_children", 2)
    group_address, index = builder.arguments
    group = Pointer.from_address(group_address, INT64)
    first_child = index * _WAKE_FAN_OUT + 1
    stop_child = (first_child + _WAKE_FAN_OUT).min(load_acquire(group + GROUP_THREAD_COUNT))
    with builder.loop(first_child, stop_child) as child:
        mailbox = Pointer.from_address(load_acquire(locate_queue(group, child) + QUEUE_MAILBOX), INT64)
        was_asleep = update_atomically("xchg", mailbox + MAILBOX_IS_ASLEEP, builder.constant(0)).ne(0)
        with builder.emit_if(was_asleep):
            builder.call(mailbox[MAILBOX_RELEASE_FUNCTION], mailbox[MAILBOX_LOCK])
        with builder.emit_if(~was_asleep):
            builder.call(builder, group_address, child)
    builder.emit_return(0)
    return builder


def _build_sleep(module: Any, wake_children: FunctionBuilder) -> FunctionBuilder:
    """sleep_until_woken(mailbox): it may return with no queue in the mailbox, if that run has ended meanwhile."""
    builder = FunctionBuilder(module, "sleep_until_woken", 1)
    mailbox = Pointer.from_address(builder.arguments[0], INT64)
    update_atomically("xchg", mailbox + MAILBOX_IS_ASLEEP, builder.constant(1))
    with builder.emit_if(load_acquire(mailbox + MAILBOX_QUEUE).ne(0)):
        has_no_waker = update_atomically("xchg", mailbox + MAILBOX_IS_ASLEEP, builder.constant(0)).ne(0)
        with builder.emit_if(has_no_waker):
            builder.emit_return(0)
    builder.call(mailbox[MAILBOX_ACQUIRE_FUNCTION], mailbox[MAILBOX_LOCK], _WAIT_LOCK)
    queue_address = load_acquire(mailbox + MAILBOX_QUEUE)
    with builder.emit_if(queue_address.ne(0)):
        queue = Pointer.from_address(queue_address, INT64)
        builder.call(wake_children, queue[QUEUE_GROUP], queue[QUEUE_INDEX])
    builder.emit_return(0)
    return builder


def _build_run_worker(
    module: Any, serve_queue: FunctionBuilder, sleep_until_woken: FunctionBuilder, get_scratch: FunctionBuilder
) -> None:
    """run_worker(mailbox): serves each queue that appears in the mailbox. It returns only if it gets no scratch."""
    builder = SchedulerFunctionBuilder(module, "run_worker", 1)
    mailbox = Pointer.from_address(builder.arguments[0], INT64)
    scratch = builder.call(get_scratch)
    with builder.emit_if(scratch.eq(0), likely=False):  # The other threads steal this worker's chunks.
        builder.emit_return(0)
    miss_count = builder.variable(0)
    with builder.loop_forever():
        with builder.do_while() as is_assigned:
            queue_address = load_acquire(mailbox + MAILBOX_QUEUE)
            is_assigned.set(queue_address.ne(0))
            with builder.emit_if(is_assigned.get()):
                builder.call(serve_queue, queue_address, scratch)
                builder.emit_spin()

        idle_start = builder.read_clock()
        has_missed = builder.variable(0)
        with builder.do_while() as is_idle:
            is_idle.set(load_acquire(mailbox + MAILBOX_QUEUE).eq(0))
            with builder.emit_if(is_idle.get()), builder.emit_if(builder.emit_spin()):
                spin_time = load_acquire(mailbox + MAILBOX_SPIN_NANOSECONDS)
                timeout = (miss_count.get() < _MAX_MISS_COUNT).select(spin_time, spin_time.min(_BRIEF_SPIN_NANOSECONDS))
                with builder.emit_if(builder.read_clock() - idle_start > timeout):
                    builder.call(sleep_until_woken, mailbox.to_address())
                    has_missed.set((builder.read_clock() - idle_start > spin_time).to(INT64))
                    is_idle.set(False)
        miss_count.set(has_missed.get().ne(0).select(miss_count.get() + 1, 0))
