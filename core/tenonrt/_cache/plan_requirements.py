"""What the plans in a compiled model require of a process and of a session, as JSON.

Unlike a cache entry's key, it omits paths, thread counts and unrelated packages, which differ in a deployment.
"""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tenonrt._cache import entry_key, environment
from tenonrt._cache.processor_features import TARGET_FEATURES, list_host_features
from tenonrt._formats.compiled_name import FORMAT_KEY
from tenonrt._formats.data_directory import DATA_DIRECTORY
from tenonrt._planning.provider_selection import ProviderRequests
from tenonrt.options import SessionOptions

TARGET_KEY = "tenonrt.target"
_RUN_TIME_OPTIONS = frozenset(
    """logid log_severity_level log_verbosity_level intra_op_num_threads inter_op_num_threads use_per_session_threads
    enable_cpu_mem_arena enable_mem_pattern profile_file_prefix""".split()
)
"""No plan depends on these."""
_RUN_TIME_ENTRIES = frozenset(
    [
        FORMAT_KEY,
        DATA_DIRECTORY,
        TARGET_KEY,
        entry_key.DISABLE_PLAN_CACHE_KEY,
        "session.log_id",
        "session.intra_op.allow_spinning",
        "session.inter_op.allow_spinning",
        *(f"session.{name}" for name in _RUN_TIME_OPTIONS),
    ]
)


@dataclasses.dataclass(frozen=True)
class PlanConfig:
    """The arguments of a session, and the release that runs it."""

    release: str
    options: SessionOptions
    requests: ProviderRequests
    disabled_passes: Collection[str]


def describe_requirements(config: PlanConfig, fallback_names: Sequence[str], target: str | None) -> dict[str, Any]:
    """`fallback_names` are the default providers. Raises `OSError` if the loaded code is not the installed code."""
    installation = entry_key.scan_installation()
    if not environment.matches_registry(installation):
        raise OSError("a plugin has failed to load, or is not among the installed ones")
    sources = environment.fingerprint_loaded_sources(installation)
    return {
        "settings": _describe_settings(config, fallback_names),
        "fallback_providers": fallback_names,
        "features": sorted(TARGET_FEATURES[target] if target else list_host_features()),
        "packages": sources.packages,
        "source_digest": sources.digest.hex(),
    }


def find_unmet_requirement(requirements: Any, config: PlanConfig) -> str | None:
    """Returns why the plans must not be used, or None. `requirements` may come from any release."""
    try:
        return _compare_requirements(requirements, config)
    except (KeyError, TypeError, AttributeError):
        return "another release of tenonrt has compiled it"
    except (OSError, ImportError, ValueError) as error:
        return str(error)


def _compare_requirements(requirements: Mapping[str, Any], config: PlanConfig) -> str | None:
    expected = requirements["settings"]
    actual = _describe_settings(config, requirements["fallback_providers"])
    for name in {**actual, **expected}:
        if expected.get(name) != actual.get(name):
            return f"it was compiled with {name} {expected.get(name)!r}, but this session has {actual.get(name)!r}"
    if entry_key.requires_compile(config.options):
        return "this session has operator libraries or initializers of its own"
    missing_features = set(requirements["features"]) - list_host_features()
    if missing_features:
        return f"this processor lacks {', '.join(sorted(missing_features))}"
    if entry_key.has_loaded_other_plugins(entry_key.scan_installation()):
        return "the loaded plugins differ from the installed ones"
    if environment.hash_sources(tuple(requirements["packages"])).hex() != requirements["source_digest"]:
        return "the source of tenonrt or of a plugin differs"
    return None


def _describe_settings(config: PlanConfig, fallback_names: Sequence[str]) -> dict[str, Any]:
    """Everything that must be equal. A key names its value in a warning."""
    options = config.options
    settings: dict[str, Any] = {
        "tenonrt": config.release,
        "Python": sys.implementation.cache_tag + getattr(sys, "abiflags", ""),
        "NumPy": ".".join(np.__version__.split(".")[:2]),
        "the platform": f"{sys.platform} {platform.machine()}",
        "the plugins": sorted(entry_key.scan_installation().entry_points),
        "TENONRT_DISABLED_PLUGINS": os.environ.get("TENONRT_DISABLED_PLUGINS", ""),
        "the providers": [
            (name, config.requests.get(name, {})) for name in {**config.requests, **dict.fromkeys(fallback_names)}
        ],
        "disabled_optimizers": sorted(map(str, config.disabled_passes)),
    }
    for field in dataclasses.fields(options):
        if field.compare and not field.name.startswith("_") and field.name not in _RUN_TIME_OPTIONS:
            settings[field.name] = getattr(options, field.name)
    settings.update((key, value) for key, value in options.config_entries.items() if key not in _RUN_TIME_ENTRIES)
    normalized: dict[str, Any] = json.loads(json.dumps(settings, default=dict))
    return normalized
