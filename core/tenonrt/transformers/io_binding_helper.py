"""Binds torch tensors to a session, on any device. torch is imported only when something here is called."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tenonrt._api.io_binding import IOBinding
from tenonrt._api.ort_value import OrtValue
from tenonrt.errors import BindingError
from tenonrt.options import RunOptions
from tenonrt.session import InferenceSession
from tenonrt.transformers.element_types import TypeHelper

__all__ = ["CudaSession", "GpuBinding", "GpuBindingManager", "IOBindingHelper", "ShapeDict", "TypeHelper"]
ShapeDict = Mapping[str, Sequence[int]]
_NO_GRAPH = -1


def _to_ort_value(name: str, tensor: Any) -> OrtValue:
    """Unlike a pointer, it carries the tensor's own type, and keeps the tensor alive."""
    if not tensor.is_contiguous():
        raise BindingError(f"The tensor for {name!r} is not contiguous. Pass tensor.contiguous().")
    return OrtValue.from_dlpack(tensor.detach())


def _allocate_tensor(shape: Sequence[int], dtype: Any, device: Any) -> Any:
    import torch

    return torch.empty(tuple(shape), dtype=dtype, device=device)


def _view_prefix(name: str, buffer: Any, shape: Sequence[int]) -> Any:
    size = math.prod(shape)
    if buffer.numel() < size:
        raise BindingError(f"The buffer for {name!r} has {buffer.numel()} elements, but {list(shape)} needs {size}.")
    return buffer.view(-1)[:size].view(tuple(shape))


class IOBindingHelper:
    """For a decoder whose inputs are `input_ids`, `position_ids`, `attention_mask`, and `past_0` and on."""

    @staticmethod
    def get_output_buffers(ort_session: InferenceSession, output_shapes: ShapeDict, device: Any) -> dict[str, Any]:
        """A flat tensor for each output, which also serves any smaller shape."""
        types = {name: TypeHelper.get_output_type(ort_session, name) for name in output_shapes}
        return {
            name: _allocate_tensor([math.prod(shape)], TypeHelper.ort_type_to_torch_type(types[name]), device)
            for name, shape in output_shapes.items()
        }

    @staticmethod
    def prepare_io_binding(
        ort_session: InferenceSession,
        input_ids: Any,
        position_ids: Any,
        attention_mask: Any,
        past: Sequence[Any] | None,
        output_buffers: Mapping[str, Any],
        output_shapes: ShapeDict,
    ) -> IOBinding:
        binding = ort_session.io_binding()
        feeds = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask}
        feeds |= {f"past_{layer}": tensor for layer, tensor in enumerate(() if past is None else past)}
        for name, tensor in feeds.items():
            if tensor is not None:
                binding.bind_ortvalue_input(name, _to_ort_value(name, tensor))
        for name in (output.name for output in ort_session.get_outputs()):
            binding.bind_ortvalue_output(
                name, _to_ort_value(name, _view_prefix(name, output_buffers[name], output_shapes[name]))
            )
        return binding

    @staticmethod
    def get_outputs_from_io_binding_buffer(
        ort_session: InferenceSession,
        output_buffers: Mapping[str, Any],
        output_shapes: ShapeDict,
        return_numpy: bool = True,
    ) -> list[Any]:
        """Copies, in the order of the model's outputs."""
        names = [output.name for output in ort_session.get_outputs()]
        tensors = [_view_prefix(name, output_buffers[name], output_shapes[name]).detach().clone() for name in names]
        return [OrtValue.from_dlpack(tensor.cpu()).numpy() for tensor in tensors] if return_numpy else tensors


