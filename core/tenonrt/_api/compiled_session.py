"""Creates a session from the plans in a compiled model, without importing a graph module."""

from __future__ import annotations

import copy
import logging
import os
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tenonrt._api.prepared_model import PreparedModel
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.stored_session import StoredSession, restore_graph, restore_session
from tenonrt._cache.entry_file import BlockReference, DamagedEntry, EntryReader
from tenonrt._cache.pickling import load_object
from tenonrt._cache.plan_requirements import PlanConfig, find_unmet_requirement
from tenonrt._config.logging import get_session_logger
from tenonrt._formats.compiled_container import PLANS_SECTION, Container
from tenonrt._formats.compiled_name import FORMAT_KEY, FORMAT_NAME
from tenonrt._memory.device import CACHE_LINE, aligned_bytes
from tenonrt.errors import NoSuchFile
from tenonrt.options import SessionOptions

if TYPE_CHECKING:
    from tenonrt._api.model_source import ModelGraph
    from tenonrt._formats.loader import PathOrBytes


class CompiledRoot(NamedTuple):
    """The root block of a compiled model's plans."""

    session: BlockReference
    graph: BlockReference
    always_listed_names: frozenset[str]
    """The providers that `get_providers` lists even if a session does not request them."""


def open_compiled_session(source: PathOrBytes, config: PlanConfig) -> tuple[PreparedModel, SessionRunner] | None:
    """Logs a warning and returns None if the plans cannot be used. It unpickles them only if they match `config`."""
    container = _open_container(source)
    cause = find_unmet_requirement(container.environment, config)
    if cause is None:
        try:
            return _restore_compiled_session(container, config)
        except DamagedEntry as error:
            raise container.make_damage_error(f"in its section {PLANS_SECTION!r}, {error}") from None
        except Exception as error:
            cause = f"loading it failed with {type(error).__name__}: {error}"
    get_session_logger(config.options).warning(
        "The machine code in %s is not used, because %s. The model in it is compiled again.",
        container.description,
        cause,
    )
    return None


def _open_container(source: PathOrBytes) -> Container:
    if isinstance(source, bytes):
        return Container(source, "the given bytes")
    description = repr(os.fspath(source))
    try:
        with open(source, "rb") as stream:
            return Container.from_file(stream, description)
    except OSError as error:
        raise NoSuchFile(f"The model file {description} cannot be read: {error.strerror}.") from None


def _restore_compiled_session(container: Container, config: PlanConfig) -> tuple[PreparedModel, SessionRunner]:
    contents = np.frombuffer(container.get_unverified_section(PLANS_SECTION), np.uint8)
    if contents.ctypes.data % CACHE_LINE:  # Kernels need aligned weights, which a `bytes` object does not provide.
        aligned_contents = aligned_bytes(contents.size)
        aligned_contents[:] = contents
        aligned_contents.flags.writeable = False
        contents = aligned_contents
    reader = EntryReader(contents)
    root: CompiledRoot = load_object(reader, reader.root)
    stored: StoredSession = load_object(reader, root.session, config.options)
    listed_names = [name for name in stored.provider_options if name in {*config.requests, *root.always_listed_names}]
    stored = stored._replace(listed_names=listed_names)
    disabled_passes = tuple(config.disabled_passes)
    prepared, runner = restore_session(stored, config.options, config.requests, disabled_passes)
    prepared.restore_graph = partial(
        _restore_graph, container, reader, root, config.options, disabled_passes, prepared.log
    )
    return prepared, runner


def _restore_graph(
    container: Container,
    reader: EntryReader,
    root: CompiledRoot,
    options: SessionOptions,
    disabled_passes: tuple[str, ...],
    log: logging.Logger,
) -> ModelGraph:
    """The original model comes from the mapping, so the file may since have been removed or replaced."""
    from tenonrt._api.model_source import ModelSnapshot

    options = copy.copy(options)
    options.add_session_config_entry(FORMAT_KEY, FORMAT_NAME)
    snapshot = ModelSnapshot((), options, contents=container.contents)
    return restore_graph(reader, root.graph, snapshot, disabled_passes, log)
