"""What a plugin registers for an execution provider."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tenonrt._config.settings import SessionSettings
from tenonrt._memory.device import DeviceKind
from tenonrt._plugins.adapter import adapt_provider
from tenonrt._plugins.provider import Provider


@dataclass(frozen=True)
class ProviderSettings:
    """The argument of `ProviderFactory.create`."""

    options: Mapping[str, str]
    session: SessionSettings
    log: logging.Logger


@dataclass(frozen=True)
class ProviderFactory:
    name: str
    create: Callable[[ProviderSettings], object]
    """Returns a `Provider`, or an object with its members. Raises, with the cause, if it cannot run on this machine."""
    priority: int = 50
    """Orders `get_available_providers` and the fallback providers, highest first."""
    fallback: bool = False
    """Whether every session uses it after the requested providers."""
    listed: bool = True
    """Whether `get_providers` lists it when it is only a fallback."""
    devices: Sequence[DeviceKind] = ()
    available: Callable[[], bool] = lambda: True
    """Whether `get_available_providers` lists it. It should be fast when it returns False."""
    thread_safe: bool = False
    """Whether its providers in different sessions may claim and compile concurrently."""
    cacheable: bool = False
    """Whether the plan cache may serve a session. A hit starts the provider only if it has a device.

    Its plans must depend only on the model, the options, the installed code and the processor. Only plans whose
    executables all implement `serialize` are stored.
    """

    def start(self, settings: ProviderSettings) -> Provider:
        return adapt_provider(self.create(settings))

    def is_available(self) -> bool:
        try:
            return self.available()
        except Exception as error:
            logging.getLogger("tenonrt").warning("The availability check of %s failed: %r", self.name, error)
            return False


def index_factories(factories: Iterable[ProviderFactory]) -> dict[str, ProviderFactory]:
    """By name, in order of descending priority. Of two with one name, the first in that order is kept."""
    factories_by_name: dict[str, ProviderFactory] = {}
    for factory in sorted(factories, key=lambda factory: -factory.priority):
        factories_by_name.setdefault(factory.name, factory)
    return factories_by_name
