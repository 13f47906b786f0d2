"""Fuses `s - Log(ReduceSum(Exp(s)))`, where `s = x - ReduceMax(x)`, into LogSoftmax.

In the decomposed form the sum rounds to 1, which loses log-probabilities near 0. The operator preserves them. Requires
opset 13, and that both reductions are over the same single axis, with `keepdims`.
"""

from tenonrt.editing import replace_node
from tenonrt.matching import integers_of, producer
from tenonrt.plugin import Node, Rewrite


def fuse_log_softmax(rewrite: Rewrite, node: Node) -> bool:
    shifted = producer(rewrite, node, 0, "Sub")
    log = producer(rewrite, node, 1, "Log", private=True)
    reduce_sum = log and producer(rewrite, log, 0, "ReduceSum", private=True)
    exp = reduce_sum and producer(rewrite, reduce_sum, 0, "Exp", private=True)
    reduce_max = shifted and producer(rewrite, shifted, 1, "ReduceMax")
    if not (shifted and reduce_sum and exp and reduce_max) or exp.version < 13:
        return False
    x = shifted.inputs[0]
    axis = _get_reduced_axis(reduce_max)
    if reduce_max.inputs[0] is not x or exp.inputs[0] is not node.inputs[0]:
        return False
    if axis is None or axis != _get_reduced_axis(reduce_sum):
        return False
    return replace_node(rewrite, node.source, "LogSoftmax", [x], axis=axis)


def _get_reduced_axis(reduction: Node) -> int | None:
    """The non-negative axis of `reduction`, or None unless it reduces exactly one axis and keeps it."""
    x = reduction.input_types[0]
    axes = integers_of(reduction, 1, "axes")
    if x is None or axes is None or len(axes) != 1 or reduction.attributes["keepdims"] != 1:
        return None
    return axes[0] + x.ndim if axes[0] < 0 else axes[0]
