"""Writes large entries on a background thread, so that neither a load nor its first run waits for them.

The thread is no daemon, so the interpreter's exit waits for it. It exists only while a write is pending.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from tenonrt._support.fork_safety import defer_fork
from tenonrt._support.platform import register_fork_hooks

_MAX_DELAY_SECONDS = 1.0
"""A write waits this long for `start_writes`, since it would compete with the first run for the GIL and a core."""
_POLL_SECONDS = 0.01

_lock = threading.Lock()
_pending_writes: dict[str, Callable[[], None]] = {}
_start_event = threading.Event()
_thread: threading.Thread | None = None


def enqueue_write(entry_name: str, write: Callable[[], None]) -> None:
    """`write` replaces a pending write of `entry_name`, and must not raise."""
    global _thread
    with _lock:
        _pending_writes[entry_name] = write
        if _thread is not None:
            return
        _start_event.clear()
        thread = threading.Thread(target=_run_writes, name="tenonrt-cache-writer", daemon=False)
        try:
            thread.start()
        except RuntimeError:  # At a thread limit, or at shutdown.
            del _pending_writes[entry_name]
        else:
            _thread = thread
            return
    write()


def start_writes() -> None:
    """Ends the delay of the pending writes."""
    _start_event.set()


def flush_writes() -> None:
    """Returns when the pending writes have finished."""
    with _lock:
        thread = _thread
    if thread is not None and thread is not threading.current_thread():
        start_writes()
        thread.join()


def _run_writes() -> None:
    deadline = time.monotonic() + _MAX_DELAY_SECONDS
    while threading.main_thread().is_alive() and time.monotonic() < deadline:
        if _start_event.wait(_POLL_SECONDS):
            break
    while write := _pop_write():
        with defer_fork(in_run=True):
            write()


def _pop_write() -> Callable[[], None] | None:
    global _thread
    with _lock:
        if _pending_writes:
            return _pending_writes.popitem()[1]
        _thread = None
        return None


def _reset_in_child() -> None:
    """Another thread may have enqueued a write since the flush. The parent performs it."""
    global _lock, _start_event, _thread
    _lock = threading.Lock()
    _start_event = threading.Event()
    _thread = None
    _pending_writes.clear()


# A parent may call `os._exit` right after a fork, as a daemon's does.
register_fork_hooks(before=flush_writes, after_in_child=_reset_in_child)
