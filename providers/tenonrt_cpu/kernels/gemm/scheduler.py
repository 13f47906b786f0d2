"""Selects a GEMM's operand types, its packing and its generator."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import Dim, Symbol, ceil_div, get_coefficient, is_nonnegative, substitute
from tenonrt_cpu.codegen.float16 import BFLOAT16
from tenonrt_cpu.kernels.gemm.denormal_weights import DenormalFlushingGemm, has_negligible_denormals
from tenonrt_cpu.kernels.gemm.families import list_families, select_family
from tenonrt_cpu.kernels.gemm.float16_weights import Float16WeightGemm, find_lossless_16_bit_dtype
from tenonrt_cpu.kernels.gemm.microkernel_family import GemmProblem, MicrokernelFamily
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm, create_tiled_gemm
from tenonrt_cpu.kernels.packing import (
    IrreversiblePacking,
    PackedBuffer,
    PanelLayout,
    compute_dense_offset,
    create_packed_load,
    find_panel_layout,
)
from tenonrt_cpu.kernels.staging import Staging
from tenonrt_cpu.llvm.values import FLOAT32, INT8, INT32, UINT8, is_16_bit_float
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops import LowPrecisionSupport
from tenonrt_loops.analysis.gemm import Gemm, swap_operands
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Literal, Load, Value
from tenonrt_loops.ir.loop_transforms import replace_value, sort_loops_by_stride, substitute_loops
from tenonrt_loops.ir.ops import ElementwiseOp

_MIN_INNERMOST_INT8_K = 12
_COPIES_PER_SCATTERED_STORE = 4
_MIN_SWAPPED_COLUMNS = 256


def get_low_precision_support(unit: VectorUnit, use_bfloat16: bool) -> LowPrecisionSupport:
    """The low-precision GEMM operands that the microkernels for `unit` accept."""
    families = list_families(unit)
    int8_families = (family for family in families if family.a_dtype in (INT8, UINT8))
    int8_family = next(int8_families, MicrokernelFamily())
    multiplies_bfloat16 = any(family.a_dtype == BFLOAT16 for family in families)
    return LowPrecisionSupport(
        int8_activation_dtype=int8_family.a_dtype,
        prefers_int8=partial(int8_family.prefers_int8, unit),
        widens_int8_weights=True,
        has_float16_weights=True,
        rounded_activation_dtype=BFLOAT16 if use_bfloat16 and multiplies_bfloat16 else None,
    )


def schedule_gemm(
    kernel: Kernel, gemm: Gemm, unit: VectorUnit, staging: Staging, use_bfloat16: bool
) -> TiledGemm | None:
    """None for an int8 GEMM whose weights cannot be packed, as when they are sliced at a dynamic offset."""
    if not use_bfloat16:
        gemm = _avoid_scattered_stores(kernel, gemm)
    reduction = gemm.reduction
    column = gemm.column
    batch_loops = [loop for loop in gemm.batch if loop in gemm.right.free_indices]
    zero_point = reduction.operands[2] if len(reduction.operands) > 2 else None
    a = staging.ensure_strided(gemm.left, reduction.loops)
    k_loops = _order_k_loops(a, reduction.loops, is_int8=zero_point is not None)
    can_prepack = find_panel_layout(gemm.right, batch_loops, k_loops, column, 1) is not None
    if zero_point and not can_prepack:
        return None

    problem = GemmProblem(a.dtype, reduction.dtype, k_loops, get_extent(column), can_prepack)
    can_pad_k = can_prepack and reduction.dtype == INT32 and problem.terms_per_lane > 1
    if can_pad_k or _can_group_k(gemm, a, k_loops[-1], problem.terms_per_lane, can_prepack):
        family = select_family(unit, problem)
    else:
        family = MicrokernelFamily()
    tile = family.select_tile(unit, problem)
    k_group = tile.k_group
    k_multiple = k_group * family.groups_per_step
    if can_pad_k:
        a = _ensure_contiguous_k(a, k_loops, k_multiple if family.reads_padding else 1, staging)

    layout = find_panel_layout(gemm.right, batch_loops, k_loops, column, tile.nr)
    if layout:
        layout = dataclasses.replace(layout, k_group=k_group, k_multiple=k_multiple)
        layout = _select_storage_dtype(layout, gemm.right, use_bfloat16)
        b = create_packed_load(gemm.right, batch_loops, layout, family.create_packing(layout))
    else:
        b = staging.pack_panels(gemm.right, batch_loops, k_loops, column, tile.nr, k_group)

    result: Value = dataclasses.replace(reduction, operands=(a, b), loops=k_loops)
    if zero_point and layout:
        bias = family.activation_bias
        result = _compensate_zero_point(result, zero_point, bias, gemm.right, layout, [*batch_loops, column])
    kernel = replace_value(kernel, reduction, result)
    if k_group > 1:
        kernel = _iterate_k_groups(kernel, k_loops[-1], k_group, k_multiple)

    tiled = create_tiled_gemm(kernel, gemm.batch, gemm.rows, column, tile, kc_multiple=family.groups_per_step)
    if is_16_bit_float(b.dtype) and k_group == 1:
        return Float16WeightGemm(**vars(tiled))
    weight = gemm.right.buffer.weight
    if weight and b.dtype == FLOAT32 and has_negligible_denormals(weight.numpy()):
        return DenormalFlushingGemm(**vars(tiled))
    return family.create_generator(tiled, problem)


def _avoid_scattered_stores(kernel: Kernel, gemm: Gemm) -> Gemm:
    """Swaps the operands if A and the result are both contiguous along a row loop, as in a channels-first 1×1 Conv.

    A is then copied into panels in each run, a vector at a time, which costs less than storing single elements.
    """
    if (gemm.left.dtype, gemm.right.dtype) != (FLOAT32, FLOAT32) or len(gemm.reduction.loops) != 1:
        return gemm
    swapped = swap_operands(kernel, gemm)
    if swapped is None or gemm.left.indirect_indices or gemm.right.indirect_indices:
        return gemm
    is_contiguous = all(get_coefficient(offset, swapped.column) == 1 for offset in (kernel.offset, gemm.left.offset))
    k_count = get_size_hint(get_trip_count(gemm.reduction.loops))
    is_copy_cheaper = k_count <= _COPIES_PER_SCATTERED_STORE * get_size_hint(get_extent(gemm.column))
    is_long = get_size_hint(get_extent(swapped.column)) >= _MIN_SWAPPED_COLUMNS
    return swapped if is_contiguous and is_copy_cheaper and is_long else gemm


def _order_k_loops(a: Load, loops: Sequence[Symbol], is_int8: bool) -> tuple[Symbol, ...]:
    """By their stride in A. For int8, a long loop goes innermost: copying A costs less than padding a short loop."""

    def is_long(loop: Symbol) -> bool:
        return get_size_hint(get_extent(loop)) >= _MIN_INNERMOST_INT8_K

    k_loops = sort_loops_by_stride(loops, a.offset)
    if is_int8 and not is_long(k_loops[-1]):
        return tuple(sorted(k_loops, key=is_long))
    return k_loops


def _can_group_k(gemm: Gemm, a: Load, k: Symbol, k_group: int, can_prepack: bool) -> bool:
    """Whether A has whole, contiguous k groups, and B has A's dtype or can be packed as that."""
    if get_coefficient(a.offset, k) != 1 or get_extent(k) % k_group != 0:
        return False
    return gemm.right.dtype == gemm.left.dtype or (can_prepack and gemm.right.dtype == FLOAT32)


