"""Overlaps a call that releases the GIL, such as hashing a file, with the Python work of a load."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress


class BackgroundCall[Result]:
    """Starts `function` on a new thread. It must be safe to repeat, since `get_result` does so if that fails."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._results: list[Result] = []
        self._thread = threading.Thread(target=self._store_result, name="tenonrt-loader", daemon=True)
        with suppress(RuntimeError):  # At a thread limit, or at shutdown.
            self._thread.start()

    def wait_until_done(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def get_result(self) -> Result:
        self.wait_until_done()
        return self._results[0] if self._results else self._function()

    def _store_result(self) -> None:
        with suppress(Exception):
            self._results.append(self._function())
