"""Writes a session's entry in the plan cache, and rewrites it when runs have built new plans."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tenonrt._api.prepared_model import PreparedModel
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.stored_session import describe_session
from tenonrt._cache import entry_key, environment, write_queue
from tenonrt._cache.entry_file import BlockReference, EntryWriter
from tenonrt._cache.entry_key import Dependencies
from tenonrt._cache.pickling import dump_object
from tenonrt._cache.stored_plans import StoredEntry, export_plans, identify_plans
from tenonrt._planning.plan_entry import PlanKey
from tenonrt._planning.provider_selection import get_device_providers
from tenonrt._support.file_identity import FileFingerprint
from tenonrt._support.fork_safety import defer_fork

if TYPE_CHECKING:
    from pathlib import Path

_MAX_WRITES = 8
"""For one session. Each copies the weights, so a session that keeps planning must not keep writing."""
_MIN_QUEUED_BYTES = 1 << 20
"""The entry of a model whose files are smaller is written by the calling thread."""
_LOG = logging.getLogger("tenonrt.cache")


class EntryRoot(NamedTuple):
    """The root block of an entry."""

    name: str
    dependencies: Dependencies
    session: BlockReference
    graph: BlockReference


class _WriteRequest(NamedTuple):
    """The inputs of a write that the application may change before a queued one starts, such as through `sys.path`."""

    directory: Path
    installation: environment.Installation
    files: Sequence[FileFingerprint]
    plans: Mapping[PlanKey, StoredEntry]


class EntryUpdater:
    """It does not refer to the runner, which refers to it."""

    def __init__(self, name: str, prepared: PreparedModel, runner: SessionRunner, *, is_restored: bool) -> None:
        self._name = name
        self._prepared = prepared
        self._selection = runner.selection
        self._state = runner.state
        self._plan_source = runner.plan_source
        self._remaining_writes = _MAX_WRITES
        self._stored_plan_ids = identify_plans(self._export_plans()) if is_restored else set()
        self._lock = threading.Lock()

    def store_after_load(self) -> None:
        """A queued write starts after the first run, and so includes the plans that it builds."""
        self._store_new_plans()
        self._state.has_new_plans = True  # The first run then calls `store_after_run`.

    def store_after_run(self) -> None:
        self._store_new_plans()
        write_queue.start_writes()

    def _store_new_plans(self) -> None:
        """Writes the entry if the session has plans that it lacks. It does not wait for another thread's write."""
        with defer_fork(in_run=True):
            if not self._lock.acquire(blocking=False):
                return
            try:
                self._state.has_new_plans = False
                with self._stop_writing_on_error():
                    self._request_write()
            finally:
                self._lock.release()

    @contextmanager
    def _stop_writing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._remaining_writes = 0
            _LOG.debug("The plan cache did not store a model: %s: %s", type(error).__name__, str(error))

    def _export_plans(self) -> dict[PlanKey, StoredEntry]:
        return export_plans(self._plan_source.list_entries())

    def _request_write(self) -> None:
        from tenonrt._cache.entry_publisher import create_directory, get_size_limit

        # A failed compile may succeed in the next process.
        if self._remaining_writes <= 0 or self._state.has_warned_of_fallback or not get_size_limit():
            return
        plans = self._export_plans()
        plan_ids = identify_plans(plans)
        if plan_ids <= self._stored_plan_ids:
            return
        self._remaining_writes -= 1
        self._stored_plan_ids = plan_ids
        files = self._prepared.load_graph().snapshot.files
        request = _WriteRequest(create_directory().absolute(), entry_key.scan_installation(), files, plans)
        # A device's weights are downloaded, which on another thread could invalidate a run's graph capture.
        if sum(file.size for file in files) < _MIN_QUEUED_BYTES or get_device_providers(self._selection.providers):
            self._write_entry(request)
        else:
            write_queue.enqueue_write(self._name, partial(self._write_queued_entry, request))

    def _write_queued_entry(self, request: _WriteRequest) -> None:
        with self._stop_writing_on_error():
            self._write_entry(request)

    def _write_entry(self, request: _WriteRequest) -> None:
        from tenonrt._api.stored_graph import export_graph
        from tenonrt._cache.entry_publisher import publish_entry

        directory, installation, files, plans = request
        if not environment.matches_registry(installation):
            raise OSError("the loaded plugins differ from the installed ones")
        sources = environment.fingerprint_loaded_sources(installation)
        writer = EntryWriter()
        session_block = dump_object(writer, describe_session(self._prepared, self._selection, self._plan_source, plans))
        graph_block = dump_object(writer, export_graph(self._prepared.load_graph().model))
        root = EntryRoot(self._name, Dependencies(installation, sources, files), session_block, graph_block)
        publish_entry(directory / self._name, writer, dump_object(writer, root), [file.path for file in files])
