"""A set of nodes that one provider compiles together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tenonrt._graph.node import Node
from tenonrt._graph.traversal import find_external_inputs
from tenonrt._memory.weights import Weight
from tenonrt._shapes.types import TensorType


@dataclass(frozen=True)
class Partition:
    """Nodes in topological order that one provider runs without a step of another in between."""

    nodes: Sequence[Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    weights: Mapping[ir.Value, Weight]
    types: Mapping[ir.Value, TensorType | None]

    @classmethod
    def from_nodes(
        cls,
        nodes: Sequence[Node],
        live_out: Container[ir.Value | None],
        find_weight: Callable[[ir.Value], Weight | None],
        types: Mapping[ir.Value, TensorType | None],
    ) -> Partition:
        """`live_out` holds the values that are used after `nodes`. An external value that has no weight is an input."""
        inputs = []
        weights = {}
        for value in find_external_inputs(nodes):
            weight = find_weight(value)
            if weight is None:
                inputs.append(value)
            else:
                weights[value] = weight
        outputs = [value for node in nodes for value in node.outputs if value in live_out]
        return cls(nodes, inputs, outputs, weights, types)

    def count_uses(self) -> Counter[ir.Value | None]:
        """Counts the uses of each value's elements. A node with static results, such as Shape, uses only dims."""
        return Counter(
            value
            for node in self.nodes
            for value, tensor in zip(node.inputs, node.input_types)
            if _has_static_value(tensor) or not all(map(_has_static_value, node.output_types))
        )

    def overwritable(self) -> dict[int, int]:
        """Maps the index of an output to that of an input which it can overwrite.

        This is the `in_place` of an executable that calls each node's function, and forwards `in_place` to it.
        """
        use_counts = self.count_uses()
        input_indices = {}
        for node in self.nodes:
            if not node.supports_in_place:
                continue
            operand = node.inputs[0]
            result = node.outputs[0]
            if result in self.outputs and operand is not None and operand in self.inputs and use_counts[operand] == 1:
                input_indices[self.outputs.index(result)] = self.inputs.index(operand)
        return input_indices

    def extract_subset(self, nodes: Sequence[Node]) -> Partition:
        """Returns the partition of `nodes`. Values exchanged with the other nodes become inputs and outputs."""
        members = set(nodes)
        live_out = {*self.outputs, *(value for node in self.nodes if node not in members for value in node.inputs)}
        return Partition.from_nodes(nodes, live_out, self.weights.get, self.types)


def _has_static_value(tensor: TensorType | None) -> bool:
    return tensor is not None and tensor.static_value is not None
