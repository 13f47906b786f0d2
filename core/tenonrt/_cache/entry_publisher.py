"""Writes the files of the plan cache. They are read-only and replaced by rename, so a mapping is safe."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tenonrt._cache.entry_file import BlockReference, EntryWriter
from tenonrt._cache.entry_store import CACHE_NAME
from tenonrt._support.cache_directory import (
    evict_cache_files,
    get_cache_directory,
    get_cache_size_limit,
)
from tenonrt._support.cache_root import DIRECTORY_VARIABLE
from tenonrt._support.platform import get_user_id

_MAX_RESERVED_BYTES = 4 << 30
"""A write leaves this much of the file system free, or a tenth of it if that is less."""


def get_size_limit() -> int:
    """An entry holds machine code, so none is written if the code cache is read-only."""
    return get_cache_size_limit(CACHE_NAME) if get_cache_size_limit("code") else 0


def create_directory() -> Path:
    """Raises `OSError` unless entries can be written."""
    directory = get_cache_directory(CACHE_NAME, 0o755 if _may_share() else 0o700)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"{str(directory)!r} is read-only")
    return directory


def publish_entry(path: Path, writer: EntryWriter, root: BlockReference, model_paths: Iterable[str]) -> None:
    """Raises `OSError`, and leaves no file, if the entry does not fit or cannot be written."""
    directory = path.parent
    size_limit = get_size_limit()
    if writer.size > size_limit:
        raise OSError(f"its {writer.size} bytes exceed the cache's limit of {size_limit}")
    evict_cache_files(directory, size_limit - writer.size)
    usage = shutil.disk_usage(directory)
    if usage.free - writer.size < min(usage.total // 10, _MAX_RESERVED_BYTES):
        raise OSError(f"its {writer.size} bytes would leave too little of the {usage.free} that are free")
    mode = 0o444 if _may_share() and all(map(_is_public, model_paths)) else 0o400
    temporary_path = directory / f"{path.name}.{os.urandom(8).hex()}"
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as stream:
            writer.write(stream, root)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _may_share() -> bool:
    """Root builds a named cache for other users, as in a container image."""
    return get_user_id() == 0 and bool(os.environ.get(DIRECTORY_VARIABLE))


def _is_public(model_path: str) -> bool:
    """Returns whether every user can read the file, so that an entry with its weights discloses nothing."""
    path = Path(model_path).resolve()
    is_reachable = all(directory.stat().st_mode & stat.S_IXOTH for directory in path.parents)
    return is_reachable and bool(path.stat().st_mode & stat.S_IROTH)
