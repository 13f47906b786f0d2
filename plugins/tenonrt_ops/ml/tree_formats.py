"""Reads and validates the attributes of the three tree ensemble operators, and converts them to a `Forest`."""

from typing import Any

import numpy as np

from tenonrt.plugin import InvalidArgument
from tenonrt_ops.attributes import Attributes, HostArray, read_array, read_choice, require_indices
from tenonrt_ops.ml.forest import Forest, compute_max_depth

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MODES = {
    "BRANCH_LEQ": Forest.LESS | Forest.EQUAL,
    "BRANCH_LT": Forest.LESS,
    "BRANCH_GTE": Forest.GREATER | Forest.EQUAL,
    "BRANCH_GT": Forest.GREATER,
    "BRANCH_EQ": Forest.EQUAL,
    "BRANCH_NEQ": Forest.LESS | Forest.GREATER,
    "BRANCH_MEMBER": 0,
}
"""Each mode's `accepts` mask, ordered by TreeEnsemble's integer codes for `nodes_modes`."""
_MODE_CODES = {name: code for code, name in enumerate(_MODES)}
_NOT_EQUAL = _MODE_CODES["BRANCH_NEQ"]
_MEMBER = _MODE_CODES["BRANCH_MEMBER"]
_LEAF = -1


def read_indexed_forest(attributes: Attributes) -> Forest:
    """Reads TreeEnsemble's format, in which branches and leaves are separate lists that are referenced by index."""
    modes = require_indices(read_array(attributes, "nodes_modes", np.int64), len(_MODES), "nodes_modes")
    targets = read_array(attributes, "leaf_targetids", np.int64)
    target_count = attributes["n_targets"]
    if target_count is None:
        target_count = int(targets.max(initial=0)) + 1
    validate_target_count(target_count)

    def read_links(side: str) -> HostArray:
        is_leaf = read_array(attributes, f"nodes_{side}leafs", bool, len(modes))
        indices = read_array(attributes, f"nodes_{side}nodeids", np.int64, len(modes))
        require_indices(indices, np.where(is_leaf, len(targets), len(modes)), f"nodes_{side}nodeids")
        return np.where(is_leaf, ~indices, indices)

    roots = require_indices(read_array(attributes, "tree_roots", np.int64), len(modes), "tree_roots")
    links = np.stack([read_links("false"), read_links("true")], 1)
    return Forest(
        **_read_branch_fields(attributes, "nodes_splits", modes, roots, links),
        targets=require_indices(targets, target_count, "leaf_targetids").astype(np.int32)[:, None],
        weights=read_array(attributes, "leaf_weights", np.float64, len(targets))[:, None],
        target_count=target_count,
        aggregate=AGGREGATES[read_choice(attributes, "aggregate_function", range(len(AGGREGATES)))],
    )


def read_id_based_forest(attributes: Attributes, prefix: str, target_count: int, aggregate: str) -> Forest:
    """Reads the classifier's and the regressor's format, in which a node is referenced by tree id and node id."""
    modes = _encode_modes(attributes["nodes_modes"] or [])
    node_index = _NodeIndex(attributes, len(modes))
    is_leaf = modes == _LEAF
    node_links = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    children = [node_index.find_nodes("nodes_treeids", f"nodes_{side}nodeids", ~is_leaf) for side in ("false", "true")]

    vote_nodes = node_index.find_nodes(f"{prefix}_treeids", f"{prefix}_nodeids")
    targets = read_array(attributes, f"{prefix}_ids", np.int64, len(vote_nodes))
    require_indices(targets, target_count, f"{prefix}_ids")
    weights = read_array(attributes, f"{prefix}_weights", np.float64, len(vote_nodes))
    is_leaf_vote = is_leaf[vote_nodes]  # Some converters also give weights to branches, where no traversal ends.
    leaves = ~node_links[vote_nodes[is_leaf_vote]]
    leaf_count = int(is_leaf.sum())
    roots = node_links[node_index.roots]
    return Forest(
        **_read_branch_fields(attributes, "nodes_values", modes, roots, node_links[np.stack(children, 1)]),
        targets=_pack_ragged_rows(leaves, targets[is_leaf_vote].astype(np.int32), leaf_count, target_count),
        weights=_pack_ragged_rows(leaves, weights[is_leaf_vote], leaf_count, 0),
        target_count=target_count,
        aggregate=aggregate,
    )


