"""Selects among the generic attention kernel, FlashAttention and cuDNN.

The operands of cuDNN are [batch, head, position, depth or channel].
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_coefficient, minimum
from tenonrt_cuda.codegen import flash_attention
from tenonrt_cuda.codegen.attention import plan_attention
from tenonrt_cuda.codegen.flash_attention import STATISTICS_SIZE, FlashAttention
from tenonrt_cuda.codegen.mma import TILE_ROWS, WARPS_PER_BLOCK
from tenonrt_cuda.codegen.vectorization import is_multiple
from tenonrt_cuda.ir.attention import get_channel_loops, is_low_precision_attention
from tenonrt_cuda.ir.epilogue import Epilogue, match_epilogue
from tenonrt_cuda.ir.kernel_list import KernelList
from tenonrt_cuda.ir.values import FLOAT32, apply_op, create_literal, is_direct_load, load_element, strip_widening_cast
from tenonrt_cuda.libraries.problem import LibraryOperation
from tenonrt_cuda.selection.extern_calls import LibraryCall, create_generated_call, create_shape_dispatch
from tenonrt_cuda.selection.operands import OperandStager, is_row_major, match_strided_operand
from tenonrt_loops.analysis.attention import get_attention, get_score_gemm, match_attention_operands
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Dot, Kernel, Reduction, SoftmaxDot, Value
from tenonrt_loops.ir.loop_transforms import flatten_loops, replace_value, rewrite_values
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

_SPLIT_COUNT = 8
"""The number of blocks that divide the keys of one query tile in decoding (split-K)."""
_MAX_TILES_FOR_BLOCK_SPLIT = 32
_MAX_TILES_FOR_WARP_SPLIT = 1024
"""With at most this many query tiles, one warp for each tile leaves most of a large GPU idle."""
_MIN_CUDNN_QUERY_COUNT = 512
"""cuDNN is faster on long sequences, but compiles a kernel for each new shape."""


class _AttentionLoops(NamedTuple):
    heads: list[Symbol]
    queries: list[Symbol]
    channels: list[Symbol]


def select_attention_kernels(kernel: Kernel, *, has_tensor_cores: bool, skips_masked_keys: bool) -> KernelList:
    generic: KernelList = [create_generated_call(plan_attention(kernel, skips_masked_keys=skips_masked_keys))]
    classified = _classify_loops(kernel) if is_low_precision_attention(kernel) else None
    if classified is None:
        return generic
    kernel, loops = classified
    flash = _plan_flash_attention(kernel, loops, skips_masked_keys) if has_tensor_cores else None
    library = _plan_cudnn_attention(kernel, loops, generic)
    if flash and library:
        return create_shape_dispatch([get_trip_count(loops.queries) - _MIN_CUDNN_QUERY_COUNT], library, flash, kernel)
    return flash or library or generic


def _classify_loops(kernel: Kernel) -> tuple[Kernel, _AttentionLoops] | None:
    """Returns `kernel` with the score GEMM's operands in the order (queries, keys), and its loops by role."""
    operands = match_attention_operands(get_attention(kernel))
    if operands is None:
        return None
    score_gemm, queries, keys, values = operands
    channel_loops = get_channel_loops(kernel)
    key_value_loops = keys.free_indices | values.free_indices
    query_loops = [loop for loop in kernel.loops if loop not in key_value_loops and loop not in channel_loops]
    head_loops = [loop for loop in kernel.loops if loop not in query_loops + channel_loops]
    kernel = replace_value(kernel, score_gemm, dataclasses.replace(score_gemm, operands=(queries, keys)))
    return kernel, _AttentionLoops(head_loops, query_loops, channel_loops)


def _flatten_inner_loops(kernel: Kernel, loops: _AttentionLoops) -> tuple[Kernel, Symbol, Symbol, Symbol, Symbol]:
    attention = get_attention(kernel)
    kernel, query = flatten_loops(kernel, loops.queries, "query")
    kernel, channel = flatten_loops(kernel, loops.channels, "channel")
    kernel, key = flatten_loops(kernel, attention.loops, "key")
    kernel, depth = flatten_loops(kernel, get_score_gemm(attention).loops, "depth")
    return kernel, query, channel, key, depth


