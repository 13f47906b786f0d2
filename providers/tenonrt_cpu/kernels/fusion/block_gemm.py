"""Fuses the steps around GEMMs with block-quantized weights, which are extern kernels to the loop IR.

- A kernel that alone reads some GEMMs of one A, elementwise and at fixed column offsets, becomes their epilogue: a
  bias, a residual or a gated activation.
- GEMMs of one A share its quantization, and are one step.
- A row-wise kernel that only that quantization reads, such as a normalization, becomes its prologue.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tenonrt.dims import Dim, Symbol, get_coefficient
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel
from tenonrt_cpu.kernels.gemm.block_activations import QuantizeActivations
from tenonrt_cpu.kernels.gemm.block_gemm import BlockQuantizedGemm, GemmOutput, NextWeights, Product
from tenonrt_cpu.kernels.gemm.block_quantized_float import BlockQuantizedFloatGemm
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel
from tenonrt_loops import Program
from tenonrt_loops.analysis.kernel_key import BaseOffset
from tenonrt_loops.ir.extern import BindSizeParams, BlockQuantizedGemmParams
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count, unravel_index
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, Value, is_extern_kernel
from tenonrt_loops.ir.loop_transforms import rewrite_values, sort_loops_by_stride, substitute_loops
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops

_MAX_PRODUCTS = 4
"""Of one epilogue."""
_MAX_SIBLINGS = 4
_MAX_DISTANCE = 256
"""How many steps a step may move."""
_MAX_PROLOGUE_STRIDE = 2


@dataclass(eq=False)
class _Step:
    kernel: Kernel | ExternKernel
    schedule: KernelSchedule | None
    """None once it has been fused into another step."""
    used_buffers: set[Buffer]
    """At least the buffers of the program that it reads or writes."""
    written_buffers: set[Buffer]

    def absorb(self, other: _Step) -> None:
        source_nodes = dict.fromkeys((*other.kernel.source_nodes, *self.kernel.source_nodes))
        self.kernel = replace(self.kernel, source_nodes=tuple(source_nodes))
        self.used_buffers |= other.used_buffers
        self.written_buffers |= other.written_buffers
        other.schedule = None


def _create_step(kernel: Kernel | ExternKernel, schedule: KernelSchedule) -> _Step:
    read_buffers = set(kernel.get_read_buffers())
    written_buffers = {kernel.buffer}
    if isinstance(kernel, ExternKernel):
        if not isinstance(kernel.params, BlockQuantizedGemmParams):
            written_buffers.update(kernel.inputs[:1])  # It may update that input in place.
        elif not isinstance(schedule, BlockQuantizedGemm):
            written_buffers.clear()  # It only stages an operand of the GEMM.
    return _Step(kernel, schedule, read_buffers | written_buffers, written_buffers)


def fuse_block_gemms(scheduled: Sequence[ScheduledKernel], program: Program) -> list[ScheduledKernel]:
    fuser = _Fuser(scheduled, program)
    fuser.share_quantizers()
    fuser.fuse_epilogues()
    fuser.fuse_siblings()
    fuser.fuse_prologues()
    fuser.link_next_weights()
    return [ScheduledKernel(step.kernel, step.schedule) for step in fuser.steps if step.schedule]


class _Fuser:
    """A step keeps its index in `steps`."""

    def __init__(self, scheduled: Sequence[ScheduledKernel], program: Program) -> None:
        self.steps = [_create_step(kernel, schedule) for kernel, schedule in scheduled]
        self._kernel_steps: dict[Kernel | ExternKernel, list[int]] = defaultdict(list)
        for index, step in enumerate(self.steps):
            self._kernel_steps[step.kernel].append(index)
        self._writers: dict[Buffer, list[Kernel | ExternKernel]] = defaultdict(list)
        self._readers: dict[Buffer, set[Kernel | ExternKernel]] = defaultdict(set)
        self._external_buffers: set[Buffer | None] = set(program.outputs)
        for kernel in program.kernels:
            self._writers[kernel.buffer].append(kernel)
            for buffer in kernel.get_read_buffers():
                self._readers[buffer].add(kernel)
            self._external_buffers.update(loop.condition for loop in get_enclosing_loops(kernel.enclosing_loop))
        self._quantizer_clients: dict[int, set[Kernel | ExternKernel]] = {}
        """By the index of a quantizer's step, the GEMMs that read A only through it."""

    def share_quantizers(self) -> None:
        latest: dict[object, int] = {}
        for index, quantizer in self._find_steps(QuantizeActivations):
            step = self.steps[index]
            assert isinstance(step.kernel, ExternKernel)
            a = step.kernel.inputs[0]
            key = (a, quantizer.source.loops, quantizer.activation_format)
            first = latest.get(key)
            if first is None or not self._can_move(first, index, {a}):
                latest[key] = index
                self._quantizer_clients[index] = set()
            else:
                shared = self.steps[first].schedule
                gemm = self.steps[index + 1].schedule
                assert isinstance(shared, QuantizeActivations) and isinstance(gemm, BlockQuantizedGemm)
                gemm.a = shared.source.buffer
                step.schedule = None
            if a not in step.kernel.inputs[1:]:
                self._quantizer_clients[latest[key]].add(step.kernel)

    def fuse_epilogues(self) -> None:
        """The GEMMs move down to their consumer."""
        gemm_steps = {self.steps[index].kernel.buffer: index for index, _ in self._find_steps(BlockQuantizedGemm)}
        for index, _ in self._find_steps(LoopNestKernel):
            consumer = self.steps[index].kernel
            if not isinstance(consumer, Kernel) or gemm_steps.keys().isdisjoint(self.steps[index].used_buffers):
                continue
            if self._get_only_step(consumer) != index or consumer.find_reductions():
                continue
            reads = dict.fromkeys(consumer.get_read_buffers())
            if consumer.buffer in reads:
                continue
            sources = [gemm_steps[buffer] for buffer in reads if buffer in gemm_steps]
            sources = [source for source in sources if self._can_sink_gemm(source, index)]
            if sources:
                self._fuse_epilogue(sources, index)

    def fuse_siblings(self) -> None:
        """A GEMM moves up to the previous one with the same A."""
        latest: dict[Buffer, int] = {}
        for index, gemm in self._find_steps(BlockQuantizedGemm):
            first = latest.get(gemm.a)
            if first is not None and self._can_hoist_gemm(gemm, index, first):
                sibling = self._get_gemm(first)
                sibling.outputs += gemm.outputs
                self.steps[first].absorb(self.steps[index])
                self._remove_block_sums(gemm, index)
            else:
                latest[gemm.a] = index

    def fuse_prologues(self) -> None:
        """The quantizer moves up to its producer."""
        for index, quantizer in self._find_steps(QuantizeActivations):
            (a,) = quantizer.source.get_read_buffers()
            if not self._is_private(a, self._quantizer_clients[index]):
                continue
            (producer,) = self._writers[a]
            producer_index = self._get_only_step(producer)
            if producer_index is None or not self._can_move(producer_index, index, ()):
                continue
            step = self.steps[producer_index]
            if not isinstance(producer, Kernel) or not isinstance(step.schedule, LoopNestKernel):
                continue
            if producer.find_reductions() and step.schedule.vectorizes_rows:
                continue
            value = _match_prologue(producer, *quantizer.source.loops)
            if value is not None:
                step.schedule = replace(quantizer, source=replace(quantizer.source, value=value))
                step.absorb(self.steps[index])

    def link_next_weights(self) -> None:
        for (_, gemm), (_, following) in pairwise(self._find_steps(BlockQuantizedGemm)):
            first_product = following.outputs[0].products[0]
            quantized = first_product.weights.quantized
            if quantized.weight and not following.selection and first_product.first_panel == 0:
                panel_count = BaseOffset(sum(following.panel_counts))
                panel_bytes = BaseOffset(following.block_format.panel_bytes)
                # With no size, it does not count as this step's memory traffic.
                gemm.next_weights = NextWeights(replace(quantized, size=0), panel_count, panel_bytes)

    def _find_steps[S](self, schedule_type: type[S]) -> list[tuple[int, S]]:
        schedules = enumerate(step.schedule for step in self.steps)
        return [(index, schedule) for index, schedule in schedules if isinstance(schedule, schedule_type)]

    def _get_gemm(self, index: int) -> BlockQuantizedGemm:
        gemm = self.steps[index].schedule
        assert isinstance(gemm, BlockQuantizedGemm)
        return gemm

    def _get_only_step(self, kernel: Kernel | ExternKernel) -> int | None:
        """None unless `kernel` is the program's own, unchanged by other fusions, and has no staging copies."""
        indices = self._kernel_steps.get(kernel, [])
        return indices[0] if len(indices) == 1 and kernel in self._writers[kernel.buffer] else None

    def _is_private(self, buffer: Buffer, readers: Collection[Kernel | ExternKernel]) -> bool:
        """Whether `buffer` only passes one kernel's result to `readers`."""
        has_one_writer = len(self._writers[buffer]) == 1
        return has_one_writer and buffer not in self._external_buffers and self._readers[buffer].issubset(readers)

    def _can_move(self, first: int, last: int, read_buffers: Iterable[Buffer]) -> bool:
        """Whether a step that reads `read_buffers` sees the same data and sizes at the indices `first` and `last`."""
        loop = self.steps[first].kernel.enclosing_loop
        if not 0 < last - first <= _MAX_DISTANCE or self.steps[last].kernel.enclosing_loop is not loop:
            return False
        return not any(
            is_extern_kernel(step.kernel, BindSizeParams) or not step.written_buffers.isdisjoint(read_buffers)
            for step in self.steps[first + 1 : last]
        )

    def _can_sink_gemm(self, source: int, index: int) -> bool:
        step = self.steps[source]
        consumer = self.steps[index].kernel
        if step.schedule is None or not self._is_private(step.kernel.buffer, [consumer]):
            return False
        return consumer.buffer not in step.used_buffers and self._can_move(source, index, step.used_buffers)

    def _can_hoist_gemm(self, gemm: BlockQuantizedGemm, index: int, first: int) -> bool:
        sibling = self._get_gemm(first)
        if len(sibling.outputs) == _MAX_SIBLINGS or not _are_compatible(sibling, gemm):
            return False
        (output,) = gemm.outputs
        if not all(product.weights.is_constant for product in output.products):
            return False  # Their staging copies would have to move too.
        # Another fusion may have moved a write into a step that only seems to read, so any use is a hazard.
        hazards = {buffer for buffer in output.kernel.get_read_buffers() if self._writers[buffer]}
        hazards.add(output.kernel.buffer)
        if any(step.schedule and not hazards.isdisjoint(step.used_buffers) for step in self.steps[first:index]):
            return False
        return gemm.a not in self.steps[first].written_buffers and self._can_move(first, index, {gemm.a})

    def _fuse_epilogue(self, sources: Sequence[int], index: int) -> None:
        step = self.steps[index]
        assert isinstance(step.kernel, Kernel)
        gemm = self._get_gemm(sources[0])
        sources = [source for source in sources if _are_compatible(gemm, self._get_gemm(source))]
        output = _match_epilogue(step.kernel, [self._get_gemm(source).outputs[0] for source in sources], gemm.tile.nr)
        if output is None:
            return
        step.schedule = replace(gemm, outputs=(output,))
        for source in sources[1:]:
            self._remove_block_sums(self._get_gemm(source), source)
        for source in sources:
            step.absorb(self.steps[source])

    def _remove_block_sums(self, gemm: BlockQuantizedGemm, index: int) -> None:
        """Removes the staging step of a float `gemm` that has been merged into another with the same A."""
        if isinstance(gemm, BlockQuantizedFloatGemm):
            for step in self.steps[max(index - _MAX_DISTANCE - 1, 0) : index]:
                if isinstance(step.schedule, LoopNestKernel) and step.schedule.kernel.buffer is gemm.a_block_sums:
                    step.schedule = None


