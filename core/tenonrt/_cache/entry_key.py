"""Decides whether a load may use the plan cache, and whether an entry is valid for it.

An entry's name hashes what selects it: the model's path, the options and the processor. Its `Dependencies` are what
may change under one name, so that a stale entry is replaced and does not accumulate.
"""

from __future__ import annotations

import dataclasses
import os
import stat
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tenonrt._cache import environment
from tenonrt._cache.environment import Installation, SourceFingerprint
from tenonrt._formats.data_directory import resolve_data_directory
from tenonrt._support.file_identity import FileFingerprint, validate_fingerprint
from tenonrt._support.hashing import sha256
from tenonrt._support.platform import describe_processor
from tenonrt.options import SessionOptions

if TYPE_CHECKING:
    from tenonrt._planning.provider_selection import ProviderRequests

DISABLE_PLAN_CACHE_KEY = "tenonrt.disable_plan_cache"
_COMPILING_SWITCHES = ("session.record_ep_graph_assignment_info", "session.share_weights")
_LOGGING_OPTIONS = ("logid", "log_severity_level", "log_verbosity_level")
_VARIABLES = ("TENONRT_DISABLED_PLUGINS", "TENONRT_STRICT_COMPILE")


class Dependencies(NamedTuple):
    installation: Installation
    sources: SourceFingerprint
    files: Sequence[FileFingerprint]
    """The model's own file, and then its data files."""


def compute_entry_name(
    path: str, options: SessionOptions, requests: ProviderRequests, disabled_passes: Collection[str]
) -> str | None:
    """Returns None if the load must not use the cache. `path` is absolute."""
    if requires_compile(options) or options.get_config_entry(DISABLE_PLAN_CACHE_KEY) == "1":
        return None
    try:
        status = os.stat(path)
        processor = describe_processor()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or status.st_nlink == 0:  # A file in memory may hold a decrypted model.
        return None
    options = resolve_data_directory(options)
    names = [field.name for field in dataclasses.fields(options) if field.name not in _LOGGING_OPTIONS]
    parts = (
        path,
        [(name, getattr(options, name)) for name in names],
        requests,
        sorted(map(repr, disabled_passes)),
        list(map(os.environ.get, _VARIABLES)),
        processor,
        sys.version,
        sys.prefix,
    )
    return sha256(ascii(parts).encode()).hexdigest()


def scan_installation() -> Installation:
    return environment.scan_installation(tuple(map(str, sys.path)))


def has_loaded_other_plugins(installation: Installation) -> bool:
    """The process may have loaded its plugins from another `sys.path`."""
    return "tenonrt._plugins.registry" in sys.modules and not environment.matches_registry(installation)


def validate_dependencies(dependencies: Dependencies) -> list[FileFingerprint]:
    """Returns the model's files with their present identities. Raises `OSError`, with the cause, if they are stale."""
    installation = scan_installation()
    if dependencies.installation != installation or has_loaded_other_plugins(installation):
        raise OSError("the installed packages have changed")
    if not environment.are_sources_unchanged(dependencies.sources):
        raise OSError("the source of tenonrt or of a plugin has changed")
    return list(map(validate_fingerprint, dependencies.files))


def requires_compile(options: SessionOptions) -> bool:
    """No key covers a caller's code or tensors, and some options ask for the side effects of a compile."""
    if options.has_libraries or options.initializers or options.external_initializers or options.data_files:
        return True
    if options.enable_profiling or options.optimized_model_filepath:
        return True
    if options.get_config_entry("tenonrt.dump_ir_directory"):
        return True
    return any(options.get_config_entry(key) == "1" for key in _COMPILING_SWITCHES)
