"""The extern kernel that evaluates a requirement on unbacked symbols."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_loops.ir.extern import BindSizeParams

SIZE_FAULT = "the size {0} is negative, or makes the tensors of this run too large: the limit is 2**48 elements"


@dataclass(frozen=True, kw_only=True)
class CheckSizesParams(BindSizeParams):
    """Fails if `violation` is positive. It has no inputs, and nothing reads its `symbol`.

    As a size binding, it is ordered before every kernel that is traced after it.
    """

    violation: Dim
    message: str
    """A format string, whose fields are the values of `operands`."""
    operands: tuple[Dim, Dim]
