"""Compiles modules on several cores.

The calling thread builds, parses and optimizes each module. Worker threads run only LLVM's code generator, which takes
most of the time and is one call without the GIL. Any further call would wait for the GIL again.
"""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from tenonrt.plugin import InterruptibleLock
from tenonrt_cpu.llvm.machine import LLVM_LOCK, TargetMachine, emit_object_unlocked, take_buffer_contents

type ModuleBuilder = Callable[[TargetMachine], Any]

_MAX_WORKERS = 5
"""The calling thread cannot prepare modules fast enough for more."""
_MAX_QUEUED_JOBS = 16


class _Job:
    """A parsed module in its own LLVM context, which one thread at a time uses."""

    def __init__(self, key: str, machine: TargetMachine, module: Any) -> None:
        self.key = key
        self.is_done = False
        self.buffer: Any = None
        resources = ExitStack()
        # The collector finalizes in any order, but a module must be freed before its context.
        self.close = weakref.finalize(self, resources.close)
        self.close.atexit = False
        self.parsed = machine.parse_and_optimize(module, resources)
        module.discard_instructions()


class _CodeGenerator:
    """The LLVM target machines of one worker, since a target machine is not thread-safe."""

    def __init__(self) -> None:
        self._lock = InterruptibleLock(blocks_fork=True)  # A child must not inherit LLVM's internal locks.
        self._llvm_machines: dict[TargetMachine, Any] = {}

    def start_worker(self, machine: TargetMachine, queue: deque[_Job]) -> threading.Thread:
        if machine not in self._llvm_machines:
            self._llvm_machines[machine] = machine.create_llvm_machine()
        arguments = self._run_jobs, self._llvm_machines[machine], queue
        # The empty context has no run, so `terminate` raises only in the calling thread.
        worker = threading.Thread(target=contextvars.Context().run, args=arguments, name="tenonrt-compiler")
        with suppress(RuntimeError):  # At a thread limit or at shutdown, the calling thread runs the jobs.
            worker.start()
        return worker

    def _run_jobs(self, llvm_machine: Any, queue: deque[_Job]) -> None:
        """Returns when `queue` is empty. It never waits for a job, so no interrupt can leave it running."""
        while queue:
            with self._lock.hold():
                job = _pop_job(queue)
                if job is not None:
                    job.buffer = emit_object_unlocked(llvm_machine, job.parsed)
                    job.is_done = True


_code_generators = [_CodeGenerator() for _ in range(_MAX_WORKERS)]


def compile_modules(
    machine: TargetMachine,
    builders: Mapping[str, ModuleBuilder],
    thread_count: int,
    store_object: Callable[[str, bytes], None],
    overlapped_work: Callable[[], None] | None = None,
) -> None:
    """Calls `store_object` on this thread with each key of `builders` and its object code, in any order.

    `thread_count` includes this thread. The other threads have ended when it returns or raises. This thread calls
    `overlapped_work` once it has queued the last module, and then helps with those that remain.
    """
    generators = _code_generators[: thread_count - 1]
    workers: dict[_CodeGenerator, threading.Thread] = {}
    queue: deque[_Job] = deque()
    pending: list[_Job] = []

    def finish_job(job: _Job) -> None:
        with LLVM_LOCK.hold():
            code = take_buffer_contents(job.buffer) if job.is_done else machine.emit_object(job.parsed)
            pending.remove(job)
            job.close()
        store_object(job.key, code)

    def shorten_queue(max_length: int) -> None:
        while len(queue) > max_length:
            job = _pop_job(queue)
            if job is not None:
                finish_job(job)
        for job in [job for job in pending if job.is_done]:
            finish_job(job)

    def join_workers() -> None:
        for worker in filter(threading.Thread.is_alive, workers.values()):
            worker.join()

    try:
        for key, build_module in builders.items():
            pending.append(_Job(key, machine, build_module(machine)))
            queue.append(pending[-1])
            for generator in generators:
                if generator not in workers or not workers[generator].is_alive():
                    workers[generator] = generator.start_worker(machine, queue)
                    break
            shorten_queue(_MAX_QUEUED_JOBS)
        if overlapped_work:
            overlapped_work()
        shorten_queue(0)
        join_workers()
        for job in list(pending):
            finish_job(job)
    finally:
        queue.clear()
        join_workers()
        for job in pending:
            job.close()


def _pop_job(queue: deque[_Job]) -> _Job | None:
    try:
        return queue.popleft()
    except IndexError:  # Another thread has taken the last one.
        return None
