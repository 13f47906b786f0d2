"""Opens and removes the files of the plan cache. `entry_publisher` writes them."""

from __future__ import annotations

import os
from contextlib import ExitStack, suppress

import numpy as np

from tenonrt._cache.entry_file import EntryReader
from tenonrt._support.cache_root import DIRECTORY_VARIABLE, find_untrusted_reason, get_cache_root
from tenonrt._support.platform import map_file

CACHE_NAME = "plans"


def open_entry(name: str) -> EntryReader:
    """Raises `OSError` if there is no entry, or if a user could write it who is not this one or a trusted root."""
    with ExitStack() as stack:
        directory = os.open(os.path.join(get_cache_root(), CACHE_NAME), os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, directory)
        _require_trusted(os.fstat(directory), "its directory")
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        stack.callback(os.close, descriptor)
        status = os.fstat(descriptor)
        _require_trusted(status, "it")
        with suppress(OSError):
            os.utime(descriptor)  # Eviction goes by modification time.
        return EntryReader(np.frombuffer(map_file(descriptor, status.st_size), np.uint8))


def remove_entry(name: str) -> None:
    with suppress(OSError):
        os.unlink(os.path.join(get_cache_root(), CACHE_NAME, name))


def _require_trusted(status: os.stat_result, subject: str) -> None:
    cause = find_untrusted_reason(status, trusts_root=bool(os.environ.get(DIRECTORY_VARIABLE)))
    if cause:
        raise PermissionError(f"{subject} {cause}")
