"""The versions, providers and operators of this installation."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tenonrt._cache.entry_key import scan_installation
from tenonrt._plugins.lazy_registry import load_registry

if TYPE_CHECKING:
    from tenonrt._api.operator_schemas import OpSchema
    from tenonrt._plugins.provider_factory import ProviderFactory

VERSION = "0.1.0"
_LIBRARIES = ("numpy", "onnx", "onnx-ir", "llvmlite")


def get_available_providers() -> list[str]:
    """Returns the installed providers that can run on this machine, by descending priority."""
    return [name for name, factory in _load_provider_factories().items() if factory.is_available()]


def get_all_providers() -> list[str]:
    """Returns the installed providers, whether or not they can run on this machine."""
    return list(_load_provider_factories())


def _load_provider_factories() -> Mapping[str, ProviderFactory]:
    """Programs often list the providers before a warm load, so it avoids the registry unless that is imported."""
    from tenonrt._plugins.provider_listing import load_provider_factories

    # The scan does not look inside archives.
    if "tenonrt._plugins.registry" in sys.modules or any(map(os.path.isfile, sys.path)):
        return load_registry().providers
    return load_provider_factories(scan_installation().entry_points) or load_registry().providers


def get_all_operator_schema() -> list[OpSchema]:
    """Returns onnx's schemas, and for each other operator of a plugin one that is derived from its signature."""
    from tenonrt._api.operator_schemas import list_schemas

    return list_schemas()


def get_device() -> str:
    return "GPU" if "CUDAExecutionProvider" in get_available_providers() else "CPU"


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    from importlib import metadata

    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _LIBRARIES)
    return f"tenonrt {get_version_string()} on Python {platform.python_version()}, {versions}"


def print_debug_info() -> None:
    """Prints what a bug report should include."""
    print(get_build_info())
    print(f"Platform: {platform.platform()}")
    print(f"Providers: {', '.join(get_available_providers())}")
    for plugin in load_registry().plugins:
        status = "disabled" if plugin.disabled else "loaded"
        print(f"Plugin {plugin}: {plugin.failure or status}")
