"""A background thread that ages the arenas' chunks, and exits when no arena has a releasable chunk."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from tenonrt._support.platform import register_fork_hooks, trim_heap

SECONDS_PER_TICK = 1.0


class _Reclaimer:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ticks: set[weakref.WeakMethod[Callable[[], bool]]] = set()
        self._thread: threading.Thread | None = None

    def add(self, tick: Callable[[], bool]) -> None:
        """Calls the bound method `tick` each second, until it returns False or its object is collected."""
        with self._lock:
            self._ticks.add(weakref.WeakMethod(tick))
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run_ticks, name="tenonrt-reclaimer", daemon=True)
                with suppress(RuntimeError):  # If the system allows no more threads, only runs free chunks.
                    self._thread.start()

    def _run_ticks(self) -> None:
        while True:
            time.sleep(SECONDS_PER_TICK)
            with self._lock:
                ticks = self._ticks
                self._ticks = set()
            active_ticks = set(filter(_call_tick, ticks))
            if len(active_ticks) < len(ticks):
                trim_heap()
            with self._lock:
                self._ticks |= active_ticks
                if not self._ticks:
                    self._thread = None
                    return


def _call_tick(reference: weakref.WeakMethod[Callable[[], bool]]) -> bool:
    tick = reference()
    return tick is not None and tick()


RECLAIMER = _Reclaimer()
register_fork_hooks(after_in_child=RECLAIMER.__init__)  # type: ignore[misc]
