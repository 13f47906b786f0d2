"""Matches kernels that multiply one matrix by constant weights, and gives their loops canonical names."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import NamedTuple

from tenonrt.dims import Symbol
from tenonrt_cuda.ir.values import is_direct_load
from tenonrt_loops.ir.indexing import get_extent, get_trip_count, unravel_index
from tenonrt_loops.ir.loop_ir import Buffer, Dot, Kernel, Load, Reduction
from tenonrt_loops.ir.loop_transforms import sort_loops_by_stride, substitute_loops


class WeightGemm(NamedTuple):
    """Each reduction of `kernel` is `dot(left[row, depth], weights[column, depth])`."""

    kernel: Kernel
    row: Symbol
    column: Symbol
    depth: Symbol

    @property
    def left(self) -> Load:
        return get_operands(self.kernel.find_reductions()[0])[0]

    @property
    def weights(self) -> list[Load]:
        return [get_operands(reduction)[1] for reduction in self.kernel.find_reductions()]

    def has_row_major_weights(self) -> bool:
        return all(load.offset == self.column * get_extent(self.depth) + self.depth for load in self.weights)


def get_operands(reduction: Reduction) -> tuple[Load, Load]:
    left, right = reduction.operands
    assert isinstance(left, Load) and isinstance(right, Load)
    return left, right


def match_weight_gemm(kernel: Kernel, quantized: Container[Buffer]) -> WeightGemm | None:
    """`quantized` has the outputs of the dequantize kernels. Several reductions must differ only in their weights."""
    reductions = kernel.find_reductions()
    if not reductions or not all(_is_plain_gemm(reduction) for reduction in reductions):
        return None
    left, right = get_operands(reductions[0])
    depth_loops = reductions[0].loops
    is_quantized = right.buffer in quantized
    if not (right.buffer.weight or is_quantized) or not isinstance(get_trip_count(depth_loops), int):
        return None
    rows, columns = split_loops(kernel)
    if not columns or not left.free_indices.isdisjoint(columns) or not isinstance(get_trip_count(columns), int):
        return None
    if not is_quantized and kernel.loops[-1] not in columns:
        return None
    kernel, row = _merge_loops(kernel, rows, "gemm row")
    kernel, column = _merge_loops(kernel, columns, "gemm column")
    kernel, depth = _merge_loops(kernel, depth_loops, "gemm depth")
    return WeightGemm(dataclasses.replace(kernel, loops=(row, column)), row, column, depth)


def split_loops(kernel: Kernel) -> tuple[Sequence[Symbol], Sequence[Symbol]]:
    """Returns the row loops and the column loops of `kernel`, outermost first."""
    weights = get_operands(kernel.find_reductions()[0])[1]
    rows = [loop for loop in kernel.loops if loop not in weights.free_indices]
    return rows, sort_loops_by_stride([loop for loop in kernel.loops if loop in weights.free_indices], weights.offset)


def _is_plain_gemm(reduction: Reduction) -> bool:
    if not isinstance(reduction, Dot) or not reduction.loops:
        return False
    return len(reduction.operands) == 2 and all(map(is_direct_load, reduction.operands))


def _merge_loops(kernel: Kernel, loops: Sequence[Symbol], name: str) -> tuple[Kernel, Symbol]:
    """Replaces `loops` with one loop called `name`, even if there is only one."""
    merged_loop = Symbol(name, get_trip_count(loops))
    if not loops or list(loops) == [merged_loop]:
        return kernel, merged_loop
    indices = unravel_index(merged_loop, [get_extent(loop) for loop in loops])
    return substitute_loops(kernel, dict(zip(loops, indices)), {loops[0]: [merged_loop]}), merged_loop
