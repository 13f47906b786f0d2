"""A session as plain data, in a cache entry or a compiled model. Restoring it imports no graph module."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tenonrt._api.prepared_model import PreparedModel
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.signature import ModelInterface, ModelMetadata, Signature
from tenonrt._cache.entry_file import BlockReference, EntryReader
from tenonrt._cache.pickling import StartedProviders, load_object
from tenonrt._cache.stored_plans import StoredEntry, StoredPlans
from tenonrt._config.locks import InterruptibleLock
from tenonrt._config.logging import get_session_logger
from tenonrt._memory.device import Device
from tenonrt._planning.plan_entry import PlanKey, PlanSource
from tenonrt._planning.provider_selection import ProviderRequests, ProviderSelection, get_device_providers
from tenonrt._planning.session_state import SessionState
from tenonrt._plugins.provider import Provider
from tenonrt._runtime.profiler import Profiler
from tenonrt._runtime.working_memory import WorkingMemory
from tenonrt.options import SessionOptions

if TYPE_CHECKING:
    from tenonrt._api.model_source import ModelGraph, ModelSnapshot

_LOG = logging.getLogger("tenonrt.cache")


class StoredSession(NamedTuple):
    device_providers: StartedProviders
    """The providers that have a device. It comes first, since the other fields refer to them."""
    metadata: ModelMetadata
    interface: ModelInterface
    provider_options: Mapping[str, Mapping[str, str]]
    """Of each provider that started, in order of priority."""
    listed_names: Sequence[str]
    can_fall_back: bool
    scalar_names: Sequence[str]
    plans: Mapping[PlanKey, StoredEntry]
    consumer_devices: Mapping[str | None, Device]
    producer_devices: Mapping[str | None, Device]


class _StoredProvider(Provider):
    """Stands for a provider that has not been started, since the stored plans do not need it."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options


def describe_session(
    prepared: PreparedModel,
    selection: ProviderSelection,
    plan_source: PlanSource,
    plans: Mapping[PlanKey, StoredEntry],
) -> StoredSession:
    device_providers = get_device_providers(selection.providers)
    state = plan_source.state
    return StoredSession(
        device_providers=StartedProviders(device_providers, selection.requests),
        metadata=prepared.metadata,
        interface=prepared.signature.interface,
        provider_options={name: selection.get_options(name) for name in selection.providers},
        listed_names=selection.listed_names,
        can_fall_back=selection.can_fall_back,
        scalar_names=plan_source.scalar_names,
        plans=plans,
        consumer_devices=dict(state.consumer_devices) if device_providers else {},
        producer_devices=dict(state.producer_devices) if device_providers else {},
    )


def restore_session(
    stored: StoredSession, options: SessionOptions, requests: ProviderRequests, disabled_passes: tuple[str, ...]
) -> tuple[PreparedModel, SessionRunner]:
    """The caller must set `restore_graph` on the first result."""
    log = get_session_logger(options)
    profiler = Profiler(options, log, time.perf_counter_ns())
    prepared = PreparedModel(stored.metadata, Signature(stored.interface), options, disabled_passes, log, profiler)
    providers: dict[str, Provider] = {name: _StoredProvider(values) for name, values in stored.provider_options.items()}
    providers.update(stored.device_providers.providers)
    selection = ProviderSelection(requests, providers, stored.listed_names, stored.can_fall_back, InterruptibleLock())
    memory = WorkingMemory((provider.device for provider in providers.values()), options)
    state = SessionState(providers, log, memory, options, None, selection.planning_lock)
    state.consumer_devices.update(stored.consumer_devices)
    state.producer_devices.update(stored.producer_devices)
    plans = StoredPlans(stored.plans, stored.scalar_names, state, partial(_start_planning, prepared, requests, state))
    return prepared, SessionRunner(prepared.signature, selection, state, plans, profiler)


@np.errstate(all="ignore")
def restore_graph(
    reader: EntryReader,
    reference: BlockReference,
    snapshot: ModelSnapshot,
    disabled_passes: tuple[str, ...],
    log: logging.Logger,
    discard_entry: Callable[[], None] | None = None,
) -> ModelGraph:
    """If the stored graph is damaged, it calls `discard_entry` and optimizes the original model again."""
    from tenonrt._api.model_source import ModelGraph, ModelOptimizer
    from tenonrt._api.stored_graph import import_graph

    optimizer = ModelOptimizer.create(snapshot.options, disabled_passes, log)
    try:
        model = import_graph(load_object(reader, reference))
    except MemoryError:
        raise
    except Exception as error:
        _LOG.debug("The stored graph is not used: %s", str(error))
        if discard_entry:
            discard_entry()
        model = snapshot.reload_model()
        optimizer.optimize(optimizer.create_rewrite(model))
    return ModelGraph(model, snapshot, optimizer, None)


def _start_planning(prepared: PreparedModel, requests: ProviderRequests, state: SessionState) -> PlanSource:
    from tenonrt._api.session_builder import resume_planning

    return resume_planning(prepared, requests, state)
