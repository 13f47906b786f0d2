"""Selects GEMM kernels. With constant weights and few rows, a generated kernel is memory-bound and fuses any epilogue.

With more rows cuBLASLt is faster. Packed weights are then dequantized into a scratch buffer, one slice of columns at a
time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from tenonrt.dims import Symbol
from tenonrt_cuda.codegen.loop_nest import plan_loop_nest
from tenonrt_cuda.codegen.skinny_gemm import SkinnyGemm
from tenonrt_cuda.codegen.vectorization import MAX_LANE_COUNT, is_multiple
from tenonrt_cuda.ir.kernel_list import KernelList
from tenonrt_cuda.ir.packed_weights import GROUP_SIZE, PackedWeights, pack_weights
from tenonrt_cuda.ir.values import convert_value, load_element
from tenonrt_cuda.ir.weight_gemm import WeightGemm, get_operands, match_weight_gemm
from tenonrt_cuda.selection.extern_calls import create_generated_call, create_shape_dispatch, may_be_nonnegative
from tenonrt_cuda.selection.library_gemm import plan_library_gemm
from tenonrt_cuda.selection.operands import OperandStager, is_row_major, match_loaded_operand
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, Reduction, Value
from tenonrt_loops.ir.loop_transforms import replace_value, rewrite_values, substitute_loops

_MAX_LOOP_NEST_ROWS = 4
_MAX_DENSE_SKINNY_ROWS = 16
_MAX_PACKED_SKINNY_ROWS = 64
_SCRATCH_BYTES = 32 << 20
"""The size of the buffer for dequantized weights. It fits in the L2 cache of a large GPU."""
_COLUMN_ALIGNMENT = 128


def select_gemm_kernels(
    kernel: Kernel, dequantizers: Mapping[Buffer, ExternKernel], *, has_tensor_cores: bool
) -> KernelList:
    """Returns `[kernel]` if it is not a GEMM. `dequantizers` is the result of `find_dequantizers`."""
    gemm = match_weight_gemm(kernel, dequantizers)
    if gemm is None:
        return plan_library_gemm(kernel)
    is_quantized = gemm.weights[0].buffer in dequantizers
    if is_quantized and not gemm.has_row_major_weights():
        return plan_library_gemm(kernel)
    stager = OperandStager(gemm.kernel)
    packed: dict[Buffer, PackedWeights] = {}
    if is_quantized:
        for load in gemm.weights:
            packed[load.buffer], packing_kernels = pack_weights(dequantizers[load.buffer])
            stager.prologue_kernels += packing_kernels
    gemm = _stage_operands(gemm, stager, is_quantized)

    small_gemm, max_rows = _plan_small_gemm(gemm, packed, has_tensor_cores)
    row_count = get_extent(gemm.row)
    large_gemm = _plan_large_gemm(gemm, packed) if may_be_nonnegative([row_count - max_rows - 1]) else []
    dispatch = create_shape_dispatch([max_rows - row_count], [small_gemm], large_gemm, gemm.kernel)
    return [*stager.prologue_kernels, *dispatch]


def _stage_operands(gemm: WeightGemm, stager: OperandStager, is_quantized: bool) -> WeightGemm:
    """Gives all operands one dtype, and makes them contiguous in depth. Weights are transposed once, at load time."""
    dtype = gemm.left.dtype
    if not is_quantized and dtype != gemm.weights[0].dtype:
        dtype = gemm.kernel.find_reductions()[0].dtype
    alignment = MAX_LANE_COUNT if is_multiple(get_extent(gemm.depth), GROUP_SIZE) else 1

    def stage_load(load: Load, loop: Symbol) -> Load:
        is_aligned = is_multiple(load.offset - gemm.depth, alignment)
        operand = match_loaded_operand(load, (loop, gemm.depth), dtype)
        if is_aligned and operand and is_row_major(operand):
            return load
        return stager.copy_operand(load, (loop, gemm.depth), dtype)

    staged_left = stage_load(gemm.left, gemm.row)

    def replace_operands(value: Value) -> Value:
        if not isinstance(value, Reduction):
            return value
        _, weights = get_operands(value)
        staged_weights = weights if is_quantized else stage_load(weights, gemm.column)
        return dataclasses.replace(value, operands=(staged_left, staged_weights))

    kernel = dataclasses.replace(gemm.kernel, value=rewrite_values(gemm.kernel.value, replace_operands))
    return gemm._replace(kernel=kernel)


def _plan_small_gemm(
    gemm: WeightGemm, packed: Mapping[Buffer, PackedWeights], has_tensor_cores: bool
) -> tuple[ExternKernel, int]:
    """Returns a generated kernel that dequantizes in registers, and the maximum row count for which it is used."""

    def dequantize_load(value: Value) -> Value:
        if isinstance(value, Load) and value.buffer in packed:
            return packed[value.buffer].dequantize_element(gemm.column, gemm.depth)
        return value

    fused = dataclasses.replace(gemm.kernel, value=rewrite_values(gemm.kernel.value, dequantize_load))
    mma_dtypes = {np.dtype(np.float16)} if packed else FLOAT16_DTYPES
    if has_tensor_cores and gemm.left.dtype in mma_dtypes and is_multiple(get_extent(gemm.depth), GROUP_SIZE):
        schedule = SkinnyGemm(fused, gemm.row, gemm.column, gemm.depth, tuple(packed.values()))
        max_rows = _MAX_PACKED_SKINNY_ROWS if packed else _MAX_DENSE_SKINNY_ROWS
        return create_generated_call(schedule), max_rows
    return create_generated_call(plan_loop_nest(fused)), _MAX_LOOP_NEST_ROWS


def _plan_large_gemm(gemm: WeightGemm, packed: Mapping[Buffer, PackedWeights]) -> KernelList:
    gemm_kernels, epilogue_kernels = _split_reductions(gemm)
    kernels: KernelList = []
    if not packed:
        for kernel in gemm_kernels:
            kernels += plan_library_gemm(kernel)
        return [*kernels, *epilogue_kernels]
    dtype = gemm.left.dtype
    depth = get_size_hint(get_extent(gemm.depth))
    column_count = get_size_hint(get_extent(gemm.column))
    slice_width = max(_SCRATCH_BYTES // (depth * dtype.itemsize * _COLUMN_ALIGNMENT), 1) * _COLUMN_ALIGNMENT
    scratch = Buffer(dtype, min(slice_width, column_count) * depth)
    for kernel in gemm_kernels:
        weights = packed[_get_weight_load(kernel).buffer]
        for start in range(0, column_count, slice_width):
            columns = range(start, min(start + slice_width, column_count))
            kernels += _plan_column_slice(gemm._replace(kernel=kernel), weights, columns, scratch)
    kernels += epilogue_kernels
    return [dataclasses.replace(kernel, enclosing_loop=gemm.kernel.enclosing_loop) for kernel in kernels]


def _plan_column_slice(gemm: WeightGemm, weights: PackedWeights, columns: range, scratch: Buffer) -> KernelList:
    """Dequantizes `columns` of `weights` into `scratch`, and multiplies by them with cuBLASLt."""
    column = Symbol("column in slice", len(columns))
    scratch_load = load_element(scratch, column * get_extent(gemm.depth) + gemm.depth)
    value = convert_value(weights.dequantize_element(columns.start + column, gemm.depth), scratch.dtype)
    dequantize_kernel = Kernel((column, gemm.depth), scratch, scratch_load.offset, value, gemm.kernel.source_nodes)
    slice_kernel = substitute_loops(gemm.kernel, {gemm.column: columns.start + column}, {gemm.column: [column]})
    slice_kernel = replace_value(slice_kernel, _get_weight_load(slice_kernel), scratch_load)
    return [create_generated_call(plan_loop_nest(dequantize_kernel)), *plan_library_gemm(slice_kernel)]


def _get_weight_load(kernel: Kernel) -> Load:
    return get_operands(kernel.find_reductions()[0])[1]


def _split_reductions(gemm: WeightGemm) -> tuple[list[Kernel], list[Kernel]]:
    """Returns one kernel for each reduction, as cuBLASLt requires, and the epilogue kernel if there are several."""
    kernel = gemm.kernel
    reductions = kernel.find_reductions()
    if len(reductions) == 1:
        return [kernel], []
    dtype = gemm.left.dtype if gemm.left.dtype == kernel.buffer.dtype else reductions[0].dtype
    offset = gemm.row * get_extent(gemm.column) + gemm.column
    gemm_kernels = []
    results: dict[Value, Value] = {}
    for reduction in reductions:
        buffer = Buffer(dtype, get_extent(gemm.row) * get_extent(gemm.column))
        gemm_kernels.append(
            dataclasses.replace(kernel, buffer=buffer, offset=offset, value=convert_value(reduction, dtype))
        )
        results[reduction] = convert_value(load_element(buffer, offset), reduction.dtype)
    epilogue = rewrite_values(kernel.value, lambda value: results.get(value, value))
    return gemm_kernels, [dataclasses.replace(kernel, value=epilogue)]
