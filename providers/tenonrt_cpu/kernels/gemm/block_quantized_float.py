"""The float32 microkernels for block-quantized weights.

Each k block of a panel is dequantized in L1, just before the microkernel uses it. A single row would use each float
once, so the GEMV multiplies the weights as it unpacks them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.block_gemm import BlockQuantizedGemm, ResultRows
from tenonrt_cpu.kernels.gemm.block_weights import WORD_BITS, Panel, PanelList
from tenonrt_cpu.kernels.gemm.cache_blocking import compute_max_k_block_terms
from tenonrt_cpu.kernels.gemm.microkernel import KLoop, PanelMicrokernel, RowTiling
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, Val
from tenonrt_loops.ir.loop_ir import Buffer

_HALF_WORD_BITS = 16


class _UnpackedRow(NamedTuple):
    """The quantized weights at index `k` of a block, as floats that are `2**shift` times too large."""

    k: Val
    shift: int
    values: Val


@dataclass(eq=False, repr=False)
class BlockQuantizedFloatGemm(BlockQuantizedGemm):
    a_block_sums: Buffer
    """`[row, block]`. It is filled only if `row_count` is 1."""

    @property
    def _shifts(self) -> range:
        """The bit positions of the weights in half a word."""
        return range(0, _HALF_WORD_BITS, self.block_format.bits)

    def _emit_products(
        self, scope: LoopScope, panels: PanelList, first_a_row: Val, row_count: Val
    ) -> Iterator[ResultRows]:
        builder = scope.builder
        product_stride = self._mc_tiles * self.tile.mr * self.tile.nr
        c_blocks = builder.allocate_scratch(FLOAT32, panels.capacity * product_stride)
        a = builder.buffers[self.a] + first_a_row * self.block_format.k_count
        block_sums = builder.buffers[self.a_block_sums] + first_a_row * self.block_format.block_count
        is_gemv = scope.emit_dim(self.row_count).eq(1)
        for index, panel in panels.emit_loop():
            c = c_blocks + index * product_stride
            with builder.emit_if(is_gemv):
                c.store(self._emit_gemv(builder, a, block_sums, panel))
            with builder.emit_if(~is_gemv):
                self._emit_gemm(builder, a, row_count, panel, c)
        yield ResultRows(builder.constant(0), row_count, c_blocks, product_stride)

    def _emit_gemv(self, builder: KernelBuilder, a: Pointer, block_sums: Pointer, panel: Panel) -> Val:
        zero = builder.constant(0, FLOAT32, self.tile.nr)
        accumulator = builder.variable(zero)
        with builder.loop(0, self.block_format.block_count) as block:
            a_block = a + block * self.block_format.block_size
            sums_by_shift = {shift: builder.variable(zero) for shift in self._shifts}
            for k, shift, values in self._emit_unpack_loop(builder, panel, block):
                sums_by_shift[shift].set(values.fma(a_block[k], sums_by_shift[shift].get()))
            quantized_sum = sums_by_shift[0].get()
            for shift in self._shifts[1:]:
                quantized_sum += sums_by_shift[shift].get() * 2.0**-shift
            scales = panel.load_scales(block)
            block_result = quantized_sum.fma(scales, panel.load_biases(block, scales) * block_sums[block])
            accumulator.set(accumulator.get() + block_result)
        return accumulator.get()

    def _emit_gemm(self, builder: KernelBuilder, a: Pointer, row_count: Val, panel: Panel, c: Pointer) -> None:
        block_format = self.block_format
        block_size = block_format.block_size
        mr = self.tile.mr
        nr = self.tile.nr
        max_terms = compute_max_k_block_terms(nr * FLOAT32.itemsize)
        blocks_per_pass = -(-max_terms // block_size)
        dequantized = builder.allocate_scratch(FLOAT32, blocks_per_pass * block_size * nr)
        microkernel = PanelMicrokernel(builder, self.tile, dequantized)
        rows = RowTiling(mr, row_count)
        with builder.loop(0, block_format.block_count, blocks_per_pass) as first_block:
            block_count = (block_format.block_count - first_block).min(blocks_per_pass)
            with builder.loop(0, block_count) as index:
                self._dequantize_block(builder, panel, first_block + index, dequantized + index * (block_size * nr))

            def locate_a_row(row: Val) -> Pointer:
                return a + row * block_format.k_count + first_block * block_size

            with builder.loop(0, rows.tile_count) as tile_index:
                k_loops = [KLoop(block_count * block_size, 1)]
                for a_rows in rows.emit_height_cases(builder, tile_index, locate_a_row):
                    microkernel.emit(a_rows, k_loops, c + tile_index * (mr * nr), accumulate=first_block > 0)
        # The tiles are `mr` rows apart, but may be shorter.
        with builder.emit_if((row_count % mr).ne(0)), builder.loop(1, rows.tile_count) as tile_index:
            target = c + rows.emit_first_row(tile_index) * nr
            with builder.loop(0, rows.emit_height(tile_index)) as row:
                (target + row * nr).store((c + (tile_index * mr + row) * nr).load(nr))

    def _dequantize_block(self, builder: KernelBuilder, panel: Panel, block: Val, target: Pointer) -> None:
        scales = panel.load_scales(block)
        biases = panel.load_biases(block, scales)
        scales_by_shift = {shift: scales * 2.0**-shift for shift in self._shifts}
        for k, shift, values in self._emit_unpack_loop(builder, panel, block):
            (target + k * self.tile.nr).store(values.fma(scales_by_shift[shift], biases))

    def _emit_unpack_loop(self, builder: KernelBuilder, panel: Panel, block: Val) -> Iterator[_UnpackedRow]:
        """A loop over the words of `block`, unrolled over the weights in a word.

        Each weight is masked where it is in its half word, which saves a shift.
        """
        block_format = self.block_format
        field_mask = (1 << block_format.bits) - 1
        with builder.loop(0, block_format.words_per_block) as word:
            words = panel.load_words(block * block_format.words_per_block + word)
            first_k = word * (WORD_BITS // block_format.bits)
            for field, (half_words, shift) in enumerate(product((words, words >> _HALF_WORD_BITS), self._shifts)):
                yield _UnpackedRow(first_k + field, shift, (half_words & (field_mask << shift)).to(FLOAT32))
