"""Extracts the kernel calls of a profile's fastest run, which had the least interference from other processes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tenonrt_tools.commands.explain.report import KernelRecord, Span
from tenonrt_tools.errors import CommandError

type TraceEvent = Mapping[str, Any]

_MICROSECONDS_PER_SECOND = 1e6
_EPSILON_SECONDS = 1e-9


class Timeline:
    def __init__(self, run_seconds: float, node_indices: Mapping[str, int]) -> None:
        self.run_seconds = run_seconds
        self.kernels: list[KernelRecord] = []
        self.spans: list[Span] = []
        self._node_indices = node_indices
        self._kernel_indices: dict[tuple[str, ...], int] = {}
        self._call_stack: list[Span] = []

    def add_call(self, event: TraceEvent, start: float, seconds: float) -> None:
        """Calls must be added in order of `start`."""
        self._pop_finished_calls(start + seconds)
        if self._call_stack:
            caller = self.kernels[self._call_stack[-1].kernel]
            caller.seconds -= seconds
        kernel_index = self._intern_kernel(event)
        kernel = self.kernels[kernel_index]
        kernel.calls += 1
        kernel.seconds += seconds
        kernel.multiply_adds += event["args"].get("multiply_adds", 0)
        kernel.bytes += event["args"].get("bytes", 0)
        span = Span(kernel_index, start, seconds, depth=len(self._call_stack))
        self.spans.append(span)
        self._call_stack.append(span)

    def _pop_finished_calls(self, time: float) -> None:
        while self._call_stack:
            span = self._call_stack[-1]
            if span.start + span.seconds >= time - _EPSILON_SECONDS:
                return
            self._call_stack.pop()

    def _intern_kernel(self, event: TraceEvent) -> int:
        """Returns the index in `kernels` of the kernel that `event` calls, and appends a record on its first call."""
        provider = event["args"].get("provider", "")
        kernel_name = event["args"].get("kernel", event["name"])
        node_names = event["args"].get("nodes", [])
        key = (provider, kernel_name, *node_names)
        if key not in self._kernel_indices:
            self._kernel_indices[key] = len(self.kernels)
            nodes = sorted(self._node_indices[name] for name in node_names if name in self._node_indices)
            self.kernels.append(KernelRecord(kernel_name, provider, nodes))
        return self._kernel_indices[key]


def build_timeline(events: Sequence[TraceEvent], node_indices: Mapping[str, int]) -> Timeline:
    """`events` are sorted by start time. The first run is ignored, because it may include compilation."""
    runs = list(filter(_is_run, events))[1:]
    if not runs:
        raise CommandError("The run has more kernel calls than a profile holds. Use inputs with lower trip counts.")
    run = min(runs, key=lambda event: event["dur"])
    timeline = Timeline(run["dur"] / _MICROSECONDS_PER_SECOND, node_indices)
    for event in events:
        is_in_run = run["ts"] <= event["ts"] < run["ts"] + run["dur"]
        # The kernels of a compiled branch that was not taken have events of zero duration.
        if is_in_run and event["dur"] and not _is_run(event):
            start = (event["ts"] - run["ts"]) / _MICROSECONDS_PER_SECOND
            timeline.add_call(event, start, event["dur"] / _MICROSECONDS_PER_SECOND)
    return timeline


def _is_run(event: TraceEvent) -> bool:
    return event["cat"] == "Session" and event["name"] == "model_run"
