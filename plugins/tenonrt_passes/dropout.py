"""Removes a Dropout. Requires that it is known to be in inference mode, and that its mask is unused."""

from tenonrt.editing import bypass, is_used
from tenonrt.matching import integers_of
from tenonrt.plugin import Node, Rewrite

_FIRST_OPSET_WITHOUT_IS_TEST = 7


def remove_dropout(rewrite: Rewrite, node: Node) -> bool:
    if node.version < _FIRST_OPSET_WITHOUT_IS_TEST or integers_of(node, 2, "training_mode", [False]) != [False]:
        return False
    return not any(map(is_used, node.outputs[1:])) and bypass(rewrite, node.source, node.inputs[0])
