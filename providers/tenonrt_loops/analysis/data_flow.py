"""What each tensor of a graph depends on, and how often it is used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tenonrt_loops.ir.indexing import Index
from tenonrt_loops.ir.tensor_ir import Contraction, Input, Tensor, View, sort_topologically


class DataFlow:
    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.outputs = outputs
        self.graph = sort_topologically(outputs)
        self.use_counts = Counter(operand for tensor in self.graph for operand in tensor.operands) + Counter(outputs)
        self.after_input: set[Tensor] = set()
        """The inputs, and the tensors that depend on one."""
        self.after_gemm: set[Tensor] = set()
        """The contractions that depend on an input, and the tensors that depend on one of those."""
        for tensor in self.graph:
            if not isinstance(tensor, Input) and self.after_input.isdisjoint(tensor.operands):
                continue
            self.after_input.add(tensor)
            if isinstance(tensor, Contraction) or not self.after_gemm.isdisjoint(tensor.operands):
                self.after_gemm.add(tensor)


def strip_views(tensor: Tensor, index: Index) -> tuple[Tensor, Index]:
    """The tensor that `tensor` is a view of, and the index in it of the element at `index`."""
    while isinstance(tensor, View):
        index = tensor.map_index(index)
        tensor = tensor.operands[0]
    return tensor, index
