"""Variants of a model that expose a plugin's missing precondition."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tenonrt_testing.operands import is_float
from tenonrt_testing.trials import build_typed_graph

_FOREIGN_DOMAIN = "tenonrt.foreign"
_MAX_FOREIGN_NODES = 8


def generate_model_variants(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.ModelProto]]:
    yield "with every value an output", _expose_all_values(model)
    yield "with feeds for its initializers", _make_initializers_overridable(model)
    yield "inside a branch", _wrap_in_branch(model)
    for index, node in enumerate(model.graph.node[:_MAX_FOREIGN_NODES]):
        variant = replace_with_foreign_node(model, index)
        if variant:
            yield f"with a {node.op_type} of another domain", variant


def replace_with_foreign_node(model: onnx.ModelProto, index: int) -> onnx.ModelProto | None:
    """Makes node `index` call a same-named function of another domain, which adds 1 to its result.

    Returns None unless that result is float32 or float64.
    """
    result = build_typed_graph(model).nodes[index].output_types[0]
    model = copy.deepcopy(model)
    node = model.graph.node[index]
    if result is None or result.dtype not in (np.float32, np.float64) or any(x.HasField("g") for x in node.attribute):
        return None
    inputs = [f"input{input_index}" for input_index in range(len(node.input))]
    inner = copy.deepcopy(node)
    inner.input[:] = [name and formal for name, formal in zip(node.input, inputs)]
    inner.output[0] = "plain"
    one = helper.make_node("Constant", [], ["one"], value=numpy_helper.from_array(np.ones((), result.dtype)))
    body = [inner, one, helper.make_node("Add", ["plain", "one"], ["more"])]
    outputs = ["more", *filter(None, node.output[1:])]
    attributes = [item.name for item in node.attribute]
    function = helper.make_function(
        _FOREIGN_DOMAIN, node.op_type, inputs, outputs, body, model.opset_import, attributes
    )
    node.domain, node.output[:] = _FOREIGN_DOMAIN, list(filter(None, node.output))
    model.functions.append(function)
    model.opset_import.add(domain=_FOREIGN_DOMAIN, version=1)
    return model


def _expose_all_values(model: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    output_names = {"", *(value.name for value in model.graph.output)}
    intermediate_names = [name for node in model.graph.node for name in node.output if name not in output_names]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in intermediate_names)
    return model


def _make_initializers_overridable(model: onnx.ModelProto) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    input_names = {value.name for value in model.graph.input}
    for tensor in model.graph.initializer:
        if tensor.name not in input_names and is_float(np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))):
            model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return model


def _wrap_in_branch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Moves the nodes into both branches of an If. Inputs and initializers stay in the outer graph."""
    model = copy.deepcopy(model)
    graph = model.graph
    inner, outer = ([f"{value.name}/{scope}" for value in graph.output] for scope in ("inner", "outer"))
    copies = [helper.make_node("Identity", [value.name], [name]) for value, name in zip(graph.output, inner)]
    branch = helper.make_graph([*graph.node, *copies], "branch", [], [onnx.ValueInfoProto(name=name) for name in inner])
    graph.input.append(helper.make_tensor_value_info("/condition", onnx.TensorProto.BOOL, []))
    del graph.node[:]
    graph.node.append(helper.make_node("If", ["/condition"], outer, then_branch=branch, else_branch=branch))
    for value, name in zip(graph.output, outer):
        value.name = name
    return model