def _plan_flash_attention(kernel: Kernel, loops: _AttentionLoops, skips_masked_keys: bool) -> KernelList | None:
    kernel, query, channel, key, depth = _flatten_inner_loops(kernel, loops)
    kernel, head = flatten_loops(kernel, loops.heads, "head")
    if not (_is_flash_head_size(get_extent(depth)) and _is_flash_head_size(get_extent(channel))):
        return None
    stager = OperandStager(kernel)
    schedule = FlashAttention(kernel, head, query, channel, key, depth, skips_masked_keys)
    schedule = _stage_flash_operands(schedule, stager)
    warp_split = dataclasses.replace(schedule, warps_per_tile=WARPS_PER_BLOCK)
    tile_count = schedule.get_tile_count()
    prefill = create_shape_dispatch(
        [_MAX_TILES_FOR_WARP_SPLIT - tile_count],
        [create_generated_call(warp_split)],
        [create_generated_call(schedule)],
        schedule.kernel,
    )
    decode_margins = _MAX_TILES_FOR_BLOCK_SPLIT - tile_count, get_extent(key) - get_extent(query) - 1
    dispatch = create_shape_dispatch(decode_margins, _plan_split_keys(warp_split), prefill, schedule.kernel)
    return [*stager.prologue_kernels, *dispatch]


def _is_flash_head_size(size: Dim) -> bool:
    return isinstance(size, int) and 0 < size <= flash_attention.MAX_HEAD_SIZE and size % 16 == 0


def _stage_flash_operands(schedule: FlashAttention, stager: OperandStager) -> FlashAttention:
    """Copies the queries, keys or values if they cannot be read with aligned vector loads."""
    attention = get_attention(schedule.kernel)
    queries, keys = get_score_gemm(attention).operands
    values = attention.operands[1]
    dtype = values.dtype

    def stage_operand(operand: Value, row: Symbol, inner: Symbol, vector_size: int) -> Value:
        load = strip_widening_cast(operand)
        if is_direct_load(load) and load.dtype == dtype:
            is_contiguous = get_coefficient(load.offset, inner) == 1
            if is_contiguous and is_multiple(load.offset - inner, vector_size):
                return load
        return stager.copy_operand(operand, (schedule.head, row, inner), dtype)

    depth_vector_size = flash_attention.get_depth_vector_size(get_size_hint(get_extent(schedule.depth)))
    channel_vector_size = flash_attention.get_channel_vector_size(get_size_hint(get_extent(schedule.channel)))
    queries = stage_operand(queries, schedule.query, schedule.depth, depth_vector_size)
    keys = stage_operand(keys, schedule.key, schedule.depth, depth_vector_size)
    values = stage_operand(values, schedule.key, schedule.channel, channel_vector_size)

    def replace_operands(value: Value) -> Value:
        if isinstance(value, SoftmaxDot):
            return dataclasses.replace(value, operands=(value.operands[0], values))
        if isinstance(value, Reduction):
            return dataclasses.replace(value, operands=(queries, keys))
        return value

    kernel = dataclasses.replace(schedule.kernel, value=rewrite_values(schedule.kernel.value, replace_operands))
    return dataclasses.replace(schedule, kernel=kernel)


def _plan_split_keys(schedule: FlashAttention) -> KernelList:
    """Returns the kernel that computes a partial result for each split of the keys, and the one that merges them."""
    head_count = get_extent(schedule.head)
    query_count = get_extent(schedule.query)
    row_count = minimum(head_count * query_count, _MAX_TILES_FOR_BLOCK_SPLIT * TILE_ROWS)
    partials = Buffer(FLOAT32, row_count * _SPLIT_COUNT * (get_extent(schedule.channel) + STATISTICS_SIZE))
    split_schedule = dataclasses.replace(schedule, split_count=_SPLIT_COUNT, partials=partials)
    merge_kernel = replace_value(schedule.kernel, get_attention(schedule.kernel), _merge_partials(schedule, partials))
    merge_kernel = dataclasses.replace(merge_kernel, loops=(schedule.head, schedule.query, schedule.channel))
    return [create_generated_call(split_schedule, partials), merge_kernel]


