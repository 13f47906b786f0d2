"""The passes that fuse a program's scheduled steps, in the order in which they run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tenonrt_cpu.codegen.schedule import ScheduledKernel
from tenonrt_cpu.kernels.fusion.dynamic_quantization import fuse_dynamic_quantization
from tenonrt_cpu.kernels.fusion.gemm_chains import fuse_gemm_chains
from tenonrt_cpu.kernels.fusion.output_pieces import interleave_output_pieces
from tenonrt_cpu.kernels.fusion.per_token import fuse_per_token
from tenonrt_cpu.kernels.fusion.sibling_gemms import fuse_sibling_gemms
from tenonrt_cpu.kernels.scheduler import schedule_kernel
from tenonrt_cpu.kernels.tied_weights import share_tied_weights
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops import Program
from tenonrt_loops.ir.extern import BlockQuantizedGemmParams
from tenonrt_loops.ir.loop_ir import is_extern_kernel


def run_step_passes(
    steps: Sequence[ScheduledKernel], program: Program, unit: VectorUnit, use_bfloat16: bool
) -> list[ScheduledKernel]:
    """A pass that few programs need is imported only for those programs."""
    if any(is_extern_kernel(kernel, BlockQuantizedGemmParams) for kernel in program.kernels):
        from tenonrt_cpu.kernels.fusion.block_gemm import fuse_block_gemms

        steps = fuse_block_gemms(steps, program)
    steps = share_tied_weights(steps)
    steps = fuse_sibling_gemms(steps, program)
    steps = fuse_dynamic_quantization(steps, program, unit.get_lane_count())
    steps = fuse_gemm_chains(steps, program)
    steps = interleave_output_pieces(steps, program, unit)
    steps = fuse_per_token(steps, unit)
    if len({kernel.enclosing_loop for kernel in program.kernels} - {None}) > 1:
        from tenonrt_cpu.kernels.fusion.loop_pipeline import pipeline_loops

        steps = pipeline_loops(steps, partial(schedule_kernel, unit=unit, use_bfloat16=use_bfloat16))
    return steps
