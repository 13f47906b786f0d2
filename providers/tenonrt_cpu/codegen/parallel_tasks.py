"""Runs several independent parallel loops in one step, so that they share a barrier."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.llvm.values import Val


class ParallelTask(NamedTuple):
    item_count: Val
    work: Val
    """Of all its work items together."""
    emit_item: Callable[[Val], None]


def emit_parallel_tasks(builder: KernelBuilder, tasks: Sequence[ParallelTask]) -> None:
    """Ends the kernel with one parallel loop over the work items of all `tasks`."""
    zero = builder.constant(0)
    item_count = sum((task.item_count for task in tasks), zero)
    work = sum((task.work for task in tasks), zero)
    with builder.parallel_for(item_count, work // item_count.max(1)) as work_item:
        index = work_item
        for task in tasks:
            with builder.emit_if((index >= 0) & (index < task.item_count)):
                task.emit_item(index)
            index -= task.item_count
