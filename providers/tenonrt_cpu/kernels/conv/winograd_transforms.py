"""The filter, input and output transforms of a Winograd convolution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import aligned_bytes
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.conv.winograd_guard import PatchGuard
from tenonrt_cpu.kernels.conv.winograd_patches import TAP_COUNT, WINDOW_SIZE, PatchTransform
from tenonrt_cpu.kernels.packing import IrreversiblePacking, PanelLayout
from tenonrt_cpu.llvm.values import FLOAT32, Val
from tenonrt_loops.ir.loop_ir import Load

INTERPOLATION_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""By output size, besides infinity. Those for 4 are near ±1 and exact in binary, which keeps the rounding error low."""
INTEGER_FILTER_SHIFT = 2
"""Scaled by `2**INTEGER_FILTER_SHIFT`, the transformed filters of F(2², 3²) are integers, so integer sums are exact."""


class TransformMatrices(NamedTuple):
    """Bᵀ, G and Aᵀ: `output @ ((filter @ g) * (input @ d))` correlates the data `d` with the filter `g`."""

    input: NDArray[np.float64]
    filter: NDArray[np.float64]
    output: NDArray[np.float64]


@cache
def compute_transform_matrices(output_size: int) -> TransformMatrices:
    """The Toom-Cook construction. The last row or column of each matrix is for the point at infinity."""
    points = np.array(INTERPOLATION_POINTS[output_size], np.float64)
    basis = [np.poly(np.delete(points, index)) for index in range(len(points))]  # Unnormalized Lagrange polynomials.
    norms = np.array([np.polyval(polynomial, point) for point, polynomial in zip(points, basis)])
    input_matrix = np.vstack([*(np.append(polynomial[::-1], 0) for polynomial in basis), np.poly(points)[::-1]])
    filter_matrix = np.vstack([np.vander(points, WINDOW_SIZE, increasing=True) / norms[:, None], [0, 0, 1]])
    output_matrix = np.vstack([np.vander(points, output_size, increasing=True), np.eye(output_size)[-1]]).T
    return TransformMatrices(input_matrix, filter_matrix, output_matrix)


def _emit_matrix_product(matrix: NDArray[np.float64], vector: Sequence[Val]) -> Iterator[Val]:
    """The elements of `matrix @ vector`. Each starts from a term with a coefficient of 1, if it has one."""
    for row in matrix:
        terms = [(coefficient, value) for coefficient, value in zip(row, vector) if coefficient]
        terms.sort(key=lambda term: term[0] != 1)
        coefficient, value = terms[0]
        result = value if coefficient == 1 else value * coefficient
        for coefficient, value in terms[1:]:
            result = value.fma(coefficient, result)
        yield result


