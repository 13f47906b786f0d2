"""Creates and bounds the caches on disk. Losing an entry costs only a compile."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tenonrt._support.cache_root import DIRECTORY_VARIABLE, find_untrusted_reason, get_cache_root
from tenonrt.errors import InvalidArgument

_SIZE_LIMITS = {"code": ("TENONRT_CACHE_MIB", 256), "plans": ("TENONRT_PLAN_CACHE_MIB", 16384)}
"""For each cache, the variable that bounds it, and its default in MiB."""
CACHE_NAMES = tuple(_SIZE_LIMITS)
_ENTRY_OR_TEMPORARY_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")


class CacheFile(NamedTuple):
    last_used_ns: int
    size: int
    path: Path


def locate_cache(name: str) -> Path:
    """Raises `OSError` if no directory is named and the user has no home directory."""
    return Path(get_cache_root(), name)


def get_cache_directory(name: str, mode: int = 0o700) -> Path:
    """Creates the directory if needed. Its files get executed, so it raises `OSError` if another user can write it."""
    try:
        directory = locate_cache(name)
        directory.mkdir(mode=mode, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError as error:
        _log_once(logging.INFO, f"The cache is not used: {error}. Set {DIRECTORY_VARIABLE} to a writable directory.")
        raise
    cause = find_untrusted_reason(status)
    if cause is None:
        return directory
    message = (
        f"The cache {str(directory)!r} is not used, because it {cause}. Every process compiles again. "
        f"Give it to this user with the mode 700, or set {DIRECTORY_VARIABLE}."
    )
    _log_once(logging.WARNING, message)
    raise PermissionError(message)


def get_cache_size_limit(name: str) -> int:
    """In bytes."""
    variable, default_mib = _SIZE_LIMITS[name]
    text = os.environ.get(variable) or str(default_mib)
    if not re.fullmatch("[0-9]{1,12}", text):
        raise InvalidArgument(f"{variable} must be a whole number of MiB, or 0 to write no code to disk, not {text!r}.")
    return int(text) << 20


def list_cache_files(directory: Path) -> list[CacheFile]:
    """Returns the entries and the temporary files, most recently used first, but no other file."""
    files = []
    for name in filter(_ENTRY_OR_TEMPORARY_NAME.fullmatch, os.listdir(directory)):
        with suppress(FileNotFoundError):  # Another process may be evicting.
            path = directory / name
            status = path.stat()
            files.append(CacheFile(status.st_mtime_ns, status.st_size, path))
    return sorted(files, reverse=True)


def evict_cache_files(directory: Path, max_bytes: int) -> None:
    """Removes the least recently used files until the others have at most `max_bytes`."""
    total_bytes = 0
    for file in list_cache_files(directory):
        total_bytes += file.size
        if total_bytes > max_bytes:
            with suppress(OSError):
                file.path.unlink()


@cache
def _log_once(level: int, message: str) -> None:
    logging.getLogger("tenonrt.cache").log(level, "%s", message)
