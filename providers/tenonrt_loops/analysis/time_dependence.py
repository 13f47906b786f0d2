"""Dependences between kernels that advance along one time axis, as the layers of a recurrent network do."""

from __future__ import annotations

from collections.abc import Iterator

from tenonrt.dims import Dim, Symbol, get_coefficient, is_nonnegative, substitute
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent
from tenonrt_loops.ir.loop_ir import Kernel
from tenonrt_loops.ir.loop_transforms import substitute_loops


def list_time_loops(kernel: Kernel, step_count: Dim) -> Iterator[tuple[Symbol, Dim]]:
    """Each loop of `kernel` whose extent is a multiple of `step_count`, with its iterations for each time step."""
    for loop in kernel.loops:
        factor = get_extent(loop) // step_count
        if factor * step_count == get_extent(loop) and factor != 0:
            yield loop, factor


def restrict_loop(kernel: Kernel, loop: Symbol, start: Dim, extent: Dim) -> Kernel:
    """`kernel` for `extent` iterations of `loop`, from `start`."""
    restricted = Symbol(f"{loop.name}r", extent)
    return substitute_loops(kernel, {loop: start + restricted}, {loop: [restricted]})


def is_causal(producer: Kernel, consumer: Kernel, time: Symbol) -> bool:
    """Whether `consumer` at `time` provably reads nothing that `producer` stores at a later value of `time`."""
    stride = _find_nonnegative_stride(producer.offset, time)
    if stride is None:
        return False
    first_store = _find_extreme_offset(producer.offset, is_maximum=False)
    if first_store is None:
        return False
    for load in consumer.find_loads():
        if load.buffer is producer.buffer:
            last_load = None if load.indirect_indices else _find_extreme_offset(load.offset, is_maximum=True)
            if last_load is None or not is_nonnegative(first_store + stride - last_load - 1):
                return False
    return True


def _find_nonnegative_stride(offset: Dim, index: Symbol) -> Dim | None:
    stride = get_coefficient(offset, index)
    if stride is None or find_loop_indices(stride) or not is_nonnegative(stride):
        return None
    return stride


def _find_extreme_offset(offset: Dim, is_maximum: bool) -> Dim | None:
    """The bound of `offset` over its loops. None unless it is affine and non-decreasing in each of them."""
    loops = find_loop_indices(offset)
    if any(_find_nonnegative_stride(offset, loop) is None for loop in loops):
        return None
    return substitute(offset, {loop: get_extent(loop) - 1 if is_maximum else 0 for loop in loops})
