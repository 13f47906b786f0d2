"""Converts a tree ensemble's tables to the layout that its kernels read.

Features are compared as keys: integers that are ordered as the floats are, with NaN above all. Every branch then tests
whether a key is in a range.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import DType
from tenonrt_loops.ir.extern import TreeEnsembleParams

TREES_PER_GROUP = 8
"""The trees that are traversed in lockstep, so that their loads overlap."""
AGGREGATE_IDENTITIES = {"SUM": 0.0, "AVERAGE": 0.0, "MIN": np.inf, "MAX": -np.inf}
RECORD_WORDS = 4
RECORD_LEAF_FIELD = 1
_RECORD_SUCCESSOR_FIELD = 3
# A dense table of votes may have this many elements, or this many times those of the sparse one.
_MAX_DENSE_VOTES = 1 << 22
_MAX_VOTE_EXPANSION = 16

_LESS = TreeEnsembleParams.LESS
_EQUAL = TreeEnsembleParams.EQUAL
_GREATER = TreeEnsembleParams.GREATER
_MISSING = TreeEnsembleParams.MISSING
_ALL_OUTCOMES = _LESS | _EQUAL | _GREATER | _MISSING


def get_key_dtype(float_dtype: DType) -> DType:
    return np.dtype(f"i{float_dtype.itemsize}")


def convert_to_keys(floats: NDArray[Any]) -> NDArray[Any]:
    bits = floats.view(get_key_dtype(floats.dtype))
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)


def get_infinity_key(dtype: DType) -> int:
    """For floats or keys of `dtype`'s size. The key of NaN is one greater."""
    return int(convert_to_keys(np.array([np.inf], f"f{dtype.itemsize}"))[0])


def supports_ensemble(ensemble: TreeEnsembleParams) -> bool:
    """The votes must fit a dense table. For MIN and MAX they must be finite, as an infinity there means no vote."""
    dense_vote_count = len(ensemble.weights) * ensemble.target_count
    if len(ensemble.roots) == 0 or dense_vote_count > max(
        _MAX_DENSE_VOTES, _MAX_VOTE_EXPANSION * ensemble.weights.size
    ):
        return False
    return AGGREGATE_IDENTITIES[ensemble.aggregate] == 0 or bool(np.isfinite(ensemble.weights).all())


class RangeBranches(NamedTuple):
    """A key from `low` to `high` inclusive follows `links[:, 1]`, and any other key `links[:, 0]`."""

    features: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]
    links: NDArray[Any]


class _BinarySearches(NamedTuple):
    """The branches that replace tests of set membership."""

    roots: NDArray[Any]
    """`[set]`: the link to its search."""
    sets: NDArray[Any]
    """`[branch]`: the set that it searches."""
    thresholds: NDArray[Any]
    accepts: NDArray[Any]
    links: NDArray[Any]


def build_range_branches(ensemble: TreeEnsembleParams, dtype: DType) -> RangeBranches:
    """A branch that accepts `LESS` is inverted, so that no range starts at -inf.

    A set is not one range, nor is "equal or NaN". Such a branch tests only for NaN, and new ones search its members.
    """
    is_inverted = (ensemble.accepts & _LESS) > 0
    accepts = np.where(is_inverted, ~ensemble.accepts, ensemble.accepts) & _ALL_OUTCOMES
    links = np.where(is_inverted[:, None], ensemble.links[:, ::-1], ensemble.links)
    searched = np.flatnonzero((ensemble.set_ids >= 0) | (accepts == _EQUAL | _MISSING))
    searches = _build_binary_searches(_collect_members(ensemble, searched), links[searched], first_branch=len(links))
    links[searched, 0] = searches.roots
    accepts[searched] &= _MISSING
    features = np.concatenate([ensemble.features, ensemble.features[searched[searches.sets]]])
    thresholds = np.concatenate([ensemble.thresholds, searches.thresholds])
    low, high = _compute_key_ranges(thresholds, np.concatenate([accepts, searches.accepts]), dtype)
    return RangeBranches(features, low, high, np.concatenate([links, searches.links]))


def _collect_members(ensemble: TreeEnsembleParams, branches: NDArray[Any]) -> NDArray[Any]:
    """`[branch, member]`: the sorted set of each of `branches`, or else its threshold, padded with NaN."""
    max_set_size = ensemble.sets.shape[1]
    members = np.full((len(branches), max(max_set_size, 1)), np.nan)
    members[:, 0] = ensemble.thresholds[branches]
    set_ids = ensemble.set_ids[branches]
    has_set = set_ids >= 0
    members[has_set, :max_set_size] = np.sort(ensemble.sets[set_ids[has_set]])
    return members


