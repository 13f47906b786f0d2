"""Normalizes a model as onnxruntime does when it loads ONNX. It expects a `.ort` file to be in that form.

Functions are inlined, constants are initializers, and every value has a type.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner, numpy_helper

import tenonrt

_FUNCTION_ONLY_OPERATORS = {
    1: """Bernoulli CastLike CausalConvWithState CenterCropPad FlexAttention GeGLU GroupNormalization GroupedMatMul
        HardSwish LinearAttention LogCumSumExp Mish NegativeLogLikelihoodLoss Pack SequenceMap SoftmaxCrossEntropyLoss
        SwiGLU Swish Unpack""",
    25: "Attention",
    28: "ReduceLogSum ReduceLogSumExp",
    29: "Gemm HammingWindow MeanVarianceNormalization",
}
"""The standard operators that onnxruntime runs only through their function bodies, by the first such opset."""
_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


def normalize_model(model: ir.Model) -> onnx.ModelProto:
    proto = tenonrt.to_proto(model)
    declared_outputs = onnx.GraphProto(output=proto.graph.output).output
    proto = _infer_types(proto)
    while calls := _find_function_calls(proto):
        # CastLike is inlined last. Many bodies contain one, and it needs types that only the next round infers.
        proto = _infer_types(_inline_calls(proto, max(calls, key=lambda call: (call[1] != "CastLike", call))))
    if all(opset.domain != "com.microsoft" for opset in proto.opset_import):  # onnxruntime's optimizers need it.
        proto.opset_import.add(domain="com.microsoft", version=1)
    for graph in walk_graphs(proto.graph):
        _lift_constants(graph)
    for output, declared in zip(proto.graph.output, declared_outputs):
        if declared.type.tensor_type.HasField("shape"):
            output.CopyFrom(declared)
    return proto


def walk_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in get_subgraphs(node):
            yield from walk_graphs(subgraph)


def get_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    subgraphs: list[onnx.GraphProto] = []
    for attribute in node.attribute:
        subgraphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return subgraphs


def _infer_types(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Runs both inferences: tenonrt's covers plugin operators, and onnx's covers values with data-dependent shapes."""
    proto = tenonrt.to_proto(tenonrt.apply_passes(proto, "FunctionInlining", "ShapeAnnotation").model)
    for graph in walk_graphs(proto.graph):  # onnx rejects a dense tensor type for a sparse initializer.
        sparse = {tensor.values.name for tensor in graph.sparse_initializer}
        for index in reversed(range(len(graph.value_info))):
            if graph.value_info[index].name in sparse:
                del graph.value_info[index]
    return onnx.shape_inference.infer_shapes(proto)


def _find_function_calls(proto: onnx.ModelProto) -> set[tuple[str, str]]:
    opsets = {opset.domain: opset.version for opset in proto.opset_import}
    used_operators = {(node.domain, node.op_type) for graph in walk_graphs(proto.graph) for node in graph.node}
    return {
        (domain, name)
        for domain, name in used_operators
        for since, names in _FUNCTION_ONLY_OPERATORS.items()
        if name in names.split() and opsets.get(domain, 0) >= since and onnx.defs.has(name, opsets[domain], domain)
    }


def _inline_calls(proto: onnx.ModelProto, call: tuple[str, str]) -> onnx.ModelProto:
    try:
        inlined = inliner.inline_selected_functions(proto, [call], inline_schema_functions=True)
        if inlined.graph.node == proto.graph.node:
            raise RuntimeError("the operator has no body for these inputs")
    except RuntimeError as error:
        raise tenonrt.Fail(f"A .ort file needs the body of {call[1]}, but onnx fails to build it: {error}") from None
    return inlined


def _lift_constants(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.node))):
        if (graph.node[index].domain, graph.node[index].op_type) == ("", "Constant"):
            node = graph.node.pop(index)
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if not isinstance(value, onnx.TensorProto):
                dtype = _CONSTANT_DTYPES[node.attribute[0].name.removeprefix("value_").removesuffix("s")]
                value = numpy_helper.from_array(np.array(value, dtype))
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
