"""`IOBinding`, which names a run's buffers once for any number of runs, and the runs on those buffers."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from logging import DEBUG
from typing import Any, NamedTuple, Protocol

import numpy as np

from tenonrt._api.ort_value import OrtValue, OrtValueVector, get_writable_tensor
from tenonrt._api.session_runner import SessionRunner
from tenonrt._api.signature import Signature
from tenonrt._config.settings import RunOptions
from tenonrt._memory.buffers import wrap_pointer
from tenonrt._memory.device import HOST, Device
from tenonrt._memory.tensor import TENSOR_TYPES, DeviceTensor, Tensor, copy_value, get_device, to_host
from tenonrt._plugins.device_lookup import get_device_by_name
from tenonrt._runtime.fast_path import BoundFastPath, FastPath
from tenonrt._runtime.output_bindings import OutputBinding, OutputBindings
from tenonrt._runtime.shared_buffers import SharedBuffers, run_on_separate_arrays
from tenonrt._runtime.working_memory import WorkingMemory
from tenonrt.errors import BindingError, InvalidArgument

_MAX_COPIED_BYTES = 64 << 10
"""Copying a result of up to this size is faster than alias analysis, and than computing it in place."""

type _IndexedBuffers = Sequence[tuple[int, Any]]
"""Pairs of a result's index and the array that it is copied into."""


class _Session(Protocol):
    _runner: SessionRunner


