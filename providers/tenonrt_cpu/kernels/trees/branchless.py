"""Branchless evaluation of small trees, with either rows or trees in the lanes. `branchless_tables` has the method."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import Dim, ceil_div
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.trees.branchless_tables import RANK_BIAS, RANK_COUNT, TEST_FIELDS
from tenonrt_cpu.kernels.trees.scores import RowRange, ScoreAccumulator
from tenonrt_cpu.kernels.trees.tables import TREES_PER_GROUP, get_infinity_key
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT8, INT32, INT64, UINT8, Val, call_external
from tenonrt_loops.ir.loop_ir import Buffer

_SEARCH_WIDTH = 16  # The thresholds that are compared at once.
_SHUFFLE_TABLE_BYTES = 16
_VOTE_WORK = 8


def add_threshold_index(thresholds: NDArray[Any]) -> NDArray[Any]:
    """Prefixes each column's thresholds with every 16th of them, for the two-level search of `KeyRanker`."""
    return np.hstack([thresholds[:, _SEARCH_WIDTH - 1 :: _SEARCH_WIDTH], thresholds])


@dataclass(eq=False, repr=False)
class KeyRanker:
    """Converts a feature's key to its rank among the thresholds of a column."""

    columns: Buffer
    thresholds: Buffer
    column_count: int

    def emit_rank(self, builder: KernelBuilder, keys: Pointer, column: Val) -> Val:
        feature, nan_replacement = (builder.buffers[self.columns][2 * column + field] for field in range(2))
        key = keys[feature.to(INT64)]
        index = builder.buffers[self.thresholds] + column * (_SEARCH_WIDTH + RANK_COUNT)
        key = (key > get_infinity_key(key.dtype)).select(nan_replacement, key)
        coarse_rank = _count_at_most(index, key) * _SEARCH_WIDTH
        fine_rank = _count_at_most(index + _SEARCH_WIDTH + coarse_rank, key)
        return (coarse_rank + fine_rank - RANK_BIAS).to(INT8)


def _count_at_most(thresholds: Pointer, key: Val) -> Val:
    return (thresholds.load(_SEARCH_WIDTH) <= key).to_bitmask().call_intrinsic("ctpop")


@dataclass(eq=False, repr=False)
class _BranchlessKernel:
    rows: RowRange
    ranker: KeyRanker
    tests: Buffer
    accumulator: ScoreAccumulator
    max_test_count: int
    lanes: int

    @property
    def _all_trees_work(self) -> int:
        return self.accumulator.tree_count * (self.max_test_count + _VOTE_WORK)

    def _add_votes(self, root: LoopScope, row: Val, positions: Pointer, tree_stride: int, first_tree: Val) -> None:
        """`positions` holds the leaf positions of a group of trees, `tree_stride` bytes apart."""
        leaves = [positions.with_dtype(UINT8)[tree * tree_stride].to(INT64) for tree in range(TREES_PER_GROUP)]
        self.accumulator.add_votes(root, row, leaves, first_tree, leaves_per_tree=self.max_test_count + 1)


