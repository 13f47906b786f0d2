"""Prefill attention: many queries, tiled as in FlashAttention, with an online softmax.

It is computed transposed, with the queries in the vector lanes. The keys and the values are then the A operands of
the GEMM microkernel, which it reads at any strides, and the softmax needs no horizontal reductions. A panel of queries
skips the keys outside the union of their key ranges, and those at its ends that a mask excludes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.cache_sizes import get_target_cache_sizes
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.register_transpose import emit_padded_transpose
from tenonrt_cpu.codegen.transcendentals import emit_softmax_exp
from tenonrt_cpu.kernels.attention.key_blocks import KEY_BLOCK_SIZE, NextBlockPrefetcher, pack_block
from tenonrt_cpu.kernels.attention.key_ranges import KeyRanges
from tenonrt_cpu.kernels.attention.masked_keys import MaskedKeyFinder
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.kernels.gemm.microkernel import KLoop, PanelMicrokernel, RegisterTile, RowTiling
from tenonrt_cpu.kernels.gemm.prefetcher import Prefetcher
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import BOOL, FLOAT32, INT32, INT64, Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Load, Reduction, Value

_MAX_PANEL_COUNT = 16
_STATES_PER_L2 = 6
"""The states of a work item's panels take at most this fraction of L2."""
_MAX_PACKED_MASKS = 4
_INTERLEAVED_VECTORS = 4
"""The softmax's loops are bound by latency unless they have this many independent dependency chains."""


def _pad_to_lanes(count: Dim, tile: RegisterTile) -> int:
    return math.ceil(get_size_hint(count) / tile.lanes) * tile.lanes


def _compute_output_row_count(problem: AttentionProblem, tile: RegisterTile) -> int:
    """It includes the padding that a short tile overwrites, and that a transpose reads."""
    return _pad_to_lanes(get_extent(problem.channel) + tile.mr, tile)


def _compute_state_size(problem: AttentionProblem, tile: RegisterTile) -> int:
    """The elements in the state of one `_QueryPanel`."""
    return (2 + _compute_output_row_count(problem, tile) + _pad_to_lanes(problem.qk_head_size, tile)) * tile.nr


