"""The providers that a session requests, and those that it gets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tenonrt._config.locks import InterruptibleLock
from tenonrt._memory.device import HOST
from tenonrt._plugins.provider import Provider

type ProviderList = Sequence[str | tuple[str, Mapping[str, Any]]]
"""The `providers` argument of a session."""
type ProviderRequests = Mapping[str, Mapping[str, str]]
"""The options of each requested provider, in order of priority."""


class ProviderSelection(NamedTuple):
    requests: ProviderRequests
    providers: Mapping[str, Provider]
    """Those that started, in order of priority."""
    listed_names: Sequence[str]
    """The result of `get_providers`."""
    can_fall_back: bool
    """Whether the default providers are an alternative after `EPFail`."""
    planning_lock: InterruptibleLock
    has_failures: bool = False
    """Whether a requested or fallback provider did not start."""

    def get_options(self, name: str) -> dict[str, str]:
        options = self.providers[name].options
        if options is None:
            options = self.requests.get(name, {})
        return {key: str(value) for key, value in options.items()}


def get_device_providers(providers: Mapping[str, Provider]) -> dict[str, Provider]:
    return {name: provider for name, provider in providers.items() if provider.device is not HOST}


def parse_provider_requests(
    providers: ProviderList | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> ProviderRequests:
    if isinstance(providers, str):
        raise ValueError(f"Providers come in a list: pass providers=[{providers!r}].")
    providers = providers or ()
    if providers and provider_options:
        if len(provider_options) != len(providers) or not all(isinstance(name, str) for name in providers):
            raise ValueError("With provider_options, providers must be a list of names of the same length.")
        providers = [(str(name), options) for name, options in zip(providers, provider_options)]
    requests: dict[str, dict[str, str]] = {}
    for request in providers:
        match request:
            case str(name):
                requests.setdefault(name, {})
            case (str(name), Mapping() as options):
                requests.setdefault(name, {str(key): str(value) for key, value in options.items()})
            case _:
                raise ValueError(f"A provider is a name or a pair of a name and a dict of options, not {request!r}.")
    return requests
