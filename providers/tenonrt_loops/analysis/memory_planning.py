"""Assigns temporaries to shared workspace regions. Sizes stay symbolic, so one assignment serves every run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tenonrt.dims import Dim
from tenonrt.plugin import compute_last_uses
from tenonrt_loops.ir.indexing import get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer

_MAX_CANDIDATE_REGIONS = 64  # A search of every free region would take quadratic time.


def assign_regions(steps: Sequence[Collection[Buffer]]) -> list[list[Buffer]]:
    """Groups temporaries into regions whose members are never live together."""
    regions: list[list[Buffer]] = []
    region_indices: dict[Buffer, int] = {}
    capacities: list[int] = []
    free_regions: list[int] = []
    for buffers, last_uses in zip(steps, map(set, compute_last_uses(steps))):
        for buffer in buffers:
            if buffer in region_indices:
                continue
            size = get_size_hint(get_byte_size(buffer))
            if free_regions:
                region_index = _pop_best_fit(free_regions, capacities, size)
            else:
                region_index = len(regions)
                regions.append([])
                capacities.append(0)
            region_indices[buffer] = region_index
            regions[region_index].append(buffer)
            capacities[region_index] = max(capacities[region_index], size)
        free_regions += [region_indices[buffer] for buffer in buffers if buffer in last_uses]
    return regions


def _pop_best_fit(free_regions: list[int], capacities: Sequence[int], size: int) -> int:
    """Prefers a region that holds `size`, then the nearest in size, then the latest freed, which is still in cache."""

    def get_cost(list_index: int) -> tuple[bool, int]:
        capacity = capacities[free_regions[list_index]]
        return capacity < size, abs(capacity - size)

    latest_first = reversed(range(len(free_regions))[-_MAX_CANDIDATE_REGIONS:])
    return free_regions.pop(min(latest_first, key=get_cost))


def list_byte_sizes(region: Iterable[Buffer]) -> list[Dim]:
    """The distinct sizes of a region's members."""
    return list(dict.fromkeys(map(get_byte_size, region)))


def get_byte_size(buffer: Buffer) -> Dim:
    return (buffer.size + (buffer.tail_padding or 0)) * buffer.dtype.itemsize
