"""Matches the loops and operands of a kernel with a `SoftmaxDot` to those of attention."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from tenonrt.dims import Dim, Symbol, get_terms, is_nonnegative, maximum, minimum
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.attention.decode import DecodeGenerator
from tenonrt_cpu.kernels.attention.generator import Attention
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.kernels.attention.segments import (
    MIN_SEGMENT_SIZE,
    DecodeEpilogue,
    MergeKeySegments,
    SegmentBuffers,
    SoftmaxStateLayout,
    compute_max_segment_count,
)
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile, select_register_tile
from tenonrt_cpu.kernels.staging import Staging
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.analysis.attention import MAX_HEAD_SIZE, get_attention, get_score_gemm, match_attention_operands
from tenonrt_loops.ir.dtypes import INT64
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, Reduction, Value
from tenonrt_loops.ir.loop_transforms import flatten_loops, replace_value

_MAX_DECODED_GROUP_SIZE = 8
_MAX_VECTORS_PER_QUERY = 8


def schedule_attention(kernel: Kernel, unit: VectorUnit, staging: Staging) -> list[KernelSchedule]:
    for dot in kernel.find_reductions()[1:]:  # A reshape of the queries or the keys may have split the head size.
        kernel, _ = flatten_loops(kernel, dot.loops, "depth")
    softmax_dot = get_attention(kernel)
    (key,) = softmax_dot.loops
    scores, values = softmax_dot.operands
    assert isinstance(values, Load)
    kv_loads = [values]
    operands = match_attention_operands(softmax_dot)
    if operands:
        assert isinstance(operands.keys, Load)
        kv_loads.append(operands.keys)
        strided_keys = staging.ensure_strided(operands.keys, operands.score_gemm.loops)
        kernel = _replace_operands(kernel, operands.score_gemm, (strided_keys, operands.queries))
    softmax_dot = get_attention(kernel)
    kernel = _replace_operands(kernel, softmax_dot, (softmax_dot.operands[0], staging.ensure_strided(values, [key])))

    channel_loops, query_loops, head_loops = _classify_loops(kernel.loops, scores, kv_loads)
    kernel, channel = flatten_loops(kernel, channel_loops, "channel")
    kernel, query = flatten_loops(kernel, query_loops, "query")
    kernel, head = flatten_loops(kernel, head_loops, "head")
    softmax_dot = get_attention(kernel)
    score_gemm = get_score_gemm(softmax_dot) if operands else None
    problem = AttentionProblem(kernel, softmax_dot, score_gemm, head, query, channel)
    return _schedule_problem(problem, unit)


def compute_is_decode(problem: AttentionProblem, max_decode_queries: int) -> Dim:
    """A dim that is 1 in a run that takes the decode path, and otherwise 0."""
    query_count = get_extent(problem.query)
    return minimum(query_count, 1) - minimum(maximum(query_count - max_decode_queries, 0), 1)


def _schedule_problem(problem: AttentionProblem, unit: VectorUnit) -> list[KernelSchedule]:
    dtype = problem.softmax_dot.dtype
    query_count = get_extent(problem.query)
    key_count = get_extent(problem.key)
    tile = _select_prefill_tile(problem, unit)
    group_size = math.gcd(*get_terms(query_count).values()) or 1
    max_decode_queries = tile.lanes // 2  # This many would leave most lanes of a prefill panel empty.
    if group_size <= _MAX_DECODED_GROUP_SIZE:
        max_decode_queries = max(max_decode_queries, group_size)
    decode = _create_decode_generator(problem, unit, group_size)
    epilogue = _create_decode_epilogue(problem, decode.layout)
    is_decode = compute_is_decode(problem, max_decode_queries)
    has_few_keys = is_nonnegative(MIN_SEGMENT_SIZE - key_count) or is_nonnegative(query_count - key_count)
    if is_decode == 0 or has_few_keys:
        return [Attention(problem, tile, max_decode_queries, decode, epilogue)]
    head_count = get_extent(problem.head)
    segment_count = compute_max_segment_count(key_count)
    head_stride = segment_count * query_count * decode.layout.size
    states = Buffer(dtype, head_count * head_stride * is_decode)
    segments = SegmentBuffers(states, Buffer(INT64, head_count), segment_count, head_stride)
    return [
        Attention(problem, tile, max_decode_queries, decode, segments),
        MergeKeySegments(epilogue, segments, problem.head, is_decode),
    ]


def _select_prefill_tile(problem: AttentionProblem, unit: VectorUnit) -> RegisterTile:
    """A wide panel is faster, unless it is partly padding, or partly outside its queries' key ranges."""
    dtype = problem.softmax_dot.dtype
    query_count = get_extent(problem.query)
    if isinstance(query_count, int) and problem.key_range is None:
        tile = select_register_tile(unit, dtype, query_count)
        if tile.vectors_per_row.bit_count() == 1:  # The softmax sums a vector by halving it.
            return tile
    return select_register_tile(unit, dtype, query_count, max_vectors_per_row=2)


def _create_decode_generator(problem: AttentionProblem, unit: VectorUnit, group_size: int) -> DecodeGenerator:
    """`group_size` divides the query count. A tile's accumulators take up to three quarters of the registers."""
    dtype = problem.softmax_dot.dtype
    lanes = unit.get_lane_count(dtype)
    tile_height = max(height for height in range(1, unit.register_count // 4 + 1) if group_size % height == 0)
    vector_count = min(unit.register_count * 3 // 4 // tile_height, _MAX_VECTORS_PER_QUERY)
    channel_count = get_size_hint(get_extent(problem.channel))
    width = 1 << (min(vector_count * lanes, channel_count).bit_length() - 1)
    return DecodeGenerator(problem, lanes, tile_height, SoftmaxStateLayout(dtype, channel_count, width))


def _create_decode_epilogue(problem: AttentionProblem, layout: SoftmaxStateLayout) -> DecodeEpilogue:
    softmax_dot = problem.softmax_dot
    result = Value(softmax_dot.dtype)
    kernel = replace_value(problem.kernel, softmax_dot, result)
    nan_result = problem.build_zero_weighted_sum() if softmax_dot.zero_nans else None
    return DecodeEpilogue(kernel, result, nan_result, get_extent(problem.key), problem.query, problem.channel, layout)


def _replace_operands(kernel: Kernel, reduction: Reduction, operands: tuple[Value, Value]) -> Kernel:
    return replace_value(kernel, reduction, dataclasses.replace(reduction, operands=operands))


def _classify_loops(
    loops: Sequence[Symbol], scores: Value, kv_loads: Sequence[Load]
) -> tuple[list[Symbol], list[Symbol], list[Symbol]]:
    """The channel, query and head loops. Query heads that share their keys and values count as more queries."""
    channel_loops = [loop for loop in loops if loop not in scores.free_indices and _has_head_size_extent(loop)][-1:]
    other_loops = [loop for loop in loops if loop not in channel_loops]
    head_loops = [loop for loop in other_loops if any(loop in load.free_indices for load in kv_loads)]
    query_loops = [loop for loop in other_loops if loop not in head_loops]
    return channel_loops, query_loops, head_loops


def _has_head_size_extent(loop: Symbol) -> bool:
    extent = get_extent(loop)
    return isinstance(extent, int) and extent <= MAX_HEAD_SIZE