class _NodeIndex:
    """Maps a (tree id, node id) pair to the node's index. A tree's root is its first listed node."""

    def __init__(self, attributes: Attributes, node_count: int) -> None:
        self._attributes = attributes
        self._tree_ids = read_array(attributes, "nodes_treeids", np.int64, node_count)
        self._node_ids = read_array(attributes, "nodes_nodeids", np.int64, node_count)
        self._sorted_tree_ids, first_indices = np.unique(self._tree_ids, return_index=True)
        self._sorted_node_ids = np.sort(self._node_ids)
        self.roots = np.sort(first_indices)
        self._keys, self._order = np.unique(self._make_keys(self._tree_ids, self._node_ids), return_index=True)
        if len(self._keys) < node_count:
            raise InvalidArgument("two of its nodes have the same tree id and node id")

    def find_nodes(self, tree_attribute: str, node_attribute: str, mask: HostArray | slice = slice(None)) -> HostArray:
        """Returns the index of each node that the two id attributes reference, for the entries that `mask` selects."""
        if tree_attribute == "nodes_treeids":
            tree_ids = self._tree_ids
        else:
            tree_ids = read_array(self._attributes, tree_attribute, np.int64)
        node_ids = read_array(self._attributes, node_attribute, np.int64, len(tree_ids))[mask]
        tree_ids = tree_ids[mask]
        indices = np.searchsorted(self._keys, self._make_keys(tree_ids, node_ids))
        is_missing = np.ones(len(node_ids), bool)
        if len(self._keys):
            indices = self._order.take(indices, mode="clip")
            is_missing = (self._tree_ids[indices] != tree_ids) | (self._node_ids[indices] != node_ids)
        if is_missing.any():
            tree_id = tree_ids[is_missing][0]
            node_id = node_ids[is_missing][0]
            raise InvalidArgument(f"its attribute {node_attribute!r} names node {node_id}, which tree {tree_id} lacks")
        return indices

    def _make_keys(self, tree_ids: HostArray, node_ids: HostArray) -> HostArray:
        """Returns one integer per pair of ids. It combines their ranks, so it cannot overflow."""
        tree_ranks = np.searchsorted(self._sorted_tree_ids, tree_ids)
        return tree_ranks * len(self._sorted_node_ids) + np.searchsorted(self._sorted_node_ids, node_ids)


def _encode_modes(names: list[str]) -> HostArray:
    codes = {name: code for name, code in _MODE_CODES.items() if code != _MEMBER} | {"LEAF": _LEAF}
    try:
        return np.fromiter(map(codes.__getitem__, names), np.int64, len(names))
    except KeyError as error:
        raise InvalidArgument(f"its attribute 'nodes_modes' holds {error}, which is not in {list(codes)}") from None


def validate_target_count(target_count: int) -> int:
    if not 0 < target_count < 1 << 31:
        raise InvalidArgument(f"its attribute 'n_targets' is {target_count}, but must be a positive 32-bit number")
    return target_count


def _read_branch_fields(
    attributes: Attributes, threshold_attribute: str, modes: HostArray, roots: HostArray, links: HostArray
) -> dict[str, Any]:
    """Returns the fields of a `Forest` that describe its branches."""
    node_count = len(modes)
    is_branch = modes != _LEAF
    modes = modes[is_branch]
    features = read_array(attributes, "nodes_featureids", np.int64, node_count)[is_branch]
    require_indices(features, np.inf, "nodes_featureids")
    thresholds = read_array(attributes, threshold_attribute, np.float64, node_count)[is_branch]
    tracks_missing = read_array(attributes, "nodes_missing_value_tracks_true", bool, node_count, 0)
    tracks_missing = np.resize(tracks_missing, node_count)[is_branch]

    # A comparison with a NaN threshold is always true for BRANCH_NEQ, and always false for the other modes.
    has_nan_threshold = np.isnan(thresholds)
    nan_accepts = np.where(modes == _NOT_EQUAL, Forest.LESS | Forest.EQUAL | Forest.GREATER, 0)
    accepts = np.where(has_nan_threshold, nan_accepts, np.take([*_MODES.values()], modes))
    accepts |= np.where(tracks_missing, Forest.MISSING, 0)

    is_set_test = modes == _MEMBER
    membership_values = read_array(attributes, "membership_values", np.float64)
    return {
        "roots": roots.astype(np.int32),
        "features": features,
        "thresholds": np.where(has_nan_threshold, 0, thresholds),
        "accepts": accepts.astype(np.uint8),
        "links": links.astype(np.int32),
        "set_ids": np.where(is_set_test, np.cumsum(is_set_test) - 1, -1).astype(np.int32),
        "sets": _read_membership_sets(membership_values, int(is_set_test.sum())),
        "feature_count": int(features.max(initial=-1)) + 1,
        "depth": compute_max_depth(roots, links),
    }


def _read_membership_sets(values: HostArray, expected_count: int) -> HostArray:
    """In `values`, a NaN terminates each set. It is optional after the last."""
    is_terminator = np.isnan(values)
    set_ids = np.cumsum(is_terminator) - is_terminator
    set_count = set_ids.max(initial=-1) + 1
    if set_count != expected_count:
        raise InvalidArgument(
            f"its attribute 'membership_values' has {set_count} sets, but {expected_count} nodes test membership"
        )
    return _pack_ragged_rows(set_ids[~is_terminator], values[~is_terminator], expected_count, np.nan)


def _pack_ragged_rows(row_indices: HostArray, values: HostArray, row_count: int, fill_value: float) -> HostArray:
    """Groups `values` into rows by `row_indices`, and pads the shorter rows with `fill_value`."""
    order = np.argsort(row_indices, kind="stable")
    row_indices = row_indices[order]
    columns = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
    rows = np.full((row_count, columns.max(initial=0) + 1), fill_value, values.dtype)
    rows[row_indices, columns] = values[order]
    return rows
