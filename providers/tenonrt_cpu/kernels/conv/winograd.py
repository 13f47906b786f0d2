"""3×3 convolutions of stride 1 by Winograd's minimal filtering, with up to four times fewer multiplications.

The input is divided into patches that each yield `output_size`² outputs. One kernel transforms the patches, a batched
GEMM multiplies each of their (`output_size` + 2)² points by the transformed filters, and a third kernel transforms the
results back and applies the epilogue. For floats, the first kernel also flags each patch with an outlier or a
non-finite value (`winograd_guard`), and a kernel before the last convolves those directly (`winograd_fallback`).
Integer convolutions are exact and need neither.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_coefficient, substitute
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.conv import winograd_small_images
from tenonrt_cpu.kernels.conv.winograd_fallback import WinogradFallback, select_fallback_tile
from tenonrt_cpu.kernels.conv.winograd_guard import ChannelScales
from tenonrt_cpu.kernels.conv.winograd_patches import TAP_COUNT, TRANSFORM_COST, WINDOW_SIZE, PatchTransform
from tenonrt_cpu.kernels.conv.winograd_transforms import (
    INTEGER_FILTER_SHIFT,
    INTERPOLATION_POINTS,
    TransformedFilters,
    WinogradInputTransform,
    WinogradOutputTransform,
)
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile, select_register_tile
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm, create_tiled_gemm
from tenonrt_cpu.kernels.packing import PackedBuffer, create_packed_load, find_panel_layout
from tenonrt_cpu.llvm.values import BOOL, FLOAT32, INT16, INT32
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.analysis.gemm import Gemm
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Dot, Kernel, Load
from tenonrt_loops.ir.loop_transforms import flatten_loops, replace_value
from tenonrt_loops.passes.low_precision import INT16_OPERAND_LIMIT

_WEIGHT_LOAD_COST = 10
"""The cost of reading one weight from memory, in multiply-adds."""


class _ConvLoops(NamedTuple):
    images: list[Symbol]
    y: Symbol
    x: Symbol
    window_y: Symbol
    window_x: Symbol
    channel: Symbol
    filter: Symbol

    def count_patches(self, output_size: int) -> int:
        """Of one image."""
        return math.prod(math.ceil(get_size_hint(get_extent(loop)) / output_size) for loop in (self.y, self.x))


class _Algorithm(NamedTuple):
    output_size: int
    transforms_filters_in_run: bool = False


def schedule_winograd(kernel: Kernel, gemm: Gemm, unit: VectorUnit) -> list[KernelSchedule] | None:
    """None unless `gemm` is a 3×3 convolution of stride 1, for which the cost model favours Winograd's algorithm."""
    loops = _match_conv_loops(gemm)
    if loops is None:
        return None
    dtype = gemm.reduction.dtype
    k_group = dtype.itemsize // gemm.left.dtype.itemsize
    tile = select_register_tile(unit, dtype, get_extent(loops.filter), k_group=k_group)
    layout = find_panel_layout(gemm.right, [], [loops.window_y, loops.window_x, loops.channel], loops.filter, tile.nr)
    if dtype == FLOAT32:
        candidate_sizes = list(INTERPOLATION_POINTS)
    else:
        candidate_sizes = [2] if _is_exact_in_int32(get_extent(loops.channel)) else []
    if layout is None:
        return None
    algorithms = [_Algorithm(size) for size in candidate_sizes]
    if dtype == FLOAT32 and _has_small_images(loops, unit):
        algorithms.append(_Algorithm(winograd_small_images.OUTPUT_SIZE, transforms_filters_in_run=True))
    algorithm = _select_algorithm(algorithms, loops)
    if algorithm is None:
        return None

    output_size = algorithm.output_size
    input_transform = _create_input_transform(gemm, loops, output_size, unit.get_lane_count() * k_group)
    output_transform = _create_output_transform(kernel, gemm, loops, output_size, unit.get_lane_count())
    weight = gemm.right.buffer.weight
    batched_gemm: KernelSchedule
    if algorithm.transforms_filters_in_run:
        batched_gemm = _create_small_image_gemm(input_transform, output_transform, gemm.right, loops)
    else:
        filters_size = math.prod(layout.shape) // TAP_COUNT * input_transform.point_count
        packing = TransformedFilters(dataclasses.replace(layout, k_group=k_group), output_size)
        filters = PackedBuffer(gemm.left.dtype, filters_size, weight, packing=packing)
        batched_gemm = _create_batched_gemm(input_transform, output_transform, filters, tile)
    if dtype != FLOAT32:
        return [input_transform, batched_gemm, output_transform]

    flags = Buffer(BOOL, input_transform.patch_count)
    input_transform.flags = output_transform.flags = flags
    scales = PackedBuffer(FLOAT32, get_extent(loops.channel), weight, packing=ChannelScales(layout))
    input_transform.channel_scale = Load(FLOAT32, buffer=scales, offset=loops.channel)
    fallback = WinogradFallback(
        patches=input_transform,
        flags=flags,
        weights=gemm.right,
        window_y=loops.window_y,
        window_x=loops.window_x,
        filter=loops.filter,
        results=output_transform.transformed,
        plane_size=output_transform.plane_size,
        tile=select_fallback_tile(unit, output_size**2),
    )
    return [input_transform, batched_gemm, fallback, output_transform]


