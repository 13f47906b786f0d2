"""`OpenVINOExecutionProvider`: hands float32 networks to OpenVINO. Its option `device_type` is "CPU" by default."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import tenonrt
from tenonrt.matching import is_constant
from tenonrt.plugin import (
    HOST,
    Call,
    Claim,
    Executable,
    Node,
    Partition,
    ProviderFactory,
    ProviderSettings,
    assume_at_least,
    hookimpl,
    partition_model,
)

TENONRT_CONTRACT = 1

# OpenVINO reads many more. These are the ones with which it passes the checks in tests/.
OPERATORS = """
    Add AveragePool Concat Conv Flatten Gemm GlobalAveragePool MatMul MaxPool Mul ReduceMean Relu Reshape Sigmoid
    Softmax Transpose
""".split()


class OpenVinoProvider:
    device = HOST

    def __init__(self, settings: ProviderSettings) -> None:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Or the import reports usage.
        import openvino

        self._core = openvino.Core()
        self._target = settings.options.get("device_type", "CPU")
        if self._target not in self._core.available_devices:
            raise RuntimeError(f"OpenVINO has no device {self._target!r}, only {self._core.available_devices}")
        # Left to itself, OpenVINO computes in 16 bits where the processor can.
        self._config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        if self._target == "CPU":
            self._config["INFERENCE_NUM_THREADS"] = settings.session.intra_op_num_threads

    def claim(self, node: Node) -> Claim:
        if node.domain or node.op_type not in OPERATORS:
            return Claim("its operator is not on the list")
        if not node.typed or None in node.output_types:
            return Claim("only a run can tell its shapes")
        fed = [tensor for value, tensor in zip(node.inputs, node.input_types) if not is_constant(value)]
        if any(tensor and tensor.dtype != np.float32 for tensor in [*fed, *node.output_types]):
            return Claim("it is not all float32")
        if node.attributes.get("ceil_mode"):
            return Claim("OpenVINO places the last window differently in ceil mode")
        if node.op_type == "Conv" and not is_constant(node.inputs[1]):
            return Claim("its filters are not constant")
        # For an open size the answer is yes, and a guard. A run that breaks the guard gets another plan.
        if not all(assume_at_least(size, 1) for tensor in node.input_types if tensor for size in tensor.shape):
            return Claim("one of its tensors is empty")
        return Claim()

    def compile(self, part: Partition) -> Executable:
        source = tenonrt.to_proto(partition_model(part)).SerializeToString()
        compiled = self._core.compile_model(self._core.read_model(source), self._target, self._config)
        idle: list[Any] = []  # A request serves one call at a time, so each thread takes its own.

        def run(inputs: Sequence[Any], call: Call) -> list[Any]:
            try:
                request = idle.pop()
            except IndexError:
                request = compiled.create_infer_request()
            outputs = [call.output(index) for index in range(len(part.outputs))]
            for output, result in zip(outputs, request.infer(list(inputs), share_outputs=True).values(), strict=True):
                output[...] = result
            idle.append(request)
            return outputs

        return run


@hookimpl
def tenonrt_providers() -> list[ProviderFactory]:
    return [ProviderFactory("OpenVINOExecutionProvider", OpenVinoProvider)]
