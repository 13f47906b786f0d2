"""Folds a Transpose into the Transpose or Gemm that consumes it. Requires a known rank."""

from tenonrt.editing import bypass, replace_node
from tenonrt.matching import permutation, producer
from tenonrt.plugin import Node, Rewrite


def merge_transposes(rewrite: Rewrite, node: Node) -> bool:
    inner = producer(rewrite, node, 0, "Transpose")
    if inner is None:
        return False
    first = permutation(inner)
    second = permutation(node)
    if first is None or second is None:
        return False
    order = [first[axis] for axis in second]
    if order == sorted(order):
        return bypass(rewrite, node.source, inner.inputs[0])
    return replace_node(rewrite, node.source, "Transpose", inner.inputs, perm=order)


def fold_gemm_transposes(rewrite: Rewrite, gemm: Node) -> bool:
    inputs = list(gemm.inputs)
    attributes = dict(gemm.attributes)
    for index, attribute in enumerate(("transA", "transB")):
        inner = producer(rewrite, gemm, index, "Transpose")
        if inner is not None and permutation(inner) == [1, 0]:
            inputs[index] = inner.inputs[0]
            attributes[attribute] = 0 if attributes[attribute] else 1
    return tuple(inputs) != gemm.inputs and replace_node(rewrite, gemm.source, "Gemm", inputs, **attributes)
