"""A tensor-core GEMM of a few 16-bit rows with weights, as in decoding. It is memory-bound, and fuses any epilogue.

A block computes 16 columns of 8 rows. Its warps split the depth, and sum their results through shared memory. The
weights are the first MMA operand, so a single row wastes 7 of the instruction's 8 columns but no bandwidth.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenonrt.dims import Dim, Symbol, ceil_div
from tenonrt_cuda.codegen import mma
from tenonrt_cuda.codegen.expressions import format_cast, get_c_type
from tenonrt_cuda.codegen.mma import WARPS_PER_BLOCK, emit_clamp, emit_fragment_rows, emit_mma, load_vector
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.thread_groups import compute_grid
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, CACHE_LINE_BYTES, Grid, KernelWriter
from tenonrt_cuda.ir.packed_weights import (
    GROUP_SIZE,
    THREADS_PER_ROW,
    WEIGHTS_PER_THREAD,
    WORDS_PER_THREAD,
    PackedWeights,
)
from tenonrt_cuda.ir.values import FLOAT32, INT64
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, Reduction

_TILE_COLUMNS = mma.TILE_ROWS
_TILE_ROWS = mma.TILE_COLUMNS

_TILE_SIZE = _TILE_COLUMNS * _TILE_ROWS
_CHUNK_BYTES = 64
_DENSE_CHUNKS_IN_FLIGHT = 8
_PACKED_CHUNKS_IN_FLIGHT = 4

"""Both counts are per warp. A chunk takes 8 registers for its weights, and 4 for each group of activations."""
_PREFETCHED_BYTES_PER_COLUMN = 4096
_FLOAT16X2_ONES = "0x3c003c00u"
_FLOAT16_MAGIC_BITS = 0x6400

"""1024, the float16 with a ULP of 1. ORing a small integer into its mantissa converts that integer."""
_SPLAT_16X2 = 0x10001


@dataclass
class SkinnyGemm:
    """The reductions share their first operand. `packed` has one entry for each, or is empty for dense weights."""

    kernel: Kernel
    row: Symbol
    column: Symbol
    depth: Symbol
    packed: tuple[PackedWeights, ...]

    def get_extents(self) -> list[Dim]:
        return [ceil_div(get_extent(self.row), _TILE_ROWS) * ceil_div(get_extent(self.column), _TILE_COLUMNS)]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        return compute_grid(extents[0], BLOCK_SIZE)

    def emit(self, writer: KernelWriter) -> None:
        _SkinnyGemmEmitter(self, writer).emit()


class _Chunk(NamedTuple):
    """The registers that hold one chunk of one column's weights."""

    words: list[str]
    scales: list[str]
    zero_points: list[str]


