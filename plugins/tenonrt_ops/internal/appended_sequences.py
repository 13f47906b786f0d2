"""Replaces a sequence that a Loop only appends to with tensors, and rebuilds it from them with a SplitToSequence.

If each iteration appends one tensor to a sequence that starts empty, those become a scan output. Otherwise the loop
carries the elements joined into one tensor. The choice of layout may speculate, since a mismatch raises an error.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tenonrt.dims import Dim, get_symbols
from tenonrt.editing import add_constant, add_node
from tenonrt.plugin import Node, Rewrite, TensorType, subgraphs_of, values_read
from tenonrt_ops.internal.nodes import add_internal_node
from tenonrt_ops.internal.sequence_editor import (
    FIRST_STATE_INPUT,
    FIRST_STATE_OUTPUT,
    SequenceEditor,
    find_body_state,
    get_body,
)
from tenonrt_ops.internal.sequence_operators import EmptyTensorParameters, JoinAttributes, SplitAttributes
from tenonrt_ops.internal.sequence_sources import (
    MAX_UNROLLED_LENGTH,
    FixedLists,
    find_split,
    get_input,
    get_optional_input,
    is_standard_node,
    materialize_element,
)


class _Layout(NamedTuple):
    """A sequence is one tensor with the elements stacked on axis 0, unless they differ along `ragged_axis`.

    It is then their concatenation along that axis, and the vector of their sizes.
    """

    ragged_axis: int | None = None

    @property
    def split_attributes(self) -> SplitAttributes:
        return SplitAttributes(self.ragged_axis or 0, keepdims=self.ragged_axis is not None)


_STACKED = _Layout()


class AppendedSequences:
    def __init__(self, rewrite: Rewrite, lists: FixedLists) -> None:
        self._rewrite = rewrite
        self._lists = lists

    @cached_property
    def _likely_types(self) -> Rewrite:
        """Types that assume, as the first plan does, that input dims of one name are equal."""
        typed = Rewrite(self._rewrite.model, self._rewrite.operators, trust_names=True)
        list(typed.walk())
        return typed

    def rewrite_loop(self, node: Node) -> bool:
        """Replaces at most one sequence."""
        loop = node.source
        return any(self._rewrite_state(loop, index) for index in range(len(loop.inputs) - FIRST_STATE_INPUT))

    def _rewrite_state(self, loop: ir.Node, state_index: int) -> bool:
        initial = loop.inputs[FIRST_STATE_INPUT + state_index]
        elements = self._lists.get_elements(initial)
        if initial is None or (elements is None and find_split(initial) is None):
            return False
        appended = _find_appended_in_loop(loop, state_index)
        if not appended or len(appended) > MAX_UNROLLED_LENGTH:
            return False
        known_elements = [element for element in elements or () if isinstance(element, ir.Value)]
        element_types = list(map(self._likely_types.type_of, [*appended, *known_elements]))
        layout = self._choose_layout(loop, loop.outputs[state_index], element_types)
        if layout is None:
            return False
        editor = _AppendEditor(self._rewrite, layout)
        if layout == _STACKED and elements == [] and _is_single_append(loop, state_index):
            editor.convert_to_scan_output(loop, state_index)
        else:
            tensors = self._convert_initial_value(editor, loop, initial, element_types[0])
            if tensors is None:
                return False
            editor.convert_loop_state(loop, state_index, tensors)
        editor.release_replaced_values()
        return True

    def _choose_layout(
        self, loop: ir.Node, result: ir.Value, element_types: Sequence[TensorType | None]
    ) -> _Layout | None:
        """A ConcatFromSequence of the `result` tells how the elements agree, even where their types do not."""
        varying_axes = self._find_varying_axes(loop, element_types)
        if varying_axes == []:
            return _STACKED
        for consumer in result.consumers():
            if is_standard_node(consumer, "ConcatFromSequence"):
                attributes = consumer.attributes
                return _STACKED if attributes.get_int("new_axis", 0) else _Layout(attributes.get_int("axis"))
        return _Layout(varying_axes[0]) if varying_axes and len(varying_axes) == 1 else None

    def _find_varying_axes(self, loop: ir.Node, element_types: Sequence[TensorType | None]) -> list[int] | None:
        shapes = [tensor.shape for tensor in element_types if tensor]
        if len(shapes) < len(element_types) or len(set(map(len, shapes))) > 1:
            return None
        outer_symbols = get_symbols(*self._index_outer_dims(loop))
        axis_dims = enumerate(zip(*shapes))
        return [axis for axis, dims in axis_dims if len(set(dims)) > 1 or not get_symbols(*dims) <= outer_symbols]

    def _index_outer_dims(self, loop: ir.Node) -> dict[Dim, tuple[ir.Value, int]]:
        """Maps each dim of a tensor that `loop` reads to that tensor and the axis."""
        types = {value: self._likely_types.type_of(value) for value in values_read(loop) if value is not None}
        return {
            dim: (value, axis) for value, tensor in types.items() if tensor for axis, dim in enumerate(tensor.shape)
        }

    def _convert_initial_value(
        self, editor: "_AppendEditor", loop: ir.Node, initial: ir.Value, element_type: TensorType | None
    ) -> list[ir.Value] | None:
        source = find_split(initial)
        if source and source.attributes == editor.layout.split_attributes:
            split = self._rewrite.type_of(source.split)
            if source.split is None and editor.layout == _STACKED:
                return [source.x]
            has_size_vector = split is not None and split.dtype == np.int64 and split.ndim == 1
            if source.split and has_size_vector and editor.layout != _STACKED:
                return [source.x, source.split]
        elements = self._lists.get_elements(initial)
        if elements:
            return editor.pack(loop, [materialize_element(self._rewrite, loop, element) for element in elements])
        if elements is None or element_type is None or element_type.dtype.hasobject:
            return None
        return self._add_empty_tensors(loop, editor.layout, element_type)

    def _add_empty_tensors(self, loop: ir.Node, layout: _Layout, element_type: TensorType) -> list[ir.Value] | None:
        """None if a dim of the elements is not known before the loop."""
        shape = list(element_type.shape)
        if layout.ragged_axis is None:
            shape.insert(0, 0)
        elif -len(shape) <= layout.ragged_axis < len(shape):
            shape[layout.ragged_axis] = 0
        else:
            return None
        outer_dims = self._index_outer_dims(loop)
        if not all(isinstance(dim, int) or dim in outer_dims for dim in shape):
            return None
        inputs = [outer_dims[dim][0] for dim in shape if not isinstance(dim, int)]
        dims = [
            dim if isinstance(dim, int) else (inputs.index(outer_dims[dim][0]), outer_dims[dim][1]) for dim in shape
        ]
        parameters = EmptyTensorParameters(element_type.dtype, dims)
        empty = add_internal_node(self._rewrite, loop, "EmptyTensor", inputs, parameters)
        if layout.ragged_axis is None:
            return [empty]
        return [empty, add_constant(self._rewrite, loop.graph, np.zeros(0, np.int64), "sizes")]


def _find_appended_in_loop(loop: ir.Node, state_index: int) -> list[ir.Value] | None:
    """The tensors that the body appends to a state, or None if it changes that state in any other way."""
    state = find_body_state(loop, state_index)
    return None if state is None else _find_appended(state.next_value, state.current)


def _find_appended(sequence: ir.Value, origin: ir.Value) -> list[ir.Value] | None:
    """The tensors that may have been appended to `origin` to give `sequence`, or None if it is derived otherwise."""
    appended = []
    visited = {origin}
    pending = [sequence]
    while pending:
        value = pending.pop()
        if value in visited:
            continue
        visited.add(value)
        node = value.producer()
        output_index = value.index()
        if node is None or output_index is None or node.domain:
            return None
        if node.op_type == "Identity":
            pending.append(get_input(node, 0))
        elif node.op_type == "SequenceInsert" and get_optional_input(node, 2) is None:
            appended.append(get_input(node, 1))
            pending.append(get_input(node, 0))
        elif node.op_type == "If" and all(len(graph.outputs) == len(node.outputs) for graph in subgraphs_of(node)):
            pending += [branch.outputs[output_index] for branch in subgraphs_of(node)]
        elif node.op_type == "Loop":
            appended_inside = _find_appended_in_loop(node, output_index)
            if appended_inside is None:
                return None
            appended += appended_inside
            pending.append(get_input(node, FIRST_STATE_INPUT + output_index))
        else:
            return None
    return appended


def _is_single_append(loop: ir.Node, state_index: int) -> bool:
    """Whether the state's only use in the body is one SequenceInsert, whose result is only the next state."""
    body = get_body(loop)
    current = body.inputs[FIRST_STATE_INPUT + state_index]
    result = body.outputs[FIRST_STATE_OUTPUT + state_index]
    node = result.producer()
    if not is_standard_node(node, "SequenceInsert") or list(current.consumers()) != [node]:
        return False
    return not (current.is_graph_output() or result.uses()) and list(body.outputs).count(result) == 1


