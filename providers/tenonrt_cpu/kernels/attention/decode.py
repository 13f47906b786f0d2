"""Decode attention: a few queries and a segment of the keys, with an online softmax.

The lanes hold channels, so none is empty. A tile of queries shares each row of keys and values in registers, and all
tiles share a block of rows in L1, so the cache is read from memory once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from tenonrt.dims import Symbol, get_coefficient
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.reductions import reduce_lanes
from tenonrt_cpu.codegen.transcendentals import emit_softmax_exp
from tenonrt_cpu.kernels.attention.kv_cache_copy import KVCacheCopy
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.kernels.attention.row_reader import RowReader
from tenonrt_cpu.kernels.attention.segments import SoftmaxStateLayout, bind_channels
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT32, Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Reduction
from tenonrt_loops.ir.ops import ReductionOp

KEY_BLOCK_SIZE = 64


@dataclass(eq=False, repr=False)
class DecodeGenerator:
    problem: AttentionProblem
    lanes: int
    tile_height: int
    """The queries in a tile. It divides the query count."""
    layout: SoftmaxStateLayout
    key_copy: KVCacheCopy | None = None
    value_copy: KVCacheCopy | None = None

    def emit_key_bounds(self, scope: LoopScope) -> Bounds:
        """The range of keys that the head in `scope` must read: those that any query attends to, or that it copies."""
        builder = scope.builder
        problem = self.problem
        if problem.key_range is None:
            return builder.constant(0), scope.emit_extent(problem.key)
        start = builder.variable(scope.emit_extent(problem.key))
        stop = builder.variable(0)
        with builder.loop(0, scope.emit_extent(problem.query)) as query:
            query_start, query_stop = problem.emit_key_range(scope.bind({problem.query: query}))
            start.set(start.get().min(query_start))
            stop.set(stop.get().max(query_stop))
        for copy in filter(None, (self.key_copy, self.value_copy)):
            copied_length = copy.emit_length(scope)
            start.set((copied_length > 0).select(0, start.get()))
            stop.set(stop.get().max(copied_length))
        return start.get(), stop.get().max(start.get())

    def emit_segment(self, scope: LoopScope, keys: Bounds, states: Pointer) -> None:
        """Computes, for each query of the head in `scope`, the softmax state of the range `keys`."""
        builder = scope.builder
        query_count = scope.emit_extent(self.problem.query)
        start, stop = keys
        with builder.loop(0, query_count) as query:
            self.layout.initialize(builder, states + query * self.layout.size)
        with (
            builder.loop(start, stop, KEY_BLOCK_SIZE) as first_key,
            builder.loop(0, query_count, self.tile_height) as first_query,
        ):
            key_count = (stop - first_key).min(KEY_BLOCK_SIZE)
            _DecodeTile(self, scope, first_query, first_key, key_count).emit(states + first_query * self.layout.size)
        if self.key_copy or self.value_copy:
            builder.ir_builder.fence("seq_cst")  # The copies use non-temporal stores.


class _DecodeTile:
    """Emits the steps for one tile of queries and one block of keys. `_weights` has a row for each query."""

    def __init__(
        self, generator: DecodeGenerator, scope: LoopScope, first_query: Val, first_key: Val, key_count: Val
    ) -> None:
        builder = scope.builder
        problem = generator.problem
        rows = range(generator.tile_height)
        self._generator = generator
        self._scope = scope
        self._builder = builder
        self._problem = problem
        self._lanes = generator.lanes
        self._dtype = problem.softmax_dot.dtype
        self._zero = builder.constant(0, self._dtype)
        self._first_key = first_key
        self._key_count = key_count
        self._is_first_tile = first_query.eq(0)
        self._query_scopes = [scope.bind({problem.query: first_query + row}) for row in rows]
        self._weights = [builder.allocate_scratch(self._dtype, KEY_BLOCK_SIZE) for _ in rows]

    def emit(self, first_state: Pointer) -> None:
        states = [first_state + row * self._generator.layout.size for row in range(len(self._weights))]
        block_maxima = self._compute_scores()
        rescales = list(map(self._update_softmax, states, self._weights, block_maxima))
        self._accumulate_values(states, rescales)

    def _compute_scores(self) -> list[Val]:
        """Stores the scores in `_weights`, padded to a whole vector with -inf. Returns each query's maximum."""
        builder = self._builder
        problem = self._problem
        lanes = self._lanes
        # If consecutive keys are adjacent in memory, the dot product is vectorized over them like the other terms.
        qk_dot = problem.qk_dot if problem.qk_dot and get_coefficient(problem.keys.offset, problem.key) != 1 else None
        queries = [self._load_query(scope, qk_dot) for scope in self._query_scopes] if qk_dot else []
        for scope in self._query_scopes:
            scope.hoist_invariants(problem.scores, excluded=problem.qk_dot)
        key_ranges = [self._emit_relative_range(scope) for scope in self._query_scopes]
        maxima = [builder.variable(self._zero.splat(lanes) - math.inf) for _ in self._query_scopes]
        with builder.loop(0, self._key_count, lanes) as key:
            active_count = (self._key_count - key).min(lanes)
            first_key = self._first_key + key
            dots = self._multiply_keys(qk_dot, queries, first_key, active_count) if qk_dot else []
            key_indices = key.to(INT32) + builder.iota(lanes, INT32)
            for row, (scope, (start, stop)) in enumerate(zip(self._query_scopes, key_ranges)):
                keys = scope.bind_masked_lanes(problem.key, first_key, lanes, active_count)
                scores = keys.bind({qk_dot: dots[row]} if qk_dot else {}).emit_value(problem.scores)
                scores = ((key_indices >= start) & (key_indices < stop)).select(scores, -math.inf)
                (self._weights[row] + key).store(scores)
                maxima[row].set(maxima[row].get().max(scores))
        return [reduce_lanes(ReductionOp.MAX, maximum.get()) for maximum in maxima]

    def _emit_relative_range(self, query_scope: LoopScope) -> list[Val]:
        """The start and the stop of a query's keys within this block, as int32."""
        bounds = self._problem.emit_key_range(query_scope)
        return [(bound - self._first_key).max(0).min(self._key_count).to(INT32) for bound in bounds]

    def _load_query(self, query_scope: LoopScope, qk_dot: Reduction) -> list[Val]:
        query_scope.hoist_divisions(qk_dot.operands[1])
        vectors = self._bind_vectors(query_scope, qk_dot.loops[0])
        return [emit_cast(vector.emit_value(qk_dot.operands[1]), self._dtype) for vector in vectors]

    def _bind_vectors(self, scope: LoopScope, depth: Symbol) -> Iterator[LoopScope]:
        """An unrolled vector loop over the head size."""
        head_size = get_size_hint(get_extent(depth))
        constant = self._builder.constant
        for first in range(0, head_size, self._lanes):
            if first + self._lanes <= head_size:
                yield scope.bind_lanes(depth, constant(first), self._lanes)
            else:
                yield scope.bind_masked_lanes(depth, constant(first), self._lanes, constant(head_size - first))

    def _multiply_keys(
        self, qk_dot: Reduction, queries: Sequence[Sequence[Val]], first_key: Val, key_count: Val
    ) -> list[Val]:
        """Each query's dot products with up to `lanes` keys, as one vector. Lanes past `key_count` are arbitrary."""
        builder = self._builder
        lanes = self._lanes
        problem = self._problem
        (depth,) = qk_dot.loops
        partial_sums = [builder.allocate_scratch(self._dtype, lanes * lanes) for _ in queries]
        copy = self._generator.key_copy
        keys = RowReader(self._scope, problem.keys, problem.key, depth, copy, self._is_first_tile)
        with builder.loop(0, key_count) as key:
            row = keys.bind_row(first_key + key)
            sums = [self._zero.splat(lanes)] * len(queries)
            for index, vector in enumerate(self._bind_vectors(row, depth)):
                assert vector.lanes is not None
                elements = emit_cast(vector.emit_value(keys.load), self._dtype)
                updated = [elements.fma(query[index], previous) for query, previous in zip(queries, sums)]
                sums = list(map(vector.lanes.mask.select, updated, sums)) if vector.lanes.mask else updated
            for target, lane_sums in zip(partial_sums, sums):
                (target + key * lanes).store(lane_sums)
        return [_sum_each([(sums + key * lanes).load(lanes) for key in range(lanes)]) for sums in partial_sums]

    def _update_softmax(self, state: Pointer, weights: Pointer, block_max: Val) -> Val:
        """Turns a query's scores into weights. Returns the factor that rescales the earlier blocks' sums."""
        layout = self._generator.layout
        lanes = self._lanes
        previous_max = state[layout.max_offset]
        running_max = previous_max.max(block_max)
        shift = running_max.eq(-math.inf).select(0.0, running_max)
        lane_sums = self._builder.variable(self._zero.splat(lanes))
        with self._builder.loop(0, self._key_count, lanes) as key:
            exponentials = emit_softmax_exp((weights + key).load(lanes) - shift)
            (weights + key).store(exponentials)
            lane_sums.set(lane_sums.get() + exponentials)
        rescale = emit_softmax_exp(previous_max - shift)
        block_sum = reduce_lanes(ReductionOp.SUM, lane_sums.get())
        state[layout.max_offset] = running_max
        state[layout.denominator_offset] = state[layout.denominator_offset].fma(rescale, block_sum)
        return rescale

    def _accumulate_values(self, states: Sequence[Pointer], rescales: Sequence[Val]) -> None:
        """`output = output * rescale + weights @ V`"""
        builder = self._builder
        problem = self._problem
        copy = self._generator.value_copy
        width = self._generator.layout.width
        with builder.loop(0, self._generator.layout.channel_count, width) as first_channel:
            is_first_read = self._is_first_tile & first_channel.eq(0)
            block_sums = [builder.variable(self._zero.splat(width)) for _ in states]
            reader = RowReader(self._scope, problem.values, problem.key, problem.channel, copy, is_first_read)
            with builder.loop(0, self._key_count) as key:
                row = reader.bind_row(self._first_key + key)
                values = bind_channels(row, problem.channel, first_channel, width).emit_value(reader.load)
                values = emit_cast(values, self._dtype)
                for weights, block_sum in zip(self._weights, block_sums):
                    block_sum.set(weights[key].fma(values, block_sum.get()))
            for state, rescale, block_sum in zip(states, rescales, block_sums):
                output = state + first_channel
                output.store(output.load(width).fma(rescale, block_sum.get()))


def _sum_each(vectors: Sequence[Val]) -> Val:
    """The horizontal sums of as many `vectors` as each has lanes, as one vector."""
    lanes = len(vectors)
    even = range(0, 2 * lanes, 2)
    odd = range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        vectors = [left.shuffle(even, right) + left.shuffle(odd, right) for left, right in batched(vectors, 2)]
    return vectors[0]
