"""Makes the body of a Loop or Scan read a state from the outer scope, if each iteration returns that state unchanged.

tf2onnx carries a body's weights as such states. A provider would copy them in each iteration, and could not pack them.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tenonrt.editing import add_output_node, bypass, release
from tenonrt.plugin import Node, Rewrite

_FIRST_OPSET_WITH_UNBATCHED_SCAN = 9
_FIRST_OPSET_WITH_STATELESS_LOOP = 11


class _StateLayout(NamedTuple):
    """The states are consecutive, and come first among the node's outputs."""

    state_count: int
    input_offset: int
    """Of the first state, among the inputs of the node and of its body."""
    body_output_offset: int


def remove_invariant_states(rewrite: Rewrite, node: Node) -> bool:
    opset = rewrite.model.opset_imports.get("", 0)
    if node.inference_error is not None or (node.op_type == "Scan" and opset < _FIRST_OPSET_WITH_UNBATCHED_SCAN):
        return False
    source = node.source
    body: ir.Graph = source.attributes["body"].as_graph()
    layout = _get_state_layout(source)
    if len(body.inputs) != len(source.inputs) or len(body.outputs) < layout.body_output_offset + layout.state_count:
        return False
    indices = [index for index in range(layout.state_count) if _is_invariant(node, body, layout, index)]
    requires_state = node.op_type == "Loop" and opset < _FIRST_OPSET_WITH_STATELESS_LOOP
    has_scan_outputs = len(source.outputs) > layout.state_count
    if requires_state or not has_scan_outputs:  # A node needs an output, and a loop that never ends must remain.
        indices = indices[: layout.state_count - 1]
    if not indices:
        return False
    _remove_body_states(rewrite, source, body, layout, indices)
    _replace_node(rewrite, source, layout, indices)
    return True


def _get_state_layout(source: ir.Node) -> _StateLayout:
    if source.op_type == "Loop":
        return _StateLayout(len(source.inputs) - 2, input_offset=2, body_output_offset=1)
    scan_input_count = source.attributes["num_scan_inputs"].as_int()
    return _StateLayout(len(source.inputs) - scan_input_count, input_offset=0, body_output_offset=0)


def _is_invariant(node: Node, body: ir.Graph, layout: _StateLayout, state_index: int) -> bool:
    """Only for tensors, since a loop may unwrap an optional."""
    input_index = layout.input_offset + state_index
    body_input = body.inputs[input_index]
    if node.input_types[input_index] is None or body_input.is_initializer():
        return False
    next_value = _skip_identities(body.outputs[layout.body_output_offset + state_index])
    return next_value is body_input or next_value is _skip_identities(node.inputs[input_index])


def _skip_identities(value: ir.Value | None) -> ir.Value | None:
    while value is not None:
        producer = value.producer()
        if producer is None or (producer.domain, producer.op_type) != ("", "Identity"):
            break
        value = producer.inputs[0]
    return value


def _remove_body_states(
    rewrite: Rewrite, source: ir.Node, body: ir.Graph, layout: _StateLayout, indices: Sequence[int]
) -> None:
    next_values = [body.outputs.pop(layout.body_output_offset + index) for index in reversed(indices)]
    for index in reversed(indices):
        body_input = body.inputs[layout.input_offset + index]
        initial_value = source.inputs[layout.input_offset + index]
        assert initial_value is not None
        for output_index, output in enumerate(body.outputs):
            if output is body_input:  # A subgraph cannot return an outer value directly.
                add_output_node(rewrite, body, output_index, "Identity", initial_value)
        body_input.replace_all_uses_with(initial_value)
        body.inputs.pop(layout.input_offset + index)
        rewrite.forget(body_input)
    release(rewrite, next_values)


def _replace_node(rewrite: Rewrite, source: ir.Node, layout: _StateLayout, indices: Collection[int]) -> None:
    """Moves the body to a node without the states at `indices`. Their final values are their initial ones."""
    assert source.graph is not None
    inputs = [value for index, value in enumerate(source.inputs) if index - layout.input_offset not in indices]
    outputs = []
    results = []
    for index, old_output in enumerate(source.outputs):
        if index in indices:
            results.append(source.inputs[layout.input_offset + index])
            continue
        output = ir.Value(name=old_output.name, type=old_output.type, shape=old_output.shape)
        output.meta.update(old_output.meta)
        outputs.append(output)
        results.append(output)
    attributes = list(source.attributes.values())
    replacement = ir.Node("", source.op_type, inputs, attributes, outputs=outputs, name=source.name)
    source.graph.insert_before(source, replacement)
    del source.attributes["body"]  # Removing `source` would otherwise empty it.
    bypass(rewrite, source, *results)
