"""Schedules a program, and fuses the producers of a large tensor with its consumer so that it is read from cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel
from tenonrt_cpu.kernels.attention.generator import Attention
from tenonrt_cpu.kernels.attention.kv_cache_copy import KVCacheCopy, match_cache_append, match_kv_cache_copy
from tenonrt_cpu.kernels.attention.scheduler import compute_is_decode
from tenonrt_cpu.kernels.cache_append import CacheAppend
from tenonrt_cpu.kernels.conv.stencil import Stencil
from tenonrt_cpu.kernels.fusion.buffer_uses import count_buffer_uses
from tenonrt_cpu.kernels.fusion.conv_stencil import fuse_conv_and_stencil
from tenonrt_cpu.kernels.fusion.per_plane import fuse_per_plane
from tenonrt_cpu.kernels.fusion.step_passes import run_step_passes
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel, schedule_loop_nest
from tenonrt_cpu.kernels.scheduler import schedule_kernel
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops import Program
from tenonrt_loops.ir.extern import BindSizeParams, CacheAppendParams, ScatterParams
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, is_extern_kernel
from tenonrt_loops.ir.loop_transforms import substitute_loops

_MAX_COPY_DISTANCE = 16
"""How many kernels before an attention are searched for the copy of its KV cache."""


class _KernelPlan(NamedTuple):
    kernel: Kernel | ExternKernel
    schedules: Sequence[KernelSchedule]
    """Any staging copies, and then the kernel's own schedule."""
    read_buffers: frozenset[Buffer]

    @property
    def is_loop_nest(self) -> bool:
        return len(self.schedules) == 1 and isinstance(self.schedules[0], LoopNestKernel)


def schedule_program(program: Program, unit: VectorUnit, use_bfloat16: bool) -> list[ScheduledKernel]:
    """The program's steps. A fused schedule belongs to its last kernel, which gets the source nodes of them all."""
    plans = [
        _KernelPlan(kernel, schedule_kernel(kernel, unit, use_bfloat16), frozenset(kernel.get_read_buffers()))
        for kernel in program.kernels
    ]
    use_counts = count_buffer_uses(program.kernels)
    fused_plans: list[_KernelPlan] = []
    for plan in plans:
        schedule = plan.schedules[0]
        intermediate = fused_plans[-1].kernel.buffer if fused_plans else None
        if isinstance(schedule, Attention) and not plan.kernel.enclosing_loop:
            plan = plan._replace(schedules=[_fuse_kv_cache_copies(schedule, fused_plans, unit), *plan.schedules[1:]])
        elif intermediate and intermediate in plan.read_buffers and intermediate not in program.outputs:
            producer_count = use_counts[intermediate] - 1
            if 0 < producer_count <= len(fused_plans):
                fused = _fuse_producers(fused_plans[-producer_count:], plan, unit)
                if fused:
                    del fused_plans[-producer_count:]
                    plan = fused
        fused_plans.append(plan)
    steps = [ScheduledKernel(plan.kernel, schedule) for plan in fused_plans for schedule in plan.schedules]
    return run_step_passes(steps, program, unit, use_bfloat16)


def _fuse_producers(producers: Sequence[_KernelPlan], consumer: _KernelPlan, unit: VectorUnit) -> _KernelPlan | None:
    """`producers` and `consumer` are the only kernels that use the buffer which the last producer writes."""
    intermediate = producers[-1].kernel.buffer
    consumer_kernel = consumer.kernel
    kernels = [kernel for kernel, _, _ in producers if isinstance(kernel, Kernel) and kernel.buffer is intermediate]
    if not isinstance(consumer_kernel, Kernel) or len(kernels) < len(producers) or len(consumer.schedules) > 1:
        return None
    producer_reads = frozenset[Buffer]().union(*(producer.read_buffers for producer in producers))
    if consumer_kernel.buffer is intermediate or {intermediate, consumer_kernel.buffer} & producer_reads:
        return None
    if any(kernel.enclosing_loop is not consumer_kernel.enclosing_loop for kernel in kernels):
        return None

    specialized = [(kernel, plan.schedules) for kernel, plan in zip(kernels, producers) if not plan.is_loop_nest]
    fused: KernelSchedule | None = None
    staging_copies: list[KernelSchedule] = []
    match specialized, consumer.schedules[0]:
        case [], LoopNestKernel():
            fused = fuse_per_plane(kernels, consumer_kernel, unit)
        case [(conv_kernel, [*staging_copies, TiledGemm() as conv])], Stencil() as stencil:
            padding_kernels = [kernel for kernel in kernels if kernel is not conv_kernel]
            fused = fuse_conv_and_stencil(conv_kernel, conv, padding_kernels, consumer_kernel, stencil)
    if fused is None:
        return None
    source_nodes = dict.fromkeys(node for kernel in (*kernels, consumer_kernel) for node in kernel.source_nodes)
    fused_kernel = replace(consumer_kernel, source_nodes=tuple(source_nodes))
    return _KernelPlan(fused_kernel, [*staging_copies, fused], producer_reads | consumer.read_buffers)


