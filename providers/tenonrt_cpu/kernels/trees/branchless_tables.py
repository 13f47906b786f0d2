"""The tables for branchless evaluation of small trees, which applies every test, in vectors of bytes.

A tree's leaves have positions from left to right, and its tests are applied parents first. The current position starts
at 0. A test that goes right moves it from the first leaf of its left subtree, if it is there, to the first leaf of its
right subtree. A key is compared by its rank among the thresholds of a column. A feature has a column for every 255
thresholds, and separate ones for each direction that NaN takes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt_cpu.kernels.trees.tables import RangeBranches, get_infinity_key

RANK_COUNT = 256
RANK_BIAS = 128  # It is subtracted from each rank, because processors compare signed bytes.
TEST_FIELDS = 4
_THRESHOLD_FIELD = 1
_MAX_LEAVES = 256
_MAX_TREE_LANES = 32
_MAX_COLUMNS = 512  # Their ranks are in scratch.


class BranchlessTables(NamedTuple):
    columns: NDArray[Any]
    """`[column]`: (feature, the key that replaces NaN)."""
    thresholds: NDArray[Any]
    """`[column, rank]`: the smallest key of the next rank, padded with a value above every key."""
    tests: NDArray[np.int32]
    """`[tree, test]`: (column, threshold rank, source position, target position). A padding test never passes."""
    test_counts: NDArray[np.int32]
    """`[tree]`"""
    leaves: NDArray[Any]
    """`[tree, position]`: a row of the votes."""


class _RankedThresholds(NamedTuple):
    columns: NDArray[Any]
    thresholds: NDArray[Any]
    branch_columns: NDArray[Any]
    branch_ranks: NDArray[Any]


class _BranchPositions(NamedTuple):
    """One element for each occurrence of a branch in a tree."""

    trees: NDArray[Any]
    branches: NDArray[Any]
    first_positions: NDArray[Any]
    left_leaf_counts: NDArray[Any]


class _LeafPositions(NamedTuple):
    """One element for each occurrence of a leaf in a tree."""

    trees: NDArray[Any]
    leaves: NDArray[Any]
    positions: NDArray[Any]


def build_branchless_tables(roots: NDArray[Any], branches: RangeBranches) -> BranchlessTables | None:
    """None unless every test is a comparison with one threshold, and every tree is small."""
    infinity = get_infinity_key(branches.low.dtype)
    if not 0 < len(branches.low) < _MAX_LEAVES * len(roots) or (branches.high < infinity).any():
        return None
    leaf_counts = _count_leaves(branches.links)
    if not 1 < _get_subtree_sizes(roots, leaf_counts).max() <= _MAX_LEAVES:
        return None
    ranked = _rank_thresholds(branches, infinity)
    if len(ranked.columns) > _MAX_COLUMNS:
        return None
    nodes, leaf_nodes = _assign_positions(roots, branches.links, leaf_counts)
    padded_tree_count = len(roots) + -len(roots) % _MAX_TREE_LANES
    test_counts = np.bincount(nodes.trees, minlength=padded_tree_count)
    leaves = np.full((padded_tree_count, test_counts.max() + 1), -1)
    leaves[leaf_nodes.trees, leaf_nodes.positions] = leaf_nodes.leaves
    tests = _build_tests(nodes, ranked, test_counts)
    return BranchlessTables(ranked.columns, ranked.thresholds, tests, test_counts.astype(np.int32), leaves)


def pack_tests_for_row_lanes(tables: BranchlessTables) -> NDArray[np.int32]:
    """int32 `[tree, test, field]`. Each field after the column repeats its byte, for a 32-bit splat."""
    words = tables.tests.copy()
    words[..., 1:] = tables.tests[..., 1:, None].astype(np.int8).repeat(4, -1).view(np.int32)[..., 0]
    return words


def pack_tests_for_tree_lanes(tables: BranchlessTables, lanes: int) -> NDArray[np.int8]:
    """int8 `[group of trees, test, field, lanes]`."""
    groups = tables.tests.reshape(-1, lanes, *tables.tests.shape[1:])
    return np.moveaxis(groups, 1, -1).astype(np.int8, order="C")


def _build_tests(nodes: _BranchPositions, ranked: _RankedThresholds, test_counts: NDArray[Any]) -> NDArray[np.int32]:
    tests = np.zeros((len(test_counts), test_counts.max(), TEST_FIELDS), np.int32)
    tests[..., _THRESHOLD_FIELD] = RANK_COUNT - 1
    fields = [
        ranked.branch_columns[nodes.branches],
        ranked.branch_ranks[nodes.branches],
        nodes.first_positions,
        nodes.first_positions + nodes.left_leaf_counts,
    ]
    preorder = np.lexsort((-nodes.left_leaf_counts, nodes.first_positions, nodes.trees))
    trees = nodes.trees[preorder]
    first_test_of_tree = test_counts.cumsum() - test_counts
    tests[trees, np.arange(len(trees)) - first_test_of_tree[trees]] = np.stack(fields, 1)[preorder]
    tests[..., _THRESHOLD_FIELD] -= RANK_BIAS
    return tests


def _rank_thresholds(branches: RangeBranches, infinity: int) -> _RankedThresholds:
    """Sorts the distinct thresholds of each group, which is a feature with a direction for NaN, into columns."""
    dtype = branches.low.dtype
    nan_goes_right = branches.high > infinity
    branch_groups = 2 * branches.features + nan_goes_right
    keys, branch_keys = np.unique(branches.low, return_inverse=True)
    pairs, branch_pairs = np.unique(branch_groups * len(keys) + branch_keys, return_inverse=True)
    pair_groups, pair_keys = np.divmod(pairs, len(keys))
    pair_ranks = (np.arange(len(pairs)) - np.searchsorted(pair_groups, pair_groups)) % (RANK_COUNT - 1)
    starts_column = pair_ranks == 0
    pair_columns = np.cumsum(starts_column) - 1
    column_groups = pair_groups[starts_column]
    thresholds = np.full((len(column_groups), RANK_COUNT), np.iinfo(dtype).max, dtype)
    thresholds[pair_columns, pair_ranks] = keys[pair_keys]
    nan_replacements = np.where(column_groups % 2, infinity + 1, -infinity - 1)
    columns = np.stack([column_groups // 2, nan_replacements], 1).astype(dtype)
    return _RankedThresholds(columns, thresholds, pair_columns[branch_pairs], pair_ranks[branch_pairs])


def _get_subtree_sizes(links: NDArray[Any], leaf_counts: NDArray[Any]) -> NDArray[Any]:
    return np.where(links < 0, 1, leaf_counts[np.maximum(links, 0)])


def _count_leaves(links: NDArray[Any]) -> NDArray[Any]:
    """The leaves below each branch, saturated at `_MAX_LEAVES + 1`. It iterates to a fixed point."""
    leaf_counts = np.ones(len(links), np.int64)
    while True:
        updated = np.minimum(_get_subtree_sizes(links, leaf_counts).sum(1), _MAX_LEAVES + 1)
        if np.array_equal(updated, leaf_counts):
            return leaf_counts
        leaf_counts = updated


def _assign_positions(
    roots: NDArray[Any], links: NDArray[Any], leaf_counts: NDArray[Any]
) -> tuple[_BranchPositions, _LeafPositions]:
    """A breadth-first traversal of all trees at once."""
    trees = np.arange(len(roots))
    nodes = roots
    first_positions = np.zeros(len(roots), np.int64)
    branch_levels = []
    leaf_levels = []
    while len(nodes):
        is_leaf = nodes < 0
        leaf_levels.append(_LeafPositions(trees[is_leaf], ~nodes[is_leaf], first_positions[is_leaf]))
        branches = nodes[~is_leaf]
        left_leaf_counts = _get_subtree_sizes(links[branches, 0], leaf_counts)
        level = _BranchPositions(trees[~is_leaf], branches, first_positions[~is_leaf], left_leaf_counts)
        branch_levels.append(level)
        trees = np.tile(level.trees, 2)
        nodes = links[branches].T.ravel()
        first_positions = np.concatenate([level.first_positions, level.first_positions + left_leaf_counts])
    branch_fields = (np.concatenate(field) for field in zip(*branch_levels))
    leaf_fields = (np.concatenate(field) for field in zip(*leaf_levels))
    return _BranchPositions(*branch_fields), _LeafPositions(*leaf_fields)
