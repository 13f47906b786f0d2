"""The loops and operands of an attention kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_loops.analysis.attention import KeyRange, match_key_range
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Dot, Kernel, Literal, Load, Reduction, SoftmaxDot, Value


@dataclass(eq=False, repr=False)
class AttentionProblem:
    """`kernel` applies an elementwise epilogue to `softmax_dot`, over the loops `head`, `query` and `channel`."""

    kernel: Kernel
    softmax_dot: SoftmaxDot
    qk_dot: Reduction | None
    """The dot product inside `scores`, with the operands `(keys, queries)`. None if the scores have no such GEMM."""
    head: Symbol
    query: Symbol
    channel: Symbol
    """The loop along the head size of the values."""

    @property
    def key(self) -> Symbol:
        return self.softmax_dot.loops[0]

    @cached_property
    def key_range(self) -> KeyRange | None:
        return match_key_range(self.softmax_dot)

    @property
    def scores(self) -> Value:
        """The input of the softmax, with any scale and mask, for a key within `key_range`."""
        return self.key_range.scores if self.key_range else self.softmax_dot.operands[0]

    @property
    def values(self) -> Load:
        values = self.softmax_dot.operands[1]
        assert isinstance(values, Load)
        return values

    @property
    def keys(self) -> Load:
        assert self.qk_dot is not None
        keys = self.qk_dot.operands[0]
        assert isinstance(keys, Load)
        return keys

    @property
    def qk_head_size(self) -> Dim:
        return get_trip_count(self.qk_dot.loops) if self.qk_dot else 0

    def find_score_terms(self) -> list[Value]:
        """The largest parts of `scores` that do not depend on `qk_dot`."""
        dependent = [value for value in self.scores.walk() if self.qk_dot and self.qk_dot in value.walk()]
        operands = [operand for value in dependent if value is not self.qk_dot for operand in value.operands]
        return [value for value in dict.fromkeys([self.scores, *operands]) if value not in dependent]

    def find_mask_terms(self) -> list[Value]:
        """The score terms that vary along the keys: masks and biases."""
        return [term for term in self.find_score_terms() if self.key in term.free_indices]

    def emit_key_range(self, query_scope: LoopScope) -> Bounds:
        """The start and the stop of the keys that one query attends to, each clamped to the count of keys."""
        key_count = query_scope.emit_extent(self.key)
        if self.key_range is None:
            return query_scope.builder.constant(0), key_count
        start = query_scope.emit_value(self.key_range.start)
        stop = query_scope.emit_value(self.key_range.stop)
        return start.max(0).min(key_count), stop.max(0).min(key_count)

    def build_zero_weighted_sum(self) -> Dot:
        """The result if every softmax weight is 0. It is NaN where a value is NaN or infinite."""
        dtype = self.softmax_dot.dtype
        zero = Literal(dtype, value=dtype.type(0))
        return Dot(dtype, (zero, self.values), loops=(self.key,))
