"""Runs the independent steps of a plan concurrently, level by level."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from tenonrt._config.run_context import Run, current_run
from tenonrt._config.thread_pools import get_thread_pool
from tenonrt._memory.device import HOST
from tenonrt._runtime.step_runner import Frame, StepRunner
from tenonrt.errors import Fail


class _Level(NamedTuple):
    """Steps whose inputs all come from earlier levels."""

    runners: list[StepRunner]
    releases: list[int]


class _WorkerRun(Run):
    """The run as worker threads see it. Only the calling thread gets Ctrl-C, so it cancels them when it fails."""

    def __init__(self, parent: Run) -> None:
        self.options = parent.options
        self.record = parent.record
        self.stop_word = parent.stop_word
        self.is_cancelled = False
        self._parent = parent

    def run_step(self, runner: StepRunner, frame: Frame) -> None:
        current_run.set(self)
        runner.run(frame)

    def check(self) -> None:
        self._parent.check()
        if self.is_cancelled:
            raise Fail("The run was cancelled, because another of its branches failed.")


class ParallelExecutor:
    def __init__(self, runners: Sequence[StepRunner], thread_count: int) -> None:
        """`thread_count` includes the calling thread. A count of 0 sets no limit."""
        self._worker_count = thread_count - 1 if thread_count else None
        self._levels = _group_into_levels(runners)

    def run(self, frame: Frame) -> None:
        for runners, releases in self._levels:
            self._run_level(runners, frame)
            for slot in releases:
                frame.values[slot] = None

    def _run_level(self, runners: Sequence[StepRunner], frame: Frame) -> None:
        """The calling thread runs each step that no worker has started, so nested plans cannot exhaust the pool."""
        pool = get_thread_pool("branch", self._worker_count)
        worker_run = _WorkerRun(current_run.get())
        futures: dict[int, Future[None]] = {}
        try:
            for index, runner in enumerate(runners):
                if index > 0 and runner.step.device is HOST:  # One thread queues another device's work, in order.
                    futures[index] = pool.submit(contextvars.copy_context().run, worker_run.run_step, runner, frame)
            for index, runner in enumerate(runners):
                if index not in futures or futures[index].cancel():
                    runner.run(frame)
            for future in futures.values():
                if not future.cancelled():
                    future.result()
        except BaseException:
            worker_run.is_cancelled = True
            wait([future for future in futures.values() if not future.cancel()])
            raise


def _group_into_levels(runners: Sequence[StepRunner]) -> list[_Level]:
    levels: list[_Level] = []
    producer_levels: dict[int, int] = {}
    last_use_levels: dict[int, int] = {}
    for runner in runners:
        step = runner.step
        level = max((producer_levels[slot] + 1 for slot in step.inputs if slot in producer_levels), default=0)
        if level == len(levels):
            levels.append(_Level([], []))
        levels[level].runners.append(runner)
        producer_levels.update(dict.fromkeys(step.outputs, level))
        for slot in (*step.inputs, *step.outputs):
            last_use_levels[slot] = max(level, last_use_levels.get(slot, 0))
    for runner in runners:
        for slot in runner.step.releases:
            levels[last_use_levels[slot]].releases.append(slot)
    return levels