class _AppendEditor(SequenceEditor):
    """Converts one sequence, along the paths that `_find_appended` has accepted."""

    def __init__(self, rewrite: Rewrite, layout: _Layout) -> None:
        super().__init__(rewrite, tensor_count=1 if layout == _STACKED else 2)
        self.layout = layout

    def pack(self, before: ir.Node, elements: Sequence[ir.Value]) -> list[ir.Value]:
        """The tensors of the sequence of `elements`."""
        axis = self.layout.ragged_axis
        if axis is None:
            return [self._join(before, elements, JoinAttributes(0, new_axis=True))]
        index = add_constant(self._rewrite, before.graph, np.array([axis], np.int64), "axis")
        shapes = [add_node(self._rewrite, before, "Shape", [element]) for element in elements]
        sizes = [add_node(self._rewrite, before, "Gather", [shape, index]) for shape in shapes]
        return self._concatenate(before, elements, sizes)

    def convert_to_scan_output(self, loop: ir.Node, state_index: int) -> None:
        body = get_body(loop)
        insertion = body.outputs.pop(FIRST_STATE_OUTPUT + state_index).producer()
        assert insertion is not None
        self._insert_graph_outputs(body, len(body.outputs), [get_input(insertion, 1)])
        body.remove(insertion, safe=True)
        body.inputs.pop(FIRST_STATE_INPUT + state_index)
        inputs = list(loop.inputs)
        self._replaced_values.append(inputs.pop(FIRST_STATE_INPUT + state_index))
        self._rebuild_node(loop, inputs, state_index, len(loop.outputs) - 1)

    def _convert_sequence(self, sequence: ir.Value) -> list[ir.Value]:
        if sequence in self._tensors:
            return self._tensors[sequence]
        node = sequence.producer()
        output_index = sequence.index()
        assert node is not None and output_index is not None
        if node.op_type == "If":
            return self.convert_branch_output(node, output_index)
        if node.op_type == "Loop":
            initial = self._convert_sequence(get_input(node, FIRST_STATE_INPUT + output_index))
            return self.convert_loop_state(node, output_index, initial)
        tensors = self._convert_sequence(get_input(node, 0))
        if node.op_type == "SequenceInsert":
            tensors = self._concatenate(node, *zip(tensors, self.pack(node, [get_input(node, 1)])))
        self._replace_sequence(sequence, node, tensors)
        self._replaced_values.append(sequence)
        return tensors

    def _convert_graph_output(self, graph: ir.Graph, output_index: int) -> list[ir.Value]:
        return self._convert_sequence(graph.outputs[output_index])

    def _add_sequence_node(self, before: ir.Node, tensors: Sequence[ir.Value]) -> ir.Value:
        axis, keepdims = self.layout.split_attributes
        return add_node(self._rewrite, before, "SplitToSequence", tensors, axis=axis, keepdims=int(keepdims))

    def _concatenate(self, before: ir.Node, *columns: Sequence[ir.Value]) -> list[ir.Value]:
        """Joins the parts of the element tensor, and those of the sizes if there are any."""
        axes = self.layout.split_attributes.axis, 0
        return [self._join(before, parts, JoinAttributes(axis, new_axis=False)) for parts, axis in zip(columns, axes)]

    def _join(self, before: ir.Node, tensors: Sequence[ir.Value], attributes: JoinAttributes) -> ir.Value:
        return add_internal_node(self._rewrite, before, "JoinTensors", tensors, attributes)
