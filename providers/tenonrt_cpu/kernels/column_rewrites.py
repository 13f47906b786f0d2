"""Rewrites kernels whose data is in long columns, so that they fill the vector lanes and read memory sequentially."""

from __future__ import annotations

import dataclasses

from tenonrt.dims import Dim, Symbol, get_coefficient, substitute, total
from tenonrt_cpu.kernels.staging import Staging, build_dense_kernel
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import IndexExpr, Kernel, Load, Reduction, Value
from tenonrt_loops.ir.loop_transforms import (
    coalesce_loops,
    find_dominant_offset,
    replace_value,
    rewrite_values,
    sort_loops_by_stride,
    substitute_loops,
)

_BLOCK_ELEMENTS = 8192
_MIN_BLOCK_ROWS = 16
_MAX_BLOCK_ROWS = 1024
_FULL_VECTOR_LANES = 16
_MIN_WORK_PER_BROADCAST_ELEMENT = 16


class _PartialsReduction(Reduction):
    """The second phase of a split reduction, which combines the partial results. It is not split again."""


def split_column_reductions(kernel: Kernel, staging: Staging) -> Kernel:
    """Splits each reduction down long columns into two phases.

    A staged kernel reduces each block of rows, for all columns at once, and threads share those blocks. `kernel` then
    reduces the partial results, over the blocks and over the reduction's other loops.
    """
    for reduction in kernel.find_reductions():
        if _is_splittable(reduction):
            second_phase = _split_reduction(reduction, staging)
            if second_phase:
                return split_column_reductions(replace_value(kernel, reduction, second_phase), staging)
    return kernel


def _is_unsplit_reduction(value: Value) -> bool:
    return isinstance(value, Reduction) and not isinstance(value, _PartialsReduction)


def _is_splittable(reduction: Reduction) -> bool:
    if len(reduction.operands) != 1 or not reduction.loops or not _is_unsplit_reduction(reduction):
        return False
    return not any(map(_is_unsplit_reduction, reduction.operands[0].walk()))


def _split_reduction(reduction: Reduction, staging: Staging) -> Reduction | None:
    """Stages the first phase and returns the second. None if the split would not be faster."""
    row_loop, *other_loops = reduction.loops
    offset = find_dominant_offset(reduction, reduction.loops)
    row_stride = get_coefficient(offset, row_loop)
    row_count = get_extent(row_loop)
    if not isinstance(row_stride, int) or row_stride < _FULL_VECTOR_LANES:
        return None
    if get_size_hint(row_count) < 4 * _MIN_BLOCK_ROWS:
        return None
    free_loops = sort_loops_by_stride(sorted(reduction.free_indices, key=str), offset)
    column_loops = [loop for loop in free_loops if _is_column_loop(loop, offset, row_stride)]
    block_rows = _select_block_rows(row_count, row_stride)
    is_blocked = block_rows != row_count
    is_large = get_size_hint(row_count) * row_stride > 8 * _BLOCK_ELEMENTS
    if not column_loops or not (other_loops or (is_large and is_blocked)):
        return None
    if not is_blocked and get_size_hint(get_trip_count(other_loops)) >= _FULL_VECTOR_LANES:
        return None

    block_loops = [Symbol("block", row_count // block_rows)] if is_blocked else []
    row = Symbol("row", block_rows)
    outer_loops = [loop for loop in free_loops if loop not in column_loops]
    inner_loops = sort_loops_by_stride([*column_loops, *other_loops], offset)

    def materialize_reduction(value: Value) -> Value:
        return staging.materialize(value, []) if isinstance(value, Reduction) else value

    term = rewrite_values(reduction.operands[0], materialize_reduction)
    column_reduction = dataclasses.replace(reduction, operands=(term,), loops=(row_loop,))
    first_phase = build_dense_kernel((*outer_loops, *block_loops, *inner_loops), column_reduction)
    blocked = substitute_loops(first_phase, {row_loop: total(block_loops) * block_rows + row}, {row_loop: [row]})
    staging.add_kernel(merge_short_inner_loop(blocked, staging))
    partials = Load(reduction.dtype, buffer=first_phase.buffer, offset=first_phase.offset)
    return _PartialsReduction(reduction.dtype, (partials,), op=reduction.op, loops=(*block_loops, *other_loops))


def _is_column_loop(loop: Symbol, offset: Dim, row_stride: int) -> bool:
    stride = get_coefficient(offset, loop)
    return isinstance(stride, int) and 0 < stride < row_stride


def _select_block_rows(row_count: Dim, row_stride: int) -> Dim:
    """The divisor of `row_count` whose block is closest to `_BLOCK_ELEMENTS`, or else all the rows."""
    if not isinstance(row_count, int):
        return row_count
    divisors = [rows for rows in range(_MIN_BLOCK_ROWS, min(row_count // 2, _MAX_BLOCK_ROWS)) if row_count % rows == 0]
    return min(divisors, key=lambda rows: abs(rows * row_stride - _BLOCK_ELEMENTS), default=row_count)


def merge_short_inner_loop(kernel: Kernel, staging: Staging) -> Kernel:
    """Merges an innermost loop that is shorter than a vector with its parent, if only small operands prevent that.

    Those operands are first broadcast over both loops.
    """
    if len(kernel.loops) < 2:
        return kernel
    outer, inner = kernel.loops[-2:]
    inner_extent = get_extent(inner)
    if not isinstance(inner_extent, int) or not 0 < inner_extent < _FULL_VECTOR_LANES:
        return kernel
    if not _can_merge(kernel.offset, outer, inner):
        return kernel
    indexed_values = (value for value in kernel.value.walk() if isinstance(value, IndexExpr | Load))
    blockers = [value for value in indexed_values if not _can_merge(value.index_expression, outer, inner)]
    all_loops = frozenset(kernel.loops).union(*(reduction.loops for reduction in kernel.find_reductions()))
    work = get_size_hint(get_trip_count(all_loops))

    def is_small(value: Value) -> bool:
        broadcast_size = get_size_hint(get_trip_count(value.free_indices | {outer, inner}))
        return not value.operands and broadcast_size * _MIN_WORK_PER_BROADCAST_ELEMENT <= work

    def is_per_column(value: Value) -> bool:
        return isinstance(value, Reduction) and inner in value.free_indices and outer not in value.free_indices

    def stage_if_per_column(value: Value) -> Value:
        return staging.materialize(value, [inner]) if is_per_column(value) else value

    if not blockers or not all(map(is_small, blockers)):
        return kernel
    if any(map(is_per_column, kernel.value.walk())):
        # In the merged loop, such a reduction would be repeated for each index of `outer`.
        staged_value = rewrite_values(kernel.value, stage_if_per_column)
        return merge_short_inner_loop(dataclasses.replace(kernel, value=staged_value), staging)
    broadcasts: dict[Value, Value] = {value: staging.materialize(value, (outer, inner)) for value in blockers}
    rewritten = rewrite_values(kernel.value, lambda value: broadcasts.get(value, value))
    return coalesce_loops(dataclasses.replace(kernel, value=rewritten))


def _can_merge(offset: Dim, outer: Symbol, inner: Symbol) -> bool:
    """Whether `offset` is linear in the merged index of the loops `outer` and `inner`."""
    inner_stride = get_coefficient(offset, inner)
    if inner_stride is None or get_coefficient(offset, outer) != inner_stride * get_extent(inner):
        return False
    return substitute(inner_stride, {outer: 0, inner: 0}) == inner_stride
