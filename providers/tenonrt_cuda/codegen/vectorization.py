"""Splits a contiguous loop into vectors, so that each thread moves up to 16 bytes with one instruction."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import Dim, Symbol, get_coefficient, get_terms
from tenonrt_cuda.codegen.writer import VECTOR_BYTES
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Kernel, Load, Value
from tenonrt_loops.ir.loop_transforms import substitute_loops

MAX_LANE_COUNT = 8


def is_multiple(dim: Dim, factor: int) -> bool:
    return all(coefficient % factor == 0 for coefficient in get_terms(dim).values())


def is_aligned_vector(offset: Dim, lane: Symbol) -> bool:
    """Whether `offset` is contiguous in `lane`, and starts at a multiple of the lane count."""
    lane_count = get_extent(lane)
    assert isinstance(lane_count, int)
    return get_coefficient(offset, lane) == 1 and is_multiple(offset - lane, lane_count)


def choose_lane_count(loop: Symbol, values: Sequence[Value]) -> int:
    """Returns the widest vector that divides `loop`, sized for the narrowest of `values` and their contiguous loads."""
    element_sizes = [value.dtype.itemsize for value in values]
    for root in values:
        for value in root.walk():
            if isinstance(value, Load) and get_coefficient(value.offset, loop) == 1:
                element_sizes.append(value.dtype.itemsize)
    lane_count = min(VECTOR_BYTES // min(element_sizes), MAX_LANE_COUNT)
    while not is_multiple(get_extent(loop), lane_count):
        lane_count //= 2
    return lane_count


def split_lanes(kernel: Kernel, loop: Symbol, lane_count: int) -> tuple[Kernel, Symbol, Symbol]:
    """Splits `loop`. Returns the new kernel, the loop over vectors and the loop over their lanes."""
    vector = Symbol(f"{loop.name} vector", get_extent(loop) // lane_count)
    lane = Symbol(f"{loop.name} lane", lane_count)
    return substitute_loops(kernel, {loop: vector * lane_count + lane}, {loop: [vector, lane]}), vector, lane