@dataclass(eq=False, repr=False)
class BranchlessRowLanes(_BranchlessKernel):
    """A work item is a block of `lanes` rows. `pack_tests_for_row_lanes` describes `tests`."""

    test_counts: Buffer

    @property
    def work(self) -> Dim:
        return ceil_div(self.rows.stop, self.lanes) * self._block_work

    @property
    def _block_work(self) -> int:
        return self._all_trees_work * self.lanes

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        lanes = self.lanes
        ranks = builder.allocate_scratch(INT8, self.ranker.column_count * lanes)  # [column, row]
        positions = builder.allocate_scratch(INT8, TREES_PER_GROUP * lanes)  # [tree, row]
        block_count = root.emit_dim(ceil_div(self.rows.stop, lanes))
        with builder.parallel_for(block_count, builder.constant(self._block_work)) as block:
            first_row = block * lanes
            row_count = (root.emit_dim(self.rows.stop) - first_row).min(lanes)
            with builder.loop(0, self.ranker.column_count) as column, builder.loop(0, row_count) as row:
                keys = self.rows.locate_row(root, first_row + row)
                ranks[column * lanes + row] = self.ranker.emit_rank(builder, keys, column)
            with builder.loop(0, self.accumulator.tree_count, TREES_PER_GROUP) as first_tree:
                with builder.loop(0, TREES_PER_GROUP) as tree:
                    (positions + tree * lanes).store(self._evaluate_tree(builder, ranks, first_tree + tree))
                with builder.loop(0, row_count) as row:
                    self._add_votes(root, first_row + row, positions + row, lanes, first_tree)

    def _evaluate_tree(self, builder: KernelBuilder, ranks: Pointer, tree: Val) -> Val:
        """The leaf position of each row."""
        lanes = self.lanes
        positions = builder.variable(builder.constant(0, INT8, lanes))
        first_test = tree * self.max_test_count
        with builder.loop(first_test, first_test + builder.buffers[self.test_counts][tree].to(INT64)) as test:
            column, *words = (builder.buffers[self.tests][TEST_FIELDS * test + field] for field in range(TEST_FIELDS))
            current = positions.get()
            row_ranks = (ranks + column.to(INT64) * lanes).load(lanes)
            threshold, source, target = (word.splat(lanes // INT32.itemsize).bitcast(INT8) for word in words)
            positions.set(_apply_test(current, row_ranks, threshold, source, target))
        return positions.get()


@dataclass(eq=False, repr=False)
class BranchlessTreeLanes(_BranchlessKernel):
    """A work item is one row. `pack_tests_for_tree_lanes` describes `tests`."""

    @property
    def work(self) -> Dim:
        return self.rows.count * self._row_work

    @property
    def _row_work(self) -> int:
        return self._all_trees_work * 2

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        lanes = self.lanes
        tree_count = self.accumulator.tree_count
        ranks = builder.allocate_scratch(INT8, self.ranker.column_count + _SHUFFLE_TABLE_BYTES)
        positions = builder.allocate_scratch(INT8, lanes)
        with builder.parallel_for(root.emit_dim(self.rows.count), builder.constant(self._row_work)) as work_item:
            row = work_item + root.emit_dim(self.rows.start)
            with builder.loop(0, self.ranker.column_count) as column:
                ranks[column] = self.ranker.emit_rank(builder, self.rows.locate_row(root, row), column)
            with builder.loop(0, tree_count, lanes) as first_tree:
                positions.store(self._evaluate_trees(builder, ranks, first_tree))
                with builder.loop(0, (tree_count - first_tree).min(lanes), TREES_PER_GROUP) as tree:
                    self._add_votes(root, row, positions + tree, 1, first_tree + tree)

    def _evaluate_trees(self, builder: KernelBuilder, ranks: Pointer, first_tree: Val) -> Val:
        """The leaf position in each of `lanes` trees."""
        lanes = self.lanes
        positions = builder.variable(builder.constant(0, INT8, lanes))
        with builder.loop(first_tree * self.max_test_count, (first_tree + lanes) * self.max_test_count, lanes) as test:
            fields = builder.buffers[self.tests] + TEST_FIELDS * test
            columns, threshold, source, target = ((fields + field * lanes).load(lanes) for field in range(TEST_FIELDS))
            current = positions.get()
            tree_ranks = _look_up_bytes(ranks, self.ranker.column_count, columns)
            positions.set(_apply_test(current, tree_ranks, threshold, source, target))
        return positions.get()


def _apply_test(position: Val, rank: Val, threshold: Val, source: Val, target: Val) -> Val:
    return ((rank > threshold) & position.eq(source)).select(target, position)


def _look_up_bytes(table: Pointer, table_size: int, indices: Val) -> Val:
    """`table[indices]` with one byte shuffle per 16 entries, each of which gives 0 for the indices outside its part."""
    ir_builder = indices.ir_builder
    feature, intrinsic = ("avx2", "x86.avx2.pshuf.b") if indices.lanes == 32 else ("neon", "aarch64.neon.tbl1.v16i8")
    if feature not in ir_builder.module.features:
        return (table + indices.bitcast(UINT8).to(INT64)).load()
    repeated_lanes = list(range(_SHUFFLE_TABLE_BYTES)) * (indices.lanes // _SHUFFLE_TABLE_BYTES)
    results = []
    for start in range(0, table_size, _SHUFFLE_TABLE_BYTES):
        part = (table + start).load(_SHUFFLE_TABLE_BYTES).shuffle(repeated_lanes)
        part_indices = indices - start
        if feature == "avx2":  # PSHUFB gives 0 only for an index whose top bit is set.
            part_indices = part_indices.call_intrinsic("uadd.sat", 128 - _SHUFFLE_TABLE_BYTES)
        raw = call_external(ir_builder, f"llvm.{intrinsic}", part.raw.type, part.raw, part_indices.raw)
        results.append(part.with_raw(raw))
    return reduce(operator.or_, results)
