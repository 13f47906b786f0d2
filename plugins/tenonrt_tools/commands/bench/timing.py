"""Times runtimes in interleaved rounds, so that a change in the machine's load affects all of them."""

import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tenonrt_tools.commands.bench.workers import Runtime


@dataclass(frozen=True)
class TimingConfig:
    threads: int = 2
    rounds: int = 9
    round_seconds: float = 0.3
    pause_seconds: float = 0.1
    """A runtime's threads spin-wait after a run, and would slow down the next runtime's round."""
    rotated_inputs: int = 4


@dataclass
class Metrics:
    """One runtime's measurements. If `failure` is set, the other fields are missing or invalid."""

    run_seconds: float | None = None
    load_seconds: float | None = None
    failure: str | None = None


class RuntimeProxy:
    """Calls the `Runtime` of a worker process. After the first failure, every call returns None."""

    def __init__(self, call_worker: Callable[..., Any], metrics: Metrics) -> None:
        self._call_worker = call_worker
        self.metrics = metrics

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if self.metrics.failure:
            return None
        try:
            return self._call_worker(method, *arguments)
        except RuntimeError as error:
            self.metrics.failure = f"failed in {method.__name__}: {error}"
            return None


def time_interleaved(proxies: Collection[RuntimeProxy], config: TimingConfig) -> list[tuple[Any, ...]]:
    """Returns each proxy's run duration in each round, and sets its `metrics.run_seconds` to their median."""

    def time_round(proxy: RuntimeProxy) -> Any:
        time.sleep(config.pause_seconds)
        return proxy.call(Runtime.time_round, config.round_seconds)

    durations_by_round = [list(map(time_round, proxies)) for _ in range(config.rounds)]
    durations_by_proxy = list(zip(*durations_by_round))
    for proxy, durations in zip(proxies, durations_by_proxy):
        if not proxy.metrics.failure:
            proxy.metrics.run_seconds = statistics.median(durations)
    return durations_by_proxy
