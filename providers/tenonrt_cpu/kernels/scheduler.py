"""Selects the generator for each kernel of the loop IR.

The generators for tree ensembles, block-quantized weights, images and transforms are imported on first use.
"""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt_cpu.codegen.epilogue import replace_divisions_by_constants
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.argsort import schedule_argsort
from tenonrt_cpu.kernels.attention.scheduler import schedule_attention
from tenonrt_cpu.kernels.byte_lookup import schedule_byte_lookup
from tenonrt_cpu.kernels.cache_append import schedule_cache_append
from tenonrt_cpu.kernels.column_rewrites import merge_short_inner_loop, split_column_reductions
from tenonrt_cpu.kernels.conv.stencil import schedule_stencil
from tenonrt_cpu.kernels.conv.winograd import schedule_winograd
from tenonrt_cpu.kernels.gemm.scheduler import schedule_gemm
from tenonrt_cpu.kernels.loop_nest import schedule_loop_nest
from tenonrt_cpu.kernels.scan import schedule_scan
from tenonrt_cpu.kernels.scatter import schedule_scatter, schedule_scatter_into_zeros
from tenonrt_cpu.kernels.sizes import schedule_size_binding
from tenonrt_cpu.kernels.staging import Staging
from tenonrt_cpu.kernels.top_k import schedule_top_k
from tenonrt_cpu.kernels.transpose import schedule_transpose
from tenonrt_cpu.kernels.true_indices import schedule_true_indices
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.analysis.attention import find_attention
from tenonrt_loops.analysis.gemm import match_gemm
from tenonrt_loops.ir.extern import (
    ArgsortParams,
    BindSizeParams,
    BlockQuantizedGemmParams,
    CacheAppendParams,
    DeterminantParams,
    ExternParams,
    FirstOccurrencesParams,
    FourierParams,
    KeyRangeParams,
    LinearAttentionParams,
    MaxRoiPoolParams,
    RoiAlignParams,
    ScanParams,
    ScatterIntoZerosParams,
    ScatterParams,
    SuppressBoxesParams,
    TopKParams,
    TreeEnsembleParams,
    TrueIndicesParams,
    WarpingPathParams,
    WeightedGatherParams,
)
from tenonrt_loops.ir.loop_ir import ExternKernel, Kernel


def schedule_kernel(kernel: Kernel | ExternKernel, unit: VectorUnit, use_bfloat16: bool) -> Sequence[KernelSchedule]:
    """The schedules that compute `kernel`: any staging copies that it needs, and then its own.

    With `use_bfloat16`, a float32 GEMM rounds its weights to bfloat16.
    """
    if isinstance(kernel, ExternKernel):
        return _schedule_extern_kernel(kernel, unit)
    kernel = replace_divisions_by_constants(kernel)
    staging = Staging()
    schedules: list[KernelSchedule]
    if find_attention(kernel):
        schedules = schedule_attention(kernel, unit, staging)
    elif gemm := match_gemm(kernel):
        winograd_schedules = schedule_winograd(kernel, gemm, unit)
        if winograd_schedules:
            return winograd_schedules
        schedules = [schedule_gemm(kernel, gemm, unit, staging, use_bfloat16) or schedule_loop_nest(kernel, unit)]
    else:
        kernel = split_column_reductions(kernel, staging)
        kernel = merge_short_inner_loop(kernel, staging)
        schedules = [_schedule_generic_kernel(kernel, unit)]
    return [*(_schedule_generic_kernel(copy, unit) for copy in staging.kernels), *schedules]


def _schedule_generic_kernel(kernel: Kernel, unit: VectorUnit) -> KernelSchedule:
    return (
        schedule_stencil(kernel, unit)
        or schedule_transpose(kernel)
        or schedule_byte_lookup(kernel, unit)
        or schedule_loop_nest(kernel, unit)
    )


def supports_extern_kernel(params: ExternParams) -> bool:
    if isinstance(params, TreeEnsembleParams):
        from tenonrt_cpu.kernels.trees.tables import supports_ensemble

        return supports_ensemble(params)
    if isinstance(params, BlockQuantizedGemmParams):
        from tenonrt_cpu.kernels.gemm.block_quantized import supports_block_layout

        return supports_block_layout(params)
    if isinstance(params, FourierParams):
        from tenonrt_cpu.kernels.fourier import supports_fourier_transform

        return supports_fourier_transform(params)
    if isinstance(params, LinearAttentionParams):
        from tenonrt_cpu.kernels.linear_attention import supports_linear_attention

        return supports_linear_attention(params)
    if isinstance(params, DeterminantParams | MaxRoiPoolParams | WeightedGatherParams):
        return True
    if isinstance(params, FirstOccurrencesParams | ScatterIntoZerosParams | WarpingPathParams):
        return True
    if isinstance(params, ArgsortParams | BindSizeParams | SuppressBoxesParams | TrueIndicesParams):
        return True
    return isinstance(
        params, CacheAppendParams | KeyRangeParams | RoiAlignParams | ScanParams | ScatterParams | TopKParams
    )


def _schedule_extern_kernel(kernel: ExternKernel, unit: VectorUnit) -> Sequence[KernelSchedule]:
    match kernel.params:
        case TreeEnsembleParams():
            from tenonrt_cpu.kernels.trees.scheduler import schedule_tree_ensemble

            return schedule_tree_ensemble(kernel, unit)
        case BlockQuantizedGemmParams():
            from tenonrt_cpu.kernels.gemm.block_quantized import schedule_block_quantized_gemm

            return schedule_block_quantized_gemm(kernel, unit)
        case RoiAlignParams():
            from tenonrt_cpu.kernels.roi_align import schedule_roi_align

            return [schedule_roi_align(kernel, unit)]
        case MaxRoiPoolParams():
            from tenonrt_cpu.kernels.max_roi_pool import schedule_max_roi_pool

            return [schedule_max_roi_pool(kernel, unit)]
        case WeightedGatherParams():
            from tenonrt_cpu.kernels.weighted_gather import schedule_weighted_gather

            return [schedule_weighted_gather(kernel, unit)]
        case FourierParams():
            from tenonrt_cpu.kernels.fourier import schedule_fourier_transform

            return [schedule_fourier_transform(kernel, unit)]
        case LinearAttentionParams():
            from tenonrt_cpu.kernels.linear_attention import schedule_linear_attention

            return [schedule_linear_attention(kernel, unit)]
        case DeterminantParams():
            from tenonrt_cpu.kernels.determinant import schedule_determinant

            return [schedule_determinant(kernel, unit)]
        case SuppressBoxesParams():
            from tenonrt_cpu.kernels.suppress_boxes import schedule_box_suppression

            return [schedule_box_suppression(kernel, unit)]
        case FirstOccurrencesParams():
            from tenonrt_cpu.kernels.first_occurrences import schedule_first_occurrences

            return [schedule_first_occurrences(kernel, unit)]
        case WarpingPathParams():
            from tenonrt_cpu.kernels.time_warping import schedule_warping_path

            return [schedule_warping_path(kernel)]
        case ScatterIntoZerosParams():
            return schedule_scatter_into_zeros(kernel, unit)
        case ArgsortParams():
            return [schedule_argsort(kernel)]
        case BindSizeParams():
            return [schedule_size_binding(kernel)]
        case TrueIndicesParams():
            return [schedule_true_indices(kernel)]
        case CacheAppendParams():
            return [schedule_cache_append(kernel, unit)]
        case ScanParams():
            return [schedule_scan(kernel, unit)]
        case ScatterParams():
            return schedule_scatter(kernel, unit)
    return [schedule_top_k(kernel, unit)]
