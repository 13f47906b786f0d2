"""`HardSwishFusion`: turns `x * HardSigmoid(x)` into one HardSwish node."""

import numpy as np

from tenonrt.editing import replace_node
from tenonrt.matching import producer
from tenonrt.plugin import Node, Pass, Rewrite, hookimpl

TENONRT_CONTRACT = 1
FIRST_OPSET = 14


def fuse_hard_swish(rewrite: Rewrite, mul: Node) -> bool:
    if mul.version < FIRST_OPSET:
        return False
    for place in (0, 1):
        gate, x = producer(rewrite, mul, place, "HardSigmoid", private=True), mul.inputs[1 - place]
        if gate is None or gate.inputs[0] is not x:
            continue
        if np.float32(gate.attributes["alpha"]) == np.float32(1 / 6) and gate.attributes["beta"] == 0.5:
            return replace_node(rewrite, mul.source, "HardSwish", [x])
    return False


@hookimpl
def tenonrt_passes() -> list[Pass]:
    return [Pass("HardSwishFusion", fuse_hard_swish, order=28, roots=("Mul",), keeps_types=True)]
