"""Appends rows to a KV cache. If the past and the present share a buffer, it writes only those rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.parallel_tasks import ParallelTask, emit_parallel_tasks
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_cpu.target import GRAIN_SIZE, VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import CacheAppendParams, CacheShape
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel


@dataclass(eq=False, repr=False)
class CacheAppend:
    """A work item is one token's new rows, or a block of the other slots."""

    past: Buffer
    new_rows: Buffer
    starts: Buffer
    stops: Buffer
    present: Buffer
    cache: CacheShape
    new_length: Dim
    read_length: Dim
    lanes: int
    deferred_length: Dim = 0
    """It does not copy the past's slots below this, since attention does while it reads them."""

    @property
    def work(self) -> Dim:
        return self.present.size

    @property
    def token_count(self) -> Dim:
        return self.cache.batch_size * self.new_length

    @property
    def token_work(self) -> Dim:
        return self.cache.head_count * self.cache.width

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        work = root.emit_dim(self.token_count * self.token_work)
        tokens = ParallelTask(root.emit_dim(self.token_count), work, partial(self.emit_token, builder))
        emit_parallel_tasks(builder, [tokens, self.create_other_slots_task(builder)])

    def emit_token(self, builder: KernelBuilder, token: Val) -> None:
        """Writes the new row of each head for `token`, which counts through all sequences."""
        scope = LoopScope(builder)
        head_count = scope.emit_dim(self.cache.head_count)
        length = scope.emit_dim(self.cache.length)
        width = scope.emit_dim(self.cache.width)
        new_length = scope.emit_dim(self.new_length).max(1)
        sequence = token // new_length
        slot = builder.buffers[self.starts][sequence] + (token - sequence * new_length)
        stop = builder.buffers[self.stops][sequence].min(length)
        with builder.emit_if((slot >= 0) & (slot < stop)), builder.loop(0, head_count) as head:
            present = builder.buffers[self.present] + (sequence * head_count + head) * length * width
            new_row = builder.buffers[self.new_rows] + (token * head_count + head) * width
            self._copy_rows(scope.create_child(), present, (slot, slot + 1), new_row)

    def create_other_slots_task(self, builder: KernelBuilder) -> ParallelTask:
        """Copies or zeroes the slots that get no new row. A work item is a block of slots of one head."""
        cache = self.cache
        root = LoopScope(builder)
        head_count = root.emit_dim(cache.head_count)
        length = root.emit_dim(cache.length)
        past_length = root.emit_dim(cache.past_length)
        deferred_length = root.emit_dim(self.deferred_length)
        width = root.emit_dim(cache.width)
        is_in_place = builder.buffers[self.past].to_address().eq(builder.buffers[self.present].to_address())
        # A past that is shorter than the present can have its address only if it is empty.
        is_in_place &= past_length.eq(length)
        slot_count = is_in_place.select(root.emit_dim(self.read_length).min(length), length)
        copied_length = is_in_place.select(0, past_length)
        block_size = builder.constant(GRAIN_SIZE).ceil_div(width.max(1))
        block_count = slot_count.ceil_div(block_size)

        def emit_block(work_item: Val) -> None:
            head = work_item // block_count
            sequence = head // head_count
            start = builder.buffers[self.starts][sequence]
            stop = builder.buffers[self.stops][sequence].max(start)
            first_slot = work_item % block_count * block_size
            block = first_slot, (first_slot + block_size).min(slot_count)
            present = builder.buffers[self.present] + head * length * width
            past = builder.buffers[self.past] + head * past_length * width
            copied_ranges = [(deferred_length, start.min(copied_length))]
            if cache.preserves_unused_slots:
                copied_ranges.append((stop, copied_length))
            else:
                self._zero_rows(root.create_child(), present, _intersect(block, (stop, slot_count)))
            for slots in copied_ranges:
                block_slots = _intersect(block, slots)
                self._copy_rows(root.create_child(), present, block_slots, past + block_slots[0] * width)

        total_head_count = root.emit_dim(cache.batch_size) * head_count
        work = total_head_count * (slot_count - deferred_length).max(0) * width
        return ParallelTask(total_head_count * block_count, work, emit_block)

    def _copy_rows(self, scope: LoopScope, present: Pointer, slots: Bounds, source: Pointer) -> None:
        """`source` is the row for the first of `slots`."""
        column = Symbol("column", self.cache.width)
        width = scope.emit_extent(column)
        with scope.builder.loop(*slots) as slot:
            for columns in scope.emit_vector_loop(column, self.lanes):
                first, count, mask = _get_lanes(columns, column)
                elements = (source + ((slot - slots[0]) * width + first)).load(count, mask)
                (present + (slot * width + first)).store(elements, mask)

    def _zero_rows(self, scope: LoopScope, present: Pointer, slots: Bounds) -> None:
        column = Symbol("column", self.cache.width)
        width = scope.emit_extent(column)
        with scope.builder.loop(*slots) as slot:
            for columns in scope.emit_vector_loop(column, self.lanes):
                first, count, mask = _get_lanes(columns, column)
                (present + (slot * width + first)).store(scope.builder.constant(0, present.dtype, count), mask)


def schedule_cache_append(kernel: ExternKernel, unit: VectorUnit) -> CacheAppend:
    params = kernel.get_params(CacheAppendParams)
    past, new_rows, starts, stops = kernel.inputs
    new_length = kernel.input_shapes[1][1]
    lanes = select_vector_width(params.cache.width, unit.get_lane_count(past.dtype))
    return CacheAppend(
        past, new_rows, starts, stops, kernel.buffer, params.cache, new_length, params.read_length, lanes
    )


def _intersect(first: Bounds, second: Bounds) -> Bounds:
    return first[0].max(second[0]), first[1].min(second[1])


def _get_lanes(scope: LoopScope, loop: Symbol) -> tuple[Val, int, Val | None]:
    """The first iteration of `loop` in `scope`, the count of lanes, and their mask."""
    if scope.lanes is None:
        return scope.emit_dim(loop), 1, None
    return scope.lanes.first, scope.lanes.count, scope.lanes.mask
