"""`InferenceSession`: a model that is loaded, optimized and planned. `_api.session_builder` has those phases."""

from __future__ import annotations

import copy
import os
import sys
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from logging import DEBUG
from typing import TYPE_CHECKING, Any

from tenonrt._api.input_validation import add_adapter_feeds
from tenonrt._api.signature import ModelMetadata, NodeArg, make_bare_name_error
from tenonrt._config.thread_pools import submit_async_run
from tenonrt._memory.device import HOST, Allocator, Device
from tenonrt._memory.tensor import get_device
from tenonrt._support.fork_safety import defer_fork
from tenonrt._support.gc_tuning import collect_garbage, should_collect, suspend_full_collections
from tenonrt._support.platform import raise_heap_thresholds
from tenonrt.errors import (
    BindingError,
    EPFail,
    Error,
    Fail,
    InvalidArgument,
    make_out_of_memory_error,
    to_runtime_error,
)
from tenonrt.options import RunOptions, SessionOptions

if TYPE_CHECKING:
    import onnx_ir as ir

    from tenonrt._api.graph_assignment import OrtEpAssignedSubgraph
    from tenonrt._api.io_binding import IOBinding
    from tenonrt._api.memory_info import OrtDevice, OrtMemoryInfo
    from tenonrt._api.ort_value import OrtValue, OrtValueVector
    from tenonrt._formats.loader import PathOrBytes
    from tenonrt._planning.assignments import Assignment
    from tenonrt._planning.provider_selection import ProviderList


