"""Fuses the kernels of dynamic quantization into the steps around them.

- The producer of a tensor accumulates its range as it stores it.
- The scalar arithmetic on a range runs in the prologue of the next step.
- An integer GEMM quantizes the rows of its left operand on demand.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tenonrt.dims import Dim, Symbol, get_coefficient
from tenonrt_cpu.codegen.fused_steps import WrappedSchedule, merge_source_nodes, unwrap_schedule
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel
from tenonrt_cpu.kernels.attention.generator import Attention
from tenonrt_cpu.kernels.attention.segments import MergeKeySegments
from tenonrt_cpu.kernels.fusion.buffer_uses import count_buffer_uses
from tenonrt_cpu.kernels.fusion.sibling_gemms import SiblingGemms
from tenonrt_cpu.kernels.gemm.on_demand_rows import create_on_demand_rows
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel
from tenonrt_cpu.kernels.value_range import RangeAccumulator, RangeScan
from tenonrt_loops import Program
from tenonrt_loops.analysis.value_range import ValueRange, covers_buffer, match_value_range
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Apply, Buffer, ExternKernel, Kernel
from tenonrt_loops.ir.resizable_buffers import AliasBuffer

_PROLOGUE_HOSTS = (LoopNestKernel, TiledGemm, SiblingGemms)
"""These read no buffer before their parallel loop."""


@dataclass(eq=False, repr=False)
class WithRange(WrappedSchedule):
    """`schedule`, which also accumulates in `range_buffer` the range of what it stores in `source`."""

    source: Buffer
    range_buffer: Buffer
    lanes: int
    resets_range: bool
    """False if an earlier step stores some of `source`."""

    def emit(self, builder: KernelBuilder) -> None:
        accumulator = RangeAccumulator(builder, self.range_buffer, self.lanes)
        if self.resets_range:
            builder.step_prologues.append(accumulator.emit_reset)
        builder.result_observers[self.source] = accumulator.emit_update
        builder.chunk_epilogues.append(accumulator.emit_merge)
        self.schedule.emit(builder)


@dataclass(eq=False, repr=False)
class WithPrologue(WrappedSchedule):
    """`schedule`, after kernels that each store one scalar."""

    scalar_kernels: tuple[Kernel, ...]

    def emit(self, builder: KernelBuilder) -> None:
        builder.step_prologues += [partial(_emit_scalar_kernel, builder, kernel) for kernel in self.scalar_kernels]
        self.schedule.emit(builder)


def _emit_scalar_kernel(builder: KernelBuilder, kernel: Kernel) -> None:
    LoopScope(builder).store_result(kernel)


def fuse_dynamic_quantization(steps: Sequence[ScheduledKernel], program: Program, lanes: int) -> list[ScheduledKernel]:
    producers = _find_only_producers(program)
    ranges = list(_find_ranges(steps, program, producers))
    scalar_kernels = _find_scalar_kernels(steps, ranges, producers)
    steps = _fuse_left_operands(steps, producers, scalar_kernels, lanes)
    if not ranges:
        return steps
    return _fuse_scalar_kernels(_fuse_ranges(steps, ranges, producers, lanes), scalar_kernels)


def _find_only_producers(program: Program) -> dict[Buffer, Kernel]:
    writer_counts = Counter(kernel.buffer for kernel in program.kernels)
    return {
        kernel.buffer: kernel
        for kernel in program.kernels
        if isinstance(kernel, Kernel) and writer_counts[kernel.buffer] == 1
        if not isinstance(kernel.buffer, AliasBuffer)
    }


def _find_ranges(
    steps: Sequence[ScheduledKernel], program: Program, producers: dict[Buffer, Kernel]
) -> Iterator[ValueRange]:
    """Those whose kernels no other fusion has taken."""
    candidates = [kernel for buffer, kernel in producers.items() if buffer.size == 2]
    if not candidates:
        return
    use_counts = count_buffer_uses(program.kernels, program.outputs)
    # A private buffer has one writer and one reader.
    private_producers = {buffer: kernel for buffer, kernel in producers.items() if use_counts[buffer] == 2}
    scheduled_kernels = {step.kernel for step in steps}
    for kernel in candidates:
        value_range = match_value_range(kernel, private_producers)
        if value_range and scheduled_kernels.issuperset(value_range.kernels):
            yield value_range


def _find_scalar_kernels(
    steps: Sequence[ScheduledKernel], ranges: Sequence[ValueRange], producers: dict[Buffer, Kernel]
) -> set[Kernel]:
    """The kernels that compute a scalar from nothing but ranges, weights and each other's results."""
    known_buffers = {value_range.kernels[-1].buffer for value_range in ranges}
    scalar_kernels = set()
    for kernel, schedule in steps:
        if not isinstance(kernel, Kernel) or kernel.loops or producers.get(kernel.buffer) is not kernel:
            continue
        temporaries = {buffer for buffer in kernel.get_read_buffers() if not buffer.weight}
        if temporaries and temporaries <= known_buffers and _is_elementwise(kernel, schedule):
            known_buffers.add(kernel.buffer)
            scalar_kernels.add(kernel)
    return scalar_kernels


