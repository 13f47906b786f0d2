"""A float32 GEMM for weights with denormals, which weight decay leaves in dead channels.

Intel's processors multiply those about 100 times more slowly, and a dead channel's activations are often denormal too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tenonrt_cpu.codegen.denormals import flush_denormals_if
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.microkernel import KLoop, Microkernel
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import BOOL, Val

_SAMPLE_SIZE = 4096
_MIN_LIVE_MAGNITUDE = 2.0**-60
"""Beside a weight of this size, a denormal one is far below the rounding error of float32."""


def has_negligible_denormals(weights: NDArray[np.float32]) -> bool:
    """Whether a sample of `weights` has denormals, and a much larger weight."""
    stride = weights.size // _SAMPLE_SIZE | 1
    magnitudes = np.abs(weights.flat[::stride])
    is_denormal = (magnitudes > 0) & (magnitudes < np.finfo(np.float32).smallest_normal)
    return bool(is_denormal.any() and magnitudes.max() >= _MIN_LIVE_MAGNITUDE)


class DenormalFlushingGemm(TiledGemm):
    """Its microkernel takes denormal operands and sums as 0."""

    supports_split_k = False  # The partial sums would be added without flushing.

    def _prepare_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> Microkernel:
        microkernel = super()._prepare_microkernel(scope, first_b_row, b_row_count, tile_count)
        return _FlushingMicrokernel(scope.builder, microkernel)


@dataclass(eq=False, repr=False)
class _FlushingMicrokernel:
    builder: FunctionBuilder
    microkernel: Microkernel

    def emit(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop], c: Pointer, accumulate: Val | bool) -> None:
        with flush_denormals_if(self.builder, self.builder.constant(1, BOOL)):
            self.microkernel.emit(a_rows, k_loops, c, accumulate)
