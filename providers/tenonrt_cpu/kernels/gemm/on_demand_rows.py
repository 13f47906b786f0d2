"""Computes a GEMM's left operand inside the GEMM's own step, once, and just before its first use."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, ceil_div
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.atomics import load_acquire, update_atomically
from tenonrt_cpu.llvm.spin_wait import emit_spin_hint
from tenonrt_cpu.llvm.values import INT64, Val
from tenonrt_cpu.target import select_vector_width
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, Kernel

_BLOCK_ELEMENTS = 8192  # About a microsecond, which amortizes the atomic operations on the block's state.
# The states of a block, in increasing order.
_UNCLAIMED = 0
_CLAIMED = 1
_COMPUTED = 2


@dataclass(eq=False, repr=False)
class OnDemandRows:
    """`kernel` has one loop over all the elements of A, which is row-major. It must have no runtime check.

    A work item claims and computes each block of its rows that no other has claimed, and then waits for the rest. The
    thread that it waits for is inside a chunk, which is never paused and waits for nothing until its block is done.
    """

    kernel: Kernel
    row_size: Dim
    lanes: int
    block_states: Buffer

    def emit_reset(self, builder: KernelBuilder) -> None:
        with builder.loop(0, LoopScope(builder).emit_dim(self.block_states.size)) as block:
            builder.buffers[self.block_states][block] = _UNCLAIMED

    def emit_rows(self, builder: KernelBuilder, first_row: Val, stop_row: Val) -> None:
        scope = LoopScope(builder)
        states = builder.buffers[self.block_states]
        row_size = scope.emit_dim(self.row_size)
        first_block = first_row * row_size // _BLOCK_ELEMENTS
        stop_block = (stop_row * row_size).ceil_div(_BLOCK_ELEMENTS)
        with builder.loop(first_block, stop_block) as block:
            state = states + block
            with builder.emit_if(load_acquire(state).eq(_UNCLAIMED)):
                previous_state = update_atomically("max", state, builder.constant(_CLAIMED))
                with builder.emit_if(previous_state.eq(_UNCLAIMED)):
                    self._emit_block(scope.create_child(), block)
                    update_atomically("xchg", state, builder.constant(_COMPUTED))
        with builder.loop(first_block, stop_block) as block, builder.do_while() as is_pending:
            is_pending.set(load_acquire(states + block).ne(_COMPUTED))
            with builder.emit_if(is_pending.get(), likely=False):
                emit_spin_hint(builder)

    def _emit_block(self, scope: LoopScope, block: Val) -> None:
        (loop,) = self.kernel.loops
        start = block * _BLOCK_ELEMENTS
        stop = (start + _BLOCK_ELEMENTS).min(scope.emit_extent(loop))
        scope.hoist_invariants(self.kernel.value)
        for iteration in scope.emit_vector_loop(loop, select_vector_width(get_extent(loop), self.lanes), (start, stop)):
            iteration.store_result(self.kernel)


def create_on_demand_rows(kernel: Kernel, row_size: Dim, lanes: int) -> OnDemandRows:
    return OnDemandRows(kernel, row_size, lanes, Buffer(INT64, ceil_div(kernel.buffer.size, _BLOCK_ELEMENTS)))
