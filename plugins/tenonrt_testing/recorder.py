"""Wraps a provider to record its executables and their calls."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from tenonrt._plugins import registry
from tenonrt.plugin import Call, Claim, Device, Executable, Node, Partition, Provider, ProviderFactory


@dataclass(frozen=True)
class RecordedCall:
    """One call of an executable, with host copies of its inputs."""

    inputs: Sequence[Any]
    call: Call


@dataclass
class RecordingExecutable:
    """Wraps an executable, and forwards its attributes."""

    executable: Executable
    part: Partition
    device: Device
    weights: Sequence[tuple[NDArray[Any], NDArray[Any]]]
    """Each weight, with a copy made before compilation."""
    calls: list[RecordedCall] = field(default_factory=list)

    def __call__(self, inputs: Sequence[Any], call: Call) -> Sequence[Any]:
        self.calls.append(RecordedCall(copy_to_host(inputs, self.device), call))
        return self.executable(inputs, call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executable, name)


class _RecordingProvider:
    def __init__(self, provider: Provider, compiled: list[RecordingExecutable]) -> None:
        self._provider = provider
        self._compiled = compiled
        self.device = provider.device

    def claim(self, node: Node) -> Claim:
        first = self._provider.claim(node)
        second = self._provider.claim(node)
        if first != second:
            raise AssertionError(f"honest claims: it gave {first}, and then {second}")
        if first == Claim(""):
            raise AssertionError("honest claims: a refusal must give users a reason")
        return first

    def compile(self, part: Partition) -> Executable:
        weights = [(array := weight.numpy(), array.copy()) for weight in part.weights.values()]
        self._compiled.append(RecordingExecutable(self._provider.compile(part), part, self.device, weights))
        return self._compiled[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._provider, name)


@contextmanager
def record_provider(provider: str) -> Iterator[list[RecordingExecutable]]:
    """Yields a list that collects the provider's executables for sessions created in the block."""
    factory = get_factory(provider)
    compiled = list[RecordingExecutable]()
    recording_factory = replace(factory, create=lambda settings: _RecordingProvider(factory.start(settings), compiled))
    with mock.patch.dict(registry.get_registry().providers, {provider: recording_factory}):
        yield compiled


def get_factory(provider: str) -> ProviderFactory:
    plugins = registry.get_registry()
    if provider not in plugins.providers:
        raise AssertionError(f"{provider} is not among {list(plugins.providers)}. Failed plugins: {plugins.failures}")
    return plugins.providers[provider]


def copy_to_host(values: Sequence[Any], device: Device) -> list[Any]:
    copies = [copy.deepcopy(device.download(value)) for value in values]
    return [np.asarray(value) if isinstance(value, np.generic) else value for value in copies]