def _is_elementwise(kernel: Kernel, schedule: KernelSchedule) -> bool:
    """It also has no runtime check, so it cannot fail."""
    if not isinstance(schedule, LoopNestKernel) or kernel.find_reductions():
        return False
    return not any(isinstance(value, Apply) and value.check for value in kernel.value.walk())


def _fuse_left_operands(
    steps: Sequence[ScheduledKernel], producers: dict[Buffer, Kernel], scalar_kernels: set[Kernel], lanes: int
) -> list[ScheduledKernel]:
    """The kernel that computes a GEMM's integer A moves down into it, past nothing but `scalar_kernels`."""
    step_counts = Counter(step.kernel for step in steps)
    fused: list[ScheduledKernel] = []
    for step in steps:
        index = len(fused) - 1
        while index >= 0 and fused[index].kernel in scalar_kernels:
            index -= 1
        if index >= 0 and producers.get(fused[index].kernel.buffer) is fused[index].kernel:
            producer = fused[index]
            schedule = _add_on_demand_rows(step, producer, lanes) if step_counts[producer.kernel] == 1 else None
            if schedule:
                del fused[index]
                step.kernel.source_nodes = merge_source_nodes([producer, step])  # `producers` holds this object.
                step = step._replace(schedule=schedule)
        fused.append(step)
    return fused


def _add_on_demand_rows(step: ScheduledKernel, producer: ScheduledKernel, lanes: int) -> KernelSchedule | None:
    kernel = producer.kernel
    if not isinstance(step.schedule, TiledGemm | SiblingGemms) or not isinstance(kernel, Kernel):
        return None
    if kernel.buffer.dtype.kind not in "iu" or kernel.enclosing_loop is not step.kernel.enclosing_loop:
        return None
    if kernel.loops != (kernel.offset,) or not covers_buffer(kernel.buffer, kernel.offset, kernel.loops):
        return None
    if not _is_elementwise(kernel, producer.schedule):
        return None
    gemms = step.schedule.gemms if isinstance(step.schedule, SiblingGemms) else (step.schedule,)
    row_sizes = {_find_row_size(gemm, kernel) for gemm in gemms}
    row_size = row_sizes.pop()
    if row_size is None or row_sizes:
        return None
    rows = create_on_demand_rows(kernel, row_size, lanes)
    gemms = tuple(replace(gemm, on_demand_rows=rows) for gemm in gemms)
    return SiblingGemms(gemms) if len(gemms) > 1 else gemms[0]


