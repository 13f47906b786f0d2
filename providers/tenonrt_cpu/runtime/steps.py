"""The records of a `StepTable`. A cached plan needs them, so this module must not import the compiler."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol


class Step(NamedTuple):
    words: array[int]
    """A kernel's address and its operands, as `abi` describes them, or a `JUMP`."""
    kernel_name: str
    nodes: Sequence[str] = ()
    checks: Sequence[tuple[str, str]] = ()
    """The `source_node` and the `message_template` of each `RuntimeCheck`."""
    cost: Mapping[str, Dim] = {}


class SizeBinding(NamedTuple):
    """What a run needs of a `BindSizeParams`."""

    symbol: Symbol
    upper_bound: Dim | None
    is_import: bool


class DynamicRegion(NamedTuple):
    """The memory of buffers whose sizes have unbacked symbols. A `CheckCapacity` precedes the first use of each."""

    byte_sizes: Sequence[Dim]
    address_slot: int
    capacity_slot: int
    output_index: int | None
    """None for temporaries."""
    keeps_contents: bool
    """Whether its buffers are the aliases of one allocation, which is copied when it moves."""
