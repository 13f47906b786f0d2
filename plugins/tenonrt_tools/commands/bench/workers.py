"""Runs one runtime in a worker process. This module imports no library, so that a worker holds only its runtime."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

_MIN_RUNS_PER_ROUND = 3


def time_call(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the duration of `function(*arguments)` in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


class Runtime:
    """The state of a worker process."""

    run: Callable[[Any], Any]
    """Maps feeds to outputs. The function that loads the model sets it."""

    def compute_outputs(self, feed_sets: Sequence[Any]) -> list[Any]:
        return list(map(self.run, feed_sets))

    def warm_up(self, feed_sets: Sequence[Any]) -> None:
        """Runs each of `feed_sets` once. Timed rounds then cycle through them."""
        self._feed_cycle = itertools.cycle(feed_sets)
        for feeds in feed_sets:
            self.run(feeds)

    def time_round(self, round_seconds: float) -> float:
        """Runs repeatedly for `round_seconds`, at least three times, and returns the median duration of a run."""
        durations: list[float] = []
        clock = time.perf_counter  # Locals keep attribute lookups out of the timed region.
        run = self.run
        deadline = clock() + round_seconds
        while len(durations) < _MIN_RUNS_PER_ROUND or clock() < deadline:
            feeds = next(self._feed_cycle)
            start = clock()
            run(feeds)
            durations.append(clock() - start)
        return statistics.median(durations)


_worker_runtimes: dict[type[Runtime], Runtime] = {}


def _call_in_worker(runtime_class: type[Runtime], method: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    try:
        return method(_worker_runtimes.setdefault(runtime_class, runtime_class()), *arguments)
    except Exception as error:
        # Unpickling the runtime's own exception class would import the runtime into the parent process.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


@contextmanager
def spawn_worker(runtime_class: type[Runtime] = Runtime) -> Iterator[Callable[..., Any]]:
    """Yields `call(method, *arguments)`, which calls `method` on the `runtime_class` instance of a new process.

    `call` raises `RuntimeError` if `method` raises or the process exits.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield lambda method, *arguments: executor.submit(_call_in_worker, runtime_class, method, arguments).result()
