"""A fair, interruptible lock for long operations such as a compile."""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tenonrt._config.run_context import current_run
from tenonrt._support.fork_safety import register_lock_hook
from tenonrt._support.platform import register_fork_hooks

_POLL_SECONDS = 0.02
_all_locks: weakref.WeakSet[InterruptibleLock] = weakref.WeakSet()
_fork_locks: list[InterruptibleLock] = []
_held_for_fork = threading.local()


class InterruptibleLock:
    """A reentrant lock that threads get in order of arrival. `terminate` ends a run's wait for it.

    Its state changes in atomic steps, so an exception from a signal handler cannot leave it held. In a child of `fork`,
    only the forking thread can still hold it.
    """

    def __init__(self, *, blocks_fork: bool = False) -> None:
        """With `blocks_fork`, every fork acquires it, so its holder must never wait for a fork. It is never freed."""
        self._queue: dict[int, threading.Event] = {}
        """The holder and then the waiters, by thread identifier. Each sets its event when it leaves."""
        _all_locks.add(self)
        if blocks_fork:
            _fork_locks.append(self)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Raises `Fail`, without entering the block, if the current run is terminated."""
        thread = threading.get_ident()
        if thread in self._queue:
            self._wait_for_turn(thread)  # A signal handler may have interrupted the outer wait.
            yield
            return
        try:
            self._queue[thread] = threading.Event()
            self._wait_for_turn(thread)
            yield
        finally:
            released = self._queue.pop(thread, None)
            if released is not None:
                released.set()

    def _wait_for_turn(self, thread: int) -> None:
        while True:
            current_run.get().check()
            holder, released = next(iter(self._queue.copy().items()))
            if holder == thread:
                return
            released.wait(_POLL_SECONDS)

    def _drop_other_threads(self) -> None:
        thread = threading.get_ident()
        self._queue = {thread: threading.Event()} if thread in self._queue else {}


def _acquire_for_fork() -> None:
    _held_for_fork.stack = ExitStack()
    for lock in _fork_locks:  # The empty context has no run, so `terminate` cannot end this wait.
        contextvars.Context().run(_held_for_fork.stack.enter_context, lock.hold())


def _release_after_fork() -> None:
    _held_for_fork.stack.close()


def _reset_in_child() -> None:
    for lock in _all_locks:
        lock._drop_other_threads()
    _release_after_fork()


register_lock_hook(_acquire_for_fork)
register_fork_hooks(after_in_parent=_release_after_fork, after_in_child=_reset_in_child)
