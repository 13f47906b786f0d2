"""Runs neighbouring sequential loops on different threads, as for stacked or bidirectional recurrent layers.

A small time step gains little from threads, as each of its kernels ends with a barrier. Here each loop is a stage that
one thread runs, a block of time steps in each wave. A stage that reads an earlier one lags it by a wave.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from tenonrt.dims import (
    Dim,
    Symbol,
    UnbackedSymbol,
    ceil_div,
    get_unbacked_symbols,
    maximum,
    minimum,
    substitute,
    total,
)
from tenonrt_cpu.codegen.fused_steps import merge_source_nodes
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel
from tenonrt_loops.analysis.kernel_key import KernelKey, LocalSymbol
from tenonrt_loops.analysis.time_dependence import is_causal, list_time_loops, restrict_loop
from tenonrt_loops.ir.loop_ir import Kernel, SequentialLoop
from tenonrt_loops.ir.loop_transforms import substitute_loops
from tenonrt_loops.ir.resizable_buffers import AliasBuffer
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops

_MAX_STEP_WORK = 160_000
"""Above this work for each time step of a stage, it is faster to divide each kernel among the threads."""
_LAGGED_BLOCK_SIZE = 6  # A lag costs one block of idle time, and a GEMM tile has about this many rows.
_INDEPENDENT_BLOCK_SIZE = 256  # A run can be cancelled only between waves.
_MAX_KERNEL_COUNT = 24
_MAX_MC_TILES = 4  # The scratch of all stages adds up, and their GEMMs have few rows.

type _Scheduler = Callable[[Kernel], Sequence[KernelSchedule]]


@dataclass(eq=False, repr=False)
class PipelineStage:
    lag: int
    block_kernels: tuple[KernelSchedule, ...]
    """They compute the loop's inputs for a whole block."""
    step_kernels: tuple[KernelSchedule, ...]