def _merge_partials(schedule: FlashAttention, partials: Buffer) -> Value:
    """Returns the attention result, from the splits' partial results rescaled to their common maximum score."""
    channel_count = get_extent(schedule.channel)
    row_size = channel_count + STATISTICS_SIZE
    split = Symbol("split", _SPLIT_COUNT)
    shape = get_extent(schedule.head), get_extent(schedule.query), _SPLIT_COUNT, row_size
    row_offset = compute_offset((schedule.head, schedule.query, split), compute_dense_strides(shape))
    split_numerator = load_element(partials, row_offset + schedule.channel)
    split_max = load_element(partials, row_offset + channel_count)
    split_denominator = load_element(partials, row_offset + channel_count + 1)

    other_split = Symbol("other split", _SPLIT_COUNT)
    other_max = load_element(partials, split_max.offset + (other_split - split) * row_size)
    global_max = Reduction(FLOAT32, (other_max,), op=ReductionOp.MAX, loops=(other_split,))
    zero = create_literal(0, FLOAT32)
    is_fully_masked = apply_op(ElementwiseOp.EQUAL, global_max, create_literal(-math.inf, FLOAT32))
    shift = apply_op(ElementwiseOp.WHERE, is_fully_masked, zero, global_max)
    rescale = apply_op(ElementwiseOp.EXP, apply_op(ElementwiseOp.SUBTRACT, split_max, shift))
    numerator = Dot(FLOAT32, (rescale, split_numerator), loops=(split,))
    denominator = Dot(FLOAT32, (rescale, split_denominator), loops=(split,))
    result = apply_op(ElementwiseOp.DIVIDE, numerator, denominator)
    if not get_attention(schedule.kernel).zero_nans:
        return result
    has_weights = apply_op(ElementwiseOp.LESS, zero, denominator)
    return apply_op(ElementwiseOp.WHERE, has_weights, result, apply_op(ElementwiseOp.MULTIPLY, numerator, zero))


def _plan_cudnn_attention(kernel: Kernel, loops: _AttentionLoops, fallback: KernelList) -> KernelList | None:
    """Returns None unless the scores are a scaled GEMM: cuDNN handles masked rows and NaN guards differently."""
    kernel, query, channel, key, depth = _flatten_inner_loops(kernel, loops)
    kernel, batch = flatten_loops(kernel, loops.heads[:-1], "batch")
    kernel, head = flatten_loops(kernel, loops.heads[-1:], "head")
    attention = get_attention(kernel)
    scores, values = attention.operands
    score_gemm = get_score_gemm(attention)
    scaling = match_epilogue(scores, score_gemm)
    if scaling is None or scaling.relu or scaling.addends or scaling.scale < 0 or attention.zero_nans:
        return None
    stager = OperandStager(kernel)
    dtype = values.dtype
    operands = {
        "queries": stager.stage_operand(score_gemm.operands[0], (batch, head, query, depth), dtype),
        "keys": stager.stage_operand(score_gemm.operands[1], (batch, head, key, depth), dtype),
        "values": stager.stage_operand(values, (batch, head, key, channel), dtype),
    }
    output_loops = batch, head, query, channel
    output = match_strided_operand(kernel.buffer, kernel.offset, output_loops)
    has_epilogue = kernel.buffer.dtype != dtype or match_epilogue(kernel.value, attention) != Epilogue()
    if output is None or not is_row_major(output) or has_epilogue:
        output, unfused = stager.stage_result(attention, output_loops, dtype)
        fallback = [create_generated_call(plan_attention(unfused))]
    call = LibraryCall(LibraryOperation.ATTENTION, operands | {"y": output}, {"scale": scaling.scale}, fallback)
    return [*stager.prologue_kernels, call.to_extern_kernel([kernel]), *stager.epilogue_kernels]
