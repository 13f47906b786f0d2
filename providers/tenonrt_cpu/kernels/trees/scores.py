"""The input rows and the score accumulation that all tree ensemble kernels share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.trees.tables import AGGREGATE_IDENTITIES
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_cpu.target import select_vector_width
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer


@dataclass(eq=False, repr=False)
class RowRange:
    """The rows from `start` up to `stop` of `keys`, which is `[row, feature]`."""

    keys: Buffer
    feature_count: Dim
    start: Dim
    stop: Dim

    @property
    def count(self) -> Dim:
        return self.stop - self.start

    def locate_row(self, scope: LoopScope, row: Val) -> Pointer:
        return scope.builder.buffers[self.keys] + row * scope.emit_dim(self.feature_count)


@dataclass(eq=False, repr=False)
class ScoreAccumulator:
    votes: Buffer
    """`[leaf, target]`"""
    scores: Buffer
    """`[row, target]`"""
    target: Symbol
    tree_count: int
    aggregate: str
    lanes: int

    def add_votes(
        self, root: LoopScope, row: Val, leaves: Sequence[Val], first_tree: Val, leaves_per_tree: int = 0
    ) -> None:
        """Adds to `row`'s scores the votes of consecutive trees from `first_tree`, which have reached `leaves`.

        With `leaves_per_tree`, each tree numbers its own leaves. The last group of trees also finalizes the scores.
        """
        builder = root.builder
        target_count = root.emit_extent(self.target)
        identity = AGGREGATE_IDENTITIES[self.aggregate]
        combine = {"MIN": Val.min, "MAX": Val.max}.get(self.aggregate, operator.add)
        for scope in root.emit_vector_loop(self.target, select_vector_width(get_extent(self.target), self.lanes)):
            votes, lanes, mask = scope.emit_access(self.votes, self.target)
            scores = scope.emit_pointer(self.scores, self.target) + row * target_count
            tree_votes = [
                votes + first_tree * (target_count * leaves_per_tree) + target_count * (leaves_per_tree * tree)
                for tree in range(len(leaves))
            ]
            leaf_votes = [(start + leaf * target_count).load(lanes, mask) for start, leaf in zip(tree_votes, leaves)]
            group_score = reduce(combine, leaf_votes)
            previous_score = (first_tree > 0).select(scores.load(lanes, mask), identity)
            score = builder.variable(combine(group_score, previous_score))
            if self.aggregate != "SUM":
                with builder.emit_if(first_tree + len(leaves) >= self.tree_count):
                    score.set(self._finalize_score(score.get()))
            scores.store(score.get(), mask)

    def _finalize_score(self, score: Val) -> Val:
        if self.aggregate == "AVERAGE":
            return score / self.tree_count
        has_no_votes = score.eq(AGGREGATE_IDENTITIES[self.aggregate])
        return has_no_votes.select(0.0, score)
