"""Traces nodes to the tensor IR, by calling their operators' functions on `TracedArray`s."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tenonrt.dims import UnbackedSymbol, get_unbacked_symbols
from tenonrt.plugin import Array, Node, Partition, Shape, TensorType, Unknown, assume_equal
from tenonrt_loops.analysis.rounding import mark_roundings
from tenonrt_loops.ir.extern import ExternPredicate
from tenonrt_loops.ir.tensor_ir import Constant, Input, Tensor
from tenonrt_loops.tracing.appends import map_rebound_index
from tenonrt_loops.tracing.namespace import TracingNamespace
from tenonrt_loops.tracing.traced_array import TracedArray


def trace_partition(partition: Partition, supports_extern: ExternPredicate | None) -> list[Tensor]:
    """Returns the size bindings that are in no region, and then the tensors of the partition's outputs."""
    tracer = _Tracer(supports_extern)
    inputs = [
        tracer.record_input(_get_tensor_type(partition, value), index) for index, value in enumerate(partition.inputs)
    ]
    outputs = [array.tensor for array in tracer.inline_subgraph(partition, inputs)]
    return [*tracer.size_bindings[None], *outputs]


def find_unsupported_reason(
    node: Node, supports_extern: ExternPredicate | None, *, supports_subgraphs: bool = False
) -> str | None:
    """Why `node` cannot be compiled, or None if it can.

    A provider that sets `supports_subgraphs` must also handle a `SequentialLoop` with a `condition`.
    """
    reason = _find_untraceable_reason(node)
    if reason:
        return reason
    if node.bodies and not supports_subgraphs:
        return "it has a subgraph"
    tracer = _Tracer(supports_extern)
    tracer.source_node = str(node)
    try:
        inputs = [
            tracer.record_input(input_type, 0) if isinstance(input_type, TensorType) else None
            for input_type in node.input_types
        ]
        tracer.trace_node(node, inputs)
    except MemoryError:  # It may be transient, and a refusal would last as long as the plan.
        raise
    except Exception as error:
        return node.describe_trace_error(error)
    if tracer.has_conditional_region and not supports_subgraphs:
        return "it branches on data"
    return None


class _Tracer(TracingNamespace):
    inlines_subgraphs = True

    def inline_subgraph(self, partition: Partition, inputs: Sequence[Array]) -> list[Array]:
        arrays: dict[ir.Value | None, TracedArray | None] = {None: None}  # An omitted optional input is None.
        arrays.update(zip(partition.inputs, inputs))
        for value, weight in partition.weights.items():
            weight_type = _get_tensor_type(partition, value)
            if weight_type.static_value is None:
                arrays[value] = self.record(Constant(weight_type.shape, weight_type.dtype, weight=weight))
            else:
                arrays[value] = self.constant(weight_type.static_value, weight_type.dtype)
        parent_node = self.source_node
        for node in partition.nodes:
            # The nodes of a partition have been claimed. Those of a subgraph have not been checked yet.
            reason = parent_node and _find_untraceable_reason(node)
            if reason:
                raise Unknown(f"{node} in it is not compiled, as {reason}")
            self.source_node = str(node)
            arrays.update(zip(node.outputs, self.trace_node(node, [arrays[value] for value in node.inputs])))
        self.source_node = parent_node
        return [arrays[value] for value in partition.outputs]

    def record_input(self, input_type: TensorType, input_index: int) -> TracedArray:
        # An earlier partition has computed these. Binding them again checks the sizes of this partition's tensors.
        for symbol in sorted(input_type.unbacked_symbols - self.bound_symbols, key=str):
            self.bind_size(self.constant(symbol, np.int64), symbol, symbol)
        if input_type.static_value is not None:
            return self.constant(input_type.static_value, input_type.dtype)
        return self.record(Input(input_type.shape, input_type.dtype, input_index=input_index))

    def trace_node(self, node: Node, inputs: Sequence[TracedArray | None]) -> list[TracedArray]:
        output_types = _select_tensor_types(node.output_types)
        if all(output_type.static_value is not None for output_type in output_types):
            return [self.constant(output_type.static_value, output_type.dtype) for output_type in output_types]
        outputs = self._apply_node(node, inputs, output_types)
        for output, expected in zip(outputs, output_types):
            if not get_unbacked_symbols(*expected.shape) <= self.bound_symbols:
                raise Unknown("its output shape depends on data")
            if output.ndim != expected.ndim or not all(map(assume_equal, output.shape, expected.shape)):
                raise Unknown(f"its function gives shape {list(output.shape)}, but its shape rule gives {expected}")
        input_tensors = [array.tensor for array in inputs if array is not None]
        mark_roundings(node, input_tensors, [output.tensor for output in outputs])
        return [
            TracedArray(self, self.broadcast_to(output, output_type.shape).tensor, output_type.static_value)
            for output, output_type in zip(outputs, output_types)
        ]

    def _apply_node(
        self, node: Node, inputs: Sequence[TracedArray | None], output_types: Sequence[TensorType]
    ) -> list[TracedArray]:
        outer_allows_varying_shapes = self.allows_varying_shapes
        self.allows_varying_shapes = bool(node.bodies)
        with np.errstate(all="ignore"):
            outputs = node.apply(self, inputs, output_types)
        self.allows_varying_shapes = outer_allows_varying_shapes
        if not node.bodies:
            return outputs
        return [self._bind_unknown_dims(output, tensor.shape) for output, tensor in zip(outputs, output_types)]

    def _bind_unknown_dims(self, array: TracedArray, expected_shape: Shape) -> TracedArray:
        """Binds each dim that a shape rule left unknown to the dim that the node's branches or its loop give."""
        shape = list(array.shape)
        for axis, (dim, expected) in enumerate(zip(array.shape, expected_shape)):
            if isinstance(expected, UnbackedSymbol) and expected not in self.bound_symbols:
                shape[axis] = self.bind_size(self.constant(dim, np.int64), dim, expected)
        if tuple(shape) == array.shape:
            return array
        return self._record_view(array, shape, map_rebound_index)


def _find_untraceable_reason(node: Node) -> str | None:
    """The reasons that are known from the node's types, without calling its function."""
    if node.operator is None:
        return "its operator has no definition"
    return node.untyped_reason


def _select_tensor_types(value_types: Sequence[object]) -> list[TensorType]:
    return [value_type for value_type in value_types if isinstance(value_type, TensorType)]


def _get_tensor_type(partition: Partition, value: ir.Value) -> TensorType:
    value_type = partition.types[value]
    assert isinstance(value_type, TensorType)
    return value_type