def _match_conv_loops(gemm: Gemm) -> _ConvLoops | None:
    """Pairs each of two row loops with a reduction loop of extent 3 that has the same stride in the input."""
    k_loops = gemm.reduction.loops
    if (gemm.left.dtype, gemm.reduction.dtype) not in ((FLOAT32, FLOAT32), (INT16, INT32)):
        return None
    if gemm.batch or len(k_loops) != 3 or get_trip_count(k_loops) == 0:
        return None
    strides = {loop: get_coefficient(gemm.left.offset, loop) for loop in (*gemm.rows, *k_loops)}
    if any(stride in (None, 0) for stride in strides.values()):
        return None
    window_loops = [loop for loop in k_loops if get_extent(loop) == WINDOW_SIZE]
    pairs = [(row, window) for row in gemm.rows for window in window_loops if strides[row] == strides[window]]
    if len(pairs) != 2:
        return None
    (y, window_y), (x, window_x) = pairs
    if y == x or window_y == window_x:
        return None
    (channel,) = set(k_loops) - {window_y, window_x}
    images = [loop for loop in gemm.rows if loop not in (y, x)]
    return _ConvLoops(images, y, x, window_y, window_x, channel, gemm.column)


def _is_exact_in_int32(channel_count: Dim) -> bool:
    """Whether the channels form whole int16 pairs, and no scaled sum overflows."""
    if not isinstance(channel_count, int) or channel_count % 2 != 0:
        return False
    return (TAP_COUNT * channel_count * INT16_OPERAND_LIMIT**2) << INTEGER_FILTER_SHIFT < 2**31


def _has_small_images(loops: _ConvLoops, unit: VectorUnit) -> bool:
    """Whether `WinogradSmallImageGemm` supports the convolution."""
    if not all(isinstance(get_extent(loop), int) for loop in (loops.y, loops.x)):
        return False
    max_patch_count = winograd_small_images.compute_max_patch_count(unit.register_count)
    fits_registers = loops.count_patches(winograd_small_images.OUTPUT_SIZE) <= max_patch_count
    return fits_registers and get_extent(loops.filter) % unit.get_lane_count() == 0