def _find_row_size(gemm: TiledGemm, producer: Kernel) -> Dim | None:
    """None unless `gemm` reads the result of `producer` only as A, row by row, and always reads all of it."""
    buffer = producer.buffer
    if gemm.a.buffer is not buffer or gemm.kernel.get_read_buffers().count(buffer) != 1:
        return None
    if gemm.kernel.buffer in producer.get_read_buffers():
        return None
    column_count = get_extent(gemm.column)
    if get_extent(gemm.batch) != 1 or not isinstance(column_count, int) or column_count == 0:
        return None
    row_count = get_extent(gemm.row)
    offset_in_row = gemm.k_loops[0] * gemm.tile.k_group
    if row_count == 1:
        return buffer.size if gemm.a.offset == offset_in_row else None
    row_size = get_coefficient(gemm.a.offset, gemm.row)
    if row_size is None or row_size * row_count != buffer.size:
        return None
    return row_size if gemm.a.offset == gemm.row * row_size + offset_in_row else None


def _fuse_ranges(
    steps: Sequence[ScheduledKernel], ranges: Sequence[ValueRange], producers: dict[Buffer, Kernel], lanes: int
) -> list[ScheduledKernel]:
    kernel_steps: dict[Kernel | ExternKernel, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        kernel_steps[step.kernel].append(index)
    fused = dict(enumerate(steps))
    for source, kernels in ranges:
        range_indices = [index for kernel in kernels for index in kernel_steps[kernel]]
        range_steps = [fused.pop(index) for index in range_indices]
        range_buffer = kernels[-1].buffer
        producer = producers.get(source)
        writer_indices = []
        if producer and producer.enclosing_loop is kernels[-1].enclosing_loop:
            indices = [index for index in kernel_steps[producer] if index < range_indices[0] and index in fused]
            if indices and _stores_results(fused[indices[-1]].schedule, source):
                writer_indices = [index for index in indices if _stores_results(fused[index].schedule, source)]
        if producer and writer_indices and covers_buffer(source, producer.offset, producer.loops):
            for index in writer_indices:
                step = fused[index]
                schedule = WithRange(step.schedule, source, range_buffer, lanes, index == writer_indices[0])
                kernel = replace(producer, source_nodes=merge_source_nodes([step, *range_steps]))
                fused[index] = ScheduledKernel(kernel, schedule)
        else:
            scan = RangeScan(source, Symbol("element", source.size), range_buffer, lanes)
            kernel = replace(kernels[-1], source_nodes=merge_source_nodes(range_steps))
            fused[range_indices[0]] = ScheduledKernel(kernel, scan)
    return [fused[index] for index in sorted(fused)]


def _stores_results(schedule: KernelSchedule, buffer: Buffer) -> bool:
    """Whether it writes final elements of `buffer`, and all of them through `LoopScope.store_result`."""
    if isinstance(schedule, MergeKeySegments):
        return schedule.epilogue.kernel.buffer is buffer
    return isinstance(schedule, LoopNestKernel | TiledGemm | Attention) and schedule.kernel.buffer is buffer


def _fuse_scalar_kernels(steps: Sequence[ScheduledKernel], scalar_kernels: set[Kernel]) -> list[ScheduledKernel]:
    fused: list[ScheduledKernel] = []
    for step in steps:
        host = unwrap_schedule(step.schedule)
        prologue: list[ScheduledKernel] = []
        if isinstance(host, _PROLOGUE_HOSTS) and step.kernel not in scalar_kernels:
            while fused and fused[-1].kernel in scalar_kernels:
                if fused[-1].kernel.enclosing_loop is not step.kernel.enclosing_loop:
                    break
                prologue.insert(0, fused.pop())
        if prologue:
            kernels = tuple(kernel for kernel, _ in prologue if isinstance(kernel, Kernel))
            kernel = replace(step.kernel, source_nodes=merge_source_nodes([*prologue, step]))
            fused.append(ScheduledKernel(kernel, WithPrologue(step.schedule, kernels)))
        else:
            fused.append(step)
    return fused
