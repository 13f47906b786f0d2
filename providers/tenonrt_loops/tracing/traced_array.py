"""The array that an operator's function sees while it is traced."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from tenonrt.plugin import Namespace, Outline
from tenonrt_loops.ir.tensor_ir import Tensor


class TracedArray(Outline):
    def __init__(self, xp: Namespace, tensor: Tensor, static_value: NDArray[Any] | None = None) -> None:
        super().__init__(xp, tensor.dtype, tensor.shape, static_value)
        self.tensor = tensor
