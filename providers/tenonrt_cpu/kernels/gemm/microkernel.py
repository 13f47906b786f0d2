"""The GEMM microkernel: an `mr` × `nr` tile of accumulators, fed by broadcasts from A and a packed panel of B.

GEMM, convolution and attention all use it. A is not packed: it is read in place, at any strides. With a `k_group`
above 1 it is the int8 microkernel (VNNI, SDOT), and the int16 and bfloat16 one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

from tenonrt.dims import Dim
from tenonrt.plugin import CACHE_LINE, DType
from tenonrt_cpu.codegen.dot_products import emit_dot_accumulate
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.kernels.gemm.prefetcher import Prefetcher
from tenonrt_cpu.kernels.gemm.tile_heights import select_height_ranges
from tenonrt_cpu.llvm.builder import FunctionBuilder, Variable
from tenonrt_cpu.llvm.freeze import emit_freeze
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import UINT8, Val
from tenonrt_cpu.target import VectorUnit

MAX_MR = 8  # Each row of A keeps its address in a general-purpose register.
_ACCUMULATORS_TO_HIDE_LATENCY = 8
_K_UNROLLS = (4, 3, 5, 7)
"""In order of preference. The odd ones are for the rows of a convolution's window."""
_STREAM_PREFETCH_DISTANCE_BYTES = 2048
_THROUGHPUT_BY_VECTORS_PER_ROW = {4: 1.0, 2: 0.92, 3: 0.88, 1: 0.55}
"""Relative to the best tile."""
_THROUGHPUT_WITH_32_REGISTERS = _THROUGHPUT_BY_VECTORS_PER_ROW | {3: 0.97}


@dataclass(frozen=True)
class RegisterTile:
    """`mr` rows of `vectors_per_row` accumulator registers, each with `lanes` elements of `dtype`."""

    dtype: DType
    mr: int
    vectors_per_row: int
    lanes: int
    k_group: int = 1
    """How many low-precision terms, adjacent in both operands, one instruction adds to an accumulator lane."""

    @property
    def nr(self) -> int:
        return self.vectors_per_row * self.lanes


def select_register_tile(
    unit: VectorUnit, dtype: DType, column_count: Dim, max_vectors_per_row: int = 4, k_group: int = 1
) -> RegisterTile:
    """The tile with the best throughput for `column_count` columns, given the padding of the last panel."""
    lanes = unit.get_lane_count(dtype)
    register_limit = unit.register_count // 8
    if k_group == 1 and dtype.kind == "f":
        register_limit += 1
    max_vectors_per_row = min(max_vectors_per_row, register_limit)
    throughputs = _THROUGHPUT_WITH_32_REGISTERS if unit.register_count == 32 else _THROUGHPUT_BY_VECTORS_PER_ROW

    def estimate_throughput(vectors_per_row: int) -> float:
        utilization = 1.0
        if isinstance(column_count, int) and column_count:
            padding = -column_count % (vectors_per_row * lanes)
            utilization = column_count / (column_count + padding)
        return throughputs[vectors_per_row] * utilization

    candidates = [
        count
        for count in _THROUGHPUT_BY_VECTORS_PER_ROW
        if count <= max_vectors_per_row and (count != 3 or k_group == 1)
    ]
    vectors_per_row = max(candidates, key=estimate_throughput)
    return RegisterTile(dtype, compute_mr(unit, vectors_per_row, k_group), vectors_per_row, lanes, k_group)