def compute_max_panel_count(problem: AttentionProblem, tile: RegisterTile) -> int:
    """How many panels of queries a work item may have."""
    state_bytes = _compute_state_size(problem, tile) * tile.dtype.itemsize
    return max(1, min(_MAX_PANEL_COUNT, get_target_cache_sizes().l2_bytes // _STATES_PER_L2 // state_bytes))


def emit_prefill_attention(
    scope: LoopScope, problem: AttentionProblem, tile: RegisterTile, first_panel: Val, stop_panel: Val
) -> None:
    """Computes a range of query panels for the head that `scope` binds."""
    builder = scope.builder
    key_count = scope.emit_extent(problem.key)
    channel_count = get_extent(problem.channel)
    state_size = _compute_state_size(problem, tile)
    max_panel_count = compute_max_panel_count(problem, tile)
    states = builder.allocate_scratch(tile.dtype, max_panel_count * state_size)
    row_length = max(KEY_BLOCK_SIZE + tile.mr, get_size_hint(problem.qk_head_size), get_size_hint(channel_count))
    scores = builder.allocate_scratch(tile.dtype, _pad_to_lanes(row_length, tile) * tile.nr)
    key_ranges = KeyRanges(scope, problem, tile.nr, max_panel_count)

    def emit_panel_loop() -> Iterator[tuple[Val, _QueryPanel]]:
        with builder.loop(0, stop_panel - first_panel) as index:
            state = states + index * state_size
            yield index, _QueryPanel(scope.create_child(), problem, tile, first_panel + index, state, scores)

    for index, panel in emit_panel_loop():
        panel.initialize(key_count)
        key_ranges.compute_panel_range(index, panel)
    start, stop = key_ranges.get_union()
    # The blocks do not depend on which panels share a work item, so neither does the result.
    with builder.loop(start // KEY_BLOCK_SIZE * KEY_BLOCK_SIZE, stop, KEY_BLOCK_SIZE) as block_start:
        block = block_start.max(start), (block_start + KEY_BLOCK_SIZE).min(stop)
        keys = None
        if problem.qk_dot:
            keys = pack_block(scope, problem.keys, (problem.key, problem.qk_dot.loops[0]), block, tile)
        values = pack_block(scope, problem.values, (problem.key, problem.channel), block, tile, by_column=True)
        next_block = NextBlockPrefetcher(scope, problem, first_panel * tile.nr, block[1], block[1].eq(stop))
        for index, panel in emit_panel_loop():
            panel_start, panel_stop = key_ranges.load_panel_range(index)
            first_key = block_start.max(panel_start)
            block_size = (block_start + KEY_BLOCK_SIZE).min(panel_stop) - first_key
            with builder.emit_if(block_size > 0):
                query_ranges = key_ranges.load_query_ranges(index, first_key, KEY_BLOCK_SIZE)
                prefetchers = [next_block.create_prefetcher(2 * index + gemm) for gemm in range(2)]
                panel.process_key_block(keys, values, first_key, block_size, query_ranges, prefetchers)
    for _, panel in emit_panel_loop():
        panel.store_output()


def _emit_block_loop(scope: LoopScope, loop: Symbol, lanes: int, block: Bounds | None) -> Iterator[LoopScope]:
    """A vectorized loop. A `block` may have a remainder even if the extent of `loop` has none."""
    yield from scope.emit_vector_loop(loop, lanes, block)
    if block and get_extent(loop) % lanes == 0:
        remainder = (block[1] - block[0]) & (lanes - 1)
        with scope.builder.emit_if(remainder > 0):
            yield scope.bind_masked_lanes(loop, block[1] - remainder, lanes, remainder)


class _QueryPanel:
    """Emits the steps for one panel of `nr` queries.

    Its `state` has rows of `nr` elements: the running maximum, the denominator, a row of output for each channel,
    and the packed queries. `scores` is `[key, nr]`, and all panels share it. While it holds no scores, it holds the
    `[nr, length]` side of each transpose.
    """

    def __init__(
        self,
        scope: LoopScope,
        problem: AttentionProblem,
        tile: RegisterTile,
        index: Val,
        state: Pointer,
        scores: Pointer,
    ) -> None:
        self._scope = scope
        self._builder = scope.builder
        self._problem = problem
        self._tile = tile
        self._nr = tile.nr
        self.first_query = index * tile.nr
        self.query_count = (scope.emit_extent(problem.query) - self.first_query).min(tile.nr)
        self._zero = scope.builder.constant(0, tile.dtype, tile.nr)
        self._scores = scores
        self._running_max = state
        self._denominator = state + tile.nr
        self._output = state + 2 * tile.nr
        self._packed_queries = self._output + _compute_output_row_count(problem, tile) * tile.nr

    def emit_query_index(self, lane: Val) -> Val:
        """Lanes past the last query repeat it, so that they need no mask."""
        return self.first_query + lane.min(self.query_count - 1)

    def emit_needed_range(self, key_range: Bounds) -> Bounds:
        finder = MaskedKeyFinder(
            self._scope, self._problem, self._tile, self.first_query, self.query_count, self._packed_queries
        )
        return finder.emit_needed_range(key_range)

    def initialize(self, key_count: Val) -> None:
        if self._problem.qk_dot:
            (depth,) = self._problem.qk_dot.loops
            self._pack_panel(self._problem.qk_dot.operands[1], depth, None, self._packed_queries)
        with self._builder.loop(0, self._scope.emit_extent(self._problem.channel)) as channel:
            (self._output + channel * self._nr).store(self._zero)
        self._running_max.store(self._zero - math.inf)
        self._denominator.store((key_count > 0).select(self._zero, 1.0))  # With no keys the result is 0, not 0 / 0.

    def process_key_block(
        self,
        keys: Load | None,
        values: Load,
        first_key: Val,
        key_count: Val,
        query_ranges: Bounds | None,
        prefetchers: Sequence[Prefetcher | None],
    ) -> None:
        """`prefetchers` has one for each of the two GEMMs."""
        masks = self._pack_masks(first_key, key_count)
        if self._problem.qk_dot and keys:
            self._multiply_keys(self._problem.qk_dot, keys, first_key, key_count, prefetchers[0])
        self._update_softmax(masks, first_key, key_count, query_ranges)
        self._multiply_values(values, first_key, key_count, prefetchers[1])

    def store_output(self) -> None:
        """Divides by the denominator, transposes the output back, and applies the epilogue."""
        problem = self._problem
        kernel = problem.kernel
        zero_nans = problem.softmax_dot.zero_nans
        denominator = self._denominator.load(self._nr)
        if zero_nans:  # A query whose keys are all masked has weights of 0 already.
            denominator = denominator.eq(0).select(1.0, denominator)
        self._scale_output((self._zero + 1.0) / denominator)
        channel_count = get_size_hint(get_extent(problem.channel))
        stride = _pad_to_lanes(channel_count, self._tile)
        shape = channel_count, self.query_count
        emit_padded_transpose(self._builder, (self._output, self._nr), (self._scores, stride), shape, self._tile.lanes)
        destination = Load(kernel.buffer.dtype, buffer=kernel.buffer, offset=kernel.offset)
        with self._builder.loop(0, self.query_count) as lane:
            scope = self._scope.bind({problem.query: self.first_query + lane})
            scope.hoist_divisions(destination)
            row = self._scores + lane * stride
            if zero_nans:
                self._replace_nan_output(scope, lane, row)
            for channels in scope.emit_vector_loop(problem.channel, self._tile.lanes):
                assert channels.lanes is not None
                result = (row + channels.lanes.first).load(self._tile.lanes)
                channels.bind({problem.softmax_dot: result}).store_result(kernel)

    def _pack_panel(self, value: Value, loop: Symbol, block: Bounds | None, panel: Pointer) -> None:
        """Stores `value` in `panel` as `[loop, nr]`, for all of `loop` or for a `block` of keys.

        It is computed along `loop`, where its loads are contiguous, and then transposed.
        """
        builder = self._builder
        tile = self._tile
        start, stop = block or (builder.constant(0), self._scope.emit_extent(loop))
        stride = _pad_to_lanes(KEY_BLOCK_SIZE if block else get_extent(loop), tile)
        with builder.loop(0, self._nr) as lane:
            scope = self._scope.bind({self._problem.query: self.emit_query_index(lane)})
            scope.hoist_invariants(value)
            row = self._scores + (lane * stride - start)
            for elements in _emit_block_loop(scope, loop, tile.lanes, block):
                assert elements.lanes is not None
                (row + elements.lanes.first).store(elements.emit_value(value).to(tile.dtype).splat(tile.lanes))
        emit_padded_transpose(builder, (self._scores, stride), (panel, self._nr), (self._nr, stop - start), tile.lanes)

    def _pack_masks(self, first_key: Val, key_count: Val) -> dict[Value, Pointer]:
        """Packs each mask that has a row for each query, which would otherwise be gathered for each key."""
        problem = self._problem
        panels: dict[Value, Pointer] = {}
        for term in problem.find_mask_terms():
            loads = [value for value in term.walk() if isinstance(value, Load)]
            has_rows = any({problem.query, problem.key} <= load.free_indices for load in loads)
            if has_rows and term.dtype in (self._tile.dtype, BOOL) and len(panels) < _MAX_PACKED_MASKS:
                panel_size = _pad_to_lanes(KEY_BLOCK_SIZE, self._tile) * self._nr
                panels[term] = self._builder.allocate_scratch(self._tile.dtype, panel_size)
                self._pack_panel(term, problem.key, (first_key, first_key + key_count), panels[term])
        return panels

    def _multiply_keys(
        self, qk_dot: Reduction, keys: Load, first_key: Val, key_count: Val, prefetcher: Prefetcher | None
    ) -> None:
        """`scores = K @ Qᵀ`"""
        problem = self._problem
        (depth,) = qk_dot.loops
        rows = RowTiling(self._tile.mr, key_count, first_row=self._builder.constant(0))  # Short blocks are rare.
        head_size = self._scope.emit_dim_or_int(get_extent(depth))
        scope = self._scope.bind({depth: self._builder.constant(0)})
        k_loop = KLoop(head_size, self._scope.emit_stride(keys, depth))

        def locate_key(row: Val) -> Pointer:
            return scope.bind({problem.key: row + first_key}).emit_pointer(keys.buffer, keys.offset)

        microkernel = PanelMicrokernel(self._builder, self._tile, self._packed_queries, prefetcher)
        self._emit_gemm(rows, locate_key, k_loop, microkernel, self._scores, accumulate=False)

    def _multiply_values(self, values: Load, first_key: Val, key_count: Val, prefetcher: Prefetcher | None) -> None:
        """`output += Vᵀ @ weights`"""
        problem = self._problem
        rows = RowTiling(self._tile.mr, self._scope.emit_extent(problem.channel), get_extent(problem.channel))
        scope = self._scope.bind({problem.key: first_key})
        k_loop = KLoop(key_count, self._scope.emit_stride(values, problem.key))

        def locate_channel(row: Val) -> Pointer:
            return scope.bind({problem.channel: row}).emit_pointer(values.buffer, values.offset)

        microkernel = PanelMicrokernel(self._builder, self._tile, self._scores, prefetcher)
        self._emit_gemm(rows, locate_channel, k_loop, microkernel, self._output, accumulate=True)

    def _emit_gemm(
        self,
        rows: RowTiling,
        locate_a_row: Callable[[Val], Pointer],
        k_loop: KLoop,
        microkernel: PanelMicrokernel,
        c: Pointer,
        accumulate: bool,
    ) -> None:
        with self._builder.loop(0, rows.tile_count) as tile_index:
            c_tile = c + rows.emit_first_row(tile_index) * self._nr
            for a_rows in rows.emit_height_cases(self._builder, tile_index, locate_a_row):
                microkernel.emit(a_rows, [k_loop], c_tile, accumulate)

    def _update_softmax(
        self, masks: dict[Value, Pointer], first_key: Val, key_count: Val, query_ranges: Bounds | None
    ) -> None:
        """The online softmax: turns a block of scores into weights, and rescales the sums to the new maximum."""
        builder = self._builder
        nr = self._nr
        previous_max = self._running_max.load(nr)
        running_max = builder.variable(previous_max)
        if query_ranges:  # Most blocks are inside every query's range.
            starts, stops = query_ranges
            crosses_bound = ((starts > 0) | (stops < key_count.to(INT32))).any().to(INT64)
            for has_bounds in builder.emit_cases(crosses_bound, [False, True]):
                block_max = self._finish_scores(masks, first_key, key_count, query_ranges if has_bounds else None)
                running_max.set(previous_max.max(block_max))
        else:
            running_max.set(previous_max.max(self._finish_scores(masks, first_key, key_count, None)))
        shift = running_max.get().eq(-math.inf).select(0.0, running_max.get())
        block_sum = self._exponentiate_scores(key_count, shift)
        rescale = emit_softmax_exp(previous_max - shift)
        self._running_max.store(running_max.get())
        self._denominator.store(self._denominator.load(nr).fma(rescale, block_sum))
        with builder.emit_if(first_key > 0):
            self._scale_output(rescale)

    @property
    def _keys_per_iteration(self) -> int:
        return _INTERLEAVED_VECTORS // self._tile.vectors_per_row if self._tile.dtype == FLOAT32 else 1

    def _finish_scores(
        self, masks: dict[Value, Pointer], first_key: Val, key_count: Val, query_ranges: Bounds | None
    ) -> Val:
        """Applies the scale and the masks to a block of dot products. Returns its maximum."""
        builder = self._builder
        problem = self._problem
        nr = self._nr
        queries = self._scope.bind({problem.query: self.emit_query_index(builder.iota(nr))})
        if problem.scores not in masks:
            queries.hoist_invariants(problem.scores, excluded=problem.qk_dot)

        def emit_score(key: Val) -> Val:
            operands = {term: (panel + key * nr).load(nr).to(term.dtype) for term, panel in masks.items()}
            if problem.qk_dot:
                operands[problem.qk_dot] = (self._scores + key * nr).load(nr)
            score = queries.bind({problem.key: first_key + key, **operands}).emit_value(problem.scores).splat(nr)
            if query_ranges is None:
                return score
            starts, stops = query_ranges
            return ((starts <= key.to(INT32)) & (stops > key.to(INT32))).select(score, -math.inf)

        maximum = builder.variable(self._zero - math.inf)
        with builder.loop(0, key_count, self._keys_per_iteration) as first:
            # The last key may repeat, so all loads precede the stores.
            keys = [first, *((first + offset).min(key_count - 1) for offset in range(1, self._keys_per_iteration))]
            scores = [emit_score(key) for key in keys]
            if query_ranges or problem.scores is not problem.qk_dot:
                for key, score in zip(keys, scores):
                    (self._scores + key * nr).store(score)
            maximum.set(maximum.get().max(reduce(Val.max, scores)))
        return maximum.get()

    def _exponentiate_scores(self, key_count: Val, shift: Val) -> Val:
        """Replaces each score with `exp(score - shift)`, and returns their sum."""
        builder = self._builder
        nr = self._nr
        step = self._keys_per_iteration
        for padding_row in range(step - 1):
            (self._scores + (key_count + padding_row) * nr).store(self._zero - math.inf)
        shifts = shift.shuffle([*range(nr)] * step)
        block_sum = builder.variable(self._zero)
        with builder.loop(0, key_count, step) as key:
            rows = self._scores + key * nr
            weights = emit_softmax_exp(rows.load(step * nr) - shifts)
            rows.store(weights)
            while weights.lanes > nr:
                low, high = weights.split_halves()
                weights = low + high
            block_sum.set(block_sum.get() + weights)
        return block_sum.get()

    def _scale_output(self, factor: Val) -> None:
        with self._builder.loop(0, self._scope.emit_extent(self._problem.channel)) as channel:
            row = self._output + channel * self._nr
            row.store(row.load(self._nr) * factor)

    def _replace_nan_output(self, scope: LoopScope, lane: Val, row: Pointer) -> None:
        """Recomputes the output `row` of the query in `lane` with weights of 0, if its softmax is NaN."""
        builder = self._builder
        problem = self._problem
        denominator = self._denominator[lane]
        with (
            builder.emit_if(~denominator.eq(denominator)),
            builder.loop(0, scope.emit_extent(problem.channel)) as index,
        ):
            result = scope.bind({problem.channel: index}).emit_reduction(problem.build_zero_weighted_sum(), 1)
            row[index] = result
