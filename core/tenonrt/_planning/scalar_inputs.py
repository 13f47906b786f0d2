"""As in onnxruntime, an input that is declared as a scalar takes a tensor of any shape, and nodes see that shape."""

from __future__ import annotations

import onnx_ir as ir

from tenonrt._graph.shape_inference import get_declared_type
from tenonrt._planning.plan_entry import InputShapes
from tenonrt._shapes.types import TensorType


def list_scalar_inputs(graph: ir.Graph) -> list[str]:
    types = {value.name or "": get_declared_type(value) for value in graph.inputs}
    return [name for name, value_type in types.items() if isinstance(value_type, TensorType) and not value_type.ndim]


def redeclare_inputs(graph: ir.Graph, input_shapes: InputShapes) -> None:
    inputs = {value.name: value for value in graph.inputs}
    for name, shape in input_shapes:
        value = inputs[name]
        if value.is_initializer():  # Its default has the declared shape, and the feed overrides it.
            del graph.initializers[name]
            value.const_value = None
        value.shape = None if shape is None else ir.Shape(shape)
