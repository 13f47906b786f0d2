"""The properties of a fused attention kernel that decide how this provider schedules it."""

from __future__ import annotations

from tenonrt.dims import Symbol
from tenonrt_loops.analysis.attention import MAX_HEAD_SIZE, find_attention, find_score_gemm, get_attention
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Kernel


def get_channel_loops(kernel: Kernel) -> list[Symbol]:
    """Returns the loops whose iterations share one softmax, up to `MAX_HEAD_SIZE` accumulators in total."""
    scores = get_attention(kernel).operands[0]
    channel_loops: list[Symbol] = []
    for loop in reversed(kernel.loops):
        channel_count = get_trip_count([loop, *channel_loops])
        if loop not in scores.free_indices and isinstance(channel_count, int) and 0 < channel_count <= MAX_HEAD_SIZE:
            channel_loops.insert(0, loop)
    return channel_loops


def is_low_precision_attention(kernel: Kernel) -> bool:
    """Whether queries and keys may be rounded to the 16-bit dtype of the values, with no loss against the model."""
    attention = find_attention(kernel)
    if attention is None:
        return False
    score_gemm = find_score_gemm(attention)
    dtype = attention.operands[1].dtype
    if score_gemm is None or dtype not in FLOAT16_DTYPES:
        return False
    return kernel.buffer.dtype == dtype or all(operand.dtype == dtype for operand in score_gemm.operands)