def compute_mr(unit: VectorUnit, vectors_per_row: int, k_group: int = 1) -> int:
    """The rows of accumulators that fit beside one row of the panel and a broadcast from A.

    With AVX2 and 2 vectors per row, 12 accumulators, 2 panel vectors and a broadcast use 15 of the 16 registers.
    """
    temporary_count = 1 if k_group == 1 else 2  # Without a dot product instruction, the products need a register too.
    return min(MAX_MR, (unit.register_count - vectors_per_row - temporary_count) // vectors_per_row)


class RowTiling:
    """Divides rows into tiles whose heights differ by at most 1, so that no tile is a slow remainder."""

    def __init__(
        self, mr: int, row_count: Val, static_row_count: Dim | None = None, first_row: Val | None = None
    ) -> None:
        """With a `first_row`, the rows are a part of a long range, so no microkernel is emitted for short tiles."""
        self.tile_count = row_count.ceil_div(mr)
        self._first_row = first_row
        self._min_height = row_count // self.tile_count.max(1)
        self._tall_tile_count = row_count % self.tile_count.max(1)
        if first_row is None:
            height_ranges = select_height_ranges(mr, static_row_count)
        else:
            height_ranges = [range(1, mr), range(mr, mr + 1)]
        self._min_heights = {heights[-1]: heights[0] for heights in height_ranges if heights}
        """By the height of each microkernel, that of the shortest tile that it serves."""

    def emit_first_row(self, tile_index: Val) -> Val:
        row = tile_index * self._min_height + tile_index.min(self._tall_tile_count)
        return row if self._first_row is None else row + self._first_row

    def emit_height(self, tile_index: Val) -> Val:
        return (tile_index < self._tall_tile_count).select(self._min_height + 1, self._min_height)

    def emit_height_cases(
        self, builder: FunctionBuilder, tile_index: Val, locate_row: Callable[[Val], Pointer]
    ) -> Iterator[list[Pointer]]:
        """A branch for each microkernel height, which yields the rows of A. A shorter tile repeats its last row."""
        first_row = emit_freeze(self.emit_first_row(tile_index))
        height = emit_freeze(self.emit_height(tile_index))
        for case_height in builder.emit_cases(height, list(self._min_heights)):
            min_height = self._min_heights[case_height]
            a_rows = []
            for row in range(case_height):
                clamped_row = row if row < min_height else (height - 1).min(row)
                a_rows.append(locate_row(first_row + clamped_row))
            yield a_rows


class KLoop(NamedTuple):
    """One reduction loop of a microkernel. With a `k_group` above 1, an iteration is a group."""

    trip_count: Val | int
    a_stride: Val | int
    trip_multiple: int = 1
    """A factor of a `trip_count` that is not constant."""

    def is_divisible_by(self, divisor: int) -> bool:
        return (self.trip_count if isinstance(self.trip_count, int) else self.trip_multiple) % divisor == 0


def emit_outer_k_loops(
    builder: FunctionBuilder, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop]
) -> Iterator[tuple[list[Pointer], Val]]:
    """Emits all `k_loops` but the innermost. Yields the advanced `a_rows`, and the flat k index of the inner loop."""
    a_offset = k_offset = builder.constant(0)
    with ExitStack() as open_loops:
        for loop, inner_loop in pairwise(k_loops):
            k = open_loops.enter_context(builder.loop(0, loop.trip_count))
            a_offset = a_offset + k * loop.a_stride
            k_offset = (k_offset + k) * inner_loop.trip_count
        yield [a_row + a_offset for a_row in a_rows], k_offset


def emit_unless_accumulating(builder: FunctionBuilder, accumulate: Val | bool) -> AbstractContextManager[None]:
    """The branch in which a microkernel that accumulates in memory zeroes C. A constant `accumulate` must be false."""
    return builder.emit_if(~accumulate) if isinstance(accumulate, Val) else nullcontext()


class Microkernel(Protocol):
    """Multiplies tiles of A by one `kc` × `nr` block of B."""

    def emit(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop], c: Pointer, accumulate: Val | bool) -> None:
        """`C = A @ B`, or `C += A @ B` if `accumulate`. `c` is `[mr, nr]`, and `k_loops` are outermost first."""


type _Accumulators = list[list[Variable]]
"""`[row][vector]`"""