@dataclass(eq=False, repr=False)
class LoopPipeline:
    """One `wave`. A work item is a stage, which runs `block_length` time steps from `block_start`."""

    stages: tuple[PipelineStage, ...]
    wave: Symbol
    step_count: Dim
    block_size: int
    block_start: LocalSymbol
    block_length: LocalSymbol
    time: LocalSymbol
    work: Dim

    @property
    def multiply_adds(self) -> Dim:
        """Those of an average wave, in the GEMMs."""
        per_step = total(
            substitute(schedule.multiply_adds, {self.block_length: 1})
            for stage in self.stages
            for schedule in (*stage.block_kernels, *stage.step_kernels)
            if isinstance(schedule, TiledGemm)
        )
        return per_step * self.step_count // _count_waves(self.stages, self.step_count, self.block_size)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        stage_count = len(self.stages)
        step_count = root.emit_dim(self.step_count)
        with builder.parallel_for(builder.constant(stage_count), root.emit_dim(self.work) // stage_count) as work_item:
            for index in builder.emit_cases(work_item, range(stage_count)):
                stage = self.stages[index]
                start = (root.emit_dim(self.wave) - stage.lag) * self.block_size
                stop = (start + self.block_size).min(step_count)
                with builder.emit_if((start >= 0) & (start < stop)):
                    builder.sizes[self.block_start] = start
                    builder.sizes[self.block_length] = stop - start
                    for schedule in stage.block_kernels:
                        schedule.emit(builder)
                    with builder.loop(start, stop) as time:
                        builder.sizes[self.time] = time
                        for schedule in stage.step_kernels:
                            schedule.emit(builder)


@dataclass(eq=False)
class _Stage:
    """A loop, and the steps before it that depend on earlier stages."""

    loop: SequentialLoop
    body: list[ScheduledKernel]
    inputs: list[ScheduledKernel] = field(default_factory=list)
    time_loops: list[tuple[Symbol, Dim]] = field(default_factory=list)
    """For each of `inputs`, its loop over time and that loop's iterations for each time step."""
    step_kernels: list[Kernel] = field(default_factory=list)
    """The kernels of `inputs` and `body`, for one value of the pipeline's `time`."""
    lag: int = 0

    @property
    def steps(self) -> list[ScheduledKernel]:
        return [*self.inputs, *self.body]


class _PipelineBuilder:
    """Collects stages. The steps between their loops move to `earlier_steps`, into a stage, or after the pipeline."""

    def __init__(self, step_count: Dim, schedule_kernel: _Scheduler) -> None:
        self.earlier_steps: list[ScheduledKernel] = []
        self.later_steps: list[ScheduledKernel] = []
        self._stages: list[_Stage] = []
        self._step_count = step_count
        self._schedule_kernel = schedule_kernel
        self._time = LocalSymbol("time")

    def add_loop(self, loop: SequentialLoop, body: list[ScheduledKernel]) -> bool:
        """Returns False, and changes nothing, if `loop` cannot be the next stage."""
        pipelined = [step for stage in self._stages for step in stage.steps]
        required = _select_dependent(reversed(self.later_steps), body)[::-1]
        stage = _Stage(loop, body, _select_dependent(required, pipelined))
        if loop.trip_count != self._step_count or len(pipelined) + len(stage.steps) > _MAX_KERNEL_COUNT:
            return False
        if not all(map(_is_plain_kernel, stage.steps)) or not self._align_in_time(stage):
            return False
        self._stages.append(stage)
        self.earlier_steps += [step for step in required if step not in stage.inputs]
        self.later_steps = [step for step in self.later_steps if step not in required]
        return True

    def _align_in_time(self, stage: _Stage) -> bool:
        """Fills in `stage`. Returns False if one of its kernels needs a later time step of another."""
        for step in stage.inputs:
            kernel = _get_kernel(step)
            for loop, factor in list_time_loops(kernel, self._step_count):
                step_kernel = restrict_loop(kernel, loop, self._time * factor, factor)
                if self._can_follow(step_kernel, stage.step_kernels):
                    stage.time_loops.append((loop, factor))
                    stage.step_kernels.append(step_kernel)
                    break
            else:
                return False
        body = [substitute_loops(_get_kernel(step), {stage.loop.counter: self._time}, {}) for step in stage.body]
        if not all(self._can_follow(kernel, stage.step_kernels) for kernel in body):
            return False
        stage.step_kernels += body
        lags = [earlier.lag + 1 for earlier in self._stages if _select_dependent(stage.steps, earlier.steps)]
        stage.lag = max(lags, default=0)
        return True

    def _can_follow(self, kernel: Kernel, stage_kernels: Sequence[Kernel]) -> bool:
        predecessors = [*(earlier for stage in self._stages for earlier in stage.step_kernels), *stage_kernels]
        for predecessor in predecessors:
            if kernel.buffer in (predecessor.buffer, *predecessor.get_read_buffers()):
                return False
            if predecessor.buffer in kernel.get_read_buffers() and not is_causal(predecessor, kernel, self._time):
                return False
        return True

    def build_steps(self) -> list[ScheduledKernel]:
        """Where the sizes decide in each run, both forms are present, and the other one has a trip count of 0."""
        original = [step for stage in self._stages for step in stage.steps]
        step = self._build_pipeline_step() if len(self._stages) > 1 else None
        if step is None:
            return [*self.earlier_steps, *original, *self.later_steps]
        pipeline, is_pipelined = step
        if is_pipelined == 1:
            return [*self.earlier_steps, pipeline, *self.later_steps]
        branch = SequentialLoop(UnbackedSymbol("branch"), 1 - is_pipelined)
        loops: dict[SequentialLoop | None, SequentialLoop] = {None: branch}
        loops |= {stage.loop: replace(stage.loop, parent=branch) for stage in self._stages}
        unpipelined = [
            ScheduledKernel(replace(kernel, enclosing_loop=loops[kernel.enclosing_loop]), schedule)
            for kernel, schedule in original
        ]
        return [*self.earlier_steps, pipeline, *unpipelined, *self.later_steps]

    def _build_pipeline_step(self) -> tuple[ScheduledKernel, Dim] | None:
        """The step, and a dim that is 1 in the runs that use it and otherwise 0."""
        max_lag = max(stage.lag for stage in self._stages)
        block_size = _LAGGED_BLOCK_SIZE if max_lag else _INDEPENDENT_BLOCK_SIZE
        step_works = [total(step.schedule.work for step in stage.body) for stage in self._stages]
        if get_unbacked_symbols(self._step_count, *step_works):
            return None
        excess_work = total(maximum(work - _MAX_STEP_WORK, 0) for work in dict.fromkeys(step_works))
        missing_steps = maximum(2 * max_lag * block_size - self._step_count, 0)
        is_pipelined = 1 - minimum(excess_work + missing_steps, 1)
        if is_pipelined == 0:
            return None

        block_start = LocalSymbol("block_start")
        block_length = LocalSymbol("block_length")
        stages = []
        for stage in self._stages:
            block_kernels = [
                restrict_loop(_get_kernel(step), loop, block_start * factor, block_length * factor)
                for step, (loop, factor) in zip(stage.inputs, stage.time_loops)
            ]
            block_schedules = self._schedule_kernels(block_kernels)
            step_schedules = self._schedule_kernels(stage.step_kernels[len(block_kernels) :])
            if block_schedules is None or step_schedules is None:
                return None
            stages.append(PipelineStage(stage.lag, block_schedules, step_schedules))
        wave_count = _count_waves(stages, self._step_count, block_size) * is_pipelined
        waves = SequentialLoop(UnbackedSymbol("wave"), wave_count)
        work = total(step_works) * minimum(self._step_count, block_size)
        schedule = LoopPipeline(
            tuple(stages), waves.counter, self._step_count, block_size, block_start, block_length, self._time, work
        )
        steps = [step for stage in self._stages for step in stage.steps]
        kernel = replace(steps[-1].kernel, source_nodes=merge_source_nodes(steps), enclosing_loop=waves)
        return ScheduledKernel(kernel, schedule), is_pipelined

    def _schedule_kernels(self, kernels: Sequence[Kernel]) -> tuple[KernelSchedule, ...] | None:
        """None if one needs a staging copy, whose buffer would have a size that only the pipeline knows."""
        schedules = [schedule for kernel in kernels for schedule in self._schedule_kernel(kernel)]
        if len(schedules) > len(kernels):
            return None
        return tuple(
            replace(schedule, mc_tiles=min(schedule.mc_tiles, _MAX_MC_TILES))
            if isinstance(schedule, TiledGemm)
            else schedule
            for schedule in schedules
        )


def pipeline_loops(steps: Sequence[ScheduledKernel], schedule_kernel: _Scheduler) -> list[ScheduledKernel]:
    """Merges each run of outermost loops that have one trip count, no condition and no inner loop."""
    result: list[ScheduledKernel] = []
    builder: _PipelineBuilder | None = None
    for loop, group in groupby(steps, _get_outermost_loop):
        body = list(group)
        is_counted = loop and not loop.condition and all(step.kernel.enclosing_loop is loop for step in body)
        if builder:
            if loop is None:
                movable_count = _count_movable_steps(body, _MAX_KERNEL_COUNT - len(builder.later_steps))
                builder.later_steps += body[:movable_count]
                body = body[movable_count:]
            elif is_counted and builder.add_loop(loop, body):
                body = []
            if not body:
                continue
            result += builder.build_steps()
        builder = _PipelineBuilder(loop.trip_count, schedule_kernel) if loop and is_counted else None
        if not (loop and builder and builder.add_loop(loop, body)):
            builder = None
            result += body
    return [*result, *builder.build_steps()] if builder else result


def _count_waves(stages: Sequence[PipelineStage], step_count: Dim, block_size: int) -> Dim:
    return ceil_div(step_count, block_size) + max(stage.lag for stage in stages)


def _get_outermost_loop(step: ScheduledKernel) -> SequentialLoop | None:
    return next(iter(get_enclosing_loops(step.kernel.enclosing_loop)), None)


def _get_kernel(step: ScheduledKernel) -> Kernel:
    assert isinstance(step.kernel, Kernel)
    return step.kernel


def _count_movable_steps(steps: Sequence[ScheduledKernel], max_count: int) -> int:
    candidates = steps[: max(max_count, 0)]
    return next((index for index, step in enumerate(candidates) if not _is_plain_kernel(step)), len(candidates))


def _is_plain_kernel(step: ScheduledKernel) -> bool:
    """Whether `step` accesses only the buffers of its loop IR, and has no runtime check, whose order would matter."""
    kernel, schedule = step
    if not isinstance(kernel, Kernel) or not isinstance(schedule, LoopNestKernel | TiledGemm):
        return False
    key = KernelKey(schedule)
    declared = {buffer for buffer in (kernel.buffer, *kernel.get_read_buffers()) if not buffer.weight}
    if key.checks or any(isinstance(buffer, AliasBuffer) for buffer in declared):
        return False
    return declared == {buffer for buffer in key.buffers if not buffer.weight}


def _select_dependent(steps: Iterable[ScheduledKernel], others: Sequence[ScheduledKernel]) -> list[ScheduledKernel]:
    """The `steps` whose order matters relative to `others`, directly or through a preceding one of `steps`."""
    written = {step.kernel.buffer for step in others}
    read = {buffer for step in others for buffer in step.kernel.get_read_buffers()}
    selected = []
    for step in steps:
        kernel = step.kernel
        if kernel.buffer in written or kernel.buffer in read or not written.isdisjoint(kernel.get_read_buffers()):
            selected.append(step)
            written.add(kernel.buffer)
            read.update(kernel.get_read_buffers())
    return selected
