"""The events of a session with `enable_profiling`, and their trace in the Chrome format."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from tenonrt._plugins.executable import BaseExecutable, Call, DirectCall, Entry, WholePlan
from tenonrt._shapes.symbolic import Symbol
from tenonrt._support.atomic_write import replacing
from tenonrt.errors import Fail

MAX_EVENTS = 1_000_000
_MAX_NODES_IN_EVENT_NAME = 4


class _Event(NamedTuple):
    name: str
    nodes: Sequence[str]
    """Empty for an event of the session itself."""
    start_ns: int
    duration_ns: int
    thread_id: int
    cost: Mapping[str, int]


class _NodeInfo(NamedTuple):
    provider: str
    source_nodes: Sequence[tuple[str, str]]
    """The name and the operator of each node of the original model that it computes."""


class Profile:
    """The events of one session. Every `start_ns` is a value of `time.perf_counter_ns`."""

    def __init__(self, file_prefix: str, start_ns: int, log: logging.Logger) -> None:
        self.start_time_ns = time.time_ns() - (time.perf_counter_ns() - start_ns)
        """By the wall clock."""
        self.has_ended = False
        self._file_prefix = file_prefix
        self._start_ns = start_ns
        self._log = log
        self._events: list[_Event] = []
        self._node_infos: dict[str, _NodeInfo] = {}
        self._nodes_with_kernels: set[str] = set()

    def register_node(self, node: str, provider: str, source_nodes: Sequence[tuple[str, str]]) -> None:
        self._node_infos[node] = _NodeInfo(provider, source_nodes)

    def record_kernel(
        self, kernel: str, nodes: Sequence[str], start: int, nanoseconds: int, cost: Mapping[str, int] | None = None
    ) -> None:
        self._nodes_with_kernels.update(nodes)
        self._add_event(kernel, nodes, start, nanoseconds, cost or {})

    def has_kernels_for(self, nodes: Iterable[str]) -> bool:
        return not self._nodes_with_kernels.isdisjoint(nodes)

    def record_span(self, name: str, start_ns: int, nodes: Sequence[str] = ()) -> None:
        """Adds an event that ends now."""
        self._add_event(name, nodes, start_ns, time.perf_counter_ns() - start_ns, {})

    def write_trace(self) -> str:
        """Ends the profile and returns the trace's path. If writing fails, the events are kept for another attempt."""
        if self.has_ended:
            return ""
        path = f"{self._file_prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        events = sorted(self._events, key=lambda event: (event.start_ns, -event.duration_ns))
        lines = ",\n".join(json.dumps(self._to_trace_event(event)) for event in events)
        try:
            with replacing(Path(path)) as stream:
                stream.write(f"[\n{lines}\n]\n".encode())
        except OSError as error:
            raise Fail(f"The profile cannot be written to {path!r}: {error.strerror}.") from None
        self.has_ended = True
        self._events = []
        return path

    def finalize(self) -> None:
        """Writes the trace of a session that is being destroyed, and logs any error."""
        try:
            self.write_trace()
        except Fail as error:
            self._log.error("The session ended, and its profile is lost. %s", error)

    def _add_event(
        self, name: str, nodes: Sequence[str], start_ns: int, duration_ns: int, cost: Mapping[str, int]
    ) -> None:
        if self.has_ended or len(self._events) >= MAX_EVENTS:
            return
        self._events.append(_Event(name, nodes, start_ns, duration_ns, threading.get_native_id(), cost))
        if len(self._events) == MAX_EVENTS:
            self._log.warning("The profile has %d events, and drops further events.", MAX_EVENTS)

    def _to_trace_event(self, event: _Event) -> dict[str, Any]:
        name, arguments = self._describe_kernel(event) if event.nodes else (event.name, {})
        return {
            "cat": "Node" if event.nodes else "Session",
            "pid": os.getpid(),
            "tid": event.thread_id,
            "ts": (event.start_ns - self._start_ns) / 1000,
            "dur": event.duration_ns / 1000,
            "ph": "X",
            "name": name,
            "args": {**arguments, **event.cost},
        }

    def _describe_kernel(self, event: _Event) -> tuple[str, dict[str, Any]]:
        """Returns the name and the arguments of a kernel's trace event."""
        infos = [self._node_infos.get(node, _NodeInfo("", [(node, "")])) for node in event.nodes]
        source_nodes = dict.fromkeys(source_node for info in infos for source_node in info.source_nodes)
        names, op_types = zip(*source_nodes)
        shown_names = names if len(names) <= _MAX_NODES_IN_EVENT_NAME else (names[0], "...", names[-1])
        arguments = {
            "op_name": "+".join(dict.fromkeys(op_types)),
            "provider": infos[0].provider,
            "kernel": event.name,
            "nodes": names,
        }
        return "+".join(shown_names) + "_kernel_time", arguments


class ProfiledExecutable(BaseExecutable):
    """Records each call of `executable` as one event, unless it records its own kernels."""

    def __init__(self, executable: BaseExecutable, provider: str, nodes: Sequence[str], profile: Profile) -> None:
        self.in_place = executable.in_place
        self.shortcut = executable.shortcut
        self._executable = executable
        self._provider = provider
        self._nodes = nodes
        self._profile = profile

    def __call__(self, inputs: Sequence[Any], call: Call) -> Sequence[Any]:
        start_ns = time.perf_counter_ns()
        outputs = self._executable(inputs, call)
        if not self._profile.has_kernels_for(self._nodes):
            self._profile.record_span(self._provider, start_ns, self._nodes)
        return outputs

    def supports_direct_call(self) -> bool:
        return self._executable.supports_direct_call()

    def create_direct_call(self, sizes: Mapping[Symbol, int], input_count: int) -> DirectCall | None:
        return self._executable.create_direct_call(sizes, input_count)

    def entry(self, plan: WholePlan) -> Entry | None:
        return self._executable.entry(plan)
