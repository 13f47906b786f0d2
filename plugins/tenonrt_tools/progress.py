"""A status line for an operation that may take seconds."""

import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tenonrt_tools.terminal import escape_unprintable

_INTERVAL_SECONDS = 1
_MAX_LABEL_LENGTH = 60  # A carriage return cannot overwrite a line that has wrapped.


@contextmanager
def show_elapsed_time(label: str) -> Iterator[None]:
    """If stderr is a terminal, shows `label` and the elapsed time from the first second on. It then erases the line."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    finished = threading.Event()
    arguments = escape_unprintable(label)[:_MAX_LABEL_LENGTH], finished
    thread = threading.Thread(target=_update_line, args=arguments, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _update_line(label: str, finished: threading.Event) -> None:
    line = ""
    for interval_count in itertools.count(1):
        if finished.wait(_INTERVAL_SECONDS):
            break
        line = f"{label}: {interval_count * _INTERVAL_SECONDS:.0f} s"
        print(line, end="\r", file=sys.stderr, flush=True)
    if line:
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)
