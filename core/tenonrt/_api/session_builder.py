"""Session creation, phase by phase."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tenonrt._api.graph_assignment import RECORD_ASSIGNMENTS_KEY
from tenonrt._api.model_interface import read_interface, read_metadata
from tenonrt._api.model_io import save_model
from tenonrt._api.model_source import ModelGraph, ModelOptimizer, ModelSnapshot, load_session_model
from tenonrt._api.prepared_model import PreparedModel
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.signature import Signature
from tenonrt._config.config_entries import MIN_EXTERNAL_BYTES
from tenonrt._config.logging import get_session_logger
from tenonrt._config.model_overrides import apply_model_config
from tenonrt._config.thread_pools import resolve_thread_counts
from tenonrt._formats.loader import PathOrBytes
from tenonrt._formats.onnx.serializer import DEFAULT_MIN_EXTERNAL_BYTES
from tenonrt._graph.provenance import Provenance
from tenonrt._graph.validation import validate_types
from tenonrt._planning.assignments import AssignmentLog
from tenonrt._planning.plan_cache import PlanCache
from tenonrt._planning.provider_selection import ProviderRequests, get_device_providers
from tenonrt._planning.provider_setup import insert_kernel_providers, select_providers
from tenonrt._planning.session_state import SessionState
from tenonrt._runtime.profiler import Profiler
from tenonrt._runtime.working_memory import WorkingMemory
from tenonrt._support.fork_safety import defer_fork
from tenonrt.options import SessionOptions


def create_session(
    source: PathOrBytes,
    options: SessionOptions,
    requests: ProviderRequests,
    disabled_passes: Collection[str],
    *,
    use_model_config: bool,
    before_planning: Callable[[ModelSnapshot], None] | None = None,
) -> tuple[PreparedModel, SessionRunner]:
    start_ns = time.perf_counter_ns()
    model = load_session_model(source, options)
    if use_model_config:
        options = apply_model_config(model, options)
    # The caller may reuse the buffers of in-memory data files, so the session can neither keep nor reread them.
    path = None if isinstance(source, bytes) or options.data_files else Path(source)
    options.data_files = {}
    prepared = validate_and_optimize(model, path, options, disabled_passes, start_ns)
    if options.optimized_model_filepath:
        _save_optimized_model(model, options)
    if before_planning:
        before_planning(prepared.load_graph().snapshot)
    runner = start_providers_and_plan(prepared, requests)
    return prepared, runner


@np.errstate(all="ignore")
def validate_and_optimize(
    model: ir.Model, path: Path | None, options: SessionOptions, disabled_passes: Collection[str], start_ns: int
) -> PreparedModel:
    """The phases that do not depend on providers. They modify `model`, whose loading began at `start_ns`."""
    options = resolve_thread_counts(options)
    log = get_session_logger(options)
    profiler = Profiler(options, log, start_ns)
    records_assignments = profiler.profile or options.get_config_entry(RECORD_ASSIGNMENTS_KEY) == "1"
    provenance = Provenance(model) if records_assignments else None
    profiler.record_span("model_loading_uri" if path else "model_loading_array", start_ns)
    with profiler.measure_span("graph_optimization"):
        optimizer = ModelOptimizer.create(options, tuple(disabled_passes), log)
        metadata = read_metadata(model)
        snapshot = ModelSnapshot.capture(model, path, options, start_ns)
        rewrite = optimizer.create_rewrite(model)
        signature = Signature(read_interface(model.graph, validate_types(rewrite, log)))
        optimizer.optimize(rewrite)
    graph = ModelGraph(model, snapshot, optimizer, provenance)
    return PreparedModel(metadata, signature, options, optimizer.disabled_passes, log, profiler, graph)


@defer_fork()
@np.errstate(all="ignore")
def start_providers_and_plan(prepared: PreparedModel, requests: ProviderRequests) -> SessionRunner:
    """The phases that depend on providers, which `set_providers` repeats."""
    options = prepared.options
    graph = prepared.load_graph()
    with prepared.profiler.measure_span("session_initialization"):
        selection = select_providers(requests, options, prepared.log)
        memory = WorkingMemory((provider.device for provider in selection.providers.values()), options)
        providers = insert_kernel_providers(selection.providers, graph.optimizer.operators)
        assignment_log = AssignmentLog(graph.provenance, prepared.profiler.profile) if graph.provenance else None
        state = SessionState(providers, prepared.log, memory, options, assignment_log, selection.planning_lock)
        plan_cache = _create_plan_cache(prepared, state)
        plan_cache.build_default_plan()
    return SessionRunner(prepared.signature, selection, state, plan_cache, prepared.profiler)


def resume_planning(prepared: PreparedModel, requests: ProviderRequests, state: SessionState) -> PlanCache:
    """Starts the providers of a session from the plan cache, and puts them in its `state`. It compiles nothing."""
    selection = select_providers(requests, prepared.options, prepared.log, get_device_providers(state.providers))
    state.providers = insert_kernel_providers(selection.providers, prepared.load_graph().optimizer.operators)
    state.planning_lock = selection.planning_lock
    return _create_plan_cache(prepared, state)


def _create_plan_cache(prepared: PreparedModel, state: SessionState) -> PlanCache:
    graph = prepared.load_graph()
    build_variant = partial(graph.build_variant, prepared.signature.fetchable_names)
    return PlanCache(graph.model, graph.optimizer.operators, state, build_variant, graph.optimizer.run_internal_passes)


def _save_optimized_model(model: ir.Model, options: SessionOptions) -> None:
    save_model(
        model,
        options.optimized_model_filepath,
        external_data=options.get_config_entry("session.optimized_model_external_initializers_file_name") or None,
        format_name=options.get_config_entry("session.save_model_format"),
        min_external_bytes=int(options.get_config_entry(MIN_EXTERNAL_BYTES) or DEFAULT_MIN_EXTERNAL_BYTES),
    )
