"""Converts a model's float32 computation and weights to float16 or bfloat16.

A standard node is converted if its types are known and its schema allows the target dtype. Other nodes stay in float32
between Casts. So do nodes with subgraphs, although the subgraphs are converted, and shape arithmetic, which would be
rounded. Constants are clamped, so that they neither overflow to infinity nor underflow to zero.
"""

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt.editing import (
    FIRST_OPSET_WITH_BFLOAT16,
    add_constant,
    add_node,
    add_output_node,
    cast_for_readers,
    release,
)
from tenonrt.matching import constant_of, dtype_of, is_constant
from tenonrt.plugin import InvalidArgument, Node, Rewrite
from tenonrt_passes.constant_folding import fold_constants
from tenonrt_passes.type_constraints import get_type_variables

_FLOAT = ir.DataType.FLOAT
_TARGET_DTYPES = {"float16": ir.DataType.FLOAT16, "bfloat16": ir.DataType.BFLOAT16}
_EXCLUDED_OPERATORS = {"BitCast", "Cast", "CumProd", "CumSum", "DequantizeLinear", "QuantizeLinear", "Range"}
_EXCLUDED_OPERATORS |= {"QLinearMatMul", "RandomNormalLike", "RandomUniformLike"}


def convert_floats(
    rewrite: Rewrite, *, dtype: str = "float16", keep_io_types: bool = True, keep: Collection[str] = ()
) -> bool:
    """`keep` names operators and nodes that stay in float32."""
    if dtype not in _TARGET_DTYPES:
        raise InvalidArgument(f"dtype must be one of {list(_TARGET_DTYPES)}, not {dtype!r}.")
    opset = rewrite.model.opset_imports.get("", FIRST_OPSET_WITH_BFLOAT16)
    if dtype == "bfloat16" and opset < FIRST_OPSET_WITH_BFLOAT16:
        raise InvalidArgument(f"opset {opset} has no bfloat16. Raise it to 13 or more with onnx.version_converter.")
    for node in rewrite.walk():
        if (node.domain, node.op_type) == ("", "Constant"):
            fold_constants(rewrite, node)

    graph = rewrite.model.graph
    converter = _Converter(rewrite, _TARGET_DTYPES[dtype])
    selected = _select_nodes(rewrite, converter.target, {*keep, *_EXCLUDED_OPERATORS})
    output_names = []
    if not keep_io_types:
        output_names = [value.name for value in graph.outputs if dtype_of(rewrite, value) == _FLOAT]
        for value in graph.inputs:
            if dtype_of(rewrite, value) == _FLOAT and not value.is_initializer():
                converter.convert_input(value)
    for source, input_indices in selected.items():
        converter.convert_node(source, input_indices)
    for name in output_names:
        converter.convert_output(name)
    converter.remove_unused_upcasts()
    return bool(rewrite.notes)


def _select_nodes(rewrite: Rewrite, target: ir.DataType, excluded: set[str]) -> dict[ir.Node, list[int]]:
    """The nodes to convert, each with the indices of the inputs whose dtype changes."""
    selected = {}
    shape_values: set[ir.Value] = set()
    for node in rewrite.walk():
        if _is_shape_arithmetic(node, shape_values):
            shape_values.update(node.outputs)
        elif _is_convertible(node) and excluded.isdisjoint((node.op_type, node.source.name)):
            variables = [variable for variable in get_type_variables(node) if variable.allows(target)]
            candidates = [index for variable in variables for index in variable.input_indices]
            input_indices = [index for index in candidates if dtype_of(rewrite, node.inputs[index]) == _FLOAT]
            if input_indices:
                selected[node.source] = input_indices
    return selected


def _is_convertible(node: Node) -> bool:
    has_known_types = all(tensor or not value.name for value, tensor in zip(node.outputs, node.output_types))
    return has_known_types and not node.domain and not node.bodies