@dataclass(eq=False, repr=False)
class PanelMicrokernel:
    """The standard microkernel. `panel` is `[k, nr]`; with a `k_group` above 1, each of its elements is a group."""

    builder: FunctionBuilder
    tile: RegisterTile
    panel: Pointer
    prefetcher: Prefetcher | None = None
    prefetches_streams: bool = False
    """Whether a tile that is too short for `prefetcher` prefetches ahead of its loads from `panel`."""

    def emit(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop], c: Pointer, accumulate: Val | bool) -> None:
        lanes = self.tile.lanes
        accumulators = self._emit_k_loops(a_rows, k_loops)
        c_vectors = [c + index * lanes for index in range(len(accumulators))]
        if accumulate is not False:
            with self.builder.emit_if(accumulate) if isinstance(accumulate, Val) else nullcontext():
                for accumulator, c_vector in zip(accumulators, c_vectors):
                    accumulator.set(accumulator.get() + c_vector.load(lanes))
        for accumulator, c_vector in zip(accumulators, c_vectors):
            c_vector.store(accumulator.get())

    def _emit_k_loops(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop]) -> list[Variable]:
        """Returns the accumulators in row-major order."""
        builder = self.builder
        tile = self.tile
        k_count, a_stride, _ = k_loops[-1]
        unroll = self._select_unroll(len(a_rows), k_loops)
        # A short tile has too few accumulators to hide the FMA latency, so the unrolled steps rotate through sets.
        set_count = max(1, min(unroll, _ACCUMULATORS_TO_HIDE_LATENCY // (len(a_rows) * tile.vectors_per_row)))
        accumulator_sets = [self._create_accumulators(len(a_rows)) for _ in range(set_count)]
        has_remainder = not k_loops[-1].is_divisible_by(unroll)
        unrolled_count = k_count // unroll * unroll if has_remainder else k_count
        is_memory_bound = set_count > 1
        step_spacing: Val | int
        if is_memory_bound:
            # Each unrolled step reads its own part of the panel: several streams get more bandwidth than one.
            step_spacing = unrolled_count // unroll
            loop_stop = unrolled_count // unroll
            loop_step = 1
        else:
            step_spacing = 1
            loop_stop = unrolled_count
            loop_step = unroll
        for a_starts, k_offset in emit_outer_k_loops(builder, a_rows, k_loops):
            b_start = self.panel + k_offset * tile.nr
            with builder.loop(0, loop_stop, loop_step) as k:
                if self.prefetcher and not is_memory_bound:
                    self.prefetcher.emit_prefetches(unroll)
                a_column = [a_start + k * a_stride for a_start in a_starts]
                b_row = b_start + k * tile.nr
                for step in range(unroll):
                    a_step = [a + a_stride * (step_spacing * step) for a in a_column] if step else a_column
                    b_step = b_row + step_spacing * (step * tile.nr)
                    self._emit_rank_1_update(a_step, b_step, accumulator_sets[step % set_count])
                    if is_memory_bound and self.prefetches_streams:
                        self._prefetch_stream(b_step)
            if has_remainder:
                with builder.loop(unrolled_count, k_count) as k:
                    a_column = [a_start + k * a_stride for a_start in a_starts]
                    self._emit_rank_1_update(a_column, b_start + k * tile.nr, accumulator_sets[0])
        return _sum_accumulator_sets(accumulator_sets)

    def _select_unroll(self, row_count: int, k_loops: Sequence[KLoop]) -> int:
        """Unrolling frees issue slots, which a hyper-thread shares. Rare heights are not worth the compile time."""
        tile = self.tile
        hides_latency = row_count * tile.vectors_per_row >= _ACCUMULATORS_TO_HIDE_LATENCY
        is_wide = tile.vectors_per_row > 2
        min_unrolled_height = tile.mr if is_wide else tile.mr - 1
        if tile.k_group > 1 or (hides_latency and row_count < min_unrolled_height):
            return 1
        for unroll in _K_UNROLLS:
            if k_loops[-1].is_divisible_by(unroll):
                return unroll
        # With a remainder loop inside an outer loop, LLVM spills the accumulators of a wide tile.
        return 1 if len(k_loops) > 1 and is_wide else _K_UNROLLS[0]

    def _prefetch_stream(self, b_row: Pointer) -> None:
        for offset in range(0, self.tile.nr * b_row.dtype.itemsize, CACHE_LINE):
            (b_row.with_dtype(UINT8) + (offset + _STREAM_PREFETCH_DISTANCE_BYTES)).prefetch()

    def _create_accumulators(self, row_count: int) -> _Accumulators:
        zero = self.builder.constant(0, self.tile.dtype, self.tile.lanes)
        return [[self.builder.variable(zero) for _ in range(self.tile.vectors_per_row)] for _ in range(row_count)]

    def _emit_rank_1_update(self, a_column: Sequence[Pointer], b_row: Pointer, accumulators: _Accumulators) -> None:
        """Loads one row of the panel, and multiplies it by a broadcast of each element of `a_column`."""
        tile = self.tile
        b_vectors = [
            emit_cast((b_row + offset).load(tile.lanes), tile.dtype) for offset in range(0, tile.nr, tile.lanes)
        ]
        for a_pointer, row_accumulators in zip(a_column, accumulators):
            a_group = a_pointer.with_dtype(tile.dtype) if tile.k_group > 1 else a_pointer
            a = emit_cast(a_group.load(), tile.dtype).splat(tile.lanes)
            for b, accumulator in zip(b_vectors, row_accumulators):
                if tile.k_group > 1:
                    accumulator.set(emit_dot_accumulate(accumulator.get(), a, b, a_pointer.dtype))
                else:
                    accumulator.set(a.fma(b, accumulator.get()))


def _sum_accumulator_sets(accumulator_sets: Sequence[_Accumulators]) -> list[Variable]:
    """Adds the other sets to the first, and returns that in row-major order."""
    first_set, *other_sets = (list(chain.from_iterable(accumulators)) for accumulators in accumulator_sets)
    for accumulator, *others in zip(first_set, *other_sets):
        accumulator.set(sum((other.get() for other in others), accumulator.get()))
    return first_set