class _SkinnyGemmEmitter:
    def __init__(self, schedule: SkinnyGemm, writer: KernelWriter) -> None:
        self.schedule = schedule
        self.writer = writer
        self.scope = CodegenScope(writer)
        self.reductions = schedule.kernel.find_reductions()
        self.weights: Sequence[PackedWeights | None] = schedule.packed or [None] * len(self.reductions)
        self.dtype = self.reductions[0].operands[0].dtype
        self.depth = get_size_hint(get_extent(schedule.depth))
        self.groups_per_chunk = schedule.packed[0].groups_per_chunk if schedule.packed else 1
        self.chunk_count = -(-self.depth // (GROUP_SIZE * self.groups_per_chunk))
        self.thread = mma.emit_thread_position(writer)
        self.row_count = self.scope.emit_dim(get_extent(schedule.row))
        self.column_count = self.scope.emit_dim(get_extent(schedule.column))
        self.row_tile_count = writer.declare_variable(INT64, f"({self.row_count} + {_TILE_ROWS - 1}) / {_TILE_ROWS}")

    def emit(self) -> None:
        writer = self.writer
        writer.min_resident_blocks = 2
        self._prefetch_first_tile()
        writer.emit_line("wait_for_previous_kernel();")
        partials = writer.declare_array(FLOAT32, len(self.reductions) * WARPS_PER_BLOCK * _TILE_SIZE, shared=True)
        with writer.emit_grid_stride_loop(self.scope.emit_dim(self.schedule.get_extents()[0])) as tile:
            first_row = writer.declare_variable(INT64, f"{tile} % {self.row_tile_count} * {_TILE_ROWS}")
            first_column = writer.declare_variable(INT64, f"{tile} / {self.row_tile_count} * {_TILE_COLUMNS}")
            row = emit_clamp(writer, f"{first_row} + {self.thread.quad}", self.row_count)
            columns = emit_fragment_rows(writer, self.thread, first_column, self.column_count)
            accumulators = self._emit_main_loop(row, columns)
            writer.emit_line("__syncthreads();")  # The previous tile's epilogue may still be reading `partials`.
            self._store_partials(partials, accumulators)
            writer.emit_line("__syncthreads();")
            self._emit_epilogue(partials, first_row, first_column)

    def _store_partials(self, partials: str, accumulators: Sequence[str]) -> None:
        """Writes this warp's accumulators to the shared array `partials`, of shape [reduction, warp, row, column]."""
        thread = self.thread
        for reduction_index, accumulator in enumerate(accumulators):
            base = f"({reduction_index * WARPS_PER_BLOCK} + {thread.warp}) * {_TILE_SIZE}"
            for index in range(4):
                offset = f"(2 * {thread.quad_lane} + {index % 2}) * {_TILE_COLUMNS} + {thread.quad} + {index // 2 * 8}"
                self.writer.emit_line(f"{partials}[{base} + {offset}] = {accumulator}[{index}];")

    def _prefetch_first_tile(self) -> None:
        """Weights do not depend on the previous kernel, so they are prefetched into the L2 cache while it finishes."""
        writer = self.writer
        first_column = f"block_index / ({self.row_tile_count} ? {self.row_tile_count} : 1) * {_TILE_COLUMNS}"
        column = emit_clamp(writer, f"{first_column} + threadIdx.x % {_TILE_COLUMNS}", self.column_count)
        stop = min(self.chunk_count * _CHUNK_BYTES, _PREFETCHED_BYTES_PER_COLUMN)
        step = BLOCK_SIZE // _TILE_COLUMNS * CACHE_LINE_BYTES
        with writer.emit_loop(f"threadIdx.x / {_TILE_COLUMNS} * {CACHE_LINE_BYTES}", stop, step) as offset:
            for reduction, packed in zip(self.reductions, self.weights):
                address = self._get_weight_address(reduction, packed, column, "0", "0")
                writer.emit_line(f"prefetch((const char*){address} + {offset});")

    def _emit_main_loop(self, row: str, columns: Sequence[str]) -> list[str]:
        """Emits the loop over this warp's chunks, and returns the accumulator of each reduction."""
        writer = self.writer
        accumulators = [writer.declare_array(FLOAT32, 4) for _ in self.reductions]
        chunks_in_flight = _PACKED_CHUNKS_IN_FLIGHT if self.schedule.packed else _DENSE_CHUNKS_IN_FLIGHT
        chunks_per_warp = -(-self.chunk_count // WARPS_PER_BLOCK)
        unroll = min(max(chunks_in_flight // len(self.reductions), 1), chunks_per_warp)
        has_chunk_tail = self.chunk_count % unroll != 0
        has_depth_tail = self.depth % (unroll * self.groups_per_chunk * GROUP_SIZE) != 0
        with writer.emit_loop(f"{self.thread.warp} * {unroll}", self.chunk_count, WARPS_PER_BLOCK * unroll) as first:
            chunks = [writer.declare_variable(INT64, f"{first} + {index}") for index in range(unroll)]
            # All weight loads are issued before the first MMA, so that their latencies overlap.
            loaded_weights = [self._load_weights(columns, chunk, has_chunk_tail) for chunk in chunks]
            for chunk, chunk_weights in zip(chunks, loaded_weights):
                groups = range(self.groups_per_chunk)
                activations = [self._load_activations(row, chunk, group, has_depth_tail) for group in groups]
                for accumulator, packed, (top, bottom) in zip(accumulators, self.weights, chunk_weights):
                    if packed:
                        self._multiply_packed(accumulator, packed, top, bottom, activations)
                    else:
                        emit_mma(writer, self.dtype, accumulator, top.words, bottom.words, activations[0])
        return accumulators

    def _load_weights(self, columns: Sequence[str], chunk: str, needs_bounds_check: bool) -> list[list[_Chunk]]:
        """Returns the registers of `chunk`, indexed by reduction and then by column."""
        condition = f"{chunk} < {self.chunk_count}" if needs_bounds_check else "true"
        chunks = []
        for reduction, packed in zip(self.reductions, self.weights):
            chunks.append([self._load_chunk(reduction, packed, column, chunk, condition) for column in columns])
        return chunks

    def _get_weight_address(
        self, reduction: Reduction, packed: PackedWeights | None, column: str, chunk: str, quad_lane: str
    ) -> str:
        if packed is None:
            k = f"({chunk} * {GROUP_SIZE} + {quad_lane} * {WEIGHTS_PER_THREAD})"
            return self._get_operand_address(reduction, 1, {self.schedule.column: column, self.schedule.depth: k})
        offset = f"(({column} * {packed.chunk_count} + {chunk}) * {THREADS_PER_ROW} + {quad_lane}) * {WORDS_PER_THREAD}"
        return f"({self.writer.buffers[packed.words]} + {offset})"

    def _get_operand_address(self, reduction: Reduction, index: int, loops: dict[Symbol, str]) -> str:
        load = reduction.operands[index]
        assert isinstance(load, Load)
        return self.scope.create_child(loops).get_address(load)

    def _load_chunk(
        self, reduction: Reduction, packed: PackedWeights | None, column: str, chunk: str, condition: str
    ) -> _Chunk:
        address = self._get_weight_address(reduction, packed, column, chunk, self.thread.quad_lane)
        words = load_vector(self.writer, "unsigned", WORDS_PER_THREAD, address, condition)
        if packed is None:
            return _Chunk(words, [], [])

        def load_block_parameter(buffer: Buffer) -> list[str]:
            offset = f"({column} * {packed.chunk_count} + {chunk}) * {packed.scales_per_chunk}"
            address = f"({self.writer.buffers[buffer]} + {offset})"
            elements = load_vector(self.writer, get_c_type(buffer.dtype), packed.scales_per_chunk, address, condition)
            return [format_cast(element, buffer.dtype, FLOAT32) for element in elements]

        scales = load_block_parameter(packed.scales)
        zero_points = load_block_parameter(packed.zero_points) if packed.zero_points else []
        return _Chunk(words, scales, zero_points)

    def _load_activations(self, row: str, chunk: str, group: int, needs_bounds_check: bool) -> list[str]:
        group_start = f"({chunk} * {self.groups_per_chunk} + {group}) * {GROUP_SIZE}"
        k = self.writer.declare_variable(INT64, f"{group_start} + {self.thread.quad_lane} * {WEIGHTS_PER_THREAD}")
        address = self._get_operand_address(self.reductions[0], 0, {self.schedule.row: row, self.schedule.depth: k})
        return load_vector(self.writer, "unsigned", 4, address, f"{k} < {self.depth}" if needs_bounds_check else "true")

    def _multiply_packed(
        self, accumulator: str, packed: PackedWeights, top: _Chunk, bottom: _Chunk, activations: Sequence[Sequence[str]]
    ) -> None:
        """Quantized weights minus their midpoint are exact in float16. Each block's sum is then scaled in float32."""
        assert self.dtype == np.float16
        writer = self.writer
        groups_per_block = packed.groups_per_chunk // packed.scales_per_chunk
        for block in range(packed.scales_per_chunk):
            block_sums = writer.declare_array(FLOAT32, 4)
            activation_sums = writer.declare_array(FLOAT32, 4)
            for group in range(block * groups_per_block, (block + 1) * groups_per_block):
                top_weights = _extract_group(packed, top.words, group)
                bottom_weights = _extract_group(packed, bottom.words, group)
                emit_mma(writer, self.dtype, block_sums, top_weights, bottom_weights, activations[group])
                if packed.zero_points:
                    ones = [_FLOAT16X2_ONES] * 4
                    emit_mma(writer, self.dtype, activation_sums, ones, ones, activations[group])
            for index, chunk in enumerate((top, top, bottom, bottom)):
                block_sum = f"{block_sums}[{index}]"
                if packed.zero_points:
                    correction = f"{packed.midpoint} - {chunk.zero_points[block]}"
                    block_sum = f"fmaf({correction}, {activation_sums}[{index}], {block_sum})"
                element = f"{accumulator}[{index}]"
                writer.emit_line(f"{element} = fmaf({block_sum}, {chunk.scales[block]}, {element});")

    def _emit_epilogue(self, partials: str, first_row: str, first_column: str) -> None:
        writer = self.writer
        row = writer.declare_variable(INT64, f"{first_row} + threadIdx.x / {_TILE_COLUMNS}")
        column = writer.declare_variable(INT64, f"{first_column} + threadIdx.x % {_TILE_COLUMNS}")
        in_bounds = f"threadIdx.x < {_TILE_SIZE} && {row} < {self.row_count} && {column} < {self.column_count}"
        with writer.emit_block(f"if ({in_bounds})"):
            results = {}
            for reduction_index, reduction in enumerate(self.reductions):
                offsets = [(reduction_index * WARPS_PER_BLOCK + warp) * _TILE_SIZE for warp in range(WARPS_PER_BLOCK)]
                warp_sums = [f"{partials}[{offset} + threadIdx.x]" for offset in offsets]
                results[reduction] = writer.declare_variable(FLOAT32, " + ".join(warp_sums))
            scope = self.scope.create_child({self.schedule.row: row, self.schedule.column: column})
            scope.create_child(results).emit_store(self.schedule.kernel)


def _extract_group(packed: PackedWeights, words: Sequence[str], group: int) -> list[str]:
    """Returns the thread's four float16 pairs of `group`, with the midpoint subtracted."""
    pairs_per_word = 16 // packed.bits
    mask = ((1 << packed.bits) - 1) * _SPLAT_16X2
    magic = _FLOAT16_MAGIC_BITS * _SPLAT_16X2
    biased_midpoint = (_FLOAT16_MAGIC_BITS + packed.midpoint) * _SPLAT_16X2
    pairs = []
    for pair_index in range(4 * group, 4 * group + 4):
        word_index, index_in_word = divmod(pair_index, pairs_per_word)
        shifted = f"{words[word_index]} >> {index_in_word * packed.bits}"
        pairs.append(f"subtract_float16x2(({shifted} & {mask:#x}u) | {magic:#x}u, {biased_midpoint:#x}u)")
    return pairs
