"""The common representation of all tree ensembles, and its evaluation on an array library."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy import ndarray

from tenonrt.plugin import Array, InvalidArgument
from tenonrt_loops.ir.extern import TreeEnsembleParams
from tenonrt_ops.attributes import HostArray

_TRAVERSALS_PER_BLOCK = 1 << 15
"""The number of (row, tree) pairs traversed at a time, chosen so that the temporaries stay in the cache."""


class Forest(TreeEnsembleParams):
    def compute_scores(self, np: Any, x: Array) -> Array:
        """Returns the aggregated votes for each row of `x`, in float64."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: np.asarray(value) for name, value in values.items() if isinstance(value, ndarray)}
        on_device = replace(self, **arrays)
        block_size = max(_TRAVERSALS_PER_BLOCK // max(len(self.roots), 1), 1)
        blocks = [x[start : start + block_size] for start in range(0, max(len(x), 1), block_size)]
        return np.concatenate([on_device._aggregate_votes(np, on_device._find_leaves(np, block)) for block in blocks])

    def _find_leaves(self, np: Any, x: Array) -> Array:
        """Returns the index of the leaf that each row reaches in each tree."""
        tree_count = len(self.roots)
        current_links = np.tile(self.roots, len(x))
        flat_x = x.astype(np.float64).ravel()
        active = np.flatnonzero(current_links >= 0)
        for _ in range(self.depth):
            branches = current_links[active].astype(np.intp)
            values = flat_x[active // tree_count * x.shape[1] + self.features[branches]]
            next_links = self.links.ravel()[2 * branches + self._evaluate_branches(np, branches, values)]
            current_links[active] = next_links
            active = active[next_links >= 0]
        return ~current_links.reshape(len(x), tree_count)

    def _evaluate_branches(self, np: Any, branches: Array, values: Array) -> Array:
        """Returns 1 for each of `branches` that is taken, and otherwise 0."""
        thresholds = self.thresholds[branches]
        # The outcome's bit index in `accepts`: 0 for LESS, 1 for EQUAL, 2 for GREATER and 3 for MISSING.
        bit_index = (values >= thresholds).view(np.uint8) + (values > thresholds) + np.uint8(3) * np.isnan(values)
        taken = (self.accepts[branches] >> bit_index) & 1
        if self.sets.size:
            set_tests = np.flatnonzero(self.set_ids[branches] >= 0)
            taken[set_tests] |= (self.sets[self.set_ids[branches[set_tests]]] == values[set_tests, None]).any(1)
        return taken

    def _aggregate_votes(self, np: Any, leaves: Array) -> Array:
        row_count = len(leaves)
        column_count = self.target_count + 1  # The last column receives the padding votes.
        flat_indices = (np.arange(row_count)[:, None, None] * column_count + self.targets[leaves]).ravel()
        weights = self.weights[leaves].ravel()
        scores = np.zeros(row_count * column_count)
        if self.aggregate in ("MIN", "MAX"):
            scores[flat_indices] = weights
        ufunc = {"MIN": np.minimum, "MAX": np.maximum}.get(self.aggregate, np.add)
        ufunc.at(scores, flat_indices, weights)
        divisor = max(len(self.roots), 1) if self.aggregate == "AVERAGE" else 1
        return scores.reshape(row_count, column_count)[:, :-1] / divisor


def compute_max_depth(roots: HostArray, links: HostArray) -> int:
    level = roots
    for depth in range(len(links) + 1):
        level = np.sort(level, axis=None)
        level = level[np.diff(level.clip(-1), prepend=-1) > 0]  # Deduplicates; `np.unique` imports numpy.ma.
        if not level.size:
            return depth
        level = links[level]
    raise InvalidArgument("one of its trees has a cycle")
