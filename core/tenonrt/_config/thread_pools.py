"""The Python thread pools for parallel branches and asynchronous runs, and the global pool sizes."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from tenonrt._config.settings import SessionSettings, validate_option
from tenonrt._support.platform import register_fork_hooks

_global_sizes = {"intra_op_num_threads": 0, "inter_op_num_threads": 0}


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Later sessions without `use_per_session_threads` share pools of these sizes. 0 means one for each core."""
    _global_sizes.update(
        intra_op_num_threads=validate_option("intra_op_num_threads", intra_op_num_threads),
        inter_op_num_threads=validate_option("inter_op_num_threads", inter_op_num_threads),
    )


def resolve_thread_counts[Options: SessionSettings](options: Options) -> Options:
    """Applies the global pool sizes if the session uses them. A negative count selects the default, as 0 does."""
    counts = _global_sizes
    if options.use_per_session_threads:
        counts = {name: getattr(options, name) for name in _global_sizes}
    return dataclasses.replace(options, **{name: max(count, 0) for name, count in counts.items()})  # type: ignore[arg-type]


@cache
def get_thread_pool(purpose: str, count: int | None = None) -> ThreadPoolExecutor:
    """Returns the process's pool for `purpose`. Its threads start on demand."""
    return ThreadPoolExecutor(count, f"tenonrt-{purpose}")


def submit_async_run(
    run: Callable[[], list[Any]], callback: Callable[[list[Any], Any, str], object], user_data: Any, log: logging.Logger
) -> None:
    if not callable(callback):
        raise TypeError(f"The callback must be a function of the results, user_data and an error, not {callback!r}.")

    def run_and_notify() -> None:
        try:
            results = run()
            failure = ""
        except Exception as error:
            results = []
            failure = f"{type(error).__name__}: {error}"
        try:
            callback(results, user_data, failure)
        except Exception:
            log.exception("The callback of run_async failed.")

    get_thread_pool("run").submit(run_and_notify)


register_fork_hooks(after_in_child=get_thread_pool.cache_clear)
