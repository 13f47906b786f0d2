"""Makes one step of the GEMMs that read one left operand, such as the projections to queries, keys and values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tenonrt.dims import Dim, total
from tenonrt_cpu.codegen.fused_steps import merge_source_nodes
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.schedule import ScheduledKernel
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm, WorkItems
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops import Program
from tenonrt_loops.analysis.attention import find_attention
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.extern import BindSizeParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, is_extern_kernel
from tenonrt_loops.ir.resizable_buffers import AliasBuffer

_MAX_SIBLINGS = 4
_MAX_DISTANCE = 32
"""How many kernels a GEMM may move up. Its result is live for that much longer."""


@dataclass(eq=False, repr=False)
class SiblingGemms:
    """A work item is an equal fraction of each GEMM's work items, so the GEMMs read the same rows of A in succession.

    GEMMs that differ only in their buffers share their code.
    """

    gemms: tuple[TiledGemm, ...]

    @property
    def work(self) -> Dim:
        return total(gemm.work for gemm in self.gemms)

    @property
    def multiply_adds(self) -> Dim:
        return total(gemm.multiply_adds for gemm in self.gemms)

    def emit(self, builder: KernelBuilder) -> None:
        groups = [(gemm.divide_work(builder), keys) for gemm, keys in self._group_by_code()]
        item_count = reduce(Val.max, (items.item_count for items, _ in groups))
        total_work = reduce(Val.__add__, (items.item_count * items.item_work * len(keys) for items, keys in groups))
        with builder.parallel_for(item_count, total_work // item_count.max(1)) as work_item:
            for items, keys in groups:
                start = (work_item * items.item_count).ceil_div(item_count)
                stop = ((work_item + 1) * items.item_count).ceil_div(item_count)
                _emit_group(builder, items, keys, start, stop)

    def _group_by_code(self) -> list[tuple[TiledGemm, list[KernelKey]]]:
        """The first GEMM of each group, and the keys of all its members."""
        groups: dict[Hashable, tuple[TiledGemm, list[KernelKey]]] = {}
        for gemm in self.gemms:
            key = KernelKey(gemm)
            _, keys = groups.setdefault((key.text, *key.sizes, *key.checks), (gemm, []))
            keys.append(key)
        return list(groups.values())


def _emit_group(builder: KernelBuilder, items: WorkItems, keys: Sequence[KernelKey], start: Val, stop: Val) -> None:
    """Runs `items` from `start` to `stop` with the buffers of each of `keys`, the first of which is their own."""
    pointers = dict(builder.buffers)
    with builder.loop(0, len(keys)) as member:
        for buffers in zip(*(key.buffers for key in keys)):
            if len(set(buffers)) > 1:
                builder.buffers[buffers[0]] = _select_pointer([pointers[buffer] for buffer in buffers], member)
        with builder.loop(start, stop) as work_item:
            items.emit_item(work_item)
    builder.buffers.update(pointers)


def _select_pointer(pointers: Sequence[Pointer], index: Val) -> Pointer:
    address = pointers[0].to_address()
    for position, pointer in enumerate(pointers[1:], 1):
        address = index.eq(position).select(pointer.to_address(), address)
    return Pointer.from_address(address, pointers[0].dtype)


def fuse_sibling_gemms(steps: Sequence[ScheduledKernel], program: Program) -> list[ScheduledKernel]:
    """A GEMM that has no staging copies moves up to an earlier one with the same A. One with no sibling may split k."""
    positions = {kernel: position for position, kernel in enumerate(program.kernels)}
    step_counts = Counter(step.kernel for step in steps)
    first_siblings: dict[Buffer, ScheduledKernel] = {}
    later_siblings: dict[Kernel | ExternKernel, list[ScheduledKernel]] = defaultdict(list)
    remaining = []
    for step in steps:
        if isinstance(step.schedule, TiledGemm) and step_counts[step.kernel] == 1 and step.kernel in positions:
            first = first_siblings.get(step.schedule.a.buffer)
            if first and len(later_siblings[first.kernel]) + 1 < _MAX_SIBLINGS:
                crossed = program.kernels[positions[first.kernel] : positions[step.kernel]]
                if _can_move_before(step.kernel, crossed):
                    later_siblings[first.kernel].append(step)
                    continue
            first_siblings[step.schedule.a.buffer] = step
        remaining.append(step)
    return [_merge_steps([step, *later_siblings.get(step.kernel, ())]) for step in remaining]


def _can_move_before(kernel: Kernel | ExternKernel, crossed: Sequence[Kernel | ExternKernel]) -> bool:
    if not 0 < len(crossed) <= _MAX_DISTANCE:
        return False
    used_buffers = {kernel.buffer, *kernel.get_read_buffers()}
    if any(isinstance(buffer, AliasBuffer) for buffer in used_buffers):
        return False
    for other in crossed:
        if other.enclosing_loop is not kernel.enclosing_loop or is_extern_kernel(other, BindSizeParams):
            return False
        if other.buffer in used_buffers or kernel.buffer in other.get_read_buffers():
            return False
        if find_attention(other):  # The copy into its KV cache may have moved down to it.
            return False
    return True


def _merge_steps(steps: Sequence[ScheduledKernel]) -> ScheduledKernel:
    if len(steps) == 1:
        return _enable_split_k(steps[0])
    gemms = tuple(step.schedule for step in steps if isinstance(step.schedule, TiledGemm))
    kernel = replace(steps[0].kernel, source_nodes=merge_source_nodes(steps))
    return ScheduledKernel(kernel, SiblingGemms(gemms))


def _enable_split_k(step: ScheduledKernel) -> ScheduledKernel:
    # A GEMM in a sequential loop may become part of a pipeline's step, which has no prologue for it.
    if isinstance(step.schedule, TiledGemm) and step.kernel.enclosing_loop is None:
        return step._replace(schedule=step.schedule.enable_split_k())
    return step
