"""Selects the heights for which a GEMM gets a microkernel. Each is a copy of the k loops, and so costs compile time."""

from __future__ import annotations

import math

from tenonrt.dims import Dim, get_terms

_SHORT_HEIGHTS = (1, 2, 4)


def select_height_ranges(mr: int, row_count: Dim | None) -> list[range]:
    """Returns the tile heights that each microkernel serves, in ascending order. It has the last height of its range.

    A range that no value of `row_count` reaches is omitted. The rows of a batch of images, for example, are a multiple
    of the pixel count, so none of their tiles is short. A `row_count` of None may have any value.
    """
    if isinstance(row_count, int) and row_count > 0:
        return [range(height, height + 1) for height in sorted(_compute_tile_heights(mr, row_count))]
    row_multiple = 1 if row_count is None else math.gcd(*get_terms(row_count).values()) or 1
    reachable_heights = {max(mr - 1, 1), mr}  # Those of any count from `mr * mr` on.
    for count in range(row_multiple, mr * mr, row_multiple):
        reachable_heights |= _compute_tile_heights(mr, count)
    ranges = []
    start = 1
    for height in sorted({*_SHORT_HEIGHTS, max(mr - 1, 1), mr}):
        served_heights = reachable_heights.intersection(range(start, height + 1))
        if served_heights:
            ranges.append(range(min(served_heights), height + 1))
        start = height + 1
    return ranges


def _compute_tile_heights(mr: int, row_count: int) -> set[int]:
    tile_count = -(-row_count // mr)
    return {row_count // tile_count, -(-row_count // tile_count)}
