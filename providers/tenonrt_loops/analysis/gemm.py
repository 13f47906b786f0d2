"""Matches a kernel as a GEMM: finds which of its loops are the rows (M), the column (N) and the batch."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Symbol, get_coefficient
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Dot, Kernel, Load

_VECTOR_FILLING_EXTENT = 16


@dataclass(eq=False, repr=False)
class Gemm:
    """`left` does not depend on `column`, nor `right` on `rows`. The reduction's loops are K."""

    reduction: Dot
    left: Load
    right: Load
    rows: list[Symbol]
    column: Symbol
    batch: list[Symbol]
    """The kernel's other loops."""


def match_gemm(kernel: Kernel) -> Gemm | None:
    """None unless the kernel's one reduction is a `Dot` that reuses its operands, unlike a depthwise convolution."""
    reductions = kernel.find_reductions()
    if len(reductions) != 1:
        return None
    dot = reductions[0]
    if not isinstance(dot, Dot) or not dot.loops:
        return None
    first, second, *zero_point = dot.operands
    assert isinstance(first, Load) and isinstance(second, Load)
    candidates = [_assign_loops(kernel, dot, first, second)]
    if first.dtype == second.dtype and not zero_point:
        candidates.append(_assign_loops(kernel, dot, second, first))
    # The right operand gets packed, which is free only for a weight.
    return max(filter(None, candidates), key=lambda gemm: gemm.right.buffer.weight is not None, default=None)


def swap_operands(kernel: Kernel, gemm: Gemm) -> Gemm | None:
    """The same product with the rows and the column exchanged."""
    return _assign_loops(kernel, gemm.reduction, gemm.right, gemm.left)


def _assign_loops(kernel: Kernel, dot: Dot, left: Load, right: Load) -> Gemm | None:
    rows = [loop for loop in kernel.loops if loop not in right.free_indices]
    columns = [loop for loop in kernel.loops if loop not in left.free_indices and loop in right.free_indices]
    if not columns or not (rows or right.buffer.weight):
        return None
    column = max(reversed(columns), key=lambda loop: _rank_column(loop, kernel))
    batch = [loop for loop in kernel.loops if loop not in rows and loop != column]
    return Gemm(dot, left, right, rows, column, batch)


def _rank_column(column: Symbol, kernel: Kernel) -> tuple[int, bool, int]:
    """The column loop is vectorized, so it should first fill a vector, and then have a unit stride in the result."""
    extent = get_size_hint(get_extent(column))
    has_unit_stride = get_coefficient(kernel.offset, column) == 1
    return min(extent, _VECTOR_FILLING_EXTENT), has_unit_stride, extent
