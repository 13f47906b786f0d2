"""The `onnx.backend` interface. The module itself can be given to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep

from tenonrt._api.build_info import get_available_providers
from tenonrt.errors import Error, InvalidArgument
from tenonrt.options import RunOptions, SessionOptions
from tenonrt.session import InferenceSession


class TenonrtBackendRep(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> list[Any]:  # type: ignore[override]
        """`inputs` is a list in the model's order, a dict, or the only input. Keywords set `RunOptions`."""
        names = [arg.name for arg in self.session.get_inputs()]
        if not isinstance(inputs, Mapping):
            feeds = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(feeds) > len(names):
                raise InvalidArgument(f"{len(feeds)} inputs were given, but the model has only {names}.")
            inputs = dict(zip(names, feeds))
        return self.session.run(None, inputs, _create_options(RunOptions, kwargs))


class TenonrtBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        device_type = device.partition(":")[0]
        return device_type == "CPU" or (
            device_type in ("CUDA", "GPU") and "CUDAExecutionProvider" in get_available_providers()
        )

    @classmethod
    def is_compatible(cls, model: Any, device: str | None = None, **kwargs: Any) -> bool:
        """Returns whether a session can be created for `model`."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str | None = None, **kwargs: Any) -> TenonrtBackendRep:
        """`model` is a `ModelProto`, a path, bytes or a session. Keywords set `SessionOptions`."""
        if isinstance(model, TenonrtBackendRep):
            return model
        if isinstance(model, InferenceSession):
            return TenonrtBackendRep(model)
        device = device or "CPU"
        if not cls.supports_device(device):
            raise InvalidArgument(f"No installed provider runs on the device {device!r}.")
        device_type, _, device_id = device.partition(":")
        providers = None if device_type == "CPU" else [("CUDAExecutionProvider", {"device_id": device_id or "0"})]
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return TenonrtBackendRep(InferenceSession(source, _create_options(SessionOptions, kwargs), providers))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str | None = None, **kwargs: Any) -> list[Any]:  # type: ignore[override]
        return cls.prepare(model, device, **kwargs).run(inputs, **kwargs)

    @classmethod
    def run_node(  # type: ignore[override]
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str | None = None,
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Runs one node on tensors, in the newest opset unless `opset_version` names another."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        input_infos = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(feed.dtype), feed.shape)
            for name, feed in feeds.items()
        ]
        output_infos = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", input_infos, output_infos)
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)


def _create_options[Options: (SessionOptions, RunOptions)](
    options_class: type[Options], keywords: Mapping[str, Any]
) -> Options:
    """Ignores unknown `keywords`: onnx's test runner passes its own, such as `rtol`."""
    names = [field.name for field in dataclasses.fields(options_class)]
    return options_class(**{name: keywords[name] for name in names if name in keywords})


is_compatible = TenonrtBackend.is_compatible
prepare = TenonrtBackend.prepare
run = run_model = TenonrtBackend.run_model
run_node = TenonrtBackend.run_node
supports_device = TenonrtBackend.supports_device
