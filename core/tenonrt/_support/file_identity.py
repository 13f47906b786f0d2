"""Detects that a file has changed. It reads the file only if its metadata has changed."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from operator import attrgetter
from typing import NamedTuple

type FileIdentity = tuple[int, ...]

_SECOND_NS = 1_000_000_000
_CLOCK_TICK_NS = 20_000_000
"""An upper bound on the tick of the kernel's clock for timestamps."""
_MAX_EAGER_HASH_BYTES = 1 << 20
"""Hashing a larger file would slow its load."""
_BLOCK_COUNT = 16
"""A thread that hashes during a load waits for the GIL twice for each block, for up to 5 ms. So blocks are large."""
_MIN_BLOCK_BYTES = 64 << 10
_MAX_BLOCK_BYTES = 8 << 20

get_status_identity = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
"""From an `os.stat_result` to a `FileIdentity`. It ends with the ctime, which no user can set."""


class FileFingerprint(NamedTuple):
    path: str
    identity: FileIdentity | None
    size: int
    digest: bytes | None
    """None if it is deferred, or if the file could not be read, or changed while it was read."""
    is_deferred: bool = False
    """Whether the file is yet to be hashed. Until then, only an equal `identity` proves that it is unchanged."""


def get_absolute_path(path: str | os.PathLike[str]) -> str:
    """Unlike `os.path.abspath`, it keeps "..", which may follow a symbolic link. `pathlib` is slow to import."""
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd(), path)
    drive, root, tail = os.path.splitroot(os.fspath(path))
    return drive + root + os.sep.join(name for name in tail.split(os.sep) if name not in ("", os.curdir))


def fingerprint_loaded_file(path: str, load_start_ns: int) -> FileFingerprint:
    """For a file that was read after the wall-clock time `load_start_ns`. It defers the digest of a large file.

    If the file has changed since then, what was read is unknown, and the result matches no file.
    """
    with suppress(OSError):
        status = os.stat(path)
        identity = get_status_identity(status)
        if not load_start_ns < status.st_ctime_ns <= time.time_ns():
            deferred = FileFingerprint(path, identity, status.st_size, None, is_deferred=True)
            return deferred if status.st_size > _MAX_EAGER_HASH_BYTES else complete_fingerprint(deferred)
    return FileFingerprint(path, None, 0, None)


def _hash_file(path: str) -> FileFingerprint:
    import hashlib

    identity = get_file_identity(path)
    with suppress(OSError), open(path, "rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        digest = hashlib.sha256()
        for block in _read_blocks(stream, size):
            digest.update(block)
        if get_file_identity(path) == identity:
            return FileFingerprint(path, identity, size, digest.digest())
    return FileFingerprint(path, identity, 0, None)


def complete_fingerprint(file: FileFingerprint) -> FileFingerprint:
    """Returns it with a digest of the whole file. Raises `OSError` if it has none, or if the identity has changed."""
    completed = _hash_file(file.path) if file.is_deferred else file
    if completed.digest is None or completed.identity != file.identity:
        raise OSError(f"{file.path!r} has changed")
    return completed


def validate_fingerprint(expected: FileFingerprint) -> FileFingerprint:
    """Returns it with the file's present identity. Raises `OSError` if the contents have changed.

    `chmod`, a new hard link and a copy, as in a container image, change only the identity, so then the digest decides.
    Without one they count as changes, since an edit that restores the mtime leaves the same metadata.
    """
    path = expected.path
    if get_file_identity(path) == expected.identity and os.access(path, os.R_OK):
        return expected
    if expected.digest and os.stat(path).st_size == expected.size:
        wait_until_settled(path)
        actual = _hash_file(path)
        if actual.digest == expected.digest:
            return actual
    raise OSError(f"{path!r} has changed")


def _read_blocks(stream: BufferedReader, size: int) -> Iterator[memoryview]:
    """Each block is valid until the next is read."""
    buffer = memoryview(bytearray(min(max(size // _BLOCK_COUNT, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)))
    while byte_count := stream.readinto(buffer):
        yield buffer[:byte_count]


def get_file_identity(path: str) -> FileIdentity | None:
    """Returns None if there is no such file."""
    try:
        return get_status_identity(os.stat(path))
    except (OSError, ValueError):
        return None


def is_unchanged_since(path: str, time_ns: int) -> bool:
    """Returns whether the file, and any symbolic link at `path`, last changed at least one tick before `time_ns`.

    A second write within one tick leaves the timestamps equal, so the identity of a newer file proves nothing.
    """
    for change_ns in (os.stat(path).st_ctime_ns, os.lstat(path).st_ctime_ns):
        has_whole_seconds = change_ns % _SECOND_NS == 0
        if change_ns + (2 * _SECOND_NS if has_whole_seconds else _CLOCK_TICK_NS) > time_ns:
            return False
    return True


def wait_until_settled(path: str) -> None:
    """Waits for one tick if the file has just been written, so that `is_unchanged_since` can hold for it."""
    with suppress(OSError):
        if not is_unchanged_since(path, time.time_ns()):
            time.sleep(_CLOCK_TICK_NS / _SECOND_NS)