def _select_algorithm(candidates: Sequence[_Algorithm], loops: _ConvLoops) -> _Algorithm | None:
    """The cheapest of `candidates`, or None if direct convolution is cheaper."""
    height, width, channel_count, filter_count = (
        get_size_hint(get_extent(loop)) for loop in (loops.y, loops.x, loops.channel, loops.filter)
    )
    direct_cost = TAP_COUNT * channel_count * filter_count * max(height * width, _WEIGHT_LOAD_COST)
    costs: dict[_Algorithm | None, int] = {None: direct_cost}
    for algorithm in candidates:
        patch_count = loops.count_patches(algorithm.output_size)
        point_count = (algorithm.output_size + WINDOW_SIZE - 1) ** 2
        if algorithm.transforms_filters_in_run:
            filter_cost = point_count * patch_count + winograd_small_images.FILTER_TRANSFORM_COST
        else:
            filter_cost = point_count * max(patch_count, _WEIGHT_LOAD_COST)
        transform_cost = point_count * patch_count * (channel_count + filter_count) * TRANSFORM_COST
        costs[algorithm] = channel_count * filter_count * filter_cost + transform_cost
    return min(costs, key=costs.__getitem__)


def _create_input_transform(gemm: Gemm, loops: _ConvLoops, output_size: int, lanes: int) -> WinogradInputTransform:
    pixel_offset = substitute(gemm.left.offset, {loops.window_y: 0, loops.window_x: 0})
    pixel = dataclasses.replace(gemm.left, offset=pixel_offset)
    transformed = Buffer(gemm.left.dtype, 0)
    kernel, image = flatten_loops(Kernel((*gemm.rows, loops.channel), transformed, 0, pixel), loops.images, "image")
    transform = WinogradInputTransform(kernel, transformed, image, loops.y, loops.x, loops.channel, output_size, lanes)
    transformed.size = transform.plane_size * transform.point_count
    return transform


def _create_output_transform(
    kernel: Kernel, gemm: Gemm, loops: _ConvLoops, output_size: int, lanes: int
) -> WinogradOutputTransform:
    transformed = Buffer(gemm.reduction.dtype, 0)
    conv_result = Load(transformed.dtype, buffer=transformed, offset=loops.filter)
    kernel, image = flatten_loops(kernel, loops.images, "image")
    kernel = replace_value(kernel, kernel.find_reductions()[0], conv_result)
    transform = WinogradOutputTransform(
        kernel, transformed, image, loops.y, loops.x, loops.filter, output_size, lanes, conv_result
    )
    transformed.size = transform.plane_size * transform.point_count
    return transform


def _create_batched_gemm(
    inputs: PatchTransform, outputs: PatchTransform, filters: PackedBuffer, tile: RegisterTile
) -> TiledGemm:
    """For each point, `[patch, channel] @ [channel, filter]`."""
    point = Symbol("point", inputs.point_count)
    patch = Symbol("patch", inputs.patch_count)
    step = Symbol("step", get_extent(inputs.channel) // tile.k_group)
    column = outputs.channel
    a_offset = point * inputs.plane_size + patch * get_extent(inputs.channel) + step * tile.k_group
    a = Load(filters.dtype, buffer=inputs.transformed, offset=a_offset)
    b = Load(filters.dtype, buffer=filters, offset=point * (filters.size // inputs.point_count))
    c_offset = point * outputs.plane_size + patch * get_extent(column) + column
    kernel = Kernel((point, patch, column), outputs.transformed, c_offset, Dot(tile.dtype, (a, b), loops=(step,)))
    return create_tiled_gemm(kernel, [point], [patch], column, tile)


def _create_small_image_gemm(
    inputs: PatchTransform, outputs: PatchTransform, weights: Load, loops: _ConvLoops
) -> KernelSchedule:
    k_loops = [loops.channel, loops.window_y, loops.window_x]
    layout = find_panel_layout(weights, [], k_loops, loops.filter, outputs.lanes)
    assert layout is not None
    taps = create_packed_load(weights, [], layout)
    return winograd_small_images.WinogradSmallImageGemm(inputs, outputs, taps, loops.count_patches(inputs.output_size))
