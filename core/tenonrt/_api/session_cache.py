"""Creates a session from a compiled model or from the plan cache, or else builds it and writes the entry.

A hit imports no graph module, so this one imports them where it needs them. No failure of the cache fails a session.
"""

from __future__ import annotations

import importlib
import logging
import sys
import time
from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter
from os import PathLike
from typing import TYPE_CHECKING

from tenonrt._api.build_info import VERSION
from tenonrt._api.entry_updater import EntryRoot, EntryUpdater
from tenonrt._api.prepared_model import PreparedModel
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.stored_session import restore_graph, restore_session
from tenonrt._cache import entry_key, entry_store, write_queue
from tenonrt._cache.entry_file import DamagedEntry, EntryReader
from tenonrt._cache.pickling import load_object
from tenonrt._config.thread_pools import resolve_thread_counts
from tenonrt._formats.compiled_name import FORMAT_KEY, is_named_compiled_model
from tenonrt._formats.data_directory import resolve_data_directory
from tenonrt._planning.provider_selection import ProviderRequests, ProviderSelection
from tenonrt._plugins.lazy_registry import load_registry
from tenonrt._support.background_call import BackgroundCall
from tenonrt._support.deferred_sympy import import_onnx_ir
from tenonrt._support.file_identity import (
    FileFingerprint,
    complete_fingerprint,
    get_absolute_path,
    is_unchanged_since,
    wait_until_settled,
)
from tenonrt._support.fork_safety import defer_fork
from tenonrt._support.gc_tuning import skip_young_collections, suspend_full_collections
from tenonrt.options import SessionOptions

if TYPE_CHECKING:
    from tenonrt._api.model_source import ModelGraph, ModelSnapshot
    from tenonrt._formats.loader import PathOrBytes

_BUILDER_MODULE = "tenonrt._api.session_builder"
_LOG = logging.getLogger("tenonrt.cache")


class _FileHasher:
    """Hashes a model's files on another core while its plan is built."""

    def __init__(self) -> None:
        self._calls: dict[FileFingerprint, BackgroundCall[FileFingerprint]] = {}

    def start(self, snapshot: ModelSnapshot) -> None:
        """Hashes only the largest file there, since a model may have thousands."""
        if snapshot.files:
            file = max(snapshot.files, key=attrgetter("size"))
            if file.is_deferred:
                self._calls[file] = BackgroundCall(partial(complete_fingerprint, file))

    def wait_until_done(self) -> None:
        for call in self._calls.values():
            call.wait_until_done()

    def complete_fingerprints(self, snapshot: ModelSnapshot) -> bool:
        """Gives each file a digest, which tells a later `chmod` from an edit. Returns False if one has changed."""
        try:
            snapshot.files = [
                self._calls[file].get_result() if file in self._calls else complete_fingerprint(file)
                for file in snapshot.files
            ]
        except OSError:
            return False
        return True


@defer_fork()
@suspend_full_collections()
def open_session(
    source: PathOrBytes,
    options: SessionOptions,
    requests: ProviderRequests,
    disabled_passes: Collection[str],
    *,
    use_model_config: bool,
) -> tuple[PreparedModel, SessionRunner]:
    write_queue.flush_writes()  # A pending entry may be this model's, and keeps a deleted session's weights alive.
    if is_named_compiled_model(source, options.get_config_entry(FORMAT_KEY)) and not use_model_config:
        from tenonrt._api.compiled_session import open_compiled_session
        from tenonrt._cache.plan_requirements import PlanConfig

        config = PlanConfig(VERSION, resolve_thread_counts(options), requests, disabled_passes)
        session = open_compiled_session(source, config)
        if session:
            return session
    name = None
    # A model that is given as bytes may be one that its owner keeps encrypted, so its weights never reach the disk.
    if isinstance(source, str | PathLike) and not use_model_config:
        path = get_absolute_path(source)
        resolved_options = resolve_thread_counts(options)
        name = entry_key.compute_entry_name(path, resolved_options, requests, disabled_passes)
        if name:
            try:
                return _restore_session(name, resolved_options, requests, tuple(disabled_passes))
            except Exception as error:
                _LOG.debug("The plan cache has no valid entry for %r: %s", path, str(error))
    _import_builder()
    from tenonrt._api.session_builder import create_session
    from tenonrt._cache.entry_publisher import get_size_limit

    if name:
        wait_until_settled(path)
    start_time_ns = time.time_ns()
    hasher = _FileHasher()
    try:
        prepared, runner = create_session(
            source, options, requests, disabled_passes, use_model_config=use_model_config, before_planning=hasher.start
        )
    finally:
        hasher.wait_until_done()
    snapshot = prepared.load_graph().snapshot
    has_digests = hasher.complete_fingerprints(snapshot)
    if name and has_digests and get_size_limit() and _can_store(snapshot, runner.selection, start_time_ns):
        updater = EntryUpdater(name, prepared, runner, is_restored=False)
        runner.store_plans = updater.store_after_run
        updater.store_after_load()
    return prepared, runner


def _import_builder() -> None:
    """Imports onnx, the planner and the plugins, unless an earlier load has."""
    if _BUILDER_MODULE not in sys.modules:
        with skip_young_collections():
            load_registry()
            importlib.import_module(_BUILDER_MODULE)


def _can_store(snapshot: ModelSnapshot, selection: ProviderSelection, start_time_ns: int) -> bool:
    """Whether the session may have an entry."""
    factories = load_registry().providers
    if not snapshot.is_cacheable or selection.has_failures:  # A provider may start in the next process.
        return False
    if not all(factories[name].cacheable for name in selection.providers):
        return False
    try:
        return all(is_unchanged_since(file.path, start_time_ns) for file in snapshot.files)
    except OSError:
        return False


def _restore_session(
    name: str, options: SessionOptions, requests: ProviderRequests, disabled_passes: tuple[str, ...]
) -> tuple[PreparedModel, SessionRunner]:
    reader = entry_store.open_entry(name)
    root: EntryRoot = load_object(reader, reader.root)
    if root.name != name:
        raise DamagedEntry("it is that of another model")
    files = entry_key.validate_dependencies(root.dependencies)
    prepared, runner = restore_session(load_object(reader, root.session, options), options, requests, disabled_passes)
    prepared.restore_graph = partial(
        _restore_graph, reader, root, files, resolve_data_directory(options), disabled_passes, prepared.log
    )
    runner.store_plans = EntryUpdater(name, prepared, runner, is_restored=True).store_after_run
    return prepared, runner


def _restore_graph(
    reader: EntryReader,
    root: EntryRoot,
    files: Sequence[FileFingerprint],
    options: SessionOptions,
    disabled_passes: tuple[str, ...],
    log: logging.Logger,
) -> ModelGraph:
    import_onnx_ir()
    from tenonrt._api.model_source import ModelSnapshot

    snapshot = ModelSnapshot(files, options, is_cacheable=True)
    discard_entry = partial(entry_store.remove_entry, root.name)
    return restore_graph(reader, root.graph, snapshot, disabled_passes, log, discard_entry)
