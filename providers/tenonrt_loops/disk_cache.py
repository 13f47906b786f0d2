"""A size-limited cache of compiled code on disk, for any provider. Losing an entry costs only a compile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from tenonrt.plugin import evict_cache_files, get_cache_directory, get_cache_size_limit

_CACHE_NAME = "code"
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_EVICTIONS_PER_LIMIT = 16
"""Each eviction frees this fraction of the size limit, so that most writes need not list the directory."""
_free_bytes: dict[Path, int] = {}
"""For each cache directory, the bytes that this process may write before it evicts again."""


def load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """The cached result of `build`. `key` is a hexadecimal SHA-256 of everything that the result depends on."""
    code = read_entry(key)
    if code is None:
        code = build()
        write_entry(key, code)
    return code


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_entry(key: str) -> bytes | None:
    """None if the entry is missing or corrupt."""
    try:
        path = get_cache_directory(_CACHE_NAME) / key
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by modification time.
    code = entry[_CHECKSUM_SIZE:]
    return code if entry[:_CHECKSUM_SIZE] == _compute_checksum(key, code) else None


def write_entry(key: str, code: bytes) -> None:
    """Replaces the entry atomically. The checksum detects a write lost in a crash, so it needs no `fsync`."""
    entry = _compute_checksum(key, code) + code
    size_limit = get_cache_size_limit(_CACHE_NAME)
    if len(entry) > size_limit:
        return
    with contextlib.suppress(OSError):
        directory = get_cache_directory(_CACHE_NAME)
        _reserve_bytes(directory, len(entry), size_limit)
        temporary_path = directory / f"{key}.{secrets.token_hex(8)}"
        try:
            temporary_path.write_bytes(entry)
            temporary_path.replace(directory / key)
        finally:
            temporary_path.unlink(missing_ok=True)


def _reserve_bytes(directory: Path, byte_count: int, size_limit: int) -> None:
    free_bytes = _free_bytes.get(directory, 0)
    if free_bytes < byte_count:
        free_bytes = max(size_limit // _EVICTIONS_PER_LIMIT, byte_count)
        evict_cache_files(directory, size_limit - free_bytes)
    _free_bytes[directory] = free_bytes - byte_count
