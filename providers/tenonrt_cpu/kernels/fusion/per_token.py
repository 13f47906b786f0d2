"""Fuses the appends to KV caches with the loop nests around them, such as rotary embeddings and head norms.

Consecutive steps become one if each token's share of them reads, of their results, only that token's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_coefficient, total
from tenonrt_cpu.codegen.epilogue import replace_divisions_by_constants
from tenonrt_cpu.codegen.fused_steps import merge_source_nodes
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.parallel_tasks import ParallelTask, emit_parallel_tasks
from tenonrt_cpu.codegen.schedule import ScheduledKernel
from tenonrt_cpu.kernels.cache_append import CacheAppend
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel, schedule_loop_nest
from tenonrt_cpu.llvm.values import Val
from tenonrt_cpu.target import GRAIN_SIZE, VectorUnit
from tenonrt_loops.ir.indexing import get_extent, get_trip_count, unravel_index
from tenonrt_loops.ir.kernel_template import TEMPLATE_CACHE_SIZE, KernelTemplate, abstract_kernel, abstract_result
from tenonrt_loops.ir.loop_ir import Buffer, Kernel
from tenonrt_loops.ir.loop_transforms import substitute_loops
from tenonrt_loops.passes.cache_updates import has_runtime_check

_MAX_STAGE_COUNT = 16
_MAX_TOKEN_WORK = 4 * GRAIN_SIZE
"""Of one loop nest. A larger one is worth dividing among threads even for a single token."""


@dataclass(eq=False, repr=False)
class PerTokenFusion:
    """A work item runs all `stages` for one `token`, or is a block of an append's other slots."""

    stages: tuple[LoopNestKernel | CacheAppend, ...]
    token: Symbol

    @property
    def work(self) -> Dim:
        loop_nest_work = total(stage.work for stage in self.stages if isinstance(stage, LoopNestKernel))
        return get_extent(self.token) * loop_nest_work + total(append.work for append in self._appends)

    @property
    def _appends(self) -> list[CacheAppend]:
        return [stage for stage in self.stages if isinstance(stage, CacheAppend)]

    def emit(self, builder: KernelBuilder) -> None:
        def emit_token(token: Val) -> None:
            builder.sizes[self.token] = token
            for stage in self.stages:
                if isinstance(stage, CacheAppend):
                    stage.emit_token(builder, token)
                else:
                    stage.emit(builder)
            del builder.sizes[self.token]

        root = LoopScope(builder)
        token_count = root.emit_extent(self.token)
        token_work = total(stage.token_work if isinstance(stage, CacheAppend) else stage.work for stage in self.stages)
        tokens = ParallelTask(token_count, token_count * root.emit_dim(token_work), emit_token)
        emit_parallel_tasks(builder, [tokens, *(append.create_other_slots_task(builder) for append in self._appends)])


class _Stage(NamedTuple):
    schedule: LoopNestKernel | CacheAppend
    written_buffers: set[Buffer]
    used_buffers: set[Buffer]
    """Those that it reads or writes."""
    nonlocal_buffers: set[Buffer]
    """Those of which a token may access another token's part."""

    def conflicts_with(self, other: _Stage) -> bool:
        dependencies = (self.written_buffers & other.used_buffers) | (other.written_buffers & self.used_buffers)
        return not dependencies.isdisjoint(self.nonlocal_buffers | other.nonlocal_buffers)


