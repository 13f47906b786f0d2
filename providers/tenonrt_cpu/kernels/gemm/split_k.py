"""Split-K: a GEMM with fewer tiles than threads also divides its k blocks among them.

Each k block's sums are stored apart, and the thread that finishes a tile's last one adds them in order. An unsplit GEMM
adds the same sums in the same order, so the result depends on neither the thread count nor the scheduling.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tenonrt.dims import Dim, minimum
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_cpu.llvm.atomics import update_atomically
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT64, Val
from tenonrt_loops.ir.loop_ir import Buffer

MAX_SPLIT_TILES = 32


@dataclass(eq=False, repr=False)
class SplitK:
    partial_sums: Buffer
    """`[tile, k block, mr, nr]`"""
    finished_counts: Buffer
    """For each tile, how many of its k blocks have been stored."""

    def emit_is_used(self, builder: KernelBuilder, tile_count: Val) -> Val:
        """Also resets the counts at the start of a step that uses them."""
        is_used = (tile_count < builder.thread_count) & (tile_count <= MAX_SPLIT_TILES)

        def emit_reset() -> None:
            with builder.loop(0, is_used.select(tile_count, 0)) as tile_index:
                builder.buffers[self.finished_counts][tile_index] = 0

        builder.step_prologues.append(emit_reset)
        return is_used


def create_split_k(tile: RegisterTile, tile_count: Dim, k_block_count: int) -> SplitK:
    max_tile_count = minimum(tile_count, MAX_SPLIT_TILES)
    partial_sums = Buffer(tile.dtype, max_tile_count * k_block_count * tile.mr * tile.nr)
    return SplitK(partial_sums, Buffer(INT64, max_tile_count))


class SplitWorkItem(NamedTuple):
    """If `is_split`, a work item is one k block of one tile. Otherwise the other fields have no meaning."""

    buffers: SplitK
    tile: RegisterTile
    is_split: Val
    tile_index: Val
    """Among the tiles of all panels and batches."""
    k_block: Val
    k_block_count: Val

    def select_k_blocks(self) -> tuple[Val, Val]:
        return self.is_split.select(self.k_block, 0), self.is_split.select(self.k_block + 1, self.k_block_count)

    def select_destination(self, builder: KernelBuilder, unsplit_c: Pointer) -> Pointer:
        address = self.is_split.select(self._locate_sums(builder, self.k_block).to_address(), unsplit_c.to_address())
        return Pointer.from_address(address, unsplit_c.dtype)

    def emit_completion(self, builder: KernelBuilder, c: Pointer, height: Val, is_last_k_block: Val) -> Val:
        """Follows each k block. Returns whether `c` now holds the tile's total."""
        nr = self.tile.nr
        is_complete = builder.variable(is_last_k_block)
        with builder.emit_if(self.is_split, likely=False):
            finished_count = builder.buffers[self.buffers.finished_counts] + self.tile_index
            previous_count = update_atomically("add", finished_count, builder.constant(1))
            is_complete.set(previous_count.eq(self.k_block_count - 1))
            with builder.emit_if(is_complete.get()), builder.loop(0, height * nr, nr) as offset:
                total = builder.variable((self._locate_sums(builder, 0) + offset).load(nr))
                with builder.loop(1, self.k_block_count) as k_block:
                    total.set((self._locate_sums(builder, k_block) + offset).load(nr) + total.get())
                (c + offset).store(total.get())
        return is_complete.get()

    def _locate_sums(self, builder: KernelBuilder, k_block: Val | int) -> Pointer:
        index = self.tile_index * self.k_block_count + k_block
        return builder.buffers[self.buffers.partial_sums] + index * (self.tile.mr * self.tile.nr)
