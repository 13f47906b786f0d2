"""The ranges of keys that prefill attention visits."""

from __future__ import annotations

from typing import Protocol

from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.kernels.attention.masked_keys import can_skip_masked_keys
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT32, INT64, Val


class QueryPanel(Protocol):
    def emit_query_index(self, lane: Val) -> Val: ...

    def emit_needed_range(self, key_range: Bounds) -> Bounds:
        """`key_range` without the keys at its ends that a mask excludes for all of the panel's queries."""


class KeyRanges:
    """The keys that each query, each panel and the whole work item attend to.

    A panel has a row of starts and a row of stops. Each holds its `nr` queries' bounds, and then the panel's.
    """

    def __init__(self, scope: LoopScope, problem: AttentionProblem, nr: int, max_panel_count: int) -> None:
        builder = scope.builder
        self._scope = scope
        self._problem = problem
        self._nr = nr
        self._key_count = scope.emit_extent(problem.key)
        self._skips_masked_keys = can_skip_masked_keys(problem)
        has_ranges = problem.key_range is not None or self._skips_masked_keys
        self._start = builder.variable(self._key_count if has_ranges else 0)
        self._stop = builder.variable(0 if has_ranges else self._key_count)
        self._rows = builder.allocate_scratch(INT64, 2 * max_panel_count * (nr + 1)) if has_ranges else None

    def compute_panel_range(self, index: Val, panel: QueryPanel) -> None:
        if self._rows is None:
            return
        starts, stops = self._locate_rows(index)
        start, stop = self._compute_query_ranges(panel, starts, stops)
        if self._skips_masked_keys:
            start, stop = panel.emit_needed_range((start, stop))
        starts[self._nr] = start
        stops[self._nr] = stop
        self._start.set(self._start.get().min(start))
        self._stop.set(self._stop.get().max(stop))

    def _compute_query_ranges(self, panel: QueryPanel, starts: Pointer, stops: Pointer) -> Bounds:
        """Stores each query's bounds, and returns their union."""
        builder = self._scope.builder
        if self._problem.key_range is None:
            return builder.constant(0), self._key_count
        union_start = builder.variable(self._key_count)
        union_stop = builder.variable(0)
        with builder.loop(0, self._nr) as lane:
            query_scope = self._scope.bind({self._problem.query: panel.emit_query_index(lane)})
            start, stop = self._problem.emit_key_range(query_scope)
            starts[lane] = start
            stops[lane] = stop
            union_start.set(union_start.get().min(start))
            union_stop.set(union_stop.get().max(stop))
        return union_start.get(), union_stop.get()

    def get_union(self) -> Bounds:
        return self._start.get(), self._stop.get()

    def load_panel_range(self, panel: Val) -> Bounds:
        if self._rows is None:
            return self.get_union()
        starts, stops = self._locate_rows(panel)
        return starts[self._nr], stops[self._nr]

    def load_query_ranges(self, panel: Val, first_key: Val, block_size: int) -> Bounds | None:
        """Vectors of int32 bounds, relative to the block at `first_key`. None if every query attends to all keys."""
        if self._problem.key_range is None:
            return None
        starts, stops = (row.load(self._nr) - first_key for row in self._locate_rows(panel))
        return starts.max(0).min(block_size).to(INT32), stops.max(0).min(block_size).to(INT32)

    def _locate_rows(self, panel: Val) -> tuple[Pointer, Pointer]:
        assert self._rows is not None
        starts = self._rows + panel * (2 * (self._nr + 1))
        return starts, starts + (self._nr + 1)
