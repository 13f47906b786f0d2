"""Fingerprints the installed code, on which a plan depends.

A warm load must import no plugin, and `importlib.metadata` is slow to import, so this module reads the files itself.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from types import FunctionType, ModuleType
from typing import NamedTuple

from tenonrt._plugins.lazy_registry import load_registry
from tenonrt._support.file_identity import get_status_identity, is_unchanged_since

_IMPORT_TIME_NS = time.time_ns()
"""`import tenonrt` imports this module, before any plugin."""
_INSTALL_DIRECTORIES = frozenset(["site-packages", "dist-packages"])
_MAX_HASHED_BYTES = 4 << 20
_DEFINITION_TYPES = (type, FunctionType)


class Installation(NamedTuple):
    distributions: tuple[str, ...]
    """The names, with versions, of the metadata directories on `sys.path`."""
    entry_points: frozenset[tuple[str, str]]
    """The name and the module of each plugin."""


class SourceFingerprint(NamedTuple):
    packages: tuple[str, ...]
    digest: bytes
    identities: tuple[object, ...] | None
    """Each file's path and metadata. None if one was too new for its timestamps to show a later change."""


@cache
def scan_installation(search_path: tuple[str, ...]) -> Installation:
    distributions = []
    entry_points: set[tuple[str, str]] = set()
    for directory in search_path:
        with suppress(OSError):
            for name in sorted(os.listdir(directory or ".")):
                if name.endswith((".dist-info", ".egg-info")):
                    distributions.append(name)
                    entry_points.update(_read_entry_points(os.path.join(directory, name, "entry_points.txt")))
    return Installation(tuple(dict.fromkeys(distributions)), frozenset(entry_points))


def matches_registry(installation: Installation) -> bool:
    """Returns whether the process's plugins are those of `installation`, and have all loaded. It loads them."""
    registry = load_registry()
    entry_points = {(plugin.entry_point.name, plugin.entry_point.value) for plugin in registry.plugins}
    return entry_points == installation.entry_points and not registry.failures


def fingerprint_loaded_sources(installation: Installation) -> SourceFingerprint:
    """Raises `OSError` if a file is newer than this process, which may then be running other code than it holds."""
    packages = _find_source_packages(installation)
    digest = hash_sources(packages)
    identities = _identify_sources(packages)
    is_settled = True
    for package in packages:
        for _, path in _list_source_files(package):
            if os.stat(path).st_ctime_ns >= _IMPORT_TIME_NS:
                raise OSError(f"{path!r} has changed since this process imported tenonrt")
            is_settled = is_settled and is_unchanged_since(path, _IMPORT_TIME_NS)
    return SourceFingerprint(packages, digest, identities if is_settled else None)


def are_sources_unchanged(expected: SourceFingerprint) -> bool:
    """It reads the files only if their identities differ, as they do in each container of an image."""
    packages = expected.packages
    return _identify_sources(packages) == expected.identities or hash_sources(packages) == expected.digest


@cache
def hash_sources(packages: tuple[str, ...]) -> bytes:
    """A large binary counts by its mtime."""
    import hashlib

    digest = hashlib.sha256()
    for package in packages:
        for name, path in _list_source_files(package):
            with open(path, "rb", buffering=0) as stream:
                status = os.fstat(stream.fileno())
                contents = stream.read() if status.st_size <= _MAX_HASHED_BYTES else b"%d" % status.st_mtime_ns
            digest.update(b"%s\0%d\0%s" % (os.fsencode(name), status.st_size, contents))
    return digest.digest()


@cache
def _identify_sources(packages: tuple[str, ...]) -> tuple[object, ...]:
    paths = [path for package in packages for _, path in _list_source_files(package)]
    return tuple(zip(paths, map(get_status_identity, map(os.stat, paths))))


def _read_entry_points(path: str) -> Iterator[tuple[str, str]]:
    try:
        with open(path, "rb", buffering=0) as stream:
            text = stream.read().decode(errors="replace")
    except OSError:
        return
    for line in text.partition("[tenonrt]")[2].partition("\n[")[0].splitlines():
        name, separator, value = line.partition("=")
        if separator:
            yield name.strip(), value.strip()


@cache
def _find_source_packages(installation: Installation) -> tuple[str, ...]:
    """Returns tenonrt's and the plugins' top-level packages, and those that they import and no version describes."""
    modules: dict[str, list[ModuleType]] = {}
    for name, module in sys.modules.copy().items():
        if isinstance(module, ModuleType):
            modules.setdefault(name.partition(".")[0], []).append(module)
    packages = {"tenonrt", *(value.partition(":")[0].partition(".")[0] for _, value in installation.entry_points)}
    pending = list(packages)
    while pending:
        imported = _list_imported_packages(modules.get(pending.pop(), ()))
        for package in (imported & modules.keys()) - packages - sys.stdlib_module_names:
            path = getattr(sys.modules.get(package), "__file__", None)
            if path and (package.startswith("tenonrt") or _INSTALL_DIRECTORIES.isdisjoint(path.split(os.sep))):
                packages.add(package)
                pending.append(package)
    return tuple(sorted(packages))


def _list_imported_packages(modules: Sequence[ModuleType]) -> set[str]:
    values = [value for module in modules for value in list(vars(module).values())]
    module_names = {value.__name__ for value in values if isinstance(value, ModuleType)}
    module_names |= {str(value.__module__) for value in values if isinstance(value, _DEFINITION_TYPES)}
    return {name.partition(".")[0] for name in module_names}


def _list_source_files(package: str) -> Iterator[tuple[str, str]]:
    """Yields each file's name within `package`, and its path. It imports nothing."""
    spec = importlib.util.find_spec(package)
    if spec is None or not (spec.submodule_search_locations or spec.origin):
        raise FileNotFoundError(f"the package {package!r} has no files")
    if not spec.submodule_search_locations:
        yield package, str(spec.origin)
    for root in spec.submodule_search_locations or ():
        if not os.path.isdir(root):
            raise NotADirectoryError(f"the package {package!r} is in an archive")
        for path in _walk_files(root):
            yield package + path.removeprefix(root), path


def _walk_files(directory: str) -> list[str]:
    """Returns the paths in a fixed order. Like `os.walk`, it does not follow a link to a directory."""
    paths = []
    for entry in sorted(os.scandir(directory), key=attrgetter("name")):
        if not entry.is_dir():
            paths.append(entry.path)
        elif entry.name != "__pycache__" and not entry.is_symlink():
            paths += _walk_files(entry.path)
    return paths