def _build_binary_searches(members: NDArray[Any], exit_links: NDArray[Any], first_branch: int) -> _BinarySearches:
    """A search of each row of `members`, which ends at `exit_links[:, 1]` if it finds the key, and else at the other.

    Each member gets two branches, numbered from `first_branch`: a test for equality, and then one for order.
    """
    is_member = ~np.isnan(members)
    member_counts = is_member.sum(1)
    member_sets = np.arange(len(members)).repeat(member_counts)
    links = np.zeros((len(member_sets), 2, 2), np.int64)  # [member, equality or order test, outcome]

    def link_to_search(sets: NDArray[Any], start: NDArray[Any], stop: NDArray[Any]) -> NDArray[Any]:
        return np.where(start < stop, first_branch + (start + stop) // 2 * 2, exit_links[sets, 0])

    sets = np.arange(len(members))
    stop = member_counts.cumsum()
    start = stop - member_counts
    roots = link_to_search(sets, start, stop)
    while (start < stop).any():
        is_nonempty = start < stop
        sets = sets[is_nonempty]
        start = start[is_nonempty]
        stop = stop[is_nonempty]
        middle = (start + stop) // 2
        links[middle, 0] = np.stack([first_branch + 2 * middle + 1, exit_links[sets, 1]], 1)
        links[middle, 1] = np.stack([link_to_search(sets, start, middle), link_to_search(sets, middle + 1, stop)], 1)
        sets = np.tile(sets, 2)
        start = np.concatenate([start, middle + 1])
        stop = np.concatenate([middle, stop])
    accepts = np.tile(np.array([_EQUAL, _GREATER], np.uint8), len(member_sets))
    return _BinarySearches(roots, member_sets.repeat(2), members[is_member].repeat(2), accepts, links.reshape(-1, 2))


def _compute_key_ranges(
    thresholds: NDArray[Any], accepts: NDArray[Any], dtype: DType
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The lowest and the highest key that each branch accepts. `dtype` may not represent a threshold exactly."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(dtype)
    keys = convert_to_keys(rounded)
    ceiling = np.where(rounded < thresholds, keys + 1, keys)
    floor = np.where(rounded > thresholds, keys - 1, keys)
    infinity = get_infinity_key(dtype)
    nan_key = infinity + 1
    low = np.where(accepts & _EQUAL, ceiling, np.where(accepts & _GREATER, floor + 1, nan_key))
    high = np.where(accepts & _MISSING, nan_key, np.where(accepts & _GREATER, infinity, floor))
    return low, high


def build_dense_votes(ensemble: TreeEnsembleParams) -> NDArray[np.float64]:
    """`[leaf, target]`, with one more leaf that has no votes."""
    leaf_count = len(ensemble.weights)
    votes = np.full((leaf_count + 1, ensemble.target_count + 1), AGGREGATE_IDENTITIES[ensemble.aggregate])
    combine = {"MIN": np.minimum, "MAX": np.maximum}.get(ensemble.aggregate, np.add)
    combine.at(votes, (np.arange(leaf_count)[:, None], ensemble.targets), ensemble.weights)
    return votes[:, :-1].copy()


def build_traversal_records(ensemble: TreeEnsembleParams, branches: RangeBranches) -> NDArray[Any]:
    """Records of (feature, low, key count, successor). A key in range goes to the record after `successor`.

    The roots come first, padded to whole groups. Each branch has a pair of records that copy its children, so no step
    reads a link. A leaf's record has an empty range, is its own successor, and holds the leaf's index as `low`.
    """
    empty_leaf = ~len(ensemble.weights)
    roots = np.pad(ensemble.roots, (0, -len(ensemble.roots) % TREES_PER_GROUP), constant_values=empty_leaf)
    links = np.concatenate([roots, branches.links.ravel()])
    records = np.zeros((len(links), RECORD_WORDS), branches.low.dtype)
    records[:, RECORD_LEAF_FIELD] = ~links
    records[:, _RECORD_SUCCESSOR_FIELD] = np.arange(len(links))
    is_branch = links >= 0
    indices = links[is_branch]
    key_counts = np.where(branches.high < branches.low, 0, branches.high - branches.low + 1)  # Read as unsigned.
    fields = (branches.features[indices], branches.low[indices], key_counts[indices], len(roots) + 2 * indices)
    records[is_branch] = np.stack(fields, 1)
    return records
