"""An exact int8 microkernel for x86 without VNNI, where PMADDUBSW sums pairs of products in int16.

A segment is four k steps (16 terms) that accumulate in int16, before one widening to int32. The int16 sums wrap, but
they start at -128 times the sum of their weights, so they end as the sum of `(a - 128) * w`. That fits in int16 if the
absolute weights of a lane add up to at most 255. Packing proves this for every segment, and that no pair can saturate.
A segment that fails is split: it is stored as several records, whose weights add up to its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import CACHE_LINE, aligned_bytes
from tenonrt_cpu.codegen.dot_products import emit_pmaddubsw, emit_widening_pair_sum
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.microkernel import (
    MAX_MR,
    KLoop,
    Microkernel,
    RegisterTile,
    emit_outer_k_loops,
    emit_unless_accumulating,
)
from tenonrt_cpu.kernels.gemm.microkernel_family import DotProductFamily, GemmProblem
from tenonrt_cpu.kernels.gemm.prefetcher import BlockPrefetcher, Prefetcher
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.packing import PackedBuffer, PanelLayout
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT16, INT32, INT64, Val
from tenonrt_cpu.target import VectorUnit

STEPS_PER_SEGMENT = 4
ACTIVATION_BIAS = 128
_K_GROUP = 4
_SEGMENT_TERMS = STEPS_PER_SEGMENT * _K_GROUP
_RECORD_ROWS = STEPS_PER_SEGMENT + 1
_MAX_ABSOLUTE_LANE_SUM = 255
_MAX_PAIR_SUM = 128
_SAMPLED_SEGMENT_COUNT = 256
_MAX_SPLIT_FRACTION = 0.4
"""If a larger fraction of the segments is split, int16 operands are faster."""


def _sum_int16_lanes(segments: NDArray[Any]) -> NDArray[np.int16]:
    """Sums `[segment, step, byte]` over the steps and over each pair of bytes."""
    sums = segments.sum(1, dtype=INT16)
    return sums[:, ::2] + sums[:, 1::2]


def _may_overflow(segments: NDArray[np.int8]) -> Any:
    """For each segment, whether some activations would overflow its int16 sums or saturate a PMADDUBSW."""
    magnitudes = np.abs(segments).view(np.uint8)
    may_overflow = (_sum_int16_lanes(magnitudes) > _MAX_ABSOLUTE_LANE_SUM).any(1)
    if magnitudes.max(initial=0) > _MAX_PAIR_SUM // 2:
        pair_sums = segments[..., ::2].astype(INT16) + segments[..., 1::2]
        may_overflow |= (np.abs(pair_sums) > _MAX_PAIR_SUM).any((1, 2))
    return may_overflow


def has_few_split_segments(nr: int, weights: NDArray[np.int8]) -> bool:
    """An estimate from a sample of `weights`, taken in storage order and not in packed order."""
    segment_size = _SEGMENT_TERMS * nr
    if weights.size < segment_size:
        flat = np.resize(weights, segment_size)
    else:
        flat = weights.reshape(-1)[: weights.size // segment_size * segment_size]
    segments = flat.reshape(-1, STEPS_PER_SEGMENT, _K_GROUP * nr)
    sample_stride = -(-len(segments) // _SAMPLED_SEGMENT_COUNT)
    return bool(_may_overflow(segments[::sample_stride]).mean() <= _MAX_SPLIT_FRACTION)


def _split_weights(segments: NDArray[np.int8], part_counts: NDArray[Any], part_indices: Any) -> NDArray[np.int8]:
    """One part of each segment, divided into `part_counts` parts that add up to it. Part 0 is the largest."""
    counts = np.reshape(part_counts, (-1, 1, 1)).astype(INT16)
    indices = np.reshape(part_indices, (-1, 1, 1)).astype(INT16)
    magnitudes = (np.abs(segments.astype(INT16)) + counts - 1 - indices) // counts
    return (np.sign(segments) * magnitudes).astype(np.int8)


def _count_records(segments: NDArray[np.int8]) -> NDArray[np.int32]:
    """For each segment, the fewest parts of which none may overflow."""
    record_counts = np.ones(len(segments), INT32)
    overflowing = np.flatnonzero(_may_overflow(segments))
    while overflowing.size:
        record_counts[overflowing] += 1
        largest_parts = _split_weights(segments[overflowing], record_counts[overflowing], 0)
        overflowing = overflowing[_may_overflow(largest_parts)]
    return record_counts


def _compute_header_words(segment_count: int) -> int:
    """The header is padded, so that the records start at a cache line."""
    word_count = segment_count + 1
    return word_count + -word_count % (CACHE_LINE // INT32.itemsize)


@dataclass(frozen=True)
class SegmentPacking:
    """Packs weights in three sections of int32 words.

    1. The header: the index of each segment's first record, and then the record count.
    2. The records, each `[5, nr]`: four k steps of a panel, and the initial values of the int16 accumulators.
    3. The index of each record's segment.
    """

    layout: PanelLayout

    @property
    def segment_count(self) -> int:
        return math.prod(self.layout.shape) // (_SEGMENT_TERMS * self.layout.nr)

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        segments = self.layout.pack(array).reshape(self.segment_count, STEPS_PER_SEGMENT, -1)
        record_counts = _count_records(segments)
        header = np.append(0, record_counts.cumsum())
        record_segments = np.arange(self.segment_count).repeat(record_counts)
        words_per_record = _RECORD_ROWS * self.layout.nr + 1
        word_count = _compute_header_words(self.segment_count) + len(record_segments) * words_per_record
        packed = aligned_bytes(word_count * INT32.itemsize).view(INT32)
        packed[: len(header)] = header
        packed[-len(record_segments) :] = record_segments

        records = self._get_records(packed)
        weights = records[:, :-1]
        weights[...] = segments[record_segments]
        split_records = np.flatnonzero(record_counts[record_segments] > 1)
        split_segments = record_segments[split_records]
        part_indices = split_records - header[split_segments]
        weights[split_records] = _split_weights(segments[split_segments], record_counts[split_segments], part_indices)
        records[:, -1].view(INT16)[...] = _sum_int16_lanes(weights) * -ACTIVATION_BIAS
        return packed

    def keeps_all(self, size: int) -> bool:
        return self.layout.keeps_all(size)

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        first_records = packed[: self.segment_count]
        segments = np.add.reduceat(self._get_records(packed)[:, :-1], first_records, dtype=np.int8)
        return self.layout.unpack(segments.reshape(-1), size)

    def _get_records(self, packed: NDArray[Any]) -> NDArray[np.int8]:
        """`[record, row, byte]`"""
        record_count = packed[self.segment_count]
        words = packed[_compute_header_words(self.segment_count) : -record_count]
        return words.view(np.int8).reshape(record_count, _RECORD_ROWS, -1)


class PmaddubswFamily(DotProductFamily):
    activation_bias = ACTIVATION_BIAS
    groups_per_step = STEPS_PER_SEGMENT

    def prefers_int8(self, unit: VectorUnit, weights: NDArray[np.int8]) -> bool:
        max_nr = unit.register_count // 8 * unit.get_lane_count()
        return has_few_split_segments(max_nr, weights)

    def select_tile(self, unit: VectorUnit, problem: GemmProblem) -> RegisterTile:
        return replace(super().select_tile(unit, problem), mr=MAX_MR)  # Its accumulators are in memory.

    def create_packing(self, layout: PanelLayout) -> SegmentPacking:
        return SegmentPacking(layout)

    def create_generator(self, gemm: TiledGemm, problem: GemmProblem) -> TiledGemm:
        weights = gemm.b.buffer
        assert isinstance(weights, PackedBuffer) and isinstance(weights.packing, SegmentPacking)
        return Int16AccumulateGemm(**vars(gemm), segment_count=weights.packing.segment_count)


@dataclass(eq=False, repr=False)
class Int16AccumulateGemm(TiledGemm):
    """An int8 GEMM whose B is packed by `SegmentPacking`."""

    segment_count: int

    def _prepare_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> Microkernel:
        builder = scope.builder
        record_words = _RECORD_ROWS * self.tile.nr
        header = builder.buffers[self.b.buffer].with_dtype(INT32)
        records = header + _compute_header_words(self.segment_count)
        batch_first_row = scope.emit_dim(self.b.offset) // (_K_GROUP * self.tile.nr)
        first_segment = (batch_first_row + first_b_row) // STEPS_PER_SEGMENT
        next_block = records + header[first_segment + b_row_count // STEPS_PER_SEGMENT].to(INT64) * record_words
        prefetcher = BlockPrefetcher(builder, record_words * INT32.itemsize, next_block, tile_count)
        record_segments = records + header[self.segment_count].to(INT64) * record_words
        return _Int16AccumulateMicrokernel(
            builder, self.tile, header, records, record_segments, first_segment, prefetcher
        )


@dataclass(eq=False, repr=False)
class _Int16AccumulateMicrokernel:
    """One record stays in registers while the rows of A pass, so the int32 accumulators are in memory."""

    builder: FunctionBuilder
    tile: RegisterTile
    header: Pointer
    records: Pointer
    record_segments: Pointer
    first_segment: Val
    prefetcher: Prefetcher

    def emit(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop], c: Pointer, accumulate: Val | bool) -> None:
        builder = self.builder
        tile = self.tile
        c_vectors = [c + offset for offset in range(0, len(a_rows) * tile.nr, tile.lanes)]
        c_rows = c_vectors[:: tile.vectors_per_row]
        with emit_unless_accumulating(builder, accumulate):
            for c_vector in c_vectors:
                c_vector.store(builder.constant(0, INT32, tile.lanes))
        for a_starts, k_offset in emit_outer_k_loops(builder, a_rows, k_loops):
            segment = self.first_segment + k_offset // STEPS_PER_SEGMENT
            a_bases = [a_start + segment * -_SEGMENT_TERMS for a_start in a_starts]  # Where segment 0 would start.
            first_record = self.header[segment].to(INT64)
            stop_record = self.header[segment + k_loops[-1].trip_count // STEPS_PER_SEGMENT].to(INT64)
            with builder.loop(first_record, stop_record) as record:
                self.prefetcher.emit_prefetches()
                a_offset = self.record_segments[record].to(INT64) * _SEGMENT_TERMS
                *b_steps, initial_sums = self._load_record(record)
                for a_base, c_row in zip(a_bases, c_rows):
                    sums = _emit_segment_sums((a_base + a_offset).with_dtype(INT32), b_steps, initial_sums)
                    for index, int16_sums in enumerate(sums):
                        c_vector = c_row + index * tile.lanes
                        c_vector.store(c_vector.load(tile.lanes) + emit_widening_pair_sum(int16_sums))

    def _load_record(self, record: Val) -> list[list[Val]]:
        """`[row][vector]`"""
        tile = self.tile
        start = self.records + record * (_RECORD_ROWS * tile.nr)
        columns = range(0, tile.nr, tile.lanes)
        return [
            [(start + row * tile.nr + column).load(tile.lanes) for column in columns] for row in range(_RECORD_ROWS)
        ]


def _emit_segment_sums(a_groups: Pointer, b_steps: Sequence[Sequence[Val]], initial_sums: Sequence[Val]) -> list[Val]:
    """The int16 sums of one row of A over one record."""
    sums = [initial.bitcast(INT16) for initial in initial_sums]
    for step, b_vectors in enumerate(b_steps):
        a = a_groups[step].splat(b_vectors[0].lanes)
        sums = [partial_sum + emit_pmaddubsw(a, b) for partial_sum, b in zip(sums, b_vectors)]
    return sums
