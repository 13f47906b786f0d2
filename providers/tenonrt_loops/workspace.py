"""The sizes and offsets of workspace regions in a run. A cached plan needs them, so this module imports no IR."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from tenonrt.dims import Dim, Symbol, evaluator


class WorkspacePlan:
    def __init__(self, member_sizes: Sequence[Sequence[Dim]]) -> None:
        """`member_sizes` has, for each region, the byte sizes of the temporaries that share it."""
        self.region_count = len(member_sizes)
        self._member_sizes = member_sizes
        self._evaluate_member_sizes = evaluator(chain.from_iterable(member_sizes))
        self._member_ranges = list(pairwise(accumulate(map(len, member_sizes), initial=0)))

    def __reduce__(self) -> tuple[Any, ...]:
        """It omits the generated function."""
        return WorkspacePlan, (self._member_sizes,)

    def compute_region_sizes(self, symbol_values: Mapping[Symbol, int]) -> list[int]:
        """The bytes of each region, which is as large as its largest member."""
        sizes = self._evaluate_member_sizes(symbol_values)
        return [max(sizes[start:stop]) for start, stop in self._member_ranges]


def compute_region_offsets(region_sizes: Iterable[int], alignment: int) -> list[int]:
    """The byte offset of each region in one block, followed by the size of the block."""
    return list(accumulate([-(-size // alignment) * alignment for size in region_sizes], initial=0))
