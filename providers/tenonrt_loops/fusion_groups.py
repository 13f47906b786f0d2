"""The result of fusion: groups of tensors that each become one kernel, and the elements that they access."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol
from tenonrt_loops.ir.indexing import Index, find_loop_indices
from tenonrt_loops.ir.tensor_ir import Contraction, Region, Tensor


class AccessKind(Enum):
    VALUE = "value"
    MEMORY = "memory"
    """An operand of a contraction, or the data of a gather. It must be in a buffer."""
    SCORES = "scores"
    """On the path into the softmax of a fused attention."""


@dataclass(eq=False, repr=False)
class Access:
    """One kernel's use of the element of `tensor` at `index`."""

    tensor: Tensor
    group: FusionGroup
    index: Index
    kind: AccessKind
    is_injective: bool
    """Whether no element is read twice."""
    is_bijective: bool
    """Whether each element is read exactly once."""
    depth: int
    """The length of the longest path from the group's root."""
    is_materialized: bool = False
    """Whether the element is loaded from a buffer. Otherwise it is computed from `operands`."""
    operands: list[Access] = field(default_factory=list)
    bound_indices: tuple[Symbol, ...] = ()
    """The loops of a reduction or a contraction, or the indirect index of a gather."""


class Storage(NamedTuple):
    """Where a tensor is materialized: in the buffer of `owner`, which is itself or a `Concat` that contains it."""

    owner: Tensor
    map_index: Callable[[Index], Index] = lambda index: index
    """Maps an index of the tensor to an index of `owner`."""

    def shift_by(self, offsets: Index) -> Storage:
        return Storage(self.owner, lambda index: self.map_index(tuple(map(operator.add, index, offsets))))


class FusionGroup:
    """What becomes one kernel. It computes `root` at each `index` of `shape`, and writes it to `storage`."""

    root: Access

    def __init__(self, storage: Storage, shape: Sequence[Dim], region: Region | None) -> None:
        self.storage = storage
        self.region = region
        self._loop_count = 0
        self.index = self.create_index(shape)
        self.loops = find_loop_indices(*self.index)
        self.row_loops: frozenset[Symbol] | None = None
        """The loops that its reductions depend on, once it has a reduction."""
        self.contractions: dict[AccessKind, Contraction] = {}

    def create_index(self, shape: Sequence[Dim]) -> Index:
        return tuple(0 if size == 1 else self.create_loop(size) for size in shape)

    def create_loop(self, extent: Dim) -> Symbol:
        self._loop_count += 1
        return _intern_loop(self._loop_count, extent)


@lru_cache(1024)
def _intern_loop(number: int, extent: Dim) -> Symbol:
    """Equal loops are one object, so lookups in the caches of symbolic arithmetic succeed on identity."""
    return Symbol(f"i{number}", extent)