def _fuse_kv_cache_copies(attention: Attention, earlier_plans: list[_KernelPlan], unit: VectorUnit) -> Attention:
    """Moves the copies into the keys and the values from `earlier_plans` to the decode path of `attention`."""
    problem = attention.problem
    is_decode = compute_is_decode(problem, attention.max_decode_queries)
    deferred_length = get_extent(problem.key) * is_decode
    if problem.qk_dot is None or is_decode == 0:
        return attention

    def fuse_copy(load: Load, channel: Symbol) -> KVCacheCopy | None:
        if problem.kernel.get_read_buffers().count(load.buffer) != 1:
            return None
        for index, plan in _find_movable_producers(load.buffer, earlier_plans):
            append = plan.schedules[0]
            if isinstance(append, CacheAppend):
                fused_copy = match_cache_append(append, load, problem.head, problem.key, channel)
                remainder = plan._replace(schedules=[replace(append, deferred_length=deferred_length)])
            else:
                assert isinstance(plan.kernel, Kernel)
                fused_copy = match_kv_cache_copy(plan.kernel, load, problem.head, problem.key, channel)
                remainder = _predicate_plan(plan, plan.kernel, 1 - is_decode, unit) if fused_copy else plan
            if fused_copy:
                earlier_plans[index] = remainder
                return fused_copy
        return None

    key_copy = fuse_copy(problem.keys, problem.qk_dot.loops[0])
    value_copy = fuse_copy(problem.values, problem.channel)
    return replace(attention, decode=replace(attention.decode, key_copy=key_copy, value_copy=value_copy))


def _predicate_plan(plan: _KernelPlan, kernel: Kernel, predicate: Dim, unit: VectorUnit) -> _KernelPlan:
    """Multiplies the extent of the innermost loop by `predicate`, which is 0 or 1 in each run."""
    loop = kernel.loops[-1]
    predicated = Symbol(loop.name, get_extent(loop) * predicate)
    kernel = substitute_loops(kernel, {loop: predicated}, {loop: [predicated]})
    return plan._replace(kernel=kernel, schedules=[] if predicate == 0 else [schedule_loop_nest(kernel, unit)])


def _find_movable_producers(buffer: Buffer, plans: Sequence[_KernelPlan]) -> Iterator[tuple[int, _KernelPlan]]:
    """The loop nests and appends in `plans` that write `buffer` and could run after all of them, with their indices."""
    later_writes: set[Buffer] = set()
    for index in reversed(range(len(plans))[-_MAX_COPY_DISTANCE:]):
        plan = plans[index]
        kernel = plan.kernel
        if buffer in plan.read_buffers or kernel.enclosing_loop or is_extern_kernel(kernel, BindSizeParams):
            return
        is_copy = is_extern_kernel(kernel, CacheAppendParams) or (isinstance(kernel, Kernel) and plan.is_loop_nest)
        if is_copy and kernel.buffer is buffer and later_writes.isdisjoint(plan.read_buffers):
            yield index, plan
        later_writes.add(kernel.buffer)
        if is_extern_kernel(kernel, CacheAppendParams) or is_extern_kernel(kernel, ScatterParams):
            later_writes.add(kernel.inputs[0])  # The update may be in place.
