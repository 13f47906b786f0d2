"""Greedy non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT32, INT64, Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.extern import SuppressBoxesParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, RuntimeCheck

_INDEX_BITS = 32
_WORK_PER_BOX = 16
_WORK_PER_SELECTED_BOX = 400
_COORDINATE_COUNT = 4


@dataclass(eq=False, repr=False)
class SuppressBoxes:
    """A work item is one class of one batch entry.

    Its candidates form a min-heap of `key << 32 | index`, so only those that are visited get sorted. Each is compared
    with a vector of selected boxes at a time.
    """

    corners: Buffer
    keys: Buffer
    max_iou: Buffer
    result: Buffer
    heaps: Buffer
    """`[batch, class, box]`."""
    selected_corners: Buffer
    """`[batch, class, coordinate, max_box_count]`."""
    batch_size: Dim
    class_count: Dim
    box_count: Dim
    max_box_count: Dim
    box_count_check: RuntimeCheck
    lanes: int

    @property
    def work(self) -> Dim:
        return self.batch_size * self.class_count * self._row_work

    @property
    def _row_work(self) -> Dim:
        return _WORK_PER_BOX * self.box_count + _WORK_PER_SELECTED_BOX * self.max_box_count

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        class_count = root.emit_dim(self.class_count)
        box_count = root.emit_dim(self.box_count)
        max_box_count = root.emit_dim(self.max_box_count)
        row_count = root.emit_dim(self.batch_size) * class_count
        with builder.parallel_for(row_count, root.emit_dim(self._row_work)) as row:
            builder.fail_if(box_count >= 1 << _INDEX_BITS, self.box_count_check, box_count)
            corners = builder.buffers[self.corners] + row // class_count * box_count * _COORDINATE_COUNT
            result = builder.buffers[self.result] + row * max_box_count
            heap = builder.buffers[self.heaps] + row * box_count
            selected = [
                builder.buffers[self.selected_corners] + (row * _COORDINATE_COUNT + coordinate) * max_box_count
                for coordinate in range(_COORDINATE_COUNT)
            ]
            candidate_count = self._emit_heap(builder, builder.buffers[self.keys] + row * box_count, heap, box_count)
            heap_size = builder.variable(candidate_count)
            selected_count = builder.variable(0)
            with builder.emit_if((candidate_count > 0) & (max_box_count > 0)), builder.do_while() as continues:
                index = heap[0] & ((1 << _INDEX_BITS) - 1)
                heap_size.set(heap_size.get() - 1)
                _emit_sift_down(builder, heap, builder.constant(0), heap[heap_size.get()], heap_size.get())
                box = [corners[index * _COORDINATE_COUNT + coordinate] for coordinate in range(_COORDINATE_COUNT)]
                with builder.emit_if(~self._emit_overlap_test(builder, box, selected, selected_count.get())):
                    result[selected_count.get()] = index
                    for coordinates, coordinate in zip(selected, box):
                        coordinates[selected_count.get()] = coordinate
                    selected_count.set(selected_count.get() + 1)
                continues.set((heap_size.get() > 0) & (selected_count.get() < max_box_count))
            with builder.loop(selected_count.get(), max_box_count) as padding_index:
                result[padding_index] = -1

    def _emit_heap(self, builder: KernelBuilder, keys: Pointer, heap: Pointer, box_count: Val) -> Val:
        """Fills `heap` with the candidates among `keys`, and returns their count."""
        count = builder.variable(0)
        with builder.loop(0, box_count, self.lanes) as first:
            mask = self._emit_lane_mask(builder, box_count - first)
            is_candidate = (keys + first).load(self.lanes, mask).ne(SuppressBoxesParams.EXCLUDED_KEY)
            bits = (mask & is_candidate).to_bitmask()
            start = count.get()
            count.set(start + bits.call_intrinsic("ctpop"))
            remaining_bits = builder.variable(bits)
            with builder.loop(start, count.get()) as heap_index:
                index = first + remaining_bits.get().count_trailing_zeros()
                heap[heap_index] = (keys[index].to(INT64) << _INDEX_BITS) | index
                remaining_bits.set(remaining_bits.get() & (remaining_bits.get() - 1))
        parent_count = count.get() // 2
        with builder.loop(0, parent_count) as step:
            parent = parent_count - 1 - step
            _emit_sift_down(builder, heap, parent, heap[parent], count.get())
        return count.get()

    def _emit_overlap_test(self, builder: KernelBuilder, box: list[Val], selected: list[Pointer], count: Val) -> Val:
        """Whether the IoU of `box` with any of the `count` selected boxes exceeds `max_iou`. A NaN does not."""
        max_iou = builder.buffers[self.max_iou][0]
        first = builder.variable(0)
        overlaps = builder.variable(count < 0)
        with builder.emit_if(count > 0), builder.do_while() as continues:
            mask = self._emit_lane_mask(builder, count - first.get())
            others = [(coordinates + first.get()).load(self.lanes, mask) for coordinates in selected]
            height, width = (
                (others[axis + 2].min(box[axis + 2]) - others[axis].max(box[axis])).max(0) for axis in range(2)
            )
            intersection = height * width
            iou = intersection / (_emit_area(others) + _emit_area(box) - intersection)
            overlaps.set((mask & (iou > max_iou)).any())
            first.set(first.get() + self.lanes)
            continues.set(~overlaps.get() & (first.get() < count))
        return overlaps.get()

    def _emit_lane_mask(self, builder: KernelBuilder, remaining_count: Val) -> Val:
        return builder.iota(self.lanes, INT32) < remaining_count.min(self.lanes).to(INT32)


def _emit_area(corners: list[Val]) -> Val:
    return (corners[2] - corners[0]) * (corners[3] - corners[1])


def _emit_sift_down(builder: KernelBuilder, heap: Pointer, start: Val, entry: Val, heap_size: Val) -> None:
    """Inserts `entry` at index `start` of `heap`, and moves it below every smaller descendant."""
    hole = builder.variable(start)
    with builder.do_while() as has_moved:
        has_moved.set(False)
        left = 2 * hole.get() + 1
        with builder.emit_if(left < heap_size):
            right = (left + 1).min(heap_size - 1)
            child = (heap[right] < heap[left]).select(right, left)
            with builder.emit_if(heap[child] < entry):
                heap[hole.get()] = heap[child]
                hole.set(child)
                has_moved.set(True)
    heap[hole.get()] = entry


def schedule_box_suppression(kernel: ExternKernel, unit: VectorUnit) -> SuppressBoxes:
    corners, keys, max_iou = kernel.inputs
    batch_size, class_count, box_count = kernel.input_shapes[1]
    max_box_count = kernel.get_params(SuppressBoxesParams).max_box_count
    row_count = batch_size * class_count
    return SuppressBoxes(
        corners,
        keys,
        max_iou,
        kernel.buffer,
        heaps=Buffer(INT64, row_count * box_count),
        selected_corners=Buffer(FLOAT32, row_count * _COORDINATE_COUNT * max_box_count),
        batch_size=batch_size,
        class_count=class_count,
        box_count=box_count,
        max_box_count=max_box_count,
        box_count_check=RuntimeCheck(kernel.source_nodes[0], "it has {0} boxes, but the limit is 2**32 - 1"),
        lanes=unit.get_lane_count(),
    )