@dataclass(frozen=True)
class TransformedFilters(IrreversiblePacking):
    """Transforms panels of `[window row, window column, channel, filter]` into `[point, panel, channel, nr]`."""

    layout: PanelLayout
    output_size: int

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        channel_count = self.layout.extents[2]
        panels = self.layout.pack(array).reshape(-1, TAP_COUNT, channel_count * self.layout.nr)
        matrix = compute_transform_matrices(self.output_size).filter
        matrix_2d = np.kron(matrix, matrix).astype(FLOAT32)
        dtype = FLOAT32
        if array.dtype.kind == "i":
            matrix_2d *= 1 << INTEGER_FILTER_SHIFT
            dtype = array.dtype
        point_count = len(matrix_2d)
        packed = aligned_bytes(panels.size // TAP_COUNT * point_count * dtype.itemsize).view(dtype)
        for source, target in zip(panels, packed.reshape(point_count, len(panels), -1).swapaxes(0, 1)):
            np.matmul(matrix_2d, source.astype(FLOAT32, copy=False), out=target, casting="unsafe")
        return packed


@dataclass(eq=False, repr=False)
class WinogradInputTransform(PatchTransform):
    """`Bᵀ d B` for each patch `d`: first down the columns into scratch, and then along the rows."""

    channel_scale: Load | None = None
    """The weight of each channel in the outlier test that sets `flags`."""

    def _emit_patch(self, patch: Val, scope: LoopScope, y: Val, x: Val) -> None:
        guard = None if self.channel_scale is None else PatchGuard(self, self.channel_scale, scope, y, x)
        for channels in scope.emit_overlapping_loop(self.channel, self.vector_width):
            self._emit_channels(channels, patch * scope.emit_extent(self.channel), y, x, guard)
        if guard and self.flags:
            scope.builder.buffers[self.flags][patch] = guard.emit_flag()

    def _emit_channels(self, scope: LoopScope, patch_offset: Val, y: Val, x: Val, guard: PatchGuard | None) -> None:
        builder = scope.builder
        size = self.input_size
        width = self.vector_width
        matrix = compute_transform_matrices(self.output_size).input
        intermediate = builder.allocate_scratch(self.transformed.dtype, self.point_count * width)
        plane_size = scope.emit_dim(self.plane_size)
        input_rows = [self.clamp_position(scope, self.y, y + row) for row in range(size)]
        with builder.loop(0, size) as column:
            column_scope = scope.bind({self.x: self.clamp_position(scope, self.x, x + column)})
            elements = [column_scope.bind({self.y: row}).emit_value(self.kernel.value) for row in input_rows]
            if guard:
                guard.observe_elements(elements)
            for row, value in enumerate(_emit_matrix_product(matrix, elements)):
                (intermediate + (column + row * size) * width).store(value)
        if guard:
            guard.finish_channels(scope)
        points, _, mask = scope.emit_access(self.transformed, self.channel)
        with builder.loop(0, size) as row_index:
            elements = [(intermediate + (row_index * size + index) * width).load(width) for index in range(size)]
            for index, value in enumerate(_emit_matrix_product(matrix, elements)):
                (points + (patch_offset + (row_index * size + index) * plane_size)).store(value, mask)


@dataclass(eq=False, repr=False)
class WinogradOutputTransform(PatchTransform):
    """`Aᵀ m A` for each patch `m`, followed by the kernel's epilogue."""

    conv_result: Load
    """The placeholder for the convolution in the epilogue."""

    def _emit_patch(self, patch: Val, scope: LoopScope, y: Val, x: Val) -> None:
        is_flagged = None if self.flags is None else scope.builder.buffers[self.flags][patch]
        for channels in scope.emit_overlapping_loop(self.channel, self.vector_width):
            self._emit_channels(channels, patch * scope.emit_extent(self.channel), y, x, is_flagged)

    def _emit_channels(self, scope: LoopScope, patch_offset: Val, y: Val, x: Val, is_flagged: Val | None) -> None:
        builder = scope.builder
        size = self.input_size
        width = self.vector_width
        matrix = compute_transform_matrices(self.output_size).output
        intermediate = builder.allocate_scratch(self.transformed.dtype, self.point_count * width)
        plane_size = scope.emit_dim(self.plane_size)
        points, _, mask = scope.emit_access(self.transformed, self.channel)

        def load_point(index: Val) -> Val:
            return (points + (patch_offset + index * plane_size)).load(width, mask)

        with builder.loop(0, size) as column:
            elements = [load_point(column + index * size) for index in range(size)]
            for index, value in enumerate(_emit_matrix_product(matrix, elements)):
                (intermediate + (column + index * size) * width).store(value)
        scope.hoist_invariants(self.kernel.value, excluded=self.conv_result)
        with builder.loop(0, (scope.emit_extent(self.y) - y).min(self.output_size)) as row:
            row_vectors = [intermediate + (row * size + index) * width for index in range(size)]
            outputs = list(_emit_matrix_product(matrix, [vector.load(width) for vector in row_vectors]))
            for vector, output in zip(row_vectors, outputs):
                vector.store(output if output.dtype.kind == "f" else output >> INTEGER_FILTER_SHIFT)
            output_row = row_vectors[0]
            if is_flagged is not None:  # The fallback has stored the patch's outputs as its first points.
                with builder.emit_if(is_flagged, likely=False), builder.loop(0, self.output_size) as column:
                    output = load_point(row * self.output_size + column)
                    (output_row + column * width).store(output)
            with builder.loop(0, (scope.emit_extent(self.x) - x).min(self.output_size)) as column:
                pixel = scope.bind({self.y: y + row, self.x: x + column})
                pixel.bind({self.conv_result: (output_row + column * width).load(width)}).store_result(self.kernel)
