"""Lists the installed providers without loading the other definitions of plugins, which would import onnx."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable

import pluggy

from tenonrt._plugins import hookspecs
from tenonrt._plugins.adapter import get_contract_version, is_plugin_disabled
from tenonrt._plugins.provider_factory import ProviderFactory, index_factories

_HOOK_NAME = "tenonrt_providers"


def load_provider_factories(entry_points: Iterable[tuple[str, str]]) -> dict[str, ProviderFactory] | None:
    """Returns the registry's `providers`, or None if only the registry can decide, or must report a failure."""
    factories: list[ProviderFactory] = []
    try:
        for name, value in sorted(entry_points):
            if not is_plugin_disabled(name):
                factories += _call_provider_hook(value)
    except (Exception, SystemExit):
        return None
    providers = index_factories(factories)
    return providers if len(providers) == len(factories) else None


def _call_provider_hook(entry_point_value: str) -> list[ProviderFactory]:
    module = pkgutil.resolve_name(entry_point_value)
    manager = pluggy.PluginManager("tenonrt")
    manager.register(module)
    hooks = vars(manager.hook)
    prefixed_names = {name for name in dir(module) if name.startswith("tenonrt_")}
    if _HOOK_NAME not in {*hooks, *prefixed_names}:
        return []
    # If another hook fails, the registry drops the whole plugin.
    if {*hooks, *prefixed_names} != {_HOOK_NAME} or get_contract_version(module) != hookspecs.CONTRACT_VERSION:
        raise ValueError("it has other hooks or another contract version")
    (result,) = hooks[_HOOK_NAME]()
    factories = list(result)
    if not all(isinstance(factory, ProviderFactory) for factory in factories):
        raise TypeError("its hook returned another class")
    return factories
