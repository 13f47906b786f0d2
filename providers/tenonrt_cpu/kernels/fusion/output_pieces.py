"""Interleaves the kernels that write the pieces of a padded or concatenated output, one plane at a time.

Run in turn, each would load every cache line that it shares with the others. They write disjoint elements, so any
order is valid.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from tenonrt.dims import Symbol
from tenonrt_cpu.codegen.fused_steps import merge_source_nodes
from tenonrt_cpu.codegen.schedule import ScheduledKernel
from tenonrt_cpu.kernels.fusion.per_plane import compute_plane_size, substitute_plane
from tenonrt_cpu.kernels.fusion.tile_fusion import LoopNestStage, TileFusion
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel, schedule_loop_nest
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.indexing import get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Program

_MAX_PIECE_COUNT = 8


def interleave_output_pieces(
    steps: Sequence[ScheduledKernel], program: Program, unit: VectorUnit
) -> list[ScheduledKernel]:
    outputs = set(program.outputs)
    fused_steps: list[ScheduledKernel] = []
    for buffer, group in groupby(steps, _find_piece_buffer):
        group_steps = list(group)
        is_candidate = buffer in outputs and 1 < len(group_steps) <= _MAX_PIECE_COUNT
        fused = _interleave_steps(group_steps, unit) if is_candidate else None
        fused_steps += [fused] if fused else group_steps
    return fused_steps


def _find_piece_buffer(step: ScheduledKernel) -> Buffer | None:
    """The buffer that `step` writes, if it is an elementwise loop nest that can be scheduled again from its kernel."""
    kernel, schedule = step
    if not isinstance(kernel, Kernel) or not isinstance(schedule, LoopNestKernel):
        return None
    read_buffers = set(kernel.get_read_buffers())
    if kernel.enclosing_loop or kernel.find_reductions() or kernel.buffer in read_buffers:
        return None
    has_same_buffers = schedule.kernel.buffer is kernel.buffer and {*schedule.kernel.get_read_buffers()} == read_buffers
    has_same_iterations = get_trip_count(schedule.kernel.loops) == get_trip_count(kernel.loops)
    return kernel.buffer if has_same_buffers and has_same_iterations else None


def _interleave_steps(steps: Sequence[ScheduledKernel], unit: VectorUnit) -> ScheduledKernel | None:
    """The largest plane that fits is used."""
    kernels = [step.kernel for step in steps if isinstance(step.kernel, Kernel)]
    first = kernels[0]
    for depth in range(1, len(first.loops)):
        plane_count = get_trip_count(first.loops[:depth])
        if compute_plane_size(first.buffer, plane_count) is None:
            continue
        plane = Symbol("plane", plane_count)
        pieces = [substitute_plane(kernel, plane) for kernel in kernels]
        if all(pieces):
            stages = tuple(LoopNestStage(schedule_loop_nest(piece, unit), plane) for piece in pieces if piece)
            fused_kernel = replace(kernels[-1], source_nodes=merge_source_nodes(steps))
            return ScheduledKernel(fused_kernel, TileFusion(stages, (), 1, plane_count, max_tile_rows=1))
    return None