class CudaSession:
    """Keeps the outputs' tensors from run to run. A captured graph needs the inputs' addresses to stay, too."""

    def __init__(self, ort_session: InferenceSession, device: Any, enable_cuda_graph: bool = False) -> None:
        self.ort_session = ort_session
        self.device = device
        self.enable_cuda_graph = enable_cuda_graph
        self.input_names = [argument.name for argument in ort_session.get_inputs()]
        self.output_names = [argument.name for argument in ort_session.get_outputs()]
        self.io_name_to_onnx_type = TypeHelper.get_io_onnx_type_map(ort_session)
        self.io_name_to_torch_type = TypeHelper.get_io_torch_type_map(ort_session)
        self.io_binding = ort_session.io_binding()
        self.input_tensors: dict[str, Any] = {}
        self.output_tensors: dict[str, Any] = {}
        self.buffer_sharing: dict[str, str] = {}
        """Maps each shared input to its output, and each shared output to its input."""

    def set_buffer_sharing(self, input_name: str, output_name: str) -> None:
        """The output is then written over the input."""
        types = (
            TypeHelper.get_input_type(self.ort_session, input_name),
            TypeHelper.get_output_type(self.ort_session, output_name),
        )
        if types[0] != types[1]:
            raise ValueError(f"{input_name!r} is {types[0]} and {output_name!r} {types[1]}, so they cannot share.")
        self.buffer_sharing |= {input_name: output_name, output_name: input_name}

    def bind_input_and_buffer_sharing(self, name: str, tensor: Any) -> None:
        self.io_binding.bind_ortvalue_input(name, _to_ort_value(name, tensor))
        if name in self.buffer_sharing:
            self._bind_output(self.buffer_sharing[name], tensor)

    def allocate_buffers(self, shape_dict: ShapeDict) -> None:
        """A tensor whose shape is unchanged is kept."""
        for name, shape in shape_dict.items():
            if self.enable_cuda_graph and name in self.input_names:
                if name not in self.input_tensors:
                    self.input_tensors[name] = _allocate_tensor(shape, self.io_name_to_torch_type[name], self.device)
                    self.bind_input_and_buffer_sharing(name, self.input_tensors[name])
                self._require_fixed(name, shape, self.io_name_to_torch_type[name])
            elif name in self.output_names and name not in self.buffer_sharing:
                existing = self.output_tensors.get(name)
                if existing is None or existing.shape != tuple(shape):
                    self._bind_output(name, _allocate_tensor(shape, self.io_name_to_torch_type[name], self.device))

    def infer(
        self, feed_dict: Mapping[str, Any], run_options: RunOptions | None = None, synchronize: bool = True
    ) -> dict[str, Any]:
        """The outputs' tensors, which the next run overwrites. Feeds that the model does not take are left out."""
        for name, tensor in feed_dict.items():
            if name in self.input_names and self.enable_cuda_graph:
                self._require_fixed(name, tensor.shape, tensor.dtype)
                self.input_tensors[name].copy_(tensor.detach())
            elif name in self.input_names:
                self.bind_input_and_buffer_sharing(name, tensor)
        if synchronize:
            self.io_binding.synchronize_inputs()
        self.ort_session.run_with_iobinding(self.io_binding, run_options)
        if synchronize:
            self.io_binding.synchronize_outputs()
        return self.output_tensors

    @staticmethod
    def get_cuda_provider_options(device_id: int, enable_cuda_graph: bool, stream: int = 0) -> dict[str, Any]:
        """`stream` is the address of a CUDA stream, or 0 for the provider's own."""
        options = {
            "device_id": device_id,
            "arena_extend_strategy": "kSameAsRequested",
            "enable_cuda_graph": enable_cuda_graph,
        }
        if stream:
            options["user_compute_stream"] = str(stream)
        return options

    def _bind_output(self, name: str, tensor: Any) -> None:
        self.io_binding.bind_ortvalue_output(name, _to_ort_value(name, tensor))
        self.output_tensors[name] = tensor

    def _require_fixed(self, name: str, shape: Sequence[int], dtype: Any) -> None:
        fixed = self.input_tensors.get(name)
        if fixed is None:
            raise BindingError(f"A captured graph needs the shape of {name!r} first. Give it to allocate_buffers.")
        if (fixed.shape, fixed.dtype) != (tuple(shape), dtype):
            raise BindingError(
                f"A captured graph has fixed inputs: {name!r} is {fixed.dtype} {list(fixed.shape)}, "
                f"not {dtype} {list(shape)}."
            )


class GpuBinding(CudaSession):
    def __init__(
        self,
        ort_session: InferenceSession,
        device: Any,
        shape_dict: ShapeDict,
        enable_gpu_graph: bool = False,
        gpu_graph_id: int = _NO_GRAPH,
        stream: int = 0,
        buffer_sharing: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(ort_session, device, enable_gpu_graph)
        self.gpu_graph_id = gpu_graph_id
        self.stream = stream
        self.shape_dict = _freeze_shapes(shape_dict) if enable_gpu_graph else None
        self.last_run_gpu_graph_id: int | None = None
        for pair in (buffer_sharing or {}).items():
            self.set_buffer_sharing(*pair)
        self.allocate_buffers(shape_dict)

    def get_run_options(self, disable_cuda_graph_in_run: bool = False) -> RunOptions:
        self.last_run_gpu_graph_id = _NO_GRAPH if disable_cuda_graph_in_run else self.gpu_graph_id
        options = RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(self.last_run_gpu_graph_id))
        return options

    def infer(self, feed_dict: Mapping[str, Any], disable_cuda_graph_in_run: bool = False) -> dict[str, Any]:  # type: ignore[override]
        options = self.get_run_options(disable_cuda_graph_in_run)
        options.add_run_config_entry("disable_synchronize_execution_providers", "1" if self.stream else "0")
        return super().infer(feed_dict, options)


class GpuBindingManager:
    """Keeps a binding with a captured graph for each set of shapes, up to `max_cuda_graphs`, and one for all others."""

    def __init__(self, ort_session: InferenceSession, device: Any, stream: int = 0, max_cuda_graphs: int = 1) -> None:
        self.ort_session = ort_session
        self.device = device
        self.stream = stream
        self.max_cuda_graphs = max_cuda_graphs
        self.graph_bindings: list[GpuBinding] = []
        self.no_graph_binding: GpuBinding | None = None

    def get_binding(
        self, shape_dict: ShapeDict, use_cuda_graph: bool = False, buffer_sharing: Mapping[str, str] | None = None
    ) -> GpuBinding:
        shapes = _freeze_shapes(shape_dict)
        for binding in self.graph_bindings:
            if binding.shape_dict == shapes:
                return binding
        graph_count = len(self.graph_bindings)
        arguments = self.ort_session, self.device, shapes
        if use_cuda_graph and graph_count < self.max_cuda_graphs:
            self.graph_bindings.append(GpuBinding(*arguments, True, graph_count, self.stream, buffer_sharing))
            return self.graph_bindings[-1]
        self.no_graph_binding = self.no_graph_binding or GpuBinding(
            *arguments, False, _NO_GRAPH, self.stream, buffer_sharing
        )
        self.no_graph_binding.allocate_buffers(shapes)
        return self.no_graph_binding


def _freeze_shapes(shapes: ShapeDict) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in shapes.items()}
