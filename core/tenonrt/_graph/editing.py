"""Graph edits for passes. Each preserves the graph's validity, its output names and the types in the `Rewrite`."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._graph.rewriter import Rewrite
from tenonrt._graph.subgraph_signatures import ORIGINAL_NAME
from tenonrt._graph.traversal import subgraphs_of, values_read
from tenonrt._memory.weights import Weight
from tenonrt._shapes.types import TensorType

FIRST_IR_VERSION_WITH_CONSTANTS = 4
"""Before this version every initializer had to be listed as a graph input."""
FIRST_OPSET_WITH_BFLOAT16 = 13


def add_constant(rewrite: Rewrite, graph: ir.Graph | None, array: NDArray[Any], name_prefix: str) -> ir.Value:
    """Adds `array` to `graph` as an initializer with a unique name."""
    return _add_initializer(rewrite, graph, array, rewrite.make_unique_name(name_prefix))


def add_node(
    rewrite: Rewrite, before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """Inserts a standard node ahead of `before`, and returns its output. Attributes that are None are omitted."""
    assert before.graph is not None
    node = _create_node(rewrite, before.name or op_type, op_type, inputs, attributes)
    before.graph.insert_before(before, node)
    return node.outputs[0]


def add_output_node(
    rewrite: Rewrite, graph: ir.Graph, output_index: int, op_type: str, x: ir.Value, **attributes: Any
) -> None:
    """Replaces an output of the subgraph `graph` with the result of a new node on `x`.

    The result is declared with the old output's shape and, unless the node is a Cast, with its dtype.
    """
    old_output = graph.outputs[output_index]
    node = _create_node(rewrite, op_type, op_type, [x], attributes)
    graph.append(node)
    result = node.outputs[0]
    graph.outputs[output_index] = result
    result.type = ir.TensorType(attributes["to"]) if op_type == "Cast" else old_output.type
    result.shape = old_output.shape


def cast_for_readers(rewrite: Rewrite, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Inserts a Cast to `dtype` between `value`, whose dtype is about to change, and all its uses."""
    return node_for_readers(rewrite, value, dtype, "Cast", [value], to=dtype)


def node_for_readers(
    rewrite: Rewrite, value: ir.Value, dtype: ir.DataType, op_type: str, inputs: Sequence[ir.Value], **attributes: Any
) -> ir.Value:
    """Replaces all existing uses of `value` with the result of a new node, which has `dtype` and the same shape.

    The result takes over the name of a node output. A graph input or an initializer keeps its name.
    """
    graph = value.graph
    assert graph is not None
    producer = value.producer()
    existing_uses = value.uses()
    node = _create_node(rewrite, value.name or op_type, op_type, inputs, attributes)
    if producer is not None:
        graph.insert_after(producer, node)
    elif len(graph):
        graph.insert_before(graph[0], node)
    else:
        graph.append(node)
    result = node.outputs[0]
    result.type = ir.TensorType(dtype)
    result.shape = value.shape
    for consumer, input_index in existing_uses:
        consumer.replace_input_with(input_index, result)
    if producer is not None:
        value.name, result.name = result.name, value.name
        for output_index, output in enumerate(graph.outputs):
            graph.outputs[output_index] = result if output is value else output
    return result


