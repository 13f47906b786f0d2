"""A float32 GEMM whose weights are stored as float16 or bfloat16, which halves the memory traffic for a few rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import DType
from tenonrt_cpu.codegen.float16 import BFLOAT16, emit_cast
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.microkernel import KLoop, Microkernel, PanelMicrokernel
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_size_hint, get_trip_count

_MIN_WEIGHT_COUNT = 1 << 15  # Fewer weights stay in cache as float32.
_SAMPLE_SIZE = 256
# The mantissa bits of a float32 that each type lacks.
_FLOAT16_DROPPED_BITS = 0x1FFF
_BFLOAT16_DROPPED_BITS = 0xFFFF
_MAX_TILES_WIDENING_IN_REGISTERS = 3


def find_lossless_16_bit_dtype(weights: NDArray[np.float32], min_weight_count: int = _MIN_WEIGHT_COUNT) -> DType | None:
    """A 16-bit float that represents all `weights` exactly, as when the model was trained in that type."""
    if weights.size < min_weight_count:
        return None
    bits = weights.reshape(-1).view(np.uint32)
    if np.bitwise_or.reduce(bits[:_SAMPLE_SIZE]) & _FLOAT16_DROPPED_BITS:  # This rejects most weights cheaply.
        return None
    used_bits = np.bitwise_or.reduce(bits)
    if used_bits & _FLOAT16_DROPPED_BITS:
        return None
    if not used_bits & _BFLOAT16_DROPPED_BITS and not np.isnan(weights.max()):
        return BFLOAT16
    with np.errstate(over="ignore"):
        return np.dtype(np.float16) if np.array_equal(weights.astype(np.float16), weights) else None


class WideningGemm(TiledGemm):
    """A few row tiles widen the weights in registers. For more, each k block is widened once, into L1."""

    def _prepare_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> Microkernel:
        builder = scope.builder
        nr = self.tile.nr
        direct = self._prepare_direct_microkernel(scope, first_b_row, b_row_count, tile_count)
        max_b_row_count = self.kc * get_size_hint(get_trip_count(self.k_loops[1:]))
        widened_panel = builder.allocate_scratch(self.tile.dtype, max_b_row_count * nr)
        widens_block = tile_count > _MAX_TILES_WIDENING_IN_REGISTERS
        with builder.emit_if(widens_block), builder.loop(0, b_row_count * nr, nr) as offset:
            (widened_panel + offset).store(self._widen_weights((direct.panel + offset).load(nr)))
        widened = PanelMicrokernel(builder, self.tile, widened_panel, direct.prefetcher)
        return _ConditionalMicrokernel(widens_block, widened, direct)

    def _prepare_direct_microkernel(
        self, scope: LoopScope, first_b_row: Val, b_row_count: Val, tile_count: Val
    ) -> PanelMicrokernel:
        """The microkernel that widens in registers."""
        microkernel = super()._prepare_microkernel(scope, first_b_row, b_row_count, tile_count)
        assert isinstance(microkernel, PanelMicrokernel)
        return microkernel

    def _widen_weights(self, elements: Val) -> Val:
        return emit_cast(elements, self.tile.dtype)


class Float16WeightGemm(WideningGemm):
    """A float32 GEMM whose B is float16 or bfloat16."""


@dataclass(eq=False, repr=False)
class _ConditionalMicrokernel:
    condition: Val
    if_true: PanelMicrokernel
    if_false: PanelMicrokernel

    def emit(self, a_rows: Sequence[Pointer], k_loops: Sequence[KLoop], c: Pointer, accumulate: Val | bool) -> None:
        for condition, microkernel in ((self.condition, self.if_true), (~self.condition, self.if_false)):
            with microkernel.builder.emit_if(condition):
                microkernel.emit(a_rows, k_loops, c, accumulate)
