"""Finds the tensors that a sequence is made of: a list of fixed length, or the inputs of a SplitToSequence."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant
from tenonrt.matching import constant_of
from tenonrt.plugin import InvalidArgument, Node, Rewrite, Unknown
from tenonrt_ops.internal.nodes import add_internal_node
from tenonrt_ops.internal.sequence_operators import SplitAttributes, count_parts, get_split_axis_size

MAX_UNROLLED_LENGTH = 256
"""Of a SplitToSequence that becomes a list, and of the appends in the body of a loop."""


class Split(NamedTuple):
    x: ir.Value
    split: ir.Value | None
    attributes: SplitAttributes


class SplitPart(NamedTuple):
    """An element of a list that has no node yet."""

    source: Split
    position: int


type Element = ir.Value | SplitPart


def is_standard_node(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and (node.domain, node.op_type) == ("", op_type)


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def find_split(sequence: ir.Value) -> Split | None:
    node = sequence.producer()
    if node is None or not is_standard_node(node, "SplitToSequence"):
        return None
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return None
    attributes = SplitAttributes(node.attributes.get_int("axis", 0), bool(node.attributes.get_int("keepdims", 1)))
    split = get_optional_input(node, 1)
    constant = constant_of(split)
    if constant is not None and constant.ndim == 0 and constant == 1:
        split = None
    elif split is not None and constant is None and not attributes.keepdims:
        return None  # Its value decides the rank of the parts.
    return Split(get_input(node, 0), split, attributes)


def add_element_node(rewrite: Rewrite, before: ir.Node, source: Split, position: ir.Value) -> ir.Value:
    return add_internal_node(rewrite, before, "SplitElement", [source.x, position, source.split], source.attributes)


def materialize_element(rewrite: Rewrite, before: ir.Node, element: Element) -> ir.Value:
    if isinstance(element, ir.Value):
        return element
    position = add_constant(rewrite, before.graph, np.array(element.position, np.int64), "position")
    return add_element_node(rewrite, before, element.source, position)


class FixedLists:
    """The elements of each sequence whose length is a constant. Nodes must be added in topological order."""

    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._lists: dict[ir.Value, list[Element]] = {}

    def get_elements(self, sequence: ir.Value | None) -> list[Element] | None:
        return None if sequence is None else self._lists.get(sequence)

    def find_index(self, position: ir.Value | None, length: int, max_index: int) -> int | None:
        """None unless `position`, whose default is `max_index`, is a valid constant."""
        index = max_index
        if position is not None:
            position_type = self._rewrite.type_of(position)
            if position_type is None or position_type.constant is None or position_type.size != 1:
                return None
            index = int(position_type.constant.item())
        index = index + length if index < 0 else index
        return index if 0 <= index <= max_index else None

    def add_node(self, node: Node) -> None:
        elements = self._infer_elements(node.source)
        if elements is not None:
            self._lists[node.source.outputs[0]] = elements

    def _infer_elements(self, node: ir.Node) -> list[Element] | None:
        if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
            return [get_input(node, index) for index in range(len(node.inputs))]
        if node.op_type == "SplitToSequence":
            return self._list_split_parts(node.outputs[0])
        elements = self.get_elements(get_optional_input(node, 0))
        if elements is None or node.op_type == "Identity":
            return elements
        if node.op_type == "SequenceInsert":
            index = self.find_index(get_optional_input(node, 2), len(elements), len(elements))
            return None if index is None else [*elements[:index], get_input(node, 1), *elements[index:]]
        if node.op_type == "SequenceErase":
            index = self.find_index(get_optional_input(node, 1), len(elements), len(elements) - 1)
            return None if index is None else [*elements[:index], *elements[index + 1 :]]
        return None

    def _list_split_parts(self, sequence: ir.Value) -> list[Element] | None:
        source = find_split(sequence)
        x = self._rewrite.type_of(source.x) if source else None
        if source is None or x is None:
            return None
        split = self._rewrite.type_of(source.split)
        if source.split is not None and split is None:
            return None
        try:
            count = count_parts(get_split_axis_size(x, source.attributes), split)
        except (InvalidArgument, Unknown):
            return None
        if not isinstance(count, int) or count > MAX_UNROLLED_LENGTH:
            return None
        return [SplitPart(source, position) for position in range(count)]