def replace_node(
    rewrite: Rewrite, old: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> bool:
    """Replaces `old` with a standard node that has the same name and output name. Returns True."""
    result = add_node(rewrite, old, op_type, inputs, **attributes)
    node = result.producer()
    assert node is not None
    node.name = old.name or node.name
    _replace_value(old.outputs[0], result)
    remove(rewrite, old)
    return True


def replace_with_constants(rewrite: Rewrite, node: ir.Node, arrays: Sequence[NDArray[Any]]) -> None:
    """Removes `node`, and turns its outputs into initializers that hold `arrays`."""
    for value, array in zip(node.outputs, arrays):
        if value.name and is_used(value):
            initializer = _add_initializer(rewrite, node.graph, array, value.name)
            value.replace_all_uses_with(initializer, replace_graph_outputs=True)
    remove(rewrite, node)


def bypass(rewrite: Rewrite, node: ir.Node, *results: ir.Value | None) -> bool:
    """Removes `node`, whose first outputs equal `results` and whose others are unused. Returns whether it did.

    If a result cannot take the name of a graph output, an Identity is inserted. So such an Identity is not removed.
    """
    for old, new in zip(node.outputs, results):
        if not is_used(old):
            continue
        assert new is not None
        if not old.is_graph_output():
            old.replace_all_uses_with(new)
        elif new.producer() is not None and new.graph is node.graph and not new.is_graph_output():
            _replace_value(old, new)
        elif (node.domain, node.op_type) == ("", "Identity"):
            return False
        else:
            _replace_value(old, add_node(rewrite, node, "Identity", [new]))
    remove(rewrite, node)
    return True


def remove(rewrite: Rewrite, node: ir.Node) -> None:
    """Removes `node` and, at once, all that becomes dead, so that no weight outlives its last consumer."""
    release(rewrite, _detach_node(rewrite, node))


def release(rewrite: Rewrite, values: Iterable[ir.Value | None]) -> None:
    """Removes those of `values` that are dead, and their producers, transitively."""
    worklist = list(values)
    while worklist:
        value = worklist.pop()
        if value is None or value.graph is None or is_used(value) or value.is_graph_input():
            continue
        producer = value.producer()
        if value.is_initializer():
            del value.graph.initializers[value.name or ""]
            value.const_value = None
            rewrite.forget(value)
        elif producer is not None and not any(map(is_used, producer.outputs)):
            worklist += _detach_node(rewrite, producer)


def redeclare_dtypes(rewrite: Rewrite, node: ir.Node) -> None:
    """Updates the declared dtypes of the outputs of `node`, after the dtypes of its inputs have changed."""
    for value, tensor in zip(node.outputs, rewrite.node(node).output_types):
        if isinstance(tensor, TensorType) and value.type is not None:
            value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _create_node(
    rewrite: Rewrite, name_prefix: str, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]
) -> ir.Node:
    rewrite.model.opset_imports.setdefault("", FIRST_OPSET_WITH_BFLOAT16)  # A model of ai.onnx.ml may have none.
    name = rewrite.make_unique_name(name_prefix)
    output = ir.Value(name=rewrite.make_unique_name(f"{name}_output"))
    present_attributes = {key: value for key, value in attributes.items() if value is not None}
    return ir.node(op_type, inputs, present_attributes, outputs=[output], name=name)


def _add_initializer(rewrite: Rewrite, graph: ir.Graph | None, array: NDArray[Any], name: str) -> ir.Value:
    assert graph is not None
    weight = Weight(array, name)
    value = ir.Value(name=name, type=ir.TensorType(weight.dtype), shape=weight.shape, const_value=weight)
    graph.register_initializer(value)
    rewrite.model.ir_version = max(rewrite.model.ir_version, FIRST_IR_VERSION_WITH_CONSTANTS)
    return value


def _detach_node(rewrite: Rewrite, node: ir.Node) -> list[ir.Value | None]:
    """Removes `node` from its graph, and returns the values that it used."""
    assert node.graph is not None
    used_values = values_read(node)
    for subgraph in subgraphs_of(node):
        subgraph.outputs.clear()
        for inner_node in reversed(subgraph):
            _detach_node(rewrite, inner_node)
        subgraph.initializers.clear()
    node.graph.remove(node, safe=True)
    node.attributes.data.clear()  # A node and its outputs form a reference cycle, which would keep its tensors alive.
    rewrite.forget(node)
    return used_values


def _replace_value(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the name, the declared type and all the uses of `old`."""
    new.name = old.name
    new.meta[ORIGINAL_NAME] = old.meta.get(ORIGINAL_NAME, old.name)
    new.type = old.type
    new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
