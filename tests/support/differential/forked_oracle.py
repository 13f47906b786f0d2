"""Runs onnxruntime in a forked child, because an invalid model can crash it, hang it or exhaust its memory."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import warnings
from pathlib import Path

import onnxruntime  # noqa: F401  Imported before the fork, so that a restarted child does not import it again.

from tenonrt_testing.oracles import run_onnxruntime

TIMEOUT_SECONDS = 2
MEMORY_LIMIT_BYTES = 1 << 28


class ForkedOracle:
    """A context manager. One child serves all requests, and is replaced if it dies."""

    def __init__(self):
        self._process = None
        self._connection = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop_child()

    def run_model(self, model, feeds):
        """Returns the outputs, or None if onnxruntime raises, crashes or exceeds a limit."""
        if self._process is None:
            self._start_child()
        try:
            self._connection.send((model, feeds))
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._stop_child()
            return None

    def _start_child(self):
        self._connection, child_connection = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=_serve_requests, args=(child_connection,), daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # The child uses no thread pool.
            self._process.start()
        child_connection.close()

    def _stop_child(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def _serve_requests(connection):
    _isolate_process()
    while True:
        model, feeds = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)  # CPU time, so that the machine's load has no effect.
        try:
            outputs = run_onnxruntime(model, feeds)
        except Exception:
            outputs = None
        connection.send(outputs)


def _isolate_process():
    """Limits the address space, and suppresses the tracebacks, messages and core dump of a crash."""
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    statm = Path("/proc/self/statm")
    if statm.exists():
        limit = int(statm.read_text().split()[0]) * resource.getpagesize() + MEMORY_LIMIT_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
