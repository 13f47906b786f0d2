"""What the passes that fuse scheduled steps share."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel


@dataclass(eq=False, repr=False)
class WrappedSchedule:
    """The base of a schedule that adds little work to another, whose name and cost it has in profiles."""

    schedule: KernelSchedule

    @property
    def work(self) -> Dim:
        return self.schedule.work


def unwrap_schedule(schedule: KernelSchedule) -> KernelSchedule:
    while isinstance(schedule, WrappedSchedule):
        schedule = schedule.schedule
    return schedule


def merge_source_nodes(steps: Iterable[ScheduledKernel]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node for step in steps for node in step.kernel.source_nodes))
