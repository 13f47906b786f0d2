"""`tenonrt cache`: the size of the caches on disk, and their removal."""

from contextlib import suppress
from typing import Any

from tenonrt.plugin import CACHE_NAMES, get_cache_size_limit, list_cache_files, locate_cache

_MIB = 1 << 20


def clear_caches() -> None:
    """Removes only entries. Sessions that use one keep working. Raises `OSError` if one cannot be removed."""
    for name in CACHE_NAMES:
        with suppress(FileNotFoundError):
            for file in list_cache_files(locate_cache(name)):
                file.path.unlink(missing_ok=True)


def describe_caches() -> dict[str, dict[str, Any]]:
    return {name: _describe_cache(name) for name in CACHE_NAMES}


def print_report(report: dict[str, dict[str, Any]]) -> None:
    for name, cache in report.items():
        size = f"{cache['bytes'] / _MIB:,.1f} of {cache['limit_bytes'] // _MIB:,} MiB"
        print(f"{name}: {cache['entries']} entries, {size}, in {cache['directory']}")


def _describe_cache(name: str) -> dict[str, Any]:
    directory = locate_cache(name)
    files = list_cache_files(directory) if directory.exists() else []
    return {
        "directory": str(directory),
        "entries": len(files),
        "bytes": sum(file.size for file in files),
        "limit_bytes": get_cache_size_limit(name),
    }
