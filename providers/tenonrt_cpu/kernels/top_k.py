"""Top-k selection with a binary heap."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT32, Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.extern import TopKParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel

_WORK_PER_HEAP_ENTRY = 200


@dataclass(eq=False, repr=False)
class TopK:
    """The indices of each row's `k` smallest keys, in ascending order of key and then of index. A work item is a row.

    The result row is a max-heap until it is sorted, so one vector comparison with its root rejects most keys.
    """

    keys: Buffer
    result: Buffer
    row_count: Dim
    row_length: Dim
    k: Dim
    lanes: int

    @property
    def work(self) -> Dim:
        return self.row_count * self._row_work

    @property
    def _row_work(self) -> Dim:
        return 2 * self.row_length + _WORK_PER_HEAP_ENTRY * self.k

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        row_length = root.emit_dim(self.row_length)
        k = root.emit_dim(self.k)
        item_count = (k > 0).select(root.emit_dim(self.row_count), 0)
        with builder.parallel_for(item_count, root.emit_dim(self._row_work)) as row:
            keys = builder.buffers[self.keys] + row * row_length
            heap = builder.buffers[self.result] + row * k
            with builder.loop(0, k) as step:  # Heapify the first k keys.
                _emit_sift_down(builder, keys, heap, start=k - 1 - step, index=k - 1 - step, heap_size=k)
            with builder.loop(k, row_length, self.lanes) as first:
                self._emit_vector_insertion(builder, keys, heap, first, row_length, k)
            with builder.loop(1, k) as sorted_count:  # Heapsort.
                last = heap[k - sorted_count]
                largest = heap[0]
                heap[k - sorted_count] = largest
                _emit_sift_down(builder, keys, heap, start=builder.constant(0), index=last, heap_size=k - sorted_count)

    def _emit_vector_insertion(
        self, builder: KernelBuilder, keys: Pointer, heap: Pointer, first: Val, row_length: Val, k: Val
    ) -> None:
        """Replaces the root of `heap` with each smaller key in the vector that starts at index `first`."""
        mask = builder.iota(self.lanes, INT32) < (row_length - first).min(self.lanes).to(INT32)
        is_smaller = (keys + first).load(self.lanes, mask) < keys[heap[0]]
        candidates = builder.variable((mask & is_smaller).to_bitmask())
        with builder.emit_if(candidates.get().ne(0)), builder.do_while() as has_candidates:
            index = first + candidates.get().count_trailing_zeros()
            with builder.emit_if(keys[index] < keys[heap[0]]):
                _emit_sift_down(builder, keys, heap, start=builder.constant(0), index=index, heap_size=k)
            candidates.set(candidates.get() & (candidates.get() - 1))
            has_candidates.set(candidates.get().ne(0))


def _emit_sift_down(
    builder: KernelBuilder, keys: Pointer, heap: Pointer, start: Val, index: Val, heap_size: Val
) -> None:
    """Inserts `index` at position `start` of `heap`, and moves it below every descendant with a greater key."""

    def is_greater(a: Val, b: Val) -> Val:
        return (keys[a] > keys[b]) | (keys[a].eq(keys[b]) & (a > b))

    hole = builder.variable(start)
    with builder.do_while() as has_moved:
        has_moved.set(False)
        left = 2 * hole.get() + 1
        with builder.emit_if(left < heap_size):
            right = (left + 1).min(heap_size - 1)
            child = is_greater(heap[right], heap[left]).select(right, left)
            with builder.emit_if(is_greater(heap[child], index)):
                heap[hole.get()] = heap[child]
                hole.set(child)
                has_moved.set(True)
    heap[hole.get()] = index


def schedule_top_k(kernel: ExternKernel, unit: VectorUnit) -> TopK:
    (keys,) = kernel.inputs
    row_count, row_length = kernel.input_shapes[0]
    return TopK(keys, kernel.buffer, row_count, row_length, kernel.get_params(TopKParams).k, unit.get_lane_count())