def fuse_per_token(steps: Sequence[ScheduledKernel], unit: VectorUnit) -> list[ScheduledKernel]:
    """Grows a group of steps around each append, first backward and then forward."""
    step_counts = Counter(step.kernel for step in steps)
    pending = list(reversed(steps))
    finished: list[ScheduledKernel] = []
    while pending:
        anchor = pending.pop()
        if not isinstance(anchor.schedule, CacheAppend):
            finished.append(anchor)
            continue
        token = Symbol("token", anchor.schedule.token_count)
        group = [(anchor, _create_append_stage(anchor.schedule))]
        for neighbors in (finished, pending):
            while neighbors and len(group) < _MAX_STAGE_COUNT:
                step = neighbors[-1]
                has_staging = step_counts[step.kernel] > 1
                if has_staging or step.kernel.enclosing_loop is not anchor.kernel.enclosing_loop:
                    break
                stage = _create_stage(step, token, unit)
                if stage is None or any(stage.conflicts_with(other) for _, other in group):
                    break
                group.insert(0 if neighbors is finished else len(group), (neighbors.pop(), stage))
        source_nodes = merge_source_nodes(step for step, _ in group)
        fusion = PerTokenFusion(tuple(stage.schedule for _, stage in group), token)
        fused = ScheduledKernel(replace(anchor.kernel, source_nodes=source_nodes), fusion)
        finished.append(fused if len(group) > 1 else anchor)
    return finished


def _create_append_stage(append: CacheAppend) -> _Stage:
    written_buffers = {append.past, append.present}  # The update may be in place.
    nonlocal_buffers = {*written_buffers, append.starts, append.stops}
    return _Stage(append, written_buffers, {*nonlocal_buffers, append.new_rows}, nonlocal_buffers)


def _create_stage(step: ScheduledKernel, token: Symbol, unit: VectorUnit) -> _Stage | None:
    """A kernel with a runtime check is no stage, because it could fail after other tokens have changed a cache."""
    kernel, schedule = step
    if isinstance(schedule, CacheAppend):
        return _create_append_stage(schedule) if schedule.token_count == get_extent(token) else None
    if not isinstance(schedule, LoopNestKernel) or not isinstance(kernel, Kernel) or has_runtime_check(kernel):
        return None
    template, bindings = abstract_kernel(kernel)
    token_template = _restrict_template(template, token)
    if token_template is None:
        return None
    token_kernel = token_template.instantiate(bindings, kernel)
    token_schedule = schedule_loop_nest(token_kernel, unit)
    if not isinstance(token_schedule.work, int) or token_schedule.work > _MAX_TOKEN_WORK:
        return None
    accesses = [(load.buffer, load.offset) for load in token_kernel.find_loads()]
    accesses.append((token_kernel.buffer, token_kernel.offset))
    used_buffers = {buffer for buffer, _ in accesses}
    nonlocal_buffers = {buffer for buffer, offset in accesses if not _is_token_local(buffer, offset, token)}
    return _Stage(token_schedule, {kernel.buffer}, used_buffers, nonlocal_buffers)


@lru_cache(TEMPLATE_CACHE_SIZE)
def _restrict_template(template: KernelTemplate, token: Symbol) -> KernelTemplate | None:
    placeholders = template.create_placeholders()
    token_kernel = _restrict_to_token(replace_divisions_by_constants(template.instantiate(placeholders)), token)
    return None if token_kernel is None else abstract_result(token_kernel, placeholders)


def _restrict_to_token(kernel: Kernel, token: Symbol) -> Kernel | None:
    """`kernel` for one `token`, which takes an equal share of the iterations of its outermost loops."""
    token_count = get_extent(token)
    if token_count == 0:
        return None
    if token_count == 1:
        return kernel
    for depth in range(1, len(kernel.loops) + 1):
        loops = kernel.loops[:depth]
        share = get_trip_count(loops) // token_count
        if not isinstance(share, int) or share * token_count != get_trip_count(loops):
            continue
        inner_loops = [] if share == 1 else [Symbol("share", share)]
        indices = unravel_index(token * share + total(inner_loops), [*map(get_extent, loops)])
        token_kernel = substitute_loops(kernel, dict(zip(loops, indices)), {loops[0]: inner_loops})
        # Each token would repeat a reduction that they all share.
        return token_kernel if all(token in value.free_indices for value in token_kernel.find_reductions()) else None
    return None


def _is_token_local(buffer: Buffer, offset: Dim, token: Symbol) -> bool:
    """Whether each token accesses only its own equal part of `buffer`.

    The stride suffices, because `offset` is within `buffer` for the first token and for the last.
    """
    if get_extent(token) == 1:
        return True
    stride = get_coefficient(offset, token)
    return stride is not None and stride * get_extent(token) == buffer.size