def _ensure_contiguous_k(a: Load, k_loops: Sequence[Symbol], k_multiple: int, staging: Staging) -> Load:
    """An integer A that is contiguous along k. The last group may read past its row, where the weights are 0."""
    reads_past_end = get_extent(k_loops[-1]) % k_multiple != 0
    can_pad_buffer = a.buffer.tail_padding is not None and not a.buffer.weight
    if get_coefficient(a.offset, k_loops[-1]) != 1:
        a = _transpose_to_channels_last(a, k_loops[-1], staging) or staging.materialize(a, k_loops)
    elif reads_past_end and not can_pad_buffer:
        a = staging.materialize(a, k_loops)
    if reads_past_end:
        a.buffer.tail_padding = max(a.buffer.tail_padding or 0, k_multiple)
    return a


def _transpose_to_channels_last(a: Load, channel: Symbol, staging: Staging) -> Load | None:
    """Copies A's buffer from `[image, channel, pixel]`, if that is smaller than a copy of each window."""
    plane_size = get_coefficient(a.offset, channel)
    if a.indirect_indices or plane_size is None or get_size_hint(plane_size) <= 0:
        return None
    image_size = plane_size * get_extent(channel)
    if get_size_hint(get_trip_count(a.free_indices)) <= get_size_hint(a.buffer.size):
        return None
    if a.buffer.size // image_size * image_size != a.buffer.size:
        return None
    image_offset: Dim = 0
    last_indices = {}
    for loop in a.free_indices - {channel}:
        stride = get_coefficient(a.offset, loop)
        if stride is None or find_loop_indices(stride) or not is_nonnegative(stride):
            return None
        if stride // image_size * image_size == stride:
            image_offset += stride * loop
        else:
            last_indices[loop] = get_extent(loop) - 1
    pixel_offset = a.offset - image_offset - plane_size * channel
    if not is_nonnegative(pixel_offset) or not is_nonnegative(plane_size - 1 - substitute(pixel_offset, last_indices)):
        return None
    image = Symbol("image", a.buffer.size // image_size)
    pixel = Symbol("pixel", plane_size)
    element = dataclasses.replace(a, offset=image * image_size + channel * plane_size + pixel)
    copy = staging.materialize(element, [pixel, channel])
    return dataclasses.replace(copy, offset=image_offset + pixel_offset * get_extent(channel) + channel)


def _iterate_k_groups(kernel: Kernel, k: Symbol, k_group: int, k_multiple: int) -> Kernel:
    """Replaces the loop `k` with one over its groups, including the padding up to `k_multiple`."""
    group = Symbol("group", ceil_div(get_extent(k), k_multiple) * (k_multiple // k_group))
    return substitute_loops(kernel, {k: group * k_group}, {k: [group]})


def _select_storage_dtype(layout: PanelLayout, b: Load, use_bfloat16: bool) -> PanelLayout:
    """Stores float32 weights in 16 bits if that is lossless, or if `use_bfloat16` allows rounding."""
    weight = b.buffer.weight
    if b.dtype != FLOAT32 or weight is None:
        return layout
    lossless_dtype = find_lossless_16_bit_dtype(weight.numpy())
    if use_bfloat16 and lossless_dtype != BFLOAT16:
        return dataclasses.replace(layout, storage_dtype=BFLOAT16, is_lossless=False)
    return dataclasses.replace(layout, storage_dtype=lossless_dtype)


@dataclass(frozen=True)
class _ColumnSums(IrreversiblePacking):
    """The sum over k of each column of B, as `[*batch, n]`."""

    layout: PanelLayout

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        view = self.layout.get_source_view(array.reshape(-1))
        k_axes = tuple(range(self.layout.batch_rank, view.ndim - 1))
        return np.ascontiguousarray(view.sum(k_axes, INT32))


def _compensate_zero_point(
    sums: Value, zero_point: Value, bias: int, b: Load, layout: PanelLayout, loops: Sequence[Symbol]
) -> Value:
    """Corrects the microkernel's `sums` of `(a - bias) * b` to those of `(a - zero_point) * b`."""
    if isinstance(zero_point, Literal) and zero_point.value == bias:
        return sums
    buffer = PackedBuffer(INT32, get_trip_count(loops), b.buffer.weight, packing=_ColumnSums(layout))
    column_sum = Load(INT32, buffer=buffer, offset=compute_dense_offset(loops))
    difference = Apply(INT32, (Literal(INT32, value=INT32.type(bias)), zero_point), op=ElementwiseOp.SUBTRACT)
    compensation = Apply(INT32, (difference, column_sum), op=ElementwiseOp.MULTIPLY)
    return Apply(INT32, (compensation, sums), op=ElementwiseOp.ADD)
