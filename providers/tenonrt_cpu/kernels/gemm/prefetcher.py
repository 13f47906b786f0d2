"""Spreads the prefetches of the next operand over the k loop of a microkernel, so that they overlap its arithmetic."""

from __future__ import annotations

from typing import Protocol

from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.freeze import emit_freeze
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import UINT8, Val

_MIN_SHARING_TILES = 2
_MIN_TILES_FOR_FEWER_PREFETCHES = 8


class Prefetcher(Protocol):
    def emit_prefetches(self, step_count: int = 1) -> None:
        """For one iteration of the k loop, which has `step_count` unrolled steps."""


class StridedPrefetcher:
    """Prefetches one address in each iteration, `stride_bytes` after the last. It continues across microkernels."""

    def __init__(self, builder: FunctionBuilder, start: Pointer, stride_bytes: Val) -> None:
        self._start = start.with_dtype(UINT8)
        self._offset = builder.variable(0)
        self._stride_bytes = emit_freeze(stride_bytes)

    def emit_prefetches(self, step_count: int = 1) -> None:
        (self._start + self._offset.get()).prefetch()
        self._offset.set(self._offset.get() + self._stride_bytes)


class BlockPrefetcher:
    """Each of the `tile_count` tiles that use the current block of B prefetches an equal part of `next_block`.

    One step of the k loop reads `step_bytes` of the current block. A prefetch takes issue slots from the arithmetic, so
    in an unrolled loop many tiles issue fewer each.
    """

    def __init__(self, builder: FunctionBuilder, step_bytes: int, next_block: Pointer, tile_count: Val) -> None:
        self._builder = builder
        self._step_bytes = step_bytes
        self._next_block = next_block.with_dtype(UINT8)
        self._offset = builder.variable(0)
        self._constant_tile_count = tile_count.get_constant()
        self._has_few_tiles = tile_count < _MIN_TILES_FOR_FEWER_PREFETCHES
        self._share_bytes = emit_freeze(builder.constant(step_bytes).ceil_div(tile_count.max(_MIN_SHARING_TILES)))

    def emit_prefetches(self, step_count: int = 1) -> None:
        line_count = -(-step_count * self._step_bytes // CACHE_LINE)
        max_count = -(-line_count // max(self._constant_tile_count or 0, _MIN_SHARING_TILES))
        saves_issue_slots = step_count > 1 and self._constant_tile_count is None
        min_count = -(-line_count // _MIN_TILES_FOR_FEWER_PREFETCHES) if saves_issue_slots else max_count
        start = self._next_block + self._offset.get()
        self._offset.set(self._offset.get() + self._share_bytes * step_count)
        for line in range(min_count):
            (start + line * CACHE_LINE).prefetch()
        if max_count > min_count:
            with self._builder.emit_if(self._has_few_tiles):
                for line in range(min_count, max_count):
                    (start + line * CACHE_LINE).prefetch()
