"""Makes nodes that only move or compare strings work on integer ids, so that they compile.

Each string that the graph can tell apart gets an id, and all others get -1. One lookup encodes a tensor where it enters
such nodes. A tensor that leaves them is decoded if it holds only constant strings; otherwise its nodes stay as well.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant, bypass, replace_node
from tenonrt.matching import RESHAPES, constant_of
from tenonrt.plugin import Node, Rewrite
from tenonrt_ops.attributes import HostArray
from tenonrt_ops.internal.lookup_extraction import find_indices
from tenonrt_ops.internal.nodes import add_internal_node, get_parameters, list_typed_nodes
from tenonrt_ops.vocabulary import Vocabulary

_MOVEMENT_OP_TYPES = frozenset(
    [*RESHAPES, "ArrayFeatureExtractor", "Concat", "Gather", "Identity", "Slice", "Split", "Transpose", "Where"]
)


def intern_strings(rewrite: Rewrite) -> bool:
    return _StringInterner(rewrite).rewrite_graph()


class _StringInterner:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._nodes = list_typed_nodes(rewrite)
        self._movers: dict[ir.Value, Node] = {}
        """The producer of each string tensor that is only a rearrangement of others."""
        self._closed_values: set[ir.Value] = set()
        """The string tensors whose elements all come from constants."""
        self._lookup_counts = Counter(node.inputs[0] for node in self._nodes if node.operator is find_indices)
        self._ids: dict[ir.Value, ir.Value] = {}
        for node in self._nodes:
            operands = _list_string_inputs(node)
            self._closed_values.update(value for value in operands if constant_of(value) is not None)
            if operands and node.schema and node.op_type in _MOVEMENT_OP_TYPES:
                self._movers.update(dict.fromkeys(node.outputs, node))
                if self._closed_values.issuperset(operands):
                    self._closed_values.update(node.outputs)

    def rewrite_graph(self) -> bool:
        lookups = list(filter(self._is_indirect_lookup, self._nodes))
        comparisons = list(filter(self._is_closed_comparison, self._nodes))
        exits = list(filter(self._needs_decoding, self._movers))
        operands = [value for node in (*lookups, *comparisons) for value in _list_string_inputs(node)]
        if not operands and not exits:
            return False
        required_values = self._find_ancestors([*operands, *exits])
        string_arrays = [constant for constant in map(constant_of, required_values) if constant is not None]
        string_arrays += [get_parameters(node).keys for node in lookups]
        strings = Vocabulary(np.array(list({string: None for array in string_arrays for string in array.flat}), object))
        self._encode_values(required_values, strings)

        for node in lookups:
            key_ids = Vocabulary(strings.find_string_indices(get_parameters(node).keys))
            [ids] = self._get_encoded_inputs(node)
            assert ids is not None
            bypass(
                self._rewrite, node.source, add_internal_node(self._rewrite, node.source, "FindIndices", [ids], key_ids)
            )
        for node in comparisons:
            replace_node(self._rewrite, node.source, "Equal", self._get_encoded_inputs(node))
        table = self._add_constant(strings.keys) if exits else None
        for value in exits:
            source = self._movers[value].source
            if source.graph is not None:
                replace_node(self._rewrite, source, "Gather", [table, self._ids[value]])
        return True

    def _is_indirect_lookup(self, node: Node) -> bool:
        """A lookup that is the only one of a tensor from outside is already as cheap as encoding that tensor."""
        if node.operator is not find_indices:
            return False
        return any(value in self._movers or self._lookup_counts[value] > 1 for value in _list_string_inputs(node))

    def _is_closed_comparison(self, node: Node) -> bool:
        """Two different strings may both have the id -1, unless one of them is a constant."""
        is_equal = node.schema is not None and node.op_type == "Equal"
        return is_equal and not self._closed_values.isdisjoint(_list_string_inputs(node))

    def _needs_decoding(self, value: ir.Value) -> bool:
        """Whether `value` is a graph output that takes more than one Gather to compute from constant strings."""
        node = self._movers[value]
        is_decoded = node.op_type == "Gather" and node.inputs[0] not in self._movers
        return value.is_graph_output() and value in self._closed_values and len(node.outputs) == 1 and not is_decoded

    def _find_ancestors(self, values: Iterable[ir.Value]) -> dict[ir.Value, None]:
        """Returns, as an ordered set, `values` and the string tensors that they are rearrangements of."""
        ancestors = dict.fromkeys(values)
        for value, node in reversed(self._movers.items()):
            if value in ancestors:
                ancestors.update(dict.fromkeys(_list_string_inputs(node)))
        return ancestors

    def _encode_values(self, required_values: dict[ir.Value, None], strings: Vocabulary) -> None:
        """Adds the ids of `required_values`, each ahead of its first use."""
        for node in self._nodes:
            for value in _list_string_inputs(node):
                if value in required_values and value not in self._ids:
                    self._ids[value] = self._encode_source(value, node, strings)
            if any(value in required_values and value in self._movers for value in node.outputs):
                self._ids.update(zip(node.outputs, self._copy_for_ids(node)))

    def _encode_source(self, value: ir.Value, consumer: Node, strings: Vocabulary) -> ir.Value:
        constant = constant_of(value)
        if constant is None:
            return add_internal_node(self._rewrite, consumer.source, "FindIndices", [value], strings)
        return self._add_constant(strings.find_string_indices(constant))

    def _copy_for_ids(self, node: Node) -> Sequence[ir.Value]:
        source = node.source
        name = self._rewrite.make_unique_name(source.name or source.op_type)
        outputs = [ir.Value(name=self._rewrite.make_unique_name(f"{value.name}_ids")) for value in source.outputs]
        inputs = self._get_encoded_inputs(node)
        copy = ir.Node(source.domain, source.op_type, inputs, source.attributes.values(), outputs=outputs, name=name)
        self._rewrite.model.graph.insert_before(source, copy)
        return outputs

    def _get_encoded_inputs(self, node: Node) -> list[ir.Value | None]:
        return [None if value is None else self._ids.get(value, value) for value in node.source.inputs]

    def _add_constant(self, array: HostArray) -> ir.Value:
        return add_constant(self._rewrite, self._rewrite.model.graph, array, "strings")


def _list_string_inputs(node: Node) -> list[ir.Value]:
    typed_inputs = zip(node.inputs, node.input_types)
    return [value for value, tensor in typed_inputs if value is not None and tensor and tensor.dtype == object]
