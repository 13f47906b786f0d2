"""Traverses trees of any size from the root to a leaf."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.trees.scores import RowRange, ScoreAccumulator
from tenonrt_cpu.kernels.trees.tables import RECORD_LEAF_FIELD, RECORD_WORDS, TREES_PER_GROUP
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT64, Val
from tenonrt_loops.ir.loop_ir import Buffer

_MAX_BLOCK_ROWS = 64  # These rows pass through one group of trees while it is in cache.
_WORK_PER_LEVEL = 20


@dataclass(eq=False, repr=False)
class TreeTraversal:
    """A work item is a block of rows. `build_traversal_records` describes `records`."""

    rows: RowRange
    records: Buffer
    accumulator: ScoreAccumulator
    depth: int

    @property
    def work(self) -> Dim:
        return self.rows.count * self._row_work

    @property
    def _row_work(self) -> int:
        return self.accumulator.tree_count * (self.depth + 1) * _WORK_PER_LEVEL

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        start = root.emit_dim(self.rows.start)
        stop = root.emit_dim(self.rows.stop)
        block_rows = (stop - start).ceil_div(2 * builder.thread_count).min(_MAX_BLOCK_ROWS).max(1)
        with builder.parallel_for((stop - start).ceil_div(block_rows), block_rows * self._row_work) as block:
            first_row = start + block * block_rows
            stop_row = (first_row + block_rows).min(stop)
            with (
                builder.loop(0, self.accumulator.tree_count, TREES_PER_GROUP) as first_tree,
                builder.loop(first_row, stop_row) as row,
            ):
                leaves = self._traverse_group(builder, self.rows.locate_row(root, row), first_tree)
                self.accumulator.add_votes(root, row, leaves, first_tree)

    def _traverse_group(self, builder: KernelBuilder, keys: Pointer, first_tree: Val) -> list[Val]:
        """Advances a group of trees in lockstep, until none moves. Returns their leaves."""
        records = builder.buffers[self.records]
        unsigned = np.dtype(f"u{keys.dtype.itemsize}")
        cursors = [builder.variable(first_tree + tree) for tree in range(TREES_PER_GROUP)]
        with builder.do_while() as has_moved:
            changed_bits = builder.constant(0)
            for cursor in cursors:
                feature, low, key_count, successor = (
                    (records + cursor.get() * RECORD_WORDS)[field] for field in range(RECORD_WORDS)
                )
                key = keys[feature.bitcast(unsigned).to(INT64)]
                is_in_range = (key - low).bitcast(unsigned) < key_count.bitcast(unsigned)
                next_record = (successor + is_in_range.to(successor.dtype)).bitcast(unsigned).to(INT64)
                changed_bits |= next_record ^ cursor.get()
                cursor.set(next_record)
            has_moved.set(changed_bits.ne(0))
        return [records[cursor.get() * RECORD_WORDS + RECORD_LEAF_FIELD].to(INT64) for cursor in cursors]
