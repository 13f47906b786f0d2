"""Casts the conditions of If and Loop to bool, in a Loop's body too. Requires that their dtype is known."""

import onnx_ir as ir

from tenonrt.editing import add_node, add_output_node, cast_for_readers, release
from tenonrt.matching import dtype_of, operand
from tenonrt.plugin import Node, Rewrite

_BOOL = ir.DataType.BOOL


def cast_conditions(rewrite: Rewrite, node: Node) -> bool:
    is_loop = node.op_type == "Loop"
    index = 1 if is_loop else 0
    condition = operand(node, index)
    if condition is not None and _needs_cast(rewrite, condition):
        rewrite.notes.append(f"cast the condition {condition.name!r} of {node} to bool")
        node.source.replace_input_with(index, add_node(rewrite, node.source, "Cast", [condition], to=_BOOL))
    if is_loop:
        _cast_body_conditions(rewrite, node)
    return bool(rewrite.notes)


def _cast_body_conditions(rewrite: Rewrite, loop: Node) -> None:
    body = loop.source.attributes["body"].as_graph()
    condition_output = body.outputs[0]
    if _needs_cast(rewrite, condition_output):
        rewrite.notes.append(f"cast the condition {condition_output.name!r} of {loop} to bool")
        add_output_node(rewrite, body, 0, "Cast", condition_output, to=_BOOL)
    condition_input = body.inputs[1]
    if condition_input.dtype not in (None, _BOOL):
        rewrite.notes.append(f"declared the condition {condition_input.name!r} of {loop} as bool")
        release(rewrite, [cast_for_readers(rewrite, condition_input, condition_input.dtype)])
        condition_input.type = ir.TensorType(_BOOL)


def _needs_cast(rewrite: Rewrite, condition: ir.Value) -> bool:
    return dtype_of(rewrite, condition) not in (None, _BOOL)