class InferenceSession:
    """Runs one model. Any number of threads may call `run` concurrently."""

    def __init__(
        self,
        path_or_bytes: PathOrBytes,
        sess_options: SessionOptions | None = None,
        providers: ProviderList | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: Collection[str] | None = None,
        enable_fallback: bool = True,
        read_config_from_model: bool | None = None,
        **ignored: Any,
    ) -> None:
        with defer_fork(), suspend_full_collections():
            from tenonrt._api.session_cache import open_session
            from tenonrt._planning.provider_selection import parse_provider_requests

        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a SessionOptions or None, not {type(sess_options).__name__}.")
        if read_config_from_model is None:
            read_config_from_model = _is_model_config_enabled()
        self._is_fallback_enabled = bool(int(enable_fallback))
        self._prepared, self._runner = open_session(
            path_or_bytes,
            copy.copy(sess_options or SessionOptions()),
            parse_provider_requests(providers, provider_options),
            disabled_optimizers or (),
            use_model_config=read_config_from_model,
        )
        raise_heap_thresholds()  # Each run allocates its results. During the load it would raise the peak memory.
        self._register_profile_finalizer()
        if ignored:
            self._prepared.log.warning("InferenceSession ignores the arguments %s.", list(ignored))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Computes the named values, or all outputs for None. The results alias nothing."""
        runner = self._runner
        names = tuple(output_names) if output_names else ()
        try:
            fast_path = runner.fast_paths.get(names)
            if fast_path and run_options is None and not runner.log.isEnabledFor(DEBUG):
                results = fast_path.run(input_feed)
                if results:
                    if runner.memory.releasable_chunks:
                        runner.memory.finish_run()
                    return results
            if isinstance(output_names, str):
                raise make_bare_name_error(output_names)
            feeds = runner.signature.validate_feeds(add_adapter_feeds(input_feed, run_options))
        except MemoryError as error:
            raise make_out_of_memory_error(error) from None
        try:
            return runner.run(names, feeds, run_options)
        except EPFail as error:
            if not (self._is_fallback_enabled and self._runner.selection.can_fall_back):
                raise
            runner.log.warning("%s. The session falls back to the default providers.", error)
        self.set_providers()
        return self._runner.run(names, feeds, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Validates the names and feeds, and returns. Another thread calls `callback(results, user_data, error)`."""
        signature = self._prepared.signature
        signature.get_fetch_indices(output_names)
        names = list(output_names or ())
        feeds = signature.validate_feeds(add_adapter_feeds(input_feed, run_options))
        submit_async_run(lambda: self.run(names, feeds, run_options), callback, user_data, self._prepared.log)

    def io_binding(self) -> IOBinding:
        from tenonrt._api.io_binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """As in onnxruntime, each of its errors is also a `RuntimeError`."""
        if iobinding.session is not self:
            raise BindingError("This binding belongs to another session. Create one with io_binding().")
        try:
            bound_run = iobinding.bound_run
            if bound_run is None:
                iobinding.run_uncached(self._runner, run_options)
            else:
                iobinding.last_run = bound_run.outputs, bound_run.run(self._runner, run_options)
        except MemoryError as error:
            raise to_runtime_error(make_out_of_memory_error(error)) from None
        except Error as error:
            raise to_runtime_error(error) from error.__cause__

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The results are in main memory."""
        from tenonrt._api.ort_value import OrtValue

        feeds = {name: feed.value if type(feed) is OrtValue else feed for name, feed in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feeds, run_options)))

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Writes into the tensors in `fetches`, or fills it with new ones on `fetch_devices`."""
        from tenonrt._api.io_binding import BoundRun
        from tenonrt._api.ort_value import OrtValue, get_writable_tensor
        from tenonrt._plugins.device_lookup import get_device_for_memory
        from tenonrt._runtime.output_bindings import OutputBinding

        count = len(fetch_names)
        if len(feeds) != len(feed_names) or len(fetches) not in (0, count) or len(fetch_devices) not in (0, count):
            raise BindingError("There must be a feed for each name, and a fetch and a device for each or none.")
        devices = [get_device_for_memory(device.memory) for device in fetch_devices] or [HOST] * count
        buffers = [get_writable_tensor(value) if value.has_value() else None for value in fetches] or [None] * count
        outputs = [
            OutputBinding(name, device if buffer is None else get_device(buffer), buffer)
            for name, device, buffer in zip(fetch_names, devices, buffers)
        ]
        bound_run = BoundRun(self._prepared.signature, dict(zip(feed_names, feeds)), outputs)
        fetches[:] = map(OrtValue, bound_run.run(self._runner, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(map(NodeArg.copy, self._prepared.signature.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(NodeArg.copy, self._prepared.signature.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(NodeArg.copy, self._prepared.signature.overridable_initializers))

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._prepared.metadata)

    def get_optimized_model(self) -> ir.Model:
        """Returns a copy of the model after the session's passes. It shares the weights."""
        return self._prepared.load_graph().model.clone()

    def get_session_options(self) -> SessionOptions:
        return copy.copy(self._prepared.options)

    def get_allocator(self, mem_info: OrtMemoryInfo | None = None) -> Allocator:
        """Returns the session's allocator for `mem_info`, or by default for main memory."""
        memory = HOST.memory if mem_info is None else mem_info.memory
        allocators = self._runner.memory.allocators
        if memory not in allocators:
            raise InvalidArgument(f"No provider of this session works in {memory}.")
        return allocators[memory]

    def get_providers(self) -> list[str]:
        """Returns the providers in use, in order of priority."""
        return list(self._runner.selection.listed_names)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        selection = self._runner.selection
        return {name: selection.get_options(name) for name in selection.listed_names}

    def set_providers(
        self, providers: ProviderList | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Plans the model for those providers, without reloading it. If that fails, the session is unchanged."""
        from tenonrt._api.session_builder import start_providers_and_plan
        from tenonrt._planning.provider_selection import parse_provider_requests

        self._runner = start_providers_and_plan(self._prepared, parse_provider_requests(providers, provider_options))

    def enable_fallback(self) -> None:
        """Makes a run that fails with `EPFail` switch the session to the default providers, and retry."""
        self._is_fallback_enabled = True

    def disable_fallback(self) -> None:
        self._is_fallback_enabled = False

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        for provider in self._runner.selection.providers.values():
            provider.release_captured_graph(graph_annotation_id)

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, which is empty if the session is not profiling."""
        profile = self._prepared.profiler.profile
        return profile.write_trace() if profile else ""

    def get_assignments(self) -> list[Assignment]:
        """Returns each planned node's provider and the earlier providers' refusals, if the session records them."""
        assignment_log = self._runner.state.assignment_log
        return copy.deepcopy(list(assignment_log.assignments.values())) if assignment_log else []

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """Returns the nodes that have been planned so far, in one subgraph for each provider."""
        from tenonrt._api.graph_assignment import RECORD_ASSIGNMENTS_KEY, group_by_provider

        if self._runner.state.assignment_log is None:
            raise Fail(f"Assignments are recorded only if the config entry {RECORD_ASSIGNMENTS_KEY!r} is '1'.")
        return group_by_provider(self.get_assignments())

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Returns the memory in which each input is first read."""
        return self._list_memory_infos(self._prepared.signature.inputs, self._runner.state.consumer_devices)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Returns the memory in which each output is computed."""
        return self._list_memory_infos(self._prepared.signature.outputs, self._runner.state.producer_devices)

    def _list_memory_infos(self, args: Sequence[NodeArg], devices: Mapping[str | None, Device]) -> list[OrtMemoryInfo]:
        """A value that no compiled partition uses yet gets the memory of the first provider."""
        from tenonrt._api.memory_info import create_memory_info

        default_device = next((provider.device for provider in self._runner.selection.providers.values()), HOST)
        return [create_memory_info(devices.get(arg.name, default_device).memory) for arg in args]

    def get_profiling_start_time_ns(self) -> int:
        profile = self._prepared.profiler.profile
        return profile.start_time_ns if profile else 0

    def _register_profile_finalizer(self) -> None:
        profile = self._prepared.profiler.profile
        if profile:
            weakref.finalize(self, profile.finalize)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or "_prepared" not in vars(self) or self._prepared.graph is None:
            return
        if should_collect(self._prepared.graph.model):
            vars(self).clear()
            collect_garbage()

    def __getstate__(self) -> tuple[Any, ...]:
        """Returns the model and the settings. It omits machine code, since another processor may load the pickle."""
        prepared = self._prepared
        return (
            prepared.load_graph().snapshot.serialize(),
            prepared.options,
            prepared.disabled_passes,
            self._runner.selection.requests,
            self._is_fallback_enabled,
            {name: value for name, value in vars(self).items() if not name.startswith("_")},
        )

    @defer_fork()
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        from tenonrt._api.model_source import deserialize_model
        from tenonrt._api.session_builder import start_providers_and_plan, validate_and_optimize

        start_ns = time.perf_counter_ns()
        serialized_model, options, disabled_passes, requests, self._is_fallback_enabled, public_attributes = state
        model = deserialize_model(*serialized_model)
        self._prepared = validate_and_optimize(model, None, options, disabled_passes, start_ns)
        self._runner = start_providers_and_plan(self._prepared, requests)
        self._register_profile_finalizer()
        vars(self).update(public_attributes)


def _is_model_config_enabled() -> bool:
    setting = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") or "0"
    if setting not in ("0", "1"):
        raise InvalidArgument(f"ORT_LOAD_CONFIG_FROM_MODEL must be 0 or 1, not {setting!r}.")
    return setting == "1"
