"""Makes an If or a Loop pass tensors in place of a sequence, which a new node rebuilds for its other readers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from tenonrt.editing import release
from tenonrt.plugin import Rewrite, subgraphs_of

FIRST_STATE_INPUT = 2
"""Of a Loop and of its body."""
FIRST_STATE_OUTPUT = 1
"""Of the body."""


class BodyState(NamedTuple):
    current: ir.Value
    next_value: ir.Value


def get_body(loop: ir.Node) -> ir.Graph:
    return loop.attributes["body"].as_graph()


def find_body_state(loop: ir.Node, state_index: int) -> BodyState | None:
    """None if `loop` has no such state, or if its body has the wrong number of inputs or outputs."""
    body = get_body(loop)
    is_valid = len(body.inputs) == len(loop.inputs) and len(body.outputs) == FIRST_STATE_OUTPUT + len(loop.outputs)
    if not is_valid or not state_index < len(loop.inputs) - FIRST_STATE_INPUT <= len(loop.outputs):
        return None
    return BodyState(body.inputs[FIRST_STATE_INPUT + state_index], body.outputs[FIRST_STATE_OUTPUT + state_index])


class SequenceEditor(ABC):
    """Replaces one sequence with `tensor_count` tensors. The conversions return the node's new outputs."""

    def __init__(self, rewrite: Rewrite, tensor_count: int) -> None:
        self._rewrite = rewrite
        self._tensor_count = tensor_count
        self._tensors: dict[ir.Value, list[ir.Value]] = {}
        """By the sequence that is rebuilt from them."""
        self._replaced_values: list[ir.Value | None] = []

    @abstractmethod
    def _convert_graph_output(self, graph: ir.Graph, output_index: int) -> list[ir.Value]:
        """Returns the tensors of a sequence that `graph` outputs."""

    @abstractmethod
    def _add_sequence_node(self, before: ir.Node, tensors: Sequence[ir.Value]) -> ir.Value:
        """Returns the sequence that `tensors` stand for."""

    def convert_branch_output(self, node: ir.Node, output_index: int) -> list[ir.Value]:
        for branch in subgraphs_of(node):
            self._replace_graph_output(branch, output_index)
        return self._rebuild_node(node, node.inputs, output_index, output_index)

    def convert_loop_state(self, loop: ir.Node, state_index: int, initial: Sequence[ir.Value]) -> list[ir.Value]:
        body = get_body(loop)
        input_index = FIRST_STATE_INPUT + state_index
        parameters = self._create_tensor_values()
        if not len(body):  # An inner loop that passes the sequence through.
            self._insert_graph_outputs(body, 0, [body.outputs.pop(0)])
        self._replace_sequence(body.inputs[input_index], body[0], parameters)
        body.inputs.pop(input_index)
        for parameter in reversed(parameters):
            body.inputs.insert(input_index, parameter)
        self._replace_graph_output(body, FIRST_STATE_OUTPUT + state_index)
        self._replaced_values.append(loop.inputs[input_index])
        inputs = [*loop.inputs[:input_index], *initial, *loop.inputs[input_index + 1 :]]
        return self._rebuild_node(loop, inputs, state_index, state_index)

    def release_replaced_values(self) -> None:
        release(self._rewrite, [*self._replaced_values, *self._tensors])

    def _replace_graph_output(self, graph: ir.Graph, output_index: int) -> None:
        tensors = self._convert_graph_output(graph, output_index)
        self._replaced_values.append(graph.outputs.pop(output_index))
        self._insert_graph_outputs(graph, output_index, tensors)

    def _insert_graph_outputs(self, graph: ir.Graph, output_index: int, values: Sequence[ir.Value]) -> None:
        """Through Identity nodes, since an outer graph may define `values`."""
        for value in reversed(values):
            output = ir.Value(name=self._rewrite.make_unique_name("carried"))
            graph.append(ir.node("Identity", [value], outputs=[output]))
            graph.outputs.insert(output_index, output)

    def _rebuild_node(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], sequence_index: int, tensor_index: int
    ) -> list[ir.Value]:
        """Drops the output at `sequence_index`. Returns its tensors, which become the outputs from `tensor_index`."""
        graph = node.graph
        assert graph is not None
        tensors = self._create_tensor_values()
        old_outputs = [value for index, value in enumerate(node.outputs) if index != sequence_index]
        new_outputs = [ir.Value() for _ in old_outputs]
        outputs = [*new_outputs[:tensor_index], *tensors, *new_outputs[tensor_index:]]
        new_node = ir.Node("", node.op_type, inputs, list(node.attributes.values()), outputs=outputs, name=node.name)
        graph.insert_before(node, new_node)
        for old, new in zip(old_outputs, new_outputs):
            _move_uses(old, new)
        self._replace_sequence(node.outputs[sequence_index], node, tensors)
        graph.remove(node, safe=True)
        self._rewrite.forget(node)
        return tensors

    def _replace_sequence(self, sequence: ir.Value, before: ir.Node, tensors: list[ir.Value]) -> None:
        rebuilt = self._add_sequence_node(before, tensors)
        _move_uses(sequence, rebuilt)
        self._tensors[rebuilt] = tensors

    def _create_tensor_values(self) -> list[ir.Value]:
        return [ir.Value(name=self._rewrite.make_unique_name("elements")) for _ in range(self._tensor_count)]


def _move_uses(old: ir.Value, new: ir.Value) -> None:
    """`new` takes the name and the declared type of `old` too, since that may be an output of the model."""
    new.name = old.name
    new.type = old.type
    new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
