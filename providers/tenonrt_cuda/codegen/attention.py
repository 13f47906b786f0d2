"""The generic attention kernel, for any dtype and layout. Its online softmax never materializes the scores.

Each thread keeps one query's accumulators in registers. The threads of a warp read the same key and value at the same
time, so one load is broadcast to all. With few queries, as in decoding, a thread group splits the keys and merges at
the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cuda.codegen import softmax
from tenonrt_cuda.codegen.expressions import format_cast, format_fma, format_function, format_literal
from tenonrt_cuda.codegen.scope import MAX_UNROLL_COUNT, CodegenScope
from tenonrt_cuda.codegen.thread_groups import SATURATING_THREAD_COUNT, compute_grid, iterate_rows, reduce_group
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, WARP_SIZE, Grid, KernelWriter
from tenonrt_cuda.ir.attention import get_channel_loops
from tenonrt_loops.analysis.attention import find_mask, get_attention
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Kernel
from tenonrt_loops.ir.loop_transforms import flatten_loops
from tenonrt_loops.ir.ops import ElementwiseOp

_MIN_KEYS_PER_BLOCK = 256
"""With fewer keys, merging through shared memory costs more than a group larger than a warp saves."""


@dataclass
class Attention:
    """With `skips_masked_keys`, a key whose mask is -inf is not loaded, so its memory may be uninitialized."""

    kernel: Kernel
    row: Symbol
    key: Symbol
    channel: Symbol
    skips_masked_keys: bool

    def get_extents(self) -> list[Dim]:
        return [get_extent(self.row), get_extent(self.key)]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        row_count, key_count = extents
        useful_threads = BLOCK_SIZE if key_count >= _MIN_KEYS_PER_BLOCK else WARP_SIZE
        return compute_grid(row_count, min(SATURATING_THREAD_COUNT // max(row_count, 1), useful_threads))

    def emit(self, writer: KernelWriter) -> None:
        root_scope = CodegenScope(writer)
        with iterate_rows(writer, root_scope.emit_dim(get_extent(self.row)), None) as row:
            query = _QueryState(self, root_scope.create_child({self.row: row.row_index}).hoist_divisions(self.kernel))
            with writer.emit_loop(row.rank, root_scope.emit_dim(get_extent(self.key)), "group_size") as key:
                query.accumulate_key(key)
            query.merge_group()
            with writer.emit_block(f"if ({row.in_bounds} && {row.rank} == 0)"):
                query.store_result()


class _QueryState:
    """One thread's online softmax: the running maximum, and the denominator and accumulators relative to it."""

    def __init__(self, schedule: Attention, scope: CodegenScope) -> None:
        self.schedule = schedule
        self.scope = scope
        self.writer = scope.writer
        self.attention = get_attention(schedule.kernel)
        self.dtype = self.attention.dtype
        self.channel_count = get_size_hint(get_extent(schedule.channel))
        self.negative_infinity = format_literal(-math.inf, self.dtype)
        self.running_max = self.writer.declare_variable(self.dtype, self.negative_infinity)
        self.denominator = self.writer.declare_variable(self.dtype, "0")
        self.accumulators = self.writer.declare_array(self.dtype, self.channel_count)

    def accumulate_key(self, key: str) -> None:
        writer = self.writer
        scope = self.scope.create_child({self.schedule.key: key})
        scores, values = self.attention.operands
        mask = find_mask(self.attention) if self.schedule.skips_masked_keys else None
        if mask:
            writer.emit_line(f"if ({scope.emit_value(mask)} == {self.negative_infinity}) continue;")
        score = writer.declare_variable(self.dtype, scope.emit_value(scores))
        softmax.emit_score_check(writer, self.dtype, score, self.denominator)
        with writer.emit_block(f"if ({score} > {self.running_max})"):
            self._rescale_accumulators(score)
        weight = self._emit_weight(score, self.running_max)
        writer.emit_line(f"{self.denominator} += {weight};")
        with self._iterate_channels() as (channel, accumulator):
            channel_scope = scope.create_child({self.schedule.channel: channel})
            value = format_cast(channel_scope.emit_value(values), values.dtype, self.dtype)
            writer.emit_line(f"{accumulator} = {format_fma(self.dtype, weight, value, accumulator)};")

    def merge_group(self) -> None:
        with self.writer.emit_block("if (group_size > 1)"):
            group_max = self.writer.declare_variable(self.dtype, self.running_max)
            reduce_group(self.writer, ElementwiseOp.MAXIMUM, self.dtype, group_max)
            self._rescale_accumulators(group_max)
            reduce_group(self.writer, ElementwiseOp.ADD, self.dtype, self.denominator)
            with self._iterate_channels() as (_, accumulator):
                reduce_group(self.writer, ElementwiseOp.ADD, self.dtype, accumulator)

    def store_result(self) -> None:
        key_count = self.scope.emit_dim(get_extent(self.schedule.key))
        with self._iterate_channels() as (channel, accumulator):
            result = softmax.emit_normalization(self.writer, self.attention, key_count, accumulator, self.denominator)
            result_scope = self.scope.create_child({self.schedule.channel: channel, self.attention: result})
            result_scope.emit_store(self.schedule.kernel)

    def _rescale_accumulators(self, new_max: str) -> None:
        rescale = self._emit_weight(self.running_max, new_max)
        self.writer.emit_line(f"{self.running_max} = {new_max}; {self.denominator} *= {rescale};")
        with self._iterate_channels() as (_, accumulator):
            self.writer.emit_line(f"{accumulator} *= {rescale};")

    def _emit_weight(self, score: str, maximum: str) -> str:
        """Emits `exp(score - maximum)`. A masked score gets 0, even if `maximum` is also -inf."""
        exponential = format_function(ElementwiseOp.EXP, self.dtype, f"{score} - {maximum}")
        return self.writer.declare_variable(self.dtype, f"{score} == {self.negative_infinity} ? 0 : {exponential}")

    @contextmanager
    def _iterate_channels(self) -> Iterator[tuple[str, str]]:
        with self.writer.emit_loop(0, self.channel_count, unrolled=self.channel_count <= MAX_UNROLL_COUNT) as channel:
            yield channel, f"{self.accumulators}[{channel}]"


def plan_attention(kernel: Kernel, *, skips_masked_keys: bool = False) -> Attention:
    """The query loops are innermost among the row loops, so that a warp holds queries of one head."""
    attention = get_attention(kernel)
    value_loops = attention.operands[1].free_indices
    channel_loops = get_channel_loops(kernel)
    row_loops = [loop for loop in kernel.loops if loop not in channel_loops]
    row_loops.sort(key=lambda loop: loop not in value_loops)
    kernel, row = flatten_loops(kernel, row_loops, "row")
    kernel, channel = flatten_loops(kernel, channel_loops, "channel")
    kernel, key = flatten_loops(kernel, attention.loops, "key")
    return Attention(kernel, row, key, channel, skips_masked_keys)
