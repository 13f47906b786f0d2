"""Replaces a list of fixed length that leaves an If, or that a Loop carries, with its elements."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant, add_node
from tenonrt.plugin import Rewrite, subgraphs_of
from tenonrt_ops.internal.sequence_editor import FIRST_STATE_INPUT, SequenceEditor, find_body_state
from tenonrt_ops.internal.sequence_sources import FixedLists, get_optional_input, materialize_element


def rewrite_branch_list(rewrite: Rewrite, lists: FixedLists, node: ir.Node) -> bool:
    """Replaces at most one list."""
    branches = subgraphs_of(node)
    if any(len(branch.outputs) != len(node.outputs) for branch in branches):
        return False
    for output_index in range(len(node.outputs)):
        first, second = (len(lists.get_elements(branch.outputs[output_index]) or ()) for branch in branches)
        if first and first == second:
            editor = _ListEditor(rewrite, first)
            editor.convert_branch_output(node, output_index)
            editor.release_replaced_values()
            return True
    return False


def rewrite_loop_list(rewrite: Rewrite, lists: FixedLists, loop: ir.Node) -> bool:
    """Replaces at most one list."""
    for state_index, initial in enumerate(loop.inputs[FIRST_STATE_INPUT:]):
        elements = lists.get_elements(initial)
        if elements and _keeps_length(lists, loop, state_index, {}, len(elements)):
            editor = _ListEditor(rewrite, len(elements))
            tensors = [materialize_element(rewrite, loop, element) for element in elements]
            editor.convert_loop_state(loop, state_index, tensors)
            editor.release_replaced_values()
            return True
    return False


def _keeps_length(
    lists: FixedLists, loop: ir.Node, state_index: int, known_lengths: dict[ir.Value, int], length: int
) -> bool:
    state = find_body_state(loop, state_index)
    if state is None:
        return False
    lengths = known_lengths | {state.current: length}
    _infer_lengths(lists, subgraphs_of(loop)[0], lengths)
    return lengths.get(state.next_value) == length


def _infer_lengths(lists: FixedLists, graph: ir.Graph, lengths: dict[ir.Value, int]) -> None:
    """Adds to `lengths` each list of `graph` that is edited only at constant positions."""
    for node in graph:
        if node.op_type == "If" and not node.domain:
            for branch in subgraphs_of(node):
                _infer_lengths(lists, branch, lengths)
        for output_index, output in enumerate(node.outputs):
            length = None if node.domain else _infer_length(lists, node, output_index, lengths)
            if length is not None:
                lengths[output] = length


def _infer_length(lists: FixedLists, node: ir.Node, output_index: int, lengths: dict[ir.Value, int]) -> int | None:
    elements = lists.get_elements(node.outputs[output_index])
    if elements is not None:
        return len(elements)
    if node.op_type == "If":
        branch_lengths = {
            lengths.get(value) for branch in subgraphs_of(node) for value in branch.outputs[output_index:][:1]
        }
        return branch_lengths.pop() if len(branch_lengths) == 1 else None
    operand = get_optional_input(node, FIRST_STATE_INPUT + output_index if node.op_type == "Loop" else 0)
    length = None if operand is None else lengths.get(operand)
    if length is None or node.op_type == "Identity":
        return length
    if node.op_type == "Loop" and _keeps_length(lists, node, output_index, lengths, length):
        return length
    if node.op_type == "SequenceInsert":
        return None if lists.find_index(get_optional_input(node, 2), length, length) is None else length + 1
    if node.op_type == "SequenceErase":
        return None if lists.find_index(get_optional_input(node, 1), length, length - 1) is None else length - 1
    return None


class _ListEditor(SequenceEditor):
    """The SequenceAt nodes that it adds are removed in the next traversal."""

    def _convert_graph_output(self, graph: ir.Graph, output_index: int) -> list[ir.Value]:
        elements = []
        for index in range(self._tensor_count):
            position = add_constant(self._rewrite, graph, np.array(index, np.int64), "position")
            element = ir.Value(name=self._rewrite.make_unique_name("element"))
            graph.append(ir.node("SequenceAt", [graph.outputs[output_index], position], outputs=[element]))
            elements.append(element)
        return elements

    def _add_sequence_node(self, before: ir.Node, tensors: Sequence[ir.Value]) -> ir.Value:
        return add_node(self._rewrite, before, "SequenceConstruct", tensors)
