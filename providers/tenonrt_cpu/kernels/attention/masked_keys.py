"""Finds the keys at the ends of a query panel's range that a mask tensor excludes, such as padding.

Skipping them changes no result. A mask is only data, so the kernel proves that: it bounds the dot products, and
requires that each skipped weight underflows to 0 and that each skipped value is finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tenonrt.dims import Symbol
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.reductions import reduce_lanes
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_cpu.llvm.builder import Variable
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import BOOL, FLOAT32, INT32, Val
from tenonrt_cpu.target import select_vector_width
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Apply, Load, Value
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

_MAX_MASKED_SCORE = -5000.0
"""A key is a candidate if its score would be below this for a dot product of 0. Old models mask with -10000."""
_UNDERFLOW_THRESHOLD = -104.0
"""The float32 exponential of anything lower is 0."""
_MIN_SKIPPED_KEYS = 8
_ROUNDING_MARGIN = 1.01
_MAGNITUDE_MASK = 0x7FFFFFFF
_MONOTONIC_OPERANDS = {
    ElementwiseOp.ADD: (0, 1),
    ElementwiseOp.SUBTRACT: (0, 1),
    ElementwiseOp.MULTIPLY: (0, 1),
    ElementwiseOp.DIVIDE: (0,),
    ElementwiseOp.MAXIMUM: (0, 1),
    ElementwiseOp.MINIMUM: (0, 1),
    ElementwiseOp.WHERE: (1, 2),
    ElementwiseOp.NEGATIVE: (0,),
    ElementwiseOp.TANH: (0,),
    ElementwiseOp.CAST: (0,),
}


def can_skip_masked_keys(problem: AttentionProblem) -> bool:
    """Whether the scores have a mask, and are a monotonic function of the dot product."""
    qk_dot = problem.qk_dot
    if qk_dot is None or qk_dot.dtype != FLOAT32 or not problem.find_mask_terms():
        return False
    value: Value = problem.scores
    while value is not qk_dot:
        indices = [index for index, operand in enumerate(value.operands) if qk_dot in operand.walk()]
        if not isinstance(value, Apply) or value.dtype.kind != "f" or len(indices) != 1:
            return False
        if indices[0] not in _MONOTONIC_OPERANDS.get(value.op, ()):
            return False
        value = value.operands[indices[0]]
    return True


@dataclass(eq=False, repr=False)
class MaskedKeyFinder:
    """For one panel, whose `packed_queries` are `[head size, nr]`."""

    scope: LoopScope
    problem: AttentionProblem
    tile: RegisterTile
    first_query: Val
    query_count: Val
    packed_queries: Pointer

    def emit_needed_range(self, key_range: Bounds) -> Bounds:
        """The part of `key_range` outside which every weight of the panel is 0."""
        builder = self.scope.builder
        start, stop = key_range
        # With a causal mask or a window, the last query attends to the last key, and the first query to the first.
        kept_stop = stop - self._count_candidates(self.first_query + self.query_count - 1, stop - 1, -1, stop - start)
        kept_start = start + self._count_candidates(self.first_query, start, 1, kept_stop - start)
        skipped_count = (kept_start - start) + (stop - kept_stop)
        can_skip = builder.variable(builder.constant(0, BOOL))
        with builder.emit_if((kept_start < kept_stop) & (skipped_count >= _MIN_SKIPPED_KEYS)):
            can_skip.set(self._verify_skipped_keys(key_range, (kept_start, kept_stop)))
        return can_skip.get().select(kept_start, start), can_skip.get().select(kept_stop, stop)

    def _count_candidates(self, query: Val, first_key: Val, direction: int, max_count: Val) -> Val:
        """How many consecutive keys from `first_key` appear masked for `query`."""
        builder = self.scope.builder
        query_scope = self.scope.bind({self.problem.query: query})
        count = builder.variable(0)
        with builder.emit_if(max_count > 0), builder.do_while() as continues:
            key_scope = query_scope.bind({self.problem.key: first_key + count.get() * direction})
            is_masked = self._emit_score(key_scope, builder.constant(0, FLOAT32)) < _MAX_MASKED_SCORE
            count.set(is_masked.select(count.get() + 1, count.get()))
            continues.set(is_masked & (count.get() < max_count))
        return count.get()

    def _verify_skipped_keys(self, key_range: Bounds, kept: Bounds) -> Val:
        """Each query's maximum score is at least those of the two outermost `kept` keys."""
        builder = self.scope.builder
        problem = self.problem
        assert problem.qk_dot is not None
        skipped_ranges = [(key_range[0], kept[0]), (kept[1], key_range[1])]
        bounded_ranges = [(key_range[0], kept[0] + 1), (kept[1] - 1, key_range[1])]
        key_bound = self._emit_max_magnitude(problem.keys, problem.qk_dot.loops[0], bounded_ranges)
        value_bound = self._emit_max_magnitude(problem.values, problem.channel, skipped_ranges)
        dot_bound = self._emit_query_bound() * key_bound * _ROUNDING_MARGIN
        has_failed = builder.variable(~((dot_bound < math.inf) & (value_bound < math.inf)))
        varies_by_query = any(problem.query in term.free_indices for term in problem.find_score_terms())
        with builder.loop(0, self.query_count if varies_by_query or problem.key_range else 1) as lane:
            query_scope = self.scope.bind({problem.query: self.first_query + lane})
            start, stop = problem.emit_key_range(query_scope)
            max_score = builder.constant(-math.inf, FLOAT32)
            for key in (kept[0], kept[1] - 1):
                first, second = self._emit_extreme_scores(query_scope.bind({problem.key: key}), dot_bound)
                max_score = ((start <= key) & (key < stop)).select(max_score.max(first.min(second)), max_score)
            for bounds in self._emit_range_loop(skipped_ranges):
                self._check_underflow(query_scope, bounds, dot_bound, max_score, has_failed)
        return ~has_failed.get()

    def _check_underflow(
        self, query_scope: LoopScope, bounds: Bounds, dot_bound: Val, max_score: Val, has_failed: Variable
    ) -> None:
        builder = self.scope.builder
        lanes = self.tile.lanes
        with builder.loop(*bounds, lanes) as first_key:
            keys = query_scope.bind_masked_lanes(self.problem.key, first_key, lanes, (bounds[1] - first_key).min(lanes))
            assert keys.lanes is not None and keys.lanes.mask is not None
            first, second = self._emit_extreme_scores(keys, dot_bound)
            underflows = (first - max_score < _UNDERFLOW_THRESHOLD) & (second - max_score < _UNDERFLOW_THRESHOLD)
            has_failed.set(has_failed.get() | (keys.lanes.mask & ~underflows).any())

    def _emit_query_bound(self) -> Val:
        """The largest L1 norm of a query. It is NaN if one is."""
        builder = self.scope.builder
        nr = self.tile.nr
        norms = builder.variable(builder.constant(0, FLOAT32, nr))
        with builder.loop(0, self.scope.emit_dim(self.problem.qk_head_size)) as row:
            norms.set(norms.get() + (self.packed_queries + row * nr).load(nr).call_intrinsic("fabs"))
        return reduce_lanes(ReductionOp.MAX, norms.get())

    def _emit_max_magnitude(self, load: Load, channel: Symbol, key_ranges: list[Bounds]) -> Val:
        """Compared as integers, a NaN exceeds every other magnitude."""
        builder = self.scope.builder
        width = select_vector_width(get_extent(channel), self.tile.lanes)
        maxima = builder.variable(builder.constant(0, INT32, width))
        for bounds in self._emit_range_loop(key_ranges):
            with builder.loop(*bounds) as key:
                for channels in self.scope.bind({self.problem.key: key}).emit_vector_loop(channel, width):
                    elements = emit_cast(channels.emit_value(load), FLOAT32)
                    maxima.set(maxima.get().max(elements.bitcast(INT32) & _MAGNITUDE_MASK))
        return reduce_lanes(ReductionOp.MAX, maxima.get()).bitcast(FLOAT32)

    def _emit_range_loop(self, ranges: list[Bounds]) -> Iterator[Bounds]:
        """A loop over two ranges, so that its body is emitted once."""
        first, second = ranges
        with self.scope.builder.loop(0, 2) as index:
            yield index.eq(0).select(first[0], second[0]), index.eq(0).select(first[1], second[1])

    def _emit_extreme_scores(self, scope: LoopScope, dot_bound: Val) -> tuple[Val, Val]:
        """The score lies between these, in either order."""
        return self._emit_score(scope, dot_bound), self._emit_score(scope, -dot_bound)

    def _emit_score(self, scope: LoopScope, dot: Val) -> Val:
        return scope.bind({self.problem.qk_dot: dot}).emit_value(self.problem.scores)
