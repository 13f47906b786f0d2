"""The GEMM on pairs of int16, which is exact for any 8-bit operands on any processor. Its weights may stay int8."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt_cpu.codegen.dot_products import emit_dot_accumulate
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.float16_weights import WideningGemm
from tenonrt_cpu.kernels.gemm.microkernel import PanelMicrokernel
from tenonrt_cpu.kernels.gemm.microkernel_family import DotProductFamily, GemmProblem
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.llvm.builder import Variable
from tenonrt_cpu.llvm.freeze import emit_freeze
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT8, INT16, INT32, Val


class Int16PairFamily(DotProductFamily):
    def create_generator(self, gemm: TiledGemm, problem: GemmProblem) -> TiledGemm:
        return Int8WeightGemm(**vars(gemm)) if gemm.b.dtype == INT8 else gemm


class Int8WeightGemm(WideningGemm):
    """An element of its panels is a pair of int8."""

    def _prepare_direct_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> PanelMicrokernel:
        panel, prefetcher = self._locate_b_block(scope, INT16, first_b_row, b_row_count, tile_count)
        return _Int8WeightMicrokernel(scope.builder, self.tile, panel, prefetcher)

    def _widen_weights(self, elements: Val) -> Val:
        return _widen_pairs(elements)


class _Int8WeightMicrokernel(PanelMicrokernel):
    def _emit_rank_1_update(
        self, a_column: Sequence[Pointer], b_row: Pointer, accumulators: list[list[Variable]]
    ) -> None:
        lanes = self.tile.lanes
        b_vectors = [_widen_pairs((b_row + offset).load(lanes)) for offset in range(0, self.tile.nr, lanes)]
        for a_pointer, row_accumulators in zip(a_column, accumulators):
            a = a_pointer.with_dtype(INT32).load().splat(lanes)
            for b, accumulator in zip(b_vectors, row_accumulators):
                accumulator.set(emit_dot_accumulate(accumulator.get(), a, b, INT16))


def _widen_pairs(pairs: Val) -> Val:
    # The freeze keeps LLVM from merging this extension with the dot product's, which must stay PMADDWD's pattern.
    return emit_freeze(pairs.bitcast(INT8).to(INT16)).bitcast(INT32)