def _are_compatible(first: BlockQuantizedGemm, second: BlockQuantizedGemm) -> bool:
    """Whether they differ only in their weights and outputs."""
    fields = ("a", "row_count", "block_format", "tile", "selection")
    return all(getattr(first, name) == getattr(second, name) for name in fields)


def _reshape_loops(kernel: Kernel, order: Dim, row: Symbol, column: Symbol) -> Kernel:
    """`kernel` over `(row, column)`, which enumerate its iterations in the order of the offset `order`."""
    loops = sort_loops_by_stride(kernel.loops, order)
    index = unravel_index(row * get_extent(column) + column, [get_extent(loop) for loop in loops])
    return replace(substitute_loops(kernel, dict(zip(loops, index)), {}), loops=(row, column))


def _has_strides_up_to(kernel: Kernel, loop: Symbol, max_stride: int) -> bool:
    return all(get_coefficient(load.offset, loop) in range(max_stride + 1) for load in kernel.find_loads())


def _match_epilogue(consumer: Kernel, results: Sequence[GemmOutput], nr: int) -> GemmOutput | None:
    """`consumer`, with `Product`s in place of its loads from `results`, which have no epilogues."""
    by_buffer = {result.kernel.buffer: result for result in results}
    row = results[0].kernel.loops[0]
    element_count = get_trip_count(consumer.loops)
    column_count = element_count // get_extent(row) if get_extent(row) != 0 else 0
    if not isinstance(column_count, int) or not column_count or column_count * get_extent(row) != element_count:
        return None
    column = Symbol("column", column_count)
    order = next(load.offset for load in consumer.find_loads() if load.buffer in by_buffer)
    kernel = _reshape_loops(consumer, order, row, column)
    if get_coefficient(kernel.offset, column) != 1 or not _has_strides_up_to(kernel, column, 1):
        return None
    products: dict[tuple[Buffer, Dim], Product] = {}
    for load in kernel.find_loads():
        if load.buffer in by_buffer:
            result = by_buffer[load.buffer]
            first_column = load.offset - (row * result.column_count + column)
            is_aligned = isinstance(first_column, int) and first_column % nr == 0
            if not is_aligned or first_column not in range(result.column_count - column_count + 1):
                return None
            first_panel = get_size_hint(first_column) // nr
            products[load.buffer, load.offset] = replace(
                result.products[0], first_panel=first_panel, position=load.offset
            )
    if len(products) > _MAX_PRODUCTS:
        return None

    def replace_load(value: Value) -> Value:
        return products.get((value.buffer, value.offset), value) if isinstance(value, Load) else value

    return GemmOutput(replace(kernel, value=rewrite_values(kernel.value, replace_load)), column_count)


def _match_prologue(producer: Kernel, row: Symbol, k: Symbol) -> Value | None:
    """The element of `producer` at `(row, k)`, if that is cheap to compute a block at a time."""
    if get_trip_count(producer.loops) != get_trip_count([row, k]) or producer.buffer in producer.get_read_buffers():
        return None
    kernel = _reshape_loops(producer, producer.offset, row, k)
    if kernel.offset != row * get_extent(k) + k or not _has_strides_up_to(kernel, k, _MAX_PROLOGUE_STRIDE):
        return None
    if any(k in reduction.free_indices for reduction in kernel.find_reductions()):
        return None
    return kernel.value
