"""Kills a worker process that exceeds a timeout or a memory limit."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks.corpus.worker import get_process_id
from tests.benchmarks.runtimes import spawn_worker

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Limits:
    timeout_seconds: float = 120
    """It applies to each call, such as a load, a first run or a timed round."""
    memory_mib: int = 4096


def read_resident_mib(process_id):
    """Returns 0 for a process that has exited."""
    try:
        page_count = int(Path(f"/proc/{process_id}/statm").read_text().split()[1])
    except OSError:
        return 0
    return page_count * os.sysconf("SC_PAGE_SIZE") / 2**20


def describe_exceeded_limit(process_id, elapsed_seconds, limits):
    if elapsed_seconds > limits.timeout_seconds:
        return f"the timeout of {limits.timeout_seconds:g} s"
    if read_resident_mib(process_id) > limits.memory_mib:
        return f"the memory limit of {limits.memory_mib} MiB"
    return None


@contextmanager
def spawn_supervised_worker(limits):
    """Like `spawn_worker`, but a call also raises `RuntimeError` if it exceeds `limits`."""
    with spawn_worker() as call_worker, ThreadPoolExecutor(1) as caller:
        process_id_future = caller.submit(call_worker, get_process_id)

        def call_within_limits(method, *arguments):
            process_id = process_id_future.result()
            start = time.monotonic()
            future = caller.submit(call_worker, method, *arguments)
            while not wait([future], POLL_SECONDS).done:
                exceeded_limit = describe_exceeded_limit(process_id, time.monotonic() - start, limits)
                if exceeded_limit:
                    os.kill(process_id, signal.SIGKILL)
                    raise RuntimeError(f"the process exceeded {exceeded_limit}")
            return future.result()

        yield call_within_limits
