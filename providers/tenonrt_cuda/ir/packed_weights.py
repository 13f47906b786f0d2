"""The device layout of block-quantized weights of 2, 4 or 8 bits.

A row is a sequence of chunks, in which four threads each load four 32-bit words. A thread gets 8 of every group of 32
consecutive weights, so a tensor-core instruction sums weights of one block, and the scale is applied in float32 after
it. In a word, weights 2i and 2i + 1 are 16 bits apart, so one shift and one mask extract a pair. The last chunk of a
row is padded with copies of its last group.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tenonrt.dims import Dim, Symbol, minimum
from tenonrt_cuda.ir.kernel_list import KernelList
from tenonrt_cuda.ir.values import (
    FLOAT32,
    apply_op,
    compute_dense_offset,
    convert_value,
    create_index_expr,
    create_literal,
    load_element,
)
from tenonrt_loops.ir.extern import BlockDequantizeParams
from tenonrt_loops.ir.indexing import get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Buffer, ExternKernel, Kernel, Value, is_extern_kernel
from tenonrt_loops.ir.ops import ElementwiseOp

GROUP_SIZE = 32
THREADS_PER_ROW = 4
WORDS_PER_THREAD = 4
WEIGHTS_PER_THREAD = GROUP_SIZE // THREADS_PER_ROW
"""In one group."""
_UINT32 = np.dtype(np.uint32)
_FLOAT32_MAGIC = 1 << 23
"""The float32 with a ULP of 1. ORing an integer into its mantissa is faster than a conversion."""
_FLOAT32_MAGIC_BITS = 0x4B000000


def is_packable(params: BlockDequantizeParams) -> bool:
    return params.block_size % GROUP_SIZE == 0


def find_dequantizers(kernels: KernelList) -> dict[Buffer, ExternKernel]:
    """Returns the dequantize kernels by their output buffer, which is [row, k] in float32."""
    return {kernel.buffer: kernel for kernel in kernels if is_extern_kernel(kernel, BlockDequantizeParams)}


@dataclass(eq=False)
class PackedWeights:
    words: Buffer
    scales: Buffer
    zero_points: Buffer | None
    bits: int
    chunk_count: int
    """In one row."""
    scales_per_chunk: int

    @property
    def groups_per_chunk(self) -> int:
        return 16 // self.bits

    @property
    def chunk_size(self) -> int:
        return GROUP_SIZE * self.groups_per_chunk

    @property
    def midpoint(self) -> int:
        """The default zero point."""
        return 1 << (self.bits - 1)

    def get_word_offset(self, row: Dim, chunk: Dim, thread: Dim) -> Dim:
        return ((row * self.chunk_count + chunk) * THREADS_PER_ROW + thread) * WORDS_PER_THREAD

    def get_scale_offset(self, row: Dim, chunk: Dim) -> Dim:
        return (row * self.chunk_count + chunk) * self.scales_per_chunk

    def get_shift(self, index: Dim) -> Dim:
        """Returns the bit position of weight `index` of a word."""
        return index // 2 * self.bits + index % 2 * 16

    def dequantize_element(self, row: Dim, k: Dim) -> Value:
        """Returns the weight at `[row, k]` in float32."""
        weights_per_word = 32 // self.bits
        chunk = k // self.chunk_size
        thread = k // WEIGHTS_PER_THREAD % THREADS_PER_ROW
        index = k // GROUP_SIZE % self.groups_per_chunk * WEIGHTS_PER_THREAD + k % WEIGHTS_PER_THREAD
        word = load_element(self.words, self.get_word_offset(row, chunk, thread) + index // weights_per_word)
        quantized = _extract_bits(word, self.get_shift(index % weights_per_word), self.bits)
        biased_bits = _apply_with_dim(ElementwiseOp.BITWISE_OR, quantized, _FLOAT32_MAGIC_BITS)
        biased = Apply(FLOAT32, (biased_bits,), op=ElementwiseOp.BITCAST)
        block = self.get_scale_offset(row, 0) + k // (self.chunk_size // self.scales_per_chunk)
        if self.zero_points is None:
            centered = _apply_with_dim(ElementwiseOp.SUBTRACT, biased, _FLOAT32_MAGIC + self.midpoint)
        else:
            unbiased = _apply_with_dim(ElementwiseOp.SUBTRACT, biased, _FLOAT32_MAGIC)
            centered = apply_op(ElementwiseOp.SUBTRACT, unbiased, _load_float(self.zero_points, block))
        return apply_op(ElementwiseOp.MULTIPLY, centered, _load_float(self.scales, block))


def pack_weights(dequantizer: ExternKernel) -> tuple[PackedWeights, list[Kernel]]:
    """Returns the packed form of the inputs of `dequantizer`, and the kernels that fill its buffers."""
    params = dequantizer.get_params(BlockDequantizeParams)
    bits = params.bits
    block_size = params.block_size
    row_count, block_count = dequantizer.input_shapes[1]
    assert isinstance(block_count, int)
    chunk_size = GROUP_SIZE * 16 // bits
    chunk_count = -(-block_count * block_size // chunk_size)
    scales_per_chunk = max(chunk_size // block_size, 1)

    row = Symbol("row", row_count)
    slot = Symbol("slot", chunk_count * scales_per_chunk)
    block = minimum(slot * (chunk_size // scales_per_chunk) // block_size, block_count - 1)
    quantized_weights, *block_parameters = dequantizer.inputs
    parameter_kernels = [
        _pack_block_parameter(source, row * block_count + block, (row, slot)) for source in block_parameters
    ]
    scales = parameter_kernels[0].buffer
    zero_points = parameter_kernels[1].buffer if len(parameter_kernels) > 1 else None
    words = Buffer(_UINT32, row_count * chunk_count * THREADS_PER_ROW * WORDS_PER_THREAD)
    packed = PackedWeights(words, scales, zero_points, bits, chunk_count, scales_per_chunk)
    kernels = [_pack_words(packed, quantized_weights, row, block_count * block_size // GROUP_SIZE), *parameter_kernels]
    for kernel in kernels:
        kernel.source_nodes = dequantizer.source_nodes
        kernel.enclosing_loop = dequantizer.enclosing_loop
    return packed, kernels


def build_dequantize_kernels(dequantizer: ExternKernel) -> list[Kernel]:
    """Returns kernels that materialize the output of `dequantizer`, for a consumer that cannot read packed weights."""
    packed, packing_kernels = pack_weights(dequantizer)
    row_count, block_count = dequantizer.input_shapes[1]
    row = Symbol("row", row_count)
    k = Symbol("k", block_count * dequantizer.get_params(BlockDequantizeParams).block_size)
    offset = row * get_extent(k) + k
    value = packed.dequantize_element(row, k)
    kernel = Kernel((row, k), dequantizer.buffer, offset, value, dequantizer.source_nodes, dequantizer.enclosing_loop)
    return [*packing_kernels, kernel]


def _pack_words(packed: PackedWeights, source: Buffer, row: Symbol, group_count: int) -> Kernel:
    """`source` holds each row's weights in order, starting at the low bits of each byte."""
    bits = packed.bits
    weights_per_word = 32 // bits
    chunk = Symbol("chunk", packed.chunk_count)
    thread = Symbol("thread", THREADS_PER_ROW)
    word = Symbol("word", WORDS_PER_THREAD)
    bit_fields = []
    for index_in_word in range(weights_per_word):
        index = word * weights_per_word + index_in_word
        group = minimum(chunk * packed.groups_per_chunk + index // WEIGHTS_PER_THREAD, group_count - 1)
        first_byte = ((row * group_count + group) * THREADS_PER_ROW + thread) * bits
        byte = load_element(source, first_byte + index % WEIGHTS_PER_THREAD // (8 // bits))
        quantized = _extract_bits(convert_value(byte, _UINT32), index_in_word * bits % 8, bits)
        bit_fields.append(_apply_with_dim(ElementwiseOp.LEFT_SHIFT, quantized, packed.get_shift(index_in_word)))
    value = reduce(partial(apply_op, ElementwiseOp.BITWISE_OR), bit_fields)
    return Kernel((row, chunk, thread, word), packed.words, packed.get_word_offset(row, chunk, thread) + word, value)


def _pack_block_parameter(source: Buffer, source_offset: Dim, loops: tuple[Symbol, ...]) -> Kernel:
    """Copies the scales or the zero points into a dense buffer over `loops`, in the model's float dtype."""
    value = convert_value(_load_float(source, source_offset), source.float16_dtype or FLOAT32)
    return Kernel(loops, Buffer(value.dtype, get_trip_count(loops)), compute_dense_offset(loops), value)


def _load_float(buffer: Buffer, offset: Dim) -> Value:
    return convert_value(load_element(buffer, offset), FLOAT32)


def _extract_bits(word: Value, shift: Dim, bits: int) -> Value:
    shifted = _apply_with_dim(ElementwiseOp.RIGHT_SHIFT, word, shift)
    return _apply_with_dim(ElementwiseOp.BITWISE_AND, shifted, (1 << bits) - 1)


def _apply_with_dim(op: ElementwiseOp, left: Value, right: Dim) -> Value:
    """Applies a binary `op`, with `right` converted to the dtype of `left`."""
    if isinstance(right, int):
        return apply_op(op, left, create_literal(right, left.dtype))
    return apply_op(op, left, convert_value(create_index_expr(right), left.dtype))