class IOBinding:
    """It keeps its arrays and values alive, but not the memory behind a raw pointer. It is not thread-safe."""

    def __init__(self, session: _Session) -> None:
        self.session = session
        self.feeds: dict[str, Any] = {}
        self.outputs: dict[str, OutputBinding] = {}
        self.last_run: tuple[Sequence[OutputBinding], Sequence[Any]] = (), ()
        """The output bindings of the last run, and its results."""
        self.bound_run: BoundRun | None = None
        """Cached until anything is bound again."""
        self.has_changed = True
        """Whether anything was bound since the last run."""
        self.shared_buffers: SharedBuffers | None = None
        """Those of the last analyzed run, if it updated any feed in place."""
        self._pointer_tensors: dict[str, tuple[tuple[Any, ...], Tensor]] = {}
        """For each name, the arguments with which a pointer was last bound, and their tensor."""
        self._has_run = False
        """Whether it has tried a fast path without a `BoundRun`."""
        self._feed_names = session._runner.signature.feed_names

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds anything that `run` takes as a feed. Each run reads an array's current elements."""
        self._bind_input(name, arr_on_cpu.view() if isinstance(arr_on_cpu, np.ndarray) else arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._bind_input(name, self._wrap_pointer(name, device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if type(ortvalue) is OrtValue and name in self.feeds and self.feeds[name] is ortvalue.value:
            return
        _require_ort_value(name, ortvalue)
        self._bind_input(name, ortvalue.value)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates a new tensor on the device."""
        if buffer_ptr is None:
            self._bind_output(OutputBinding(name, get_device_by_name(device_type, device_id)))
            return
        if element_type is None or shape is None:
            raise ValueError(f"The buffer for the output {name!r} needs an element_type and a shape.")
        buffer = self._wrap_pointer(name, device_type, device_id, element_type, shape, buffer_ptr)
        self._bind_output(OutputBinding(name, get_device(buffer), buffer))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """`ortvalue` may be bound as an input too."""
        bound_buffer = self.outputs[name].buffer if name in self.outputs else None
        if bound_buffer is not None and type(ortvalue) is OrtValue and bound_buffer is ortvalue.value:
            return
        _require_ort_value(name, ortvalue)
        try:
            buffer = get_writable_tensor(ortvalue)
        except InvalidArgument as error:
            raise _make_binding_error(name, error) from None
        self._bind_output(OutputBinding(name, get_device(buffer), buffer))

    def clear_binding_inputs(self) -> None:
        self.feeds = {}
        self.shared_buffers = None
        self.bound_run = None

    def clear_binding_outputs(self) -> None:
        self.outputs = {}
        self.shared_buffers = None
        self.last_run = (), ()
        self.bound_run = None

    def synchronize_inputs(self) -> None:
        self._synchronize(map(get_device, self.feeds.values()))

    def synchronize_outputs(self) -> None:
        self._synchronize(output.device for output in self.outputs.values())

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order in which they were first bound. One that was not computed has no value."""
        results = {id(output): result for output, result in zip(*self.last_run)}
        return [OrtValue(results.get(id(output), output.buffer)) for output in self.outputs.values()]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = [output.value for output in self.get_outputs()]
        return [to_host(value) if isinstance(value, DeviceTensor) else copy_value(value) for value in values]

    def run_uncached(self, runner: SessionRunner, options: RunOptions | None) -> None:
        """Runs a binding that has no `bound_run`.

        One that has just changed may change again before its next run, so it is not analyzed in full. If it has the
        shared buffers of its last run, only the rest is. If its buffers are small, the fast path's results are copied.
        """
        outputs = list(self.outputs.values())
        output_names = tuple(self.outputs)
        if self.has_changed and options is None:
            self.has_changed = False
            fast_path = runner.fast_paths.get(output_names) if outputs else None
            if fast_path and not runner.log.isEnabledFor(DEBUG):
                shared_buffers = self.shared_buffers
                if shared_buffers and shared_buffers.fast_path is fast_path:
                    results = shared_buffers.run(self.feeds, outputs)
                else:
                    copied_buffers = _list_copied_buffers(outputs, (), fast_path)
                    if copied_buffers is not None:
                        results = _copy_results(fast_path.run(self.feeds), copied_buffers)
                    elif self._has_run:  # A binding that is reused is worth the analysis.
                        results = None
                    else:
                        results = run_on_separate_arrays(fast_path, self.feeds, outputs)
                self._has_run = True
                if results:
                    self.last_run = outputs, results
                    if runner.memory.releasable_chunks:
                        runner.memory.finish_run()
                    return
        bound_run = BoundRun(runner.signature, self.feeds, outputs)
        self.bound_run = bound_run if bound_run.is_reusable else None
        self.last_run = outputs, bound_run.run(runner, options)
        if options is None:
            self.shared_buffers = bound_run.find_shared_buffers(runner.fast_paths.get(output_names))

    def _bind_input(self, name: str, feed: Any) -> None:
        if name not in self.feeds and name not in self._feed_names:
            raise BindingError(f"The model has no input {name!r}. Its inputs are {list(self._feed_names)}.")
        self.feeds[name] = feed
        self.bound_run = None
        self.has_changed = True

    def _bind_output(self, output: OutputBinding) -> None:
        self.outputs[output.name] = output
        self.bound_run = None
        self.has_changed = True

    def _wrap_pointer(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], pointer: int
    ) -> Tensor:
        """Binding the same pointer again gives the same tensor, which `SharedBuffers` recognizes by identity."""
        arguments = pointer, device_type, device_id, element_type, tuple(shape) if type(shape) is list else shape
        is_comparable = isinstance(arguments[-1], tuple)  # A shape that is an array may change.
        if is_comparable and name in self._pointer_tensors:
            previous_arguments, tensor = self._pointer_tensors[name]
            if previous_arguments == arguments:
                return tensor
        try:
            tensor = wrap_pointer(get_device_by_name(device_type, device_id), element_type, shape, pointer)
        except InvalidArgument as error:
            raise _make_binding_error(name, error) from None
        if is_comparable:
            self._pointer_tensors[name] = arguments, tensor
        return tensor

    def _synchronize(self, devices: Iterable[Device]) -> None:
        for device in dict.fromkeys([*devices, *self.session._runner.memory.devices]):
            device.synchronize()


class _Replay(NamedTuple):
    """The fast path on a device: an executable's `Call.replay`, which writes into the buffers `results`."""

    memory: WorkingMemory
    """That of the session at the time. `set_providers` replaces it."""
    run: Callable[[], bool]
    results: list[Any]


class BoundRun:
    """Validated feeds and analyzed output bindings, for any number of runs."""

    def __init__(self, signature: Signature, feeds: Mapping[str, Any], outputs: Sequence[OutputBinding]) -> None:
        if not outputs:
            raise BindingError("No output is bound. Bind at least one, with bind_output.")
        try:
            self._feeds = signature.validate_feeds(feeds)
        except ValueError as error:
            raise BindingError(str(error)) from None
        self.outputs = outputs
        self.is_reusable = all(self._feeds[name] is feed and _is_numeric_tensor(feed) for name, feed in feeds.items())
        """False if a feed was converted, since the original may change."""
        self.replay: _Replay | None = None
        self._output_names = tuple(output.name for output in outputs)
        self._bindings = OutputBindings(outputs, self._feeds.values())
        self._fast_path: FastPath | None = None
        self._bound_fast_path: BoundFastPath | None = None

    def run(self, runner: SessionRunner, options: RunOptions | None) -> list[Any]:
        if options is None and not runner.log.isEnabledFor(DEBUG):
            fast_path = runner.fast_paths.get(self._output_names)
            if fast_path is not self._fast_path:
                self._fast_path = fast_path
                self._bound_fast_path = self._bind_fast_path(fast_path) if fast_path else None
            bound_fast_path = self._bound_fast_path
            if bound_fast_path:
                results = bound_fast_path()
                if results:
                    if runner.memory.releasable_chunks:
                        runner.memory.finish_run()
                    return results
            replay = self.replay
            if replay and replay.memory is runner.memory and replay.run():
                runner.memory.finish_run()
                runner.memory.synchronize()
                return replay.results
        if isinstance(options, RunOptions) and options.active_adapters:
            runner.log.warning("As in onnxruntime, a bound run ignores active adapters. Bind their parameters instead.")
        bindings = self._bindings
        self.replay = bindings.replay = None
        results = runner.run(self._output_names, self._feeds, options, bindings)
        if bindings.replay and options is None:
            self.replay = _Replay(runner.memory, bindings.replay, results)
        return results

    def find_shared_buffers(self, fast_path: FastPath | None) -> SharedBuffers | None:
        """Returns None unless `fast_path` can update some of the feeds in place."""
        if fast_path is None or not fast_path.can_overwrite or not self._bindings.aliased_feeds:
            return None
        is_on_host = all(output.device is HOST for output in self.outputs)
        if not is_on_host or not self._feeds.keys() >= set(fast_path.in_place.values()):
            return None
        shared_buffers = SharedBuffers(fast_path, self._feeds, self._bindings)
        return shared_buffers if shared_buffers.overwritten_feeds else None

    def _bind_fast_path(self, fast_path: FastPath) -> BoundFastPath | None:
        """The fast path writes directly into disjoint and shared buffers. The other results are copied afterwards."""
        direct_indices = set(self._bindings.disjoint_indices)
        feeds = self._feeds
        shared_buffers = self.find_shared_buffers(fast_path)
        if shared_buffers:
            direct_indices.update(shared_buffers.output_indices)
            feeds = {**feeds, **shared_buffers.overwritten_feeds}
        copied_buffers = _list_copied_buffers(self.outputs, direct_indices, fast_path)
        if copied_buffers is None or (shared_buffers and copied_buffers):  # A failed copy would repeat the run.
            return None
        buffers = [output.buffer if index in direct_indices else None for index, output in enumerate(self.outputs)]
        run = fast_path.bind(feeds, buffers)
        if run and copied_buffers:
            return lambda: _copy_results(run(), copied_buffers)
        return run


def _list_copied_buffers(
    outputs: Sequence[OutputBinding], direct_indices: Container[int], fast_path: FastPath
) -> _IndexedBuffers | None:
    """Returns the buffers outside `direct_indices`, or None if one is large or any output is on a device.

    A result that updates a feed is never copied here, since its buffer may be that feed's or overlap it in part.
    """
    copied_buffers = []
    for index, (_, device, buffer) in enumerate(outputs):
        if device is not HOST:
            return None
        if buffer is not None and index not in direct_indices:
            if buffer.nbytes > _MAX_COPIED_BYTES or index in fast_path.in_place:
                return None
            copied_buffers.append((index, buffer))
    return copied_buffers


def _copy_results(results: list[Any] | None, buffers: _IndexedBuffers) -> list[Any] | None:
    """Moves results into `buffers`. On a type mismatch it returns None, and the general path raises the error."""
    if not results:
        return None
    for index, buffer in buffers:
        result = results[index]
        if type(result) is not np.ndarray or result.shape != buffer.shape or result.dtype != buffer.dtype:
            return None
    for index, buffer in buffers:
        buffer[...] = results[index]
        results[index] = buffer
    return results


def _is_numeric_tensor(feed: Any) -> bool:
    return isinstance(feed, TENSOR_TYPES) and feed.dtype != np.object_


def _require_ort_value(name: str, value: object) -> None:
    if not isinstance(value, OrtValue):
        raise _make_binding_error(name, f"An OrtValue is needed, not {type(value).__name__}.")


def _make_binding_error(name: str, cause: object) -> BindingError:
    return BindingError(f"{name!r} cannot be bound. {cause}")
