"""The multiplications of a Winograd convolution whose images have only a few patches.

Each transformed filter would be used so rarely that reading it from memory takes longer than its multiplications. So
the 9 taps are stored, and are transformed to the 36 points in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.schedule import MULTIPLY_ADDS_PER_OPERATION
from tenonrt_cpu.kernels.conv.winograd_patches import TAP_COUNT, WINDOW_SIZE, PatchTransform
from tenonrt_cpu.kernels.conv.winograd_transforms import INTERPOLATION_POINTS, compute_transform_matrices
from tenonrt_cpu.kernels.gemm.prefetcher import BlockPrefetcher
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.freeze import OpaqueCursor
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Load

OUTPUT_SIZE = 4
FILTER_TRANSFORM_COST = 72
"""The multiply-adds that transform one filter."""
_POINTS = INTERPOLATION_POINTS[OUTPUT_SIZE]
"""The first is 0, where a polynomial is its first coefficient. At infinity, which follows them, it is its last."""
_ROW_SIZE = len(_POINTS) + 1
_RESERVED_REGISTERS = 8
_CHANNELS_PER_BLOCK = 32  # The taps of a block stay in L1 for all rows of points.


def compute_max_patch_count(register_count: int) -> int:
    """The patches of one image for which a row of points has its accumulators in registers."""
    return (register_count - _RESERVED_REGISTERS) // _ROW_SIZE


@dataclass(eq=False, repr=False)
class WinogradSmallImageGemm:
    """A work item is one image times one vector of filters. `taps` is `[vector, channel, tap, lane]`."""

    inputs: PatchTransform
    outputs: PatchTransform
    taps: Load
    patches_per_image: int

    @property
    def work(self) -> Dim:
        return self.multiply_adds // MULTIPLY_ADDS_PER_OPERATION

    @property
    def multiply_adds(self) -> Dim:
        per_filter = self.patches_per_image * _ROW_SIZE**2 + FILTER_TRANSFORM_COST
        return get_extent(self.inputs.image) * self._channel_count * self._filter_count * per_filter

    @property
    def _channel_count(self) -> int:
        return get_size_hint(get_extent(self.inputs.channel))

    @property
    def _filter_count(self) -> int:
        return get_size_hint(get_extent(self.outputs.channel))

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        lanes = self.outputs.lanes
        image_count = root.emit_extent(self.inputs.image)
        item_count = image_count * (self._filter_count // lanes)
        sum_count = _ROW_SIZE**2 * self.patches_per_image * lanes
        sums = builder.allocate_scratch(FLOAT32, sum_count)
        with builder.parallel_for(item_count, root.emit_dim(self.work) // item_count.max(1)) as work_item:
            first_patch = work_item % image_count * self.patches_per_image
            first_filter = work_item // image_count * lanes
            taps = root.emit_pointer(self.taps.buffer, self.taps.offset) + first_filter * (
                self._channel_count * TAP_COUNT
            )
            with builder.loop(0, sum_count, lanes) as offset:
                (sums + offset).store(builder.constant(0, FLOAT32, lanes))
            with builder.loop(0, self._channel_count, _CHANNELS_PER_BLOCK) as first_channel:
                channels = first_channel, (first_channel + _CHANNELS_PER_BLOCK).min(self._channel_count)
                self._emit_block(root.create_child(), taps, first_patch, channels, sums)
            self._store_results(root.create_child(), sums, first_patch, first_filter)

    def _emit_block(self, scope: LoopScope, taps: Pointer, first_patch: Val, channels: Bounds, sums: Pointer) -> None:
        """Adds the products of `channels` to `sums`, which is `[point, patch, lane]`."""
        builder = scope.builder
        lanes = self.outputs.lanes
        plane_size = scope.emit_dim(self.inputs.plane_size)
        patches = builder.buffers[self.inputs.transformed] + (first_patch * self._channel_count + channels[0])
        channel_size = TAP_COUNT * lanes
        next_block = taps + channels[1] * channel_size
        prefetcher = BlockPrefetcher(
            builder, channel_size * taps.dtype.itemsize, next_block, builder.constant(_ROW_SIZE)
        )
        positions = list(product(range(_ROW_SIZE), range(self.patches_per_image)))
        with builder.loop(0, _ROW_SIZE) as row:
            planes = [patches + (row * _ROW_SIZE + column) * plane_size for column in range(_ROW_SIZE)]
            row_sums = sums + row * (len(positions) * lanes)
            is_single_tap = row.eq(0) | row.eq(_ROW_SIZE - 1)
            for copies_taps in builder.emit_cases(is_single_tap.select(1, 0), [False, True]):
                row_point = _emit_point(builder, row)
                first_tap = taps + row.eq(0).select(0, (TAP_COUNT - WINDOW_SIZE) * lanes) if copies_taps else taps
                accumulators = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in positions]
                tap_cursor = OpaqueCursor(builder, first_tap + channels[0] * channel_size)
                plane_cursors = [OpaqueCursor(builder, plane) for plane in planes]
                with builder.loop(*channels):
                    prefetcher.emit_prefetches()
                    channel_taps = tap_cursor.advance(channel_size)
                    elements = [cursor.advance(1) for cursor in plane_cursors]
                    row_taps = _emit_filter_row(channel_taps, lanes, None if copies_taps else row_point)
                    weights = [row_taps[0], *(_emit_polynomial(row_taps, point) for point in _POINTS[1:]), row_taps[-1]]
                    for (column, patch), accumulator in zip(positions, accumulators):
                        element = elements[column][patch * self._channel_count]
                        accumulator.set(weights[column].fma(element, accumulator.get()))
                for index, accumulator in enumerate(accumulators):
                    (row_sums + index * lanes).store((row_sums + index * lanes).load(lanes) + accumulator.get())

    def _store_results(self, scope: LoopScope, sums: Pointer, first_patch: Val, first_filter: Val) -> None:
        """Applies the factor by which each row of the filter transform differs from the value of a polynomial."""
        builder = scope.builder
        lanes = self.outputs.lanes
        matrix = compute_transform_matrices(OUTPUT_SIZE).filter
        factors = [*matrix[:-1, 0], matrix[-1, -1]]
        plane_size = scope.emit_dim(self.outputs.plane_size)
        results = builder.buffers[self.outputs.transformed] + first_filter
        with builder.loop(0, self.patches_per_image) as patch:
            for point, factor in enumerate(np.kron(factors, factors)):
                total = (sums + (patch + point * self.patches_per_image) * lanes).load(lanes)
                (results + ((first_patch + patch) * self._filter_count + plane_size * point)).store(total * factor)


def _emit_point(builder: FunctionBuilder, index: Val) -> Val:
    result = builder.constant(0, FLOAT32)
    for position, point in enumerate(_POINTS):
        result = index.eq(position).select(point, result)
    return result


def _emit_filter_row(taps: Pointer, lanes: int, point: Val | None) -> list[Val]:
    """Evaluates each column of the window at `point`. Without one, the result is the window row at `taps`."""

    def load_tap(index: int) -> Val:
        return emit_cast((taps + index * lanes).load(lanes), FLOAT32)

    if point is None:
        return list(map(load_tap, range(WINDOW_SIZE)))
    columns = (list(map(load_tap, range(column, TAP_COUNT, WINDOW_SIZE))) for column in range(WINDOW_SIZE))
    return [_emit_polynomial(column, point) for column in columns]


def _emit_polynomial(coefficients: Sequence[Val], x: Val | float) -> Val:
    constant, linear, quadratic = coefficients
    return quadratic.fma(x, linear).fma(x, constant)
