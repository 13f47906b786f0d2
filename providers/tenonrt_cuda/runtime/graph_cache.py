"""Decides which runs are captured as CUDA graphs, and caches them. `frame` defines which runs share a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tenonrt.plugin import InvalidArgument
from tenonrt_cuda.lru_cache import LruCache

MAX_GRAPHS = 32
MAX_GRAPHS_PER_ID = 4
"""More than one, for callers that alternate between buffers."""
_MAX_RUN_COUNT_ENTRIES = 256
_RUNS_BEFORE_CAPTURE = 2
_RUNS_BEFORE_EVICTION = 16

"""Shapes that recur in a long cycle must not thrash the cache."""
_NO_CAPTURE = -1


class GraphKey(NamedTuple):
    guards: Hashable
    signature: Hashable


GraphCache = LruCache[GraphKey, Any]


class _AnnotatedGraphs(NamedTuple):
    sizes: tuple[int, ...]
    shapes: list[list[int]]
    cache: GraphCache


class GraphManager:
    """One session's CUDA graphs. The caller holds the queue's lock. A failed capture is cached as None."""

    def __init__(self, enabled: bool | None) -> None:
        self._enabled = enabled
        self._automatic_cache = GraphCache(MAX_GRAPHS)
        self._run_counts = GraphCache(_MAX_RUN_COUNT_ENTRIES)
        self._graphs_by_id: dict[int, dict[Hashable, _AnnotatedGraphs]] = {}

    def get_cache(
        self, entry: str, program: Hashable, sizes: tuple[int, ...], get_shapes: Callable[[], list[list[int]]]
    ) -> GraphCache | None:
        """Returns the cache for this run's graph, or None if capture is disabled. `entry` is the `gpu_graph_id`."""
        default_graph_id = 0 if self._enabled else None
        graph_id = _parse_graph_id(entry) if entry else default_graph_id
        if self._enabled is False or graph_id == _NO_CAPTURE:
            return None
        if graph_id is None:
            return self._automatic_cache
        programs = self._graphs_by_id.setdefault(graph_id, {})
        if program not in programs:
            programs[program] = _AnnotatedGraphs(sizes, get_shapes(), GraphCache(MAX_GRAPHS_PER_ID))
        graphs = programs[program]
        if graphs.sizes != sizes:
            raise InvalidArgument(
                f"The CUDA graph with gpu_graph_id {graph_id} is for inputs of shapes {graphs.shapes}, but this run "
                f"has {get_shapes()}. Give each set of shapes an id of its own, use -1 for no graph, "
                "or release this one."
            )
        return graphs.cache

    def should_capture(self, cache: GraphCache, key: GraphKey) -> bool:
        """Counts a run that had no graph to replay, and returns whether to capture one."""
        if key in cache:
            return False
        if cache is not self._automatic_cache:
            return True
        run_count = self._run_counts.pop(key, 0) + 1
        required_count = _RUNS_BEFORE_CAPTURE if len(cache) < cache.capacity else _RUNS_BEFORE_EVICTION
        if run_count < required_count:
            self._run_counts.put(key, run_count)
            return False
        return True

    def release_graphs(self, graph_id: int) -> None:
        for graphs in self._graphs_by_id.pop(graph_id, {}).values():
            graphs.cache.clear()  # A binding may still refer to the cache.


def _parse_graph_id(entry: str) -> int:
    if not (entry.isdecimal() or entry == str(_NO_CAPTURE)):
        raise InvalidArgument(f"The run entry gpu_graph_id must be a nonnegative integer or -1, not {entry!r}.")
    return int(entry)
