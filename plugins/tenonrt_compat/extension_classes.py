"""The session and binding classes of onnxruntime's extension module, whose methods differ from the public ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tenonrt


class SessionHandle:
    """The value of `InferenceSession._sess`."""

    def __init__(self, session: tenonrt.InferenceSession) -> None:
        self.session = session

    def run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: tenonrt.RunOptions | None
    ) -> list[Any]:
        """A subclass may call this from its own `run`, so that override is bypassed."""
        return tenonrt.InferenceSession.run(self.session, output_names, feeds, run_options)

    def run_with_ort_values(
        self, feeds: Mapping[str, tenonrt.OrtValue], output_names: Sequence[str], run_options: tenonrt.RunOptions | None
    ) -> tenonrt.OrtValueVector:
        return tenonrt.OrtValueVector(map(tenonrt.OrtValue, self.run(output_names, feeds, run_options)))

    def run_with_iobinding(self, binding: SessionIOBinding, run_options: tenonrt.RunOptions | None = None) -> None:
        tenonrt.InferenceSession.run_with_iobinding(self.session, binding.binding, run_options)

    def __getattr__(self, name: str) -> Any:
        if name in _SESSION_GETTERS:
            return getattr(tenonrt.InferenceSession, _SESSION_GETTERS[name])(self.session)
        if name in _SESSION_METHODS:
            return getattr(tenonrt.InferenceSession, name).__get__(self.session)
        raise AttributeError(f"The stand-in's InferenceSession._sess has no attribute {name!r}.")


_SESSION_GETTERS = {
    "inputs_meta": "get_inputs",
    "outputs_meta": "get_outputs",
    "overridable_initializers": "get_overridable_initializers",
    "input_meminfos": "get_input_memory_infos",
    "output_meminfos": "get_output_memory_infos",
    "model_meta": "get_modelmeta",
    "session_options": "get_session_options",
    "get_profiling_start_time_ns": "get_profiling_start_time_ns",
}
"""For each property of the handle, the public method that returns its value."""
_SESSION_METHODS = frozenset(
    """end_profiling get_provider_graph_assignment_info get_provider_options get_providers release_captured_graph
    run_async run_with_ortvaluevector""".split()
)


class SessionIOBinding:
    """It takes an `OrtDevice` where `IOBinding` takes a device's name and index."""

    def __init__(self, session: SessionHandle | tenonrt.InferenceSession, /) -> None:
        self.binding = tenonrt.IOBinding(session.session if isinstance(session, SessionHandle) else session)

    @classmethod
    def _wrap_binding(cls, binding: tenonrt.IOBinding) -> SessionIOBinding:
        wrapper = cls.__new__(cls)
        wrapper.binding = binding
        return wrapper

    def bind_input(self, name: str, device_or_feed: Any, /, *buffer_description: Any) -> None:
        """Takes a feed, or an `OrtDevice` followed by an element type, a shape and a pointer."""
        if buffer_description:
            self.binding.bind_input(name, *_split_device(device_or_feed), *buffer_description)
        else:
            self.binding.bind_cpu_input(name, device_or_feed)

    def bind_output(self, name: str, device: tenonrt.OrtDevice, /, *buffer_description: Any) -> None:
        """`buffer_description` is empty, or an element type, a shape and a pointer."""
        self.binding.bind_output(name, *_split_device(device), *buffer_description)

    def bind_ortvalue_input(self, name: str, value: tenonrt.OrtValue, /) -> None:
        self.binding.bind_ortvalue_input(name, value)

    def bind_ortvalue_output(self, name: str, value: tenonrt.OrtValue, /) -> None:
        self.binding.bind_ortvalue_output(name, value)

    def clear_binding_inputs(self) -> None:
        self.binding.clear_binding_inputs()

    def clear_binding_outputs(self) -> None:
        self.binding.clear_binding_outputs()

    def synchronize_inputs(self) -> None:
        self.binding.synchronize_inputs()

    def synchronize_outputs(self) -> None:
        self.binding.synchronize_outputs()

    def get_outputs(self) -> tenonrt.OrtValueVector:
        return self.binding.get_outputs_as_ortvaluevector()

    def copy_outputs_to_cpu(self) -> list[Any]:
        return self.binding.copy_outputs_to_cpu()


class IOBinding(tenonrt.IOBinding):
    @property
    def _iobinding(self) -> SessionIOBinding:
        return SessionIOBinding._wrap_binding(self)


def _split_device(device: tenonrt.OrtDevice) -> tuple[str, int]:
    if not isinstance(device, tenonrt.OrtDevice):
        raise TypeError(f"device must be an OrtDevice, not {type(device).__name__}.")
    return device.memory.kind, device.memory.number
