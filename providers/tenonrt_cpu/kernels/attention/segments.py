"""Splits the keys of a decode step into segments that threads compute independently, and merges their softmaxes.

The segments depend only on the count of keys, so the result depends on neither the thread count nor the capacity.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, ceil_div, minimum
from tenonrt.plugin import CACHE_LINE, DType
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.transcendentals import emit_softmax_exp
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Dot, Kernel, Value

MIN_SEGMENT_SIZE = 128
_MAX_SEGMENT_COUNT = 32


def compute_max_segment_count(key_count: Dim) -> Dim:
    return minimum(ceil_div(key_count, MIN_SEGMENT_SIZE), _MAX_SEGMENT_COUNT)


def emit_segment_size(key_count: Val, block_size: int) -> Val:
    return (key_count.ceil_div(_MAX_SEGMENT_COUNT * block_size) * block_size).max(MIN_SEGMENT_SIZE)


def bind_channels(scope: LoopScope, channel: Symbol, first_channel: Val, width: int) -> LoopScope:
    """Binds `width` channels. The last vector overlaps the previous one, so that it needs no mask."""
    first_channel = first_channel.min(scope.emit_dim(get_extent(channel) - width))
    return scope.bind({channel: first_channel}) if width == 1 else scope.bind_lanes(channel, first_channel, width)


@dataclass(frozen=True)
class SoftmaxStateLayout:
    """The online softmax of one query: its unnormalized output in vectors of `width`, its maximum and denominator."""

    dtype: DType
    channel_count: int
    width: int

    @property
    def max_offset(self) -> int:
        return math.ceil(self.channel_count / self.width) * self.width

    @property
    def denominator_offset(self) -> int:
        return self.max_offset + 1

    @property
    def size(self) -> int:
        """Whole cache lines, so that no two threads write the same one."""
        line_length = CACHE_LINE // self.dtype.itemsize
        return math.ceil((self.denominator_offset + 1) / line_length) * line_length

    def initialize(self, builder: KernelBuilder, state: Pointer) -> None:
        with builder.loop(0, self.channel_count, self.width) as first_channel:
            (state + first_channel).store(builder.constant(0, self.dtype, self.width))
        state[self.max_offset] = -math.inf
        state[self.denominator_offset] = 0


@dataclass(eq=False, repr=False)
class DecodeEpilogue:
    """Merges a head's softmax states, and stores `kernel`, in which `result` stands for the attention's output."""

    kernel: Kernel
    result: Value
    nan_result: Dot | None
    """It replaces `result` if the softmax is NaN."""
    key_count: Dim
    query: Symbol
    channel: Symbol
    layout: SoftmaxStateLayout

    def emit(self, scope: LoopScope, states: Pointer, segment_count: Val) -> None:
        """`states` is `[segment, query]`."""
        query_count = scope.emit_extent(self.query)
        with scope.builder.loop(0, query_count) as query:
            first_state = states + query * self.layout.size
            self._emit_query(scope.bind({self.query: query}), first_state, query_count, segment_count)

    def _emit_query(self, scope: LoopScope, first_state: Pointer, query_count: Val, segment_count: Val) -> None:
        builder = scope.builder
        layout = self.layout
        stride = query_count * layout.size
        factors = builder.allocate_scratch(layout.dtype, _MAX_SEGMENT_COUNT)
        denominator = self._compute_factors(scope, first_state, stride, segment_count, factors)
        with builder.loop(0, layout.channel_count, layout.width) as first_channel:
            output = builder.variable(builder.constant(0, layout.dtype, layout.width))
            with builder.loop(0, segment_count) as segment:
                segment_output = (first_state + (segment * stride + first_channel)).load(layout.width)
                output.set(segment_output.fma(factors[segment], output.get()))
            channels = bind_channels(scope, self.channel, first_channel, layout.width)
            divisor = denominator
            if self.nan_result:
                with builder.emit_if(~denominator.eq(denominator)):
                    output.set(channels.create_child().emit_reduction(self.nan_result, 1))
                divisor = (denominator > 0).select(denominator, 1.0)
            channels.bind({self.result: output.get() / divisor}).store_result(self.kernel)

    def _compute_factors(
        self, scope: LoopScope, first_state: Pointer, stride: Val, segment_count: Val, factors: Pointer
    ) -> Val:
        """Stores the factor that rescales each segment to the overall maximum, and returns the denominator."""
        builder = scope.builder
        layout = self.layout
        zero = builder.constant(0, layout.dtype)
        maximum = builder.variable(zero - math.inf)
        with builder.loop(0, segment_count) as segment:
            maximum.set(maximum.get().max(first_state[segment * stride + layout.max_offset]))
        shift = maximum.get().eq(-math.inf).select(0.0, maximum.get())
        has_keys = scope.emit_dim(self.key_count) > 0
        denominator = builder.variable(has_keys.select(zero, 1.0))  # No keys give 0, not 0 / 0.
        with builder.loop(0, segment_count) as segment:
            state = first_state + segment * stride
            factor = emit_softmax_exp(state[layout.max_offset] - shift)
            factors[segment] = factor
            denominator.set(state[layout.denominator_offset].fma(factor, denominator.get()))
        return denominator.get()


@dataclass(eq=False, repr=False)
class SegmentBuffers:
    """What the work items of a split decode step leave for `MergeKeySegments`."""

    states: Buffer
    """`[head, segment, query]` softmax states."""
    counts: Buffer
    """For each head, how many of its `max_count` segments are in use."""
    max_count: Dim
    head_stride: Dim

    def locate_states(self, scope: LoopScope, head: Symbol) -> Pointer:
        return scope.emit_pointer(self.states, head * self.head_stride)


@dataclass(eq=False, repr=False)
class MergeKeySegments:
    """The second step of a split decode. It does nothing in a run in which `is_decode` is 0."""

    epilogue: DecodeEpilogue
    segments: SegmentBuffers
    head: Symbol
    is_decode: Dim

    @property
    def work(self) -> Dim:
        return get_extent(self.head) * self.is_decode * self._head_work

    @property
    def _head_work(self) -> Dim:
        return get_trip_count([self.epilogue.query, self.epilogue.channel]) * (self.segments.max_count + 1)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        head_count = root.emit_dim(get_extent(self.head) * self.is_decode)
        with builder.parallel_for(head_count, root.emit_dim(self._head_work)) as head:
            scope = root.bind({self.head: head})
            states = self.segments.locate_states(scope, self.head)
            self.epilogue.emit(scope, states, builder.buffers[self.segments.counts][head])
