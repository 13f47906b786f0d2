"""Makes `fork` safe while other threads load or plan, and so hold our locks, LLVM's or Python's import locks."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tenonrt._support.platform import register_fork_hooks

_RUN_TIMEOUT_SECONDS = 0.05
_POLL_SECONDS = 0.005

_fork_lock = threading.RLock()
"""Held during a fork, but not while the fork waits for critical sections to end."""
_pending_forks: set[int] = set()
"""The ids of the threads that are waiting to fork."""
_section_locks: dict[int, threading.Lock] = {}
"""For each thread inside `defer_fork`, a lock that it holds until it leaves."""
_lock_hooks: list[Callable[[], None]] = []


@contextmanager
def defer_fork(*, in_run: bool = False) -> Iterator[None]:
    """A critical section: a fork by another thread waits until it ends. Any number of threads may be in one.

    A pending fork goes first, so that a stream of loads cannot starve it. That fork may be waiting for a long load,
    so with `in_run` the section waits for it only briefly.
    """
    thread_id = threading.get_ident()
    if thread_id in _section_locks:
        yield
        return
    deadline = time.monotonic() + _RUN_TIMEOUT_SECONDS
    while _pending_forks - {thread_id} and not (in_run and time.monotonic() > deadline):
        time.sleep(_POLL_SECONDS)
    section_lock = threading.Lock()
    with section_lock:
        try:
            with _fork_lock:
                _section_locks[thread_id] = section_lock
            yield
        finally:
            _section_locks.pop(thread_id, None)


def register_lock_hook(hook: Callable[[], None]) -> None:
    """Calls `hook` before each fork, once the critical sections have ended, so that it may take locks that they use."""
    _lock_hooks.append(hook)


def _acquire_before_fork() -> None:
    _wait_for_sections()
    for hook in _lock_hooks:
        hook()


def _wait_for_sections() -> None:
    """A plugin that forks inside a critical section does not wait, since the other threads may be waiting for it."""
    if threading.get_ident() in _section_locks:
        return
    _pending_forks.add(threading.get_ident())
    while True:
        for section_lock in _section_locks.copy().values():
            with section_lock:
                pass
        _fork_lock.acquire()
        if not _section_locks:
            return
        _fork_lock.release()


def _release_in_parent() -> None:
    if threading.get_ident() not in _section_locks:
        _pending_forks.discard(threading.get_ident())
        _fork_lock.release()


def _reset_in_child() -> None:
    global _fork_lock
    _fork_lock = threading.RLock()
    _pending_forks.clear()
    for thread_id in _section_locks.keys() - {threading.get_ident()}:
        del _section_locks[thread_id]


# The latest hook runs first, so the modules imported above take their locks only after this hook has waited.
register_fork_hooks(before=_acquire_before_fork, after_in_parent=_release_in_parent, after_in_child=_reset_in_child)
