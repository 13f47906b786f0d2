"""Writes a compiled model: a model with its weights, and its plans in the format of a cache entry."""

from __future__ import annotations

import copy
import io
import os
import pickle
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tenonrt._api.build_info import VERSION
from tenonrt._api.compiled_session import CompiledRoot
from tenonrt._api.prepared_model import PreparedModel
from tenonrt._api.session_builder import create_session
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.stored_graph import export_graph
from tenonrt._api.stored_session import describe_session
from tenonrt._cache import entry_key
from tenonrt._cache.entry_file import EntryWriter
from tenonrt._cache.pickling import dump_object
from tenonrt._cache.plan_requirements import TARGET_KEY, PlanConfig, describe_requirements
from tenonrt._cache.processor_features import TARGET_FEATURES
from tenonrt._cache.stored_plans import export_plans
from tenonrt._formats import loader
from tenonrt._formats.compiled_container import MODEL_SECTION, PLANS_SECTION, WEIGHTS_SECTION, write_container
from tenonrt._formats.compiled_name import FORMAT_KEY
from tenonrt._formats.loader import PathOrBytes
from tenonrt._formats.onnx.reader import DATA_FILES, ONNX
from tenonrt._formats.onnx.serializer import serialize_with_data_file
from tenonrt._graph.subgraph_signatures import restore_subgraph_signatures
from tenonrt._planning.provider_selection import ProviderList, ProviderSelection, parse_provider_requests
from tenonrt._plugins import registry
from tenonrt._support.atomic_write import replacing
from tenonrt._support.fork_safety import defer_fork
from tenonrt._support.gc_tuning import suspend_full_collections
from tenonrt.errors import EPFail, Fail, InvalidArgument
from tenonrt.options import SessionOptions


def compile_model(
    model: PathOrBytes,
    path: str | os.PathLike[str],
    sess_options: SessionOptions | None = None,
    providers: ProviderList | None = None,
    *,
    target: str | None = None,
    example_feeds: Iterable[Mapping[str, Any]] = (),
    disabled_optimizers: Collection[str] = (),
) -> None:
    """Writes `model` with its machine code to `path`, which `InferenceSession` opens if it ends in `.tenon`.

    `target` is an x86-64 level such as "x86-64-v3", or None for this processor. The model runs on each of
    `example_feeds`, so that the plans which only a run builds are included.
    """
    if isinstance(example_feeds, Mapping):
        raise TypeError("example_feeds must be a list with one dict for each run, not a single dict.")
    options = copy.copy(sess_options or SessionOptions())
    target = target or options.get_config_entry(TARGET_KEY) or None
    _validate_arguments(options, target)
    config = PlanConfig(VERSION, options, parse_provider_requests(providers, None), tuple(disabled_optimizers))
    sections = _serialize_model(model, options, Path(path))
    prepared, runner = _create_session(sections, config, target)
    _validate_providers(runner.selection)
    for feeds in example_feeds:
        runner.run((), runner.signature.validate_feeds(feeds), None)
    fallback_names = [name for name, factory in registry.get_registry().providers.items() if factory.fallback]
    try:
        sections[PLANS_SECTION] = _serialize_plans(prepared, runner)
        requirements = describe_requirements(config, fallback_names, target)
        with replacing(Path(path)) as stream:
            write_container(stream, sections, requirements)
    except (OSError, pickle.PicklingError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Fail(f"The compiled model cannot be written to {os.fspath(path)!r}: {cause}.") from None


def _validate_arguments(options: SessionOptions, target: str | None) -> None:
    if not isinstance(options, SessionOptions):
        raise TypeError(f"sess_options must be a SessionOptions or None, not {type(options).__name__}.")
    if target is not None and target not in TARGET_FEATURES:
        raise InvalidArgument(f"The target must be one of {list(TARGET_FEATURES)}, not {target!r}.")
    if entry_key.requires_compile(options):
        raise InvalidArgument(
            "A compiled model cannot be created with options that have an operator library, initializers, data files "
            "in memory, shared weights, profiling, recorded assignments, an IR dump or optimized_model_filepath."
        )


def _validate_providers(selection: ProviderSelection) -> None:
    if selection.has_failures:
        raise EPFail("A compiled model is not written, because a provider has failed to start.")
    factories = registry.get_registry().providers
    for name in selection.providers:
        if not factories[name].cacheable:
            raise InvalidArgument(f"A compiled model cannot hold the plans of {name}.")


@np.errstate(all="ignore")
def _serialize_model(source: PathOrBytes, options: SessionOptions, output_path: Path) -> dict[str, memoryview]:
    """Returns the sections of the model before any pass or override."""
    model = loader.load_model(source, registry.get_registry().formats, options.config_entries)
    input_paths = [] if isinstance(source, bytes) else [Path(source)]
    for input_path in [*input_paths, *model.meta.get(DATA_FILES, ())]:
        if input_path.resolve() == output_path.resolve():
            raise InvalidArgument(f"Writing {str(output_path)!r} would replace a file of the model. Name another file.")
    weights = io.BytesIO()
    model_bytes = serialize_with_data_file(restore_subgraph_signatures(model), WEIGHTS_SECTION, weights)
    return {MODEL_SECTION: memoryview(model_bytes), WEIGHTS_SECTION: memoryview(weights.getvalue())}


@defer_fork()
@suspend_full_collections()
def _create_session(
    sections: Mapping[str, memoryview], config: PlanConfig, target: str | None
) -> tuple[PreparedModel, SessionRunner]:
    """It loads the sections, not the source, so the plans are those of exactly the model that the file holds."""
    options = copy.copy(config.options)
    options.add_session_config_entry(FORMAT_KEY, ONNX.name)
    options.add_session_config_entry(TARGET_KEY, target or "")
    weights = sections[WEIGHTS_SECTION]
    options.add_external_initializers_from_files_in_memory([WEIGHTS_SECTION], [weights], [weights.nbytes])
    model_bytes = bytes(sections[MODEL_SECTION])
    return create_session(model_bytes, options, config.requests, config.disabled_passes, use_model_config=False)


def _serialize_plans(prepared: PreparedModel, runner: SessionRunner) -> memoryview:
    plans = export_plans(runner.plan_source.list_entries())
    if not plans:
        prepared.log.warning(
            "The compiled model holds no plan, so its first run compiles. Either a step runs in Python, which "
            "`tenonrt explain` shows, or a plan depends on the inputs, and needs example inputs."
        )
    writer = EntryWriter()
    root = CompiledRoot(
        dump_object(writer, describe_session(prepared, runner.selection, runner.plan_source, plans)),
        dump_object(writer, export_graph(prepared.load_graph().model)),
        frozenset(name for name, factory in registry.get_registry().providers.items() if factory.listed),
    )
    stream = io.BytesIO()
    writer.write(stream, dump_object(writer, root))
    return memoryview(stream.getvalue())
