"""The state that all plans of a session share."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tenonrt._config.locks import InterruptibleLock
from tenonrt._config.settings import ExecutionMode, SessionSettings
from tenonrt._memory.device import Device
from tenonrt._plugins.provider import Provider
from tenonrt._runtime.working_memory import WorkingMemory

if TYPE_CHECKING:
    from tenonrt._graph.partition import Partition
    from tenonrt._planning.assignments import AssignmentLog


@dataclass(eq=False, repr=False)
class SessionState:
    """`set_providers` replaces it."""

    providers: Mapping[str, Provider]
    """In order of priority."""
    log: logging.Logger
    memory: WorkingMemory
    options: SessionSettings
    assignment_log: AssignmentLog | None
    planning_lock: InterruptibleLock
    """Held while a plan is built, so that providers claim and compile without locks."""
    has_warned_of_fallback: bool = False
    has_new_plans: bool = False
    """Whether a partition has been compiled since the plan cache last saw this session."""
    consumer_devices: dict[str | None, Device] = field(default_factory=dict)
    """By value name, the device of the first compiled partition that has the value as an input."""
    producer_devices: dict[str | None, Device] = field(default_factory=dict)
    """By value name, the device of the first compiled partition that has the value as an output."""

    def record_devices(self, provider_name: str, part: Partition) -> None:
        self.has_new_plans = True
        device = self.providers[provider_name].device
        for value in part.inputs:
            self.consumer_devices.setdefault(value.name, device)
        for value in part.outputs:
            self.producer_devices.setdefault(value.name, device)

    @property
    def inter_op_thread_count(self) -> int:
        """The number of threads that run a plan's steps. A count of 0 sets no limit."""
        is_parallel = self.options.execution_mode == ExecutionMode.ORT_PARALLEL
        return self.options.inter_op_num_threads if is_parallel else 1
