"""Makes each node that reads a sequence read its tensors instead, so that providers can compile the node.

Every edit is local. A sequence that has no reader left is removed, and one that has stays as it was.
"""

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant, add_node, bypass, release
from tenonrt.plugin import Node, Rewrite, graphs_in, values_defined
from tenonrt_ops.internal.appended_sequences import AppendedSequences
from tenonrt_ops.internal.carried_lists import rewrite_branch_list, rewrite_loop_list
from tenonrt_ops.internal.nodes import add_internal_node
from tenonrt_ops.internal.sequence_operators import JoinAttributes, SplitAttributes
from tenonrt_ops.internal.sequence_sources import (
    Element,
    FixedLists,
    Split,
    add_element_node,
    find_split,
    get_input,
    materialize_element,
)

SEQUENCE_SOURCES = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence")
_MAX_MAPPED_NODES = 4096
"""The nodes that the copies of one SequenceMap's body may have."""


def eliminate_sequences(rewrite: Rewrite) -> bool:
    """An edit gives types to values that had none, which may allow another in the next traversal."""
    is_changed = False
    while _SequenceEliminator(rewrite).traverse():
        rewrite.invalidate_types()
        is_changed = True
    return is_changed


class _SequenceEliminator:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._lists = FixedLists(rewrite)
        self._appended_sequences = AppendedSequences(rewrite, self._lists)
        self._rules = {
            "ConcatFromSequence": self._rewrite_concat,
            "If": self._rewrite_if,
            "Loop": self._rewrite_loop,
            "SequenceAt": self._rewrite_at,
            "SequenceLength": self._rewrite_length,
            "SequenceMap": self._rewrite_map,
        }

    def traverse(self) -> bool:
        is_changed = False
        for node in self._rewrite.walk():
            if node.domain or not node.schema:
                continue
            self._lists.add_node(node)
            if node.op_type in self._rules:
                is_changed |= self._rules[node.op_type](node)
        return is_changed

    def _rewrite_if(self, node: Node) -> bool:
        return rewrite_branch_list(self._rewrite, self._lists, node.source)

    def _rewrite_loop(self, node: Node) -> bool:
        return self._appended_sequences.rewrite_loop(node) or rewrite_loop_list(self._rewrite, self._lists, node.source)

    def _materialize_all(self, before: ir.Node, elements: list[Element]) -> list[ir.Value]:
        return [materialize_element(self._rewrite, before, element) for element in elements]

    def _rewrite_length(self, node: Node) -> bool:
        sequence = get_input(node.source, 0)
        source = find_split(sequence)
        elements = self._lists.get_elements(sequence)
        if source:
            inputs = [source.x, source.split]
            length = add_internal_node(self._rewrite, node.source, "SplitLength", inputs, source.attributes)
        elif elements is not None:
            length = add_constant(self._rewrite, node.source.graph, np.array(len(elements), np.int64), "length")
        else:
            return False
        return bypass(self._rewrite, node.source, length)

    def _rewrite_at(self, node: Node) -> bool:
        sequence = get_input(node.source, 0)
        position = get_input(node.source, 1)
        source = find_split(sequence)
        elements = self._lists.get_elements(sequence)
        if source is None and elements:
            index = self._lists.find_index(position, len(elements), len(elements) - 1)
            if index is not None:
                element = materialize_element(self._rewrite, node.source, elements[index])
                return bypass(self._rewrite, node.source, element)
            source = self._stack_list(sequence, elements)
        if source is None:
            return False
        return bypass(self._rewrite, node.source, add_element_node(self._rewrite, node.source, source, position))

    def _stack_list(self, sequence: ir.Value, elements: list[Element]) -> Split | None:
        """Stacks elements of one shape beside the producer of their list, outside any loop that reads it."""
        producer = sequence.producer()
        assert producer is not None
        tensors = self._materialize_all(producer, elements)
        types = list(map(self._rewrite.type_of, tensors))
        if None in types or len({(tensor.dtype, tensor.shape) for tensor in types if tensor}) > 1:
            release(self._rewrite, tensors)
            return None
        stacked = add_internal_node(self._rewrite, producer, "JoinTensors", tensors, JoinAttributes(0, new_axis=True))
        return Split(stacked, None, SplitAttributes(0, keepdims=False))

    def _rewrite_concat(self, node: Node) -> bool:
        sequence = get_input(node.source, 0)
        attributes = JoinAttributes(node.attributes["axis"], bool(node.attributes["new_axis"]))
        source = find_split(sequence)
        elements = self._lists.get_elements(sequence)
        if source and (source.split is None or self._is_inverse_of_split(attributes, source)):
            parameters = source.attributes, attributes
            joined = add_internal_node(self._rewrite, node.source, "JoinSplit", [source.x, source.split], parameters)
        elif elements:
            tensors = self._materialize_all(node.source, elements)
            joined = add_internal_node(self._rewrite, node.source, "JoinTensors", tensors, attributes)
        else:
            return False
        return bypass(self._rewrite, node.source, joined)

    def _is_inverse_of_split(self, attributes: JoinAttributes, source: Split) -> bool:
        split = self._rewrite.type_of(source.split)
        has_vector_split = split is not None and split.ndim == 1
        return has_vector_split and attributes == JoinAttributes(source.attributes.axis, new_axis=False)

    def _rewrite_map(self, node: Node) -> bool:
        """Inlines a copy of the body for each element."""
        source = node.source
        body = source.attributes["body"].as_graph()
        lists = list(map(self._lists.get_elements, source.inputs))
        length = len(lists[0] or ())
        if not 0 < length * max(len(body), 1) <= _MAX_MAPPED_NODES:
            return False
        if (len(body.inputs), len(body.outputs)) != (len(source.inputs), len(source.outputs)):
            return False
        for value, elements in zip(source.inputs, lists):
            is_valid = self._rewrite.type_of(value) is not None if elements is None else len(elements) == length
            if not is_valid:
                return False
        rows = []
        for position in range(length):
            arguments = [
                get_input(source, index) if elements is None else elements[position]
                for index, elements in enumerate(lists)
            ]
            rows.append(self._inline_graph(source, body, self._materialize_all(source, arguments)))
        sequences = [add_node(self._rewrite, source, "SequenceConstruct", column) for column in zip(*rows)]
        bypass(self._rewrite, source, *sequences)
        release(self._rewrite, sequences)
        return True

    def _inline_graph(self, before: ir.Node, graph: ir.Graph, arguments: list[ir.Value]) -> list[ir.Value]:
        assert before.graph is not None
        copy = graph.clone(allow_outer_scope_values=True)
        for inner_graph in graphs_in(copy):
            for value in filter(lambda value: value.name, values_defined(inner_graph)):
                value.name = self._rewrite.make_unique_name(value.name or "")
        parameters = dict(zip(copy.inputs, arguments))
        outputs = [parameters.get(value, value) for value in copy.outputs]
        nodes = list(copy)
        initializers = [value for value in copy.initializers.values() if value not in parameters]
        copy.outputs.clear()
        copy.initializers.clear()
        copy.remove(nodes)
        for parameter, argument in parameters.items():
            parameter.replace_all_uses_with(argument)
        for value in initializers:
            before.graph.register_initializer(value)
        before.graph.insert_before(before, nodes)
        return outputs
