"""Adapts duck-typed plugins to the base classes. No other module probes a plugin with `hasattr` or `getattr`.

An adapter is an instance of the base class, with the plugin's members in place of the defaults.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from tenonrt._memory.device import Device
from tenonrt._plugins.executable import BaseExecutable, Call, Executable
from tenonrt._plugins.provider import Provider

_device_adapters: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
"""By the `id` of the adapted device. The core compares devices by identity, so each has one adapter."""


class _DeviceAdapter(Device):
    def __init__(self, device: Any) -> None:
        self._device = device  # Keeps its `id` from being reused.
        self.memory = device.memory
        _copy_members(device, self, Device)


class _ProviderAdapter(Provider):
    def __init__(self, provider: Any) -> None:
        _copy_members(provider, self, Provider)
        self.device = adapt_device(provider.device)


class _ExecutableAdapter(BaseExecutable):
    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        _copy_members(executable, self, BaseExecutable)

    def __call__(self, inputs: Sequence[Any], call: Call) -> Sequence[Any]:
        return self._executable(inputs, call)


def adapt_device(device: object) -> Device:
    if isinstance(device, Device):
        return device
    return _device_adapters.setdefault(id(device), _DeviceAdapter(device))


def adapt_provider(provider: object) -> Provider:
    if isinstance(provider, Provider) and isinstance(provider.device, Device):
        return provider
    missing = [name for name in ("device", "claim", "compile") if not hasattr(provider, name)]
    if missing:
        raise TypeError(f"its factory returned a {type(provider).__name__}, which has no {' or '.join(missing)}")
    return _ProviderAdapter(provider)


def adapt_executable(executable: object) -> BaseExecutable:
    if isinstance(executable, BaseExecutable):
        return executable
    if not callable(executable):
        raise TypeError(f"compile must return a function, but returned {executable!r}")
    return _ExecutableAdapter(executable)


def is_allocator(candidate: object) -> bool:
    return all(callable(getattr(candidate, method, None)) for method in ("take", "give_back"))


def get_contract_version(module: ModuleType) -> object:
    """Returns the `TENONRT_CONTRACT` of a plugin module, or None."""
    return getattr(module, "TENONRT_CONTRACT", None)


def is_plugin_disabled(name: str) -> bool:
    return name in os.environ.get("TENONRT_DISABLED_PLUGINS", "").replace(",", " ").split()


def has_function(module: ModuleType, name: str) -> bool:
    return callable(getattr(module, name, None))


def _copy_members(plugin: object, adapter: object, contract: type) -> None:
    """Copies each public member that the class `contract` declares and `plugin` has."""
    for name in vars(contract):
        if not name.startswith("_") and hasattr(plugin, name):
            setattr(adapter, name, getattr(plugin, name))
