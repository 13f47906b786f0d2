"""Schedules a GEMM with block-quantized weights, as in MatMulNBits and QMoE. The weights stay quantized in memory."""

from __future__ import annotations

from dataclasses import replace

from tenonrt.dims import Dim, Symbol, maximum, minimum, product
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.gemm.block_activations import QuantizeActivations, select_activation_format
from tenonrt_cpu.kernels.gemm.block_gemm import GemmOutput, MatrixSelection, Product
from tenonrt_cpu.kernels.gemm.block_quantized_float import BlockQuantizedFloatGemm
from tenonrt_cpu.kernels.gemm.block_quantized_int8 import (
    BlockQuantizedInt8Gemm,
    select_int8_tile,
    supports_int8_activations,
)
from tenonrt_cpu.kernels.gemm.block_weights import WORD_BITS, BlockFormat, BlockQuantizedWeights, WeightPacker
from tenonrt_cpu.kernels.gemm.microkernel import select_register_tile
from tenonrt_cpu.kernels.loop_nest import schedule_loop_nest
from tenonrt_cpu.kernels.staging import Staging
from tenonrt_cpu.llvm.values import FLOAT32, INT8, INT64
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.extern import BlockQuantizedGemmParams, IndexedBlockQuantizedGemmParams
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, Reduction
from tenonrt_loops.ir.ops import ReductionOp
from tenonrt_loops.ir.partial_gemm import PartialBlockQuantizedGemmParams

_MAX_BLOCK_SIZE = 512


def supports_block_layout(params: BlockQuantizedGemmParams) -> bool:
    """Each block must fill whole words, and fit in a k block."""
    return params.block_size <= _MAX_BLOCK_SIZE and params.block_size * params.bits % WORD_BITS == 0


class _Problem:
    """The operands and sizes of a GEMM's extern kernel. The shape of the weights is static."""

    def __init__(self, kernel: ExternKernel) -> None:
        self.params = kernel.get_params(BlockQuantizedGemmParams)
        self.a, *self.weight_operands = kernel.inputs
        a_shape = kernel.input_shapes[0]
        self.a_row_count = product(a_shape[:-1])
        self.row_count = a_shape[-2]
        self.group_count: Dim = 1
        self.selection = None
        if isinstance(self.params, IndexedBlockQuantizedGemmParams):
            indices = self.weight_operands.pop()
            self.group_count = indices.size
            row_counts = (
                self.weight_operands.pop() if isinstance(self.params, PartialBlockQuantizedGemmParams) else None
            )
            self.selection = MatrixSelection(self.group_count, a_shape[0] == 1, indices, row_counts)
        *matrix_dims, self.column_count, byte_count = map(get_size_hint, kernel.input_shapes[1])
        self.matrix_count = product(matrix_dims)
        self.k_count = byte_count * 8 // self.params.bits


def schedule_block_quantized_gemm(kernel: ExternKernel, unit: VectorUnit) -> list[KernelSchedule]:
    """The GEMM is the last schedule. `fusion.block_gemm` then fuses it with its neighbors."""
    problem = _Problem(kernel)
    instruction = unit.int8_instruction if supports_int8_activations(problem.params) else None
    if instruction:
        tile = select_int8_tile(unit)
    else:
        tile = select_register_tile(unit, FLOAT32, problem.column_count, max_vectors_per_row=unit.register_count // 8)
    staging = Staging()
    weights, block_format, selection = _pack_weights(problem, tile.nr, staging)
    row = Symbol("row", problem.group_count * problem.row_count)
    column = Symbol("column", problem.column_count)
    offset = row * problem.column_count + column
    result = Product(FLOAT32, weights=weights, first_panel=0, position=offset)
    output = GemmOutput(Kernel((row, column), kernel.buffer, offset, result), problem.column_count)
    operands = (problem.row_count, block_format, tile, (output,), selection)
    schedules: list[KernelSchedule]
    if instruction:
        quantizer = _create_quantizer(problem, block_format, unit)
        gemm = BlockQuantizedInt8Gemm(quantizer.source.buffer, *operands, quantizer.activation_format, instruction)
        schedules = [quantizer, gemm]
    else:
        schedules = [BlockQuantizedFloatGemm(problem.a, *operands, _stage_block_sums(problem, staging))]
    return [*(schedule_loop_nest(staged, unit) for staged in staging.kernels), *schedules]


def _pack_weights(
    problem: _Problem, nr: int, staging: Staging
) -> tuple[BlockQuantizedWeights, BlockFormat, MatrixSelection | None]:
    """Constant weights are packed at compile time. Of others, each run packs only the selected matrices."""
    params = problem.params
    selection = problem.selection
    matrix = Symbol("matrix", problem.matrix_count)
    column = Symbol("column", problem.column_count)
    byte = Symbol("byte", problem.k_count * params.bits // 8)
    block = Symbol("block", problem.k_count // params.block_size)
    loads = [
        Load(buffer.dtype, buffer=buffer, offset=(matrix * problem.column_count + column) * get_extent(k) + k)
        for buffer, k in zip(problem.weight_operands, (byte, block, block))
    ]
    packer = WeightPacker(staging, matrix, column, nr)
    if selection and selection.indices and not all(buffer.weight for buffer in problem.weight_operands):
        packer.matrix = Symbol("group", problem.group_count)
        index = Load(INT64, buffer=selection.indices, offset=packer.matrix)
        loads = [replace(load, operands=(index,), indirect_indices=(matrix,)) for load in loads]
        selection = replace(selection, indices=None)
    quantized = packer.pack_words(loads[0], byte)
    scales = packer.pack_scales(loads[1], block)
    zero_points = packer.pack_zero_points(loads[2], block) if len(loads) > 2 else None
    weights = BlockQuantizedWeights(quantized, scales, zero_points, -(-problem.column_count // nr))
    zero_point_dtype = zero_points.dtype if zero_points else None
    block_format = BlockFormat(params.bits, params.block_size, problem.k_count, nr, scales.dtype, zero_point_dtype)
    return weights, block_format, selection


def _create_quantizer(problem: _Problem, block_format: BlockFormat, unit: VectorUnit) -> QuantizeActivations:
    activation_format = select_activation_format(block_format)
    row = Symbol("row", problem.a_row_count)
    k = Symbol("k", problem.k_count)
    records = Buffer(INT8, problem.a_row_count * block_format.block_count * activation_format.record_bytes)
    element = Load(FLOAT32, buffer=problem.a, offset=row * problem.k_count + k)
    return QuantizeActivations(Kernel((row, k), records, 0, element), activation_format, unit.get_lane_count())


def _stage_block_sums(problem: _Problem, staging: Staging) -> Buffer:
    """The sum of each block of A. Only the GEMV needs them, so they have no rows unless `row_count` is 1."""
    has_several_rows = minimum(maximum(problem.row_count - 1, 0), 1)
    group_count = 1 if problem.selection is None or problem.selection.shares_a else problem.group_count
    block_size = problem.params.block_size
    block_count = group_count * (problem.k_count // block_size)
    is_gemv = Symbol("is_gemv", minimum(problem.row_count, 1) - has_several_rows)
    block = Symbol("block", block_count)
    k = Symbol("k", block_size)
    element = Load(FLOAT32, buffer=problem.a, offset=(is_gemv * block_count + block) * block_size + k)
    block_sums = Buffer(FLOAT32, block_count)
    block_sum = Reduction(FLOAT32, (element,), op=ReductionOp.SUM, loops=(k,))
    staging.add_kernel(Kernel((is_gemv, block), block_sums, block, block_sum))
    return block_sums