def _is_shape_arithmetic(node: Node, shape_values: set[ir.Value]) -> bool:
    if node.op_type in ("Shape", "Size"):
        return True
    variable_inputs = [value for value in node.inputs if value is not None and not is_constant(value)]
    has_vector_outputs = all(getattr(tensor, "ndim", 2) <= 1 for tensor in node.output_types)
    return has_vector_outputs and bool(variable_inputs) and shape_values.issuperset(variable_inputs)


class _Converter:
    """Gives each converted value an upcast to float32 for its consumers. Converted consumers bypass that Cast."""

    def __init__(self, rewrite: Rewrite, target: ir.DataType) -> None:
        self.rewrite = rewrite
        self.target = target
        self._upcast_sources: dict[ir.Value, ir.Value] = {}
        self._downcasts: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def convert_input(self, value: ir.Value) -> None:
        self.rewrite.notes.append(f"converted the input {value.name!r}")
        self.rewrite.forget(value)
        self._insert_upcast(value)

    def convert_node(self, source: ir.Node, input_indices: list[int]) -> None:
        rewrite = self.rewrite
        old_inputs = list(source.inputs)
        old_dtypes = [dtype_of(rewrite, value) for value in source.outputs]
        for index in input_indices:
            source.replace_input_with(index, self._get_downcast(source, old_inputs[index]))
        rewrite.notes.append(f"converted {rewrite.node(source)}")
        for value, old_dtype in zip(source.outputs, old_dtypes):
            if value.name and old_dtype != dtype_of(rewrite, value):
                self._insert_upcast(value)
        release(rewrite, filter(is_constant, old_inputs))

    def convert_output(self, name: str | None) -> None:
        graph = self.rewrite.model.graph
        for index, value in enumerate(graph.outputs):
            if value.name != name or value.dtype == self.target or value.is_graph_input():
                continue
            value.name = self.rewrite.make_unique_name(f"{name}_float")
            converted = self._upcast_sources.get(value)
            if converted is not None and not converted.is_graph_input():
                graph.outputs[index] = converted
            else:
                add_output_node(self.rewrite, graph, index, "Cast", value, to=self.target)
            graph.outputs[index].name = name
            self.rewrite.notes.append(f"converted the output {name!r}")

    def remove_unused_upcasts(self) -> None:
        """Shape and Size need no upcast, so they are redirected to the converted value first."""
        for upcast, converted in self._upcast_sources.items():
            for consumer, index in upcast.uses():
                if not consumer.domain and consumer.op_type in ("Shape", "Size"):
                    consumer.replace_input_with(index, converted)
        release(self.rewrite, self._upcast_sources)

    def _get_downcast(self, consumer: ir.Node, value: ir.Value | None) -> ir.Value:
        """`value` in the target dtype. A Cast is shared within the consumer's graph, and a constant within its own."""
        assert value is not None
        if value in self._upcast_sources:
            return self._upcast_sources[value]
        array = constant_of(value)
        graph = consumer.graph if array is None else value.graph
        if (value, graph) not in self._downcasts:
            if array is None:
                downcast = add_node(self.rewrite, consumer, "Cast", [value], to=self.target)
            else:
                downcast = add_constant(self.rewrite, graph, _clamp_and_cast(array, self.target), value.name or "")
            self._downcasts[value, graph] = downcast
        return self._downcasts[value, graph]

    def _insert_upcast(self, value: ir.Value) -> None:
        upcast = cast_for_readers(self.rewrite, value, _FLOAT)
        self._upcast_sources[upcast] = value
        value.type = ir.TensorType(self.target)


def _clamp_and_cast(array: NDArray[Any], target: ir.DataType) -> NDArray[Any]:
    limits = ml_dtypes.finfo(target.numpy())
    magnitudes = np.clip(np.abs(array), float(limits.smallest_subnormal), float(limits.max))
    is_finite_nonzero = np.isfinite(array) & (array != 0)
    return np.where(is_finite_nonzero, np.copysign(magnitudes, array), array).astype(target.numpy())
