"""Removes nodes that return an input unchanged.

Requires that the output provably has the input's dtype and shape, and that the operator's entry in `NO_OP_CONDITIONS`
holds for the index of that input.
"""

from collections.abc import Callable

import numpy as np

from tenonrt.editing import bypass
from tenonrt.matching import RESHAPES, constant_of, integers_of, permutation
from tenonrt.plugin import Node, Rewrite


def _is_always_no_op(node: Node, index: int) -> bool:
    return True


def _has_one_input(node: Node, index: int) -> bool:
    return len(node.inputs) == 1


def _is_identity_permutation(node: Node, index: int) -> bool:
    order = permutation(node)
    return order is not None and order == sorted(order)


def _has_positive_steps(node: Node, index: int) -> bool:
    steps = integers_of(node, 4, "steps", [1])
    return steps is not None and all(step > 0 for step in steps)


def _has_zero_pads(node: Node, index: int) -> bool:
    pads = integers_of(node, 1, "pads")
    return pads is not None and not any(pads)


def _make_neutral_operand_check(neutral: float) -> Callable[[Node, int], bool]:
    """A float zero's sign matters: -0.0 + 0.0 is 0.0, which a later division would turn into the other infinity."""

    def is_neutral(node: Node, index: int) -> bool:
        array = constant_of(node.inputs[1 - index])
        if array is None or (array.size and array.flat[0] != neutral) or not np.all(array == neutral):
            return False
        return array.dtype.kind in "iu" or bool(np.all(np.signbit(array) == np.signbit(neutral)))

    return is_neutral


NO_OP_CONDITIONS: dict[str, Callable[[Node, int], bool]] = {
    **dict.fromkeys([*RESHAPES, "Cast", "CastLike", "Expand", "Tile"], _is_always_no_op),
    **dict.fromkeys(["Concat", "Max", "Mean", "Min", "Sum"], _has_one_input),
    **dict.fromkeys(["Div", "Mul", "Pow"], _make_neutral_operand_check(1.0)),
    "Add": _make_neutral_operand_check(-0.0),
    "Sub": _make_neutral_operand_check(0.0),
    "Pad": _has_zero_pads,
    "Slice": _has_positive_steps,
    "Split": lambda node, index: len(node.outputs) == 1,
    "Transpose": _is_identity_permutation,
}


def remove_identity(rewrite: Rewrite, node: Node) -> bool:
    return bypass(rewrite, node.source, node.inputs[0])


def remove_no_op(rewrite: Rewrite, node: Node) -> bool:
    output = node.output_types[0]
    is_commutative = node.op_type in ("Add", "Mul")
    for index in (0, 1) if is_commutative else (0,):
        x = node.input_types[index]
        has_same_type = x is not None and output is not None and (x.dtype, x.shape) == (output.dtype, output.shape)
        if has_same_type and not _is_required_cast(node) and NO_OP_CONDITIONS[node.op_type](node, index):
            return bypass(rewrite, node.source, node.inputs[index])
    return False


def _is_required_cast(node: Node) -> bool:
    """A cast to an 8-bit float saturates infinities, even from the same dtype. Identity accepts no 6-bit float."""
    output = node.output_types[0]
    if node.op_type not in ("Cast", "CastLike") or output is None:
        return False
    return output.dtype.name.startswith(("float8", "float6"))
