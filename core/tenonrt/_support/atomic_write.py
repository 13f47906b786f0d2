"""Atomic file replacement: write a hidden temporary file, sync it to disk, then rename it over the target."""

from __future__ import annotations

import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tenonrt._support.platform import sync_file


class TemporaryFiles:
    """Creates temporary files beside their targets. On exit it removes those that were not renamed."""

    def __init__(self) -> None:
        self._paths: list[Path] = []

    def __enter__(self) -> TemporaryFiles:
        return self

    def __exit__(self, *exception_info: object) -> None:
        for path in self._paths:
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def open(self, target: Path) -> Iterator[tuple[Path, BinaryIO]]:
        """Yields the path and the stream of a new temporary file that has the permissions of `target`."""
        path = self._make_path(target)
        with path.open("xb") as stream:
            with suppress(OSError):
                shutil.copymode(target, path)
            yield path, stream
            sync_file(stream)

    def duplicate(self, source: Path, target: Path) -> Path:
        """Returns a temporary file for `target` that has the contents of `source`."""
        path = self._make_path(target)
        try:
            path.hardlink_to(source)
        except OSError:  # Not every file system has hard links.
            with self.open(target) as (path, stream), source.open("rb") as source_stream:
                shutil.copyfileobj(source_stream, stream)
        return path

    @contextmanager
    def keep_on_error(self, path: Path) -> Iterator[None]:
        """Keeps the temporary file `path` if the block raises, since a file that was already renamed may need it."""
        self._paths.remove(path)
        yield
        self._paths.append(path)

    def _make_path(self, target: Path) -> Path:
        path = target.with_name(f".{target.name.lstrip('.')[:50]}.{secrets.token_hex(8)}")
        self._paths.append(path)
        return path


def resolve_target(path: Path) -> Path | None:
    """Returns the regular file, existing or not, that opening `path` would write. None stands for any other type.

    Renaming onto `path` itself would replace a symbolic link, a pipe or a device.
    """
    # Unlike `resolve`, `stat` raises for a loop of links, and for a link that the OS forbids this user to follow.
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            return None
    return path.resolve()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replaces the file `path` atomically, following symbolic links. A pipe or a device is written directly."""
    target = resolve_target(path)
    if target is None:
        with path.open("wb") as stream:
            yield stream
        return
    with TemporaryFiles() as temporary_files:
        with temporary_files.open(target) as (temporary_path, stream):
            yield stream
        temporary_path.replace(target)
