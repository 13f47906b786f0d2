"""The attention generator. It divides the work, and selects the prefill or the decode path by the query count."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, maximum
from tenonrt_cpu.codegen.kernel_builder import MIN_ITEMS_PER_THREAD, KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.attention.decode import KEY_BLOCK_SIZE, DecodeGenerator
from tenonrt_cpu.kernels.attention.prefill import compute_max_panel_count, emit_prefill_attention
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.kernels.attention.segments import DecodeEpilogue, SegmentBuffers, emit_segment_size
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Kernel

_SOFTMAX_OPERATIONS = 20


@dataclass(eq=False, repr=False)
class Attention:
    """A work item is a part of one head.

    In prefill it is a few panels of `nr` queries, which share each block of keys while it is in cache. In decode it is
    all the queries, and one segment of the keys.
    """

    problem: AttentionProblem
    tile: RegisterTile
    max_decode_queries: int
    decode: DecodeGenerator
    decode_output: SegmentBuffers | DecodeEpilogue
    """With an epilogue, all keys are one segment. Otherwise a `MergeKeySegments` follows."""

    @property
    def kernel(self) -> Kernel:
        return self.problem.kernel

    @property
    def work(self) -> Dim:
        return get_trip_count([self.problem.head, self.problem.query]) * self._query_work

    @property
    def multiply_adds(self) -> Dim:
        problem = self.problem
        per_score = get_extent(problem.channel) + problem.qk_head_size + _SOFTMAX_OPERATIONS // 2
        return get_trip_count([problem.head, problem.query, problem.key]) * per_score

    @property
    def _query_work(self) -> Dim:
        return get_extent(self.problem.key) * (get_extent(self.problem.channel) + _SOFTMAX_OPERATIONS)

    def emit(self, builder: KernelBuilder) -> None:
        problem = self.problem
        nr = self.tile.nr
        root = LoopScope(builder, self.tile.lanes)
        head_count = root.emit_extent(problem.head)
        query_count = root.emit_extent(problem.query)
        is_decode = (query_count > 0) & (query_count <= self.max_decode_queries)
        panel_count = query_count.ceil_div(nr)
        balanced_panel_count = head_count * panel_count // (builder.thread_count * MIN_ITEMS_PER_THREAD)
        panels_per_item = balanced_panel_count.min(compute_max_panel_count(problem, self.tile)).max(1)
        segment_count = root.emit_dim(self._get_items_per_decoded_head())
        items_per_head = is_decode.select(segment_count, panel_count.ceil_div(panels_per_item))
        query_work = root.emit_dim(self._query_work)
        # Decode also reads a row of keys and of values for few queries, which costs as much as their arithmetic.
        decode_work = 2 * query_work * query_count // segment_count
        item_work = is_decode.select(decode_work, query_work * query_count.min(nr * panels_per_item))
        with builder.parallel_for(head_count * items_per_head, item_work) as work_item:
            scope = root.bind({problem.head: work_item // items_per_head})
            part = work_item % items_per_head
            for load in problem.kernel.find_loads():
                scope.hoist_divisions(load)
            query_extent = get_extent(problem.query)
            if not isinstance(query_extent, int) or query_extent <= self.max_decode_queries:
                with builder.emit_if(is_decode):
                    self._emit_decode(scope.create_child(), part)
            if not isinstance(query_extent, int) or query_extent > self.max_decode_queries:
                with builder.emit_if(~is_decode):
                    first_panel = part * panels_per_item
                    stop_panel = (first_panel + panels_per_item).min(panel_count)
                    emit_prefill_attention(scope.create_child(), problem, self.tile, first_panel, stop_panel)

    def _get_items_per_decoded_head(self) -> Dim:
        return maximum(self.decode_output.max_count, 1) if isinstance(self.decode_output, SegmentBuffers) else 1

    def _emit_decode(self, scope: LoopScope, segment: Val) -> None:
        builder = scope.builder
        problem = self.problem
        layout = self.decode.layout
        output = self.decode_output
        start, stop = self.decode.emit_key_bounds(scope)
        if isinstance(output, DecodeEpilogue):
            states = builder.allocate_scratch(layout.dtype, self.max_decode_queries * layout.size)
            self.decode.emit_segment(scope, (start, stop), states)
            output.emit(scope, states, builder.constant(1))
            return
        segment_size = emit_segment_size(stop - start, KEY_BLOCK_SIZE)
        with builder.emit_if(segment.eq(0)):
            builder.buffers[output.counts][scope.emit_dim(problem.head)] = (stop - start).ceil_div(segment_size)
        first_key = start + segment * segment_size
        states = output.locate_states(scope, problem.head) + segment * scope.emit_extent(problem.query) * layout.size
        with builder.emit_if(first_key < stop):
            self.decode.emit_segment(scope, (first_key, (first_key + segment_size).min(stop)), states)
