"""Selects the kernels for a tree ensemble. Traversal handles any tree; branchless code is faster for small ones."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import Symbol, minimum
from tenonrt.plugin import DType, Weight
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.loop_nest import schedule_loop_nest
from tenonrt_cpu.kernels.trees.branchless import BranchlessRowLanes, BranchlessTreeLanes, KeyRanker, add_threshold_index
from tenonrt_cpu.kernels.trees.branchless_tables import (
    build_branchless_tables,
    pack_tests_for_row_lanes,
    pack_tests_for_tree_lanes,
)
from tenonrt_cpu.kernels.trees.scores import RowRange, ScoreAccumulator
from tenonrt_cpu.kernels.trees.tables import (
    build_dense_votes,
    build_range_branches,
    build_traversal_records,
    get_infinity_key,
    get_key_dtype,
)
from tenonrt_cpu.kernels.trees.traversal import TreeTraversal
from tenonrt_cpu.llvm.values import BOOL, FLOAT64
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.extern import TreeEnsembleParams
from tenonrt_loops.ir.loop_ir import Apply, Buffer, ExternKernel, Kernel, Literal, Load, Value
from tenonrt_loops.ir.ops import ElementwiseOp

_REGISTERS_PER_ROW_BLOCK = 4
_MIN_BLOCK_FILL_DIVISOR = 6
"""Rows that fill less than a sixth of a block are faster one at a time."""
_MAX_SHUFFLED_COLUMNS = 128
_MAX_SHUFFLE_BITS = 256


def schedule_tree_ensemble(kernel: ExternKernel, unit: VectorUnit) -> list[KernelSchedule]:
    """A kernel that converts the features to keys, one for whole blocks of rows if any, and one for the other rows."""
    ensemble = kernel.get_params(TreeEnsembleParams)
    (features,) = kernel.inputs
    row_count, feature_count = kernel.input_shapes[0]
    branches = build_range_branches(ensemble, features.dtype)
    votes = build_dense_votes(ensemble)
    # A traversal that has reached its leaf still reads a row's first key, even if there are no features.
    keys = Buffer(get_key_dtype(features.dtype), features.size + 1)
    schedules: list[KernelSchedule] = [schedule_loop_nest(_build_key_kernel(features, keys), unit)]
    accumulator = ScoreAccumulator(
        votes=_create_constant_buffer(votes),
        scores=kernel.buffer,
        target=Symbol("target", ensemble.target_count),
        tree_count=len(ensemble.roots),
        aggregate=ensemble.aggregate,
        lanes=unit.get_lane_count(FLOAT64),
    )
    remaining_rows = RowRange(keys, feature_count, 0, row_count)

    tables = build_branchless_tables(ensemble.roots, branches)
    if tables:
        ranker = KeyRanker(
            _create_constant_buffer(tables.columns),
            _create_constant_buffer(add_threshold_index(tables.thresholds)),
            len(tables.columns),
        )
        by_position = dataclasses.replace(accumulator, votes=_create_constant_buffer(votes[tables.leaves]))
        max_test_count = tables.tests.shape[1]
        block_rows = _REGISTERS_PER_ROW_BLOCK * unit.vector_bits // 8
        block_count = (row_count + block_rows - block_rows // _MIN_BLOCK_FILL_DIVISOR) // block_rows
        blocked_row_count = minimum(block_count * block_rows, row_count)
        blocked_rows = RowRange(keys, feature_count, 0, blocked_row_count)
        remaining_rows = RowRange(keys, feature_count, blocked_row_count, row_count)
        tests = _create_constant_buffer(pack_tests_for_row_lanes(tables))
        test_counts = _create_constant_buffer(tables.test_counts)
        schedules.append(
            BranchlessRowLanes(blocked_rows, ranker, tests, by_position, max_test_count, block_rows, test_counts)
        )
        if ranker.column_count <= _MAX_SHUFFLED_COLUMNS:
            lanes = min(unit.vector_bits, _MAX_SHUFFLE_BITS) // 8
            tests = _create_constant_buffer(pack_tests_for_tree_lanes(tables, lanes))
            return [*schedules, BranchlessTreeLanes(remaining_rows, ranker, tests, by_position, max_test_count, lanes)]
    records = _create_constant_buffer(build_traversal_records(ensemble, branches))
    return [*schedules, TreeTraversal(remaining_rows, records, accumulator, ensemble.depth)]


def _create_constant_buffer(table: NDArray[Any]) -> Buffer:
    return Buffer(table.dtype, table.size, Weight(table))


def _build_key_kernel(features: Buffer, keys: Buffer) -> Kernel:
    """The loop IR of `tables.convert_to_keys`. It also gives every NaN one key."""

    def apply_op(op: ElementwiseOp, *operands: Value | int, dtype: DType = keys.dtype) -> Value:
        values = (operand if isinstance(operand, Value) else Literal(keys.dtype, value=operand) for operand in operands)
        return Apply(dtype, tuple(values), op=op)

    index = Symbol("index", features.size)
    nan_key = get_infinity_key(keys.dtype) + 1
    bits = apply_op(ElementwiseOp.BITCAST, Load(features.dtype, buffer=features, offset=index))
    magnitude = apply_op(ElementwiseOp.BITWISE_AND, bits, np.iinfo(keys.dtype).max)
    is_negative = apply_op(ElementwiseOp.LESS, bits, 0, dtype=BOOL)
    signed = apply_op(ElementwiseOp.WHERE, is_negative, apply_op(ElementwiseOp.NEGATIVE, magnitude), magnitude)
    is_number = apply_op(ElementwiseOp.LESS, magnitude, nan_key, dtype=BOOL)
    return Kernel((index,), keys, index, apply_op(ElementwiseOp.WHERE, is_number, signed, nan_key))
