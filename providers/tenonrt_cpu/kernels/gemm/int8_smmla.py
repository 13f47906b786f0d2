"""The int8 microkernel for Arm's i8mm. SMMLA multiplies 2 rows by 2 columns over 8 terms, twice the work of SDOT."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import batched

from tenonrt_cpu.codegen.dot_products import emit_smmla
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.microkernel import (
    MAX_MR,
    KLoop,
    Microkernel,
    PanelMicrokernel,
    RegisterTile,
    emit_outer_k_loops,
)
from tenonrt_cpu.kernels.gemm.microkernel_family import GemmProblem, MicrokernelFamily
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.llvm.builder import Variable
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT32, INT64, Val
from tenonrt_cpu.target import VectorUnit

_K_GROUP = 8
_LANES = 4


class SmmlaFamily(MicrokernelFamily):
    def select_tile(self, unit: VectorUnit, problem: GemmProblem) -> RegisterTile:
        """16 accumulators, 4 pairs of columns and 4 pairs of rows use 24 of the 32 registers."""
        return RegisterTile(INT32, MAX_MR, 2, _LANES, _K_GROUP)

    def create_generator(self, gemm: TiledGemm, problem: GemmProblem) -> TiledGemm:
        return SmmlaGemm(**vars(gemm))


class SmmlaGemm(TiledGemm):
    def _prepare_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> Microkernel:
        panel, prefetcher = self._locate_b_block(scope, INT64, first_b_row, b_row_count, tile_count)
        return _SmmlaMicrokernel(scope.builder, self.tile, panel, prefetcher)


class _SmmlaMicrokernel(PanelMicrokernel):
    """An accumulator is a row-major 2 × 2 block of C. An odd last row is paired with itself."""

    def _emit_k_loops(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop]) -> list[Variable]:
        builder = self.builder
        nr = self.tile.nr
        k_count, a_stride, _ = k_loops[-1]
        zero = builder.constant(0, INT32, _LANES)
        blocks = [[builder.variable(zero) for _ in range(nr // 2)] for _ in a_rows[::2]]
        for a_starts, k_offset in emit_outer_k_loops(builder, a_rows, k_loops):
            with builder.loop(0, k_count) as k:
                if self.prefetcher:
                    self.prefetcher.emit_prefetches()
                b_row = self.panel + (k_offset + k) * nr
                column_pairs = [(b_row + column).load(2) for column in range(0, nr, 2)]
                groups = [(a_start + k * a_stride).load(_K_GROUP) for a_start in a_starts]
                for pair, row_blocks in zip(batched(groups, 2), blocks):
                    row_pair = pair[0].shuffle(range(2 * _K_GROUP), pair[-1])
                    for block, column_pair in zip(row_blocks, column_pairs):
                        block.set(emit_smmla(block.get(), row_pair, column_pair))
        accumulators = []
        for row in range(len(a_rows)):
            first = row % 2 * 2
            lanes = [first, first + 1, _LANES + first, _LANES + first + 1]
            for left, right in batched(blocks[row // 2], 2):
                accumulators.append(builder.variable(left.get().shuffle(lanes, right.get())))
        return accumulators
