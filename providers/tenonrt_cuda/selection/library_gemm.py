"""Plans float and int8 GEMMs for cuBLASLt: `y[batch, row, column]` from the operands `left` and `right`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenonrt.dims import Symbol
from tenonrt.plugin import DType
from tenonrt_cuda.ir.epilogue import Epilogue, match_epilogue
from tenonrt_cuda.ir.gelu import match_tanh_gelu
from tenonrt_cuda.ir.kernel_list import KernelList
from tenonrt_cuda.ir.values import is_cast_to_float16, sum_values
from tenonrt_cuda.libraries.problem import LibraryOperation
from tenonrt_cuda.selection.extern_calls import LibraryCall, StridedOperand
from tenonrt_cuda.selection.operands import OperandStager, is_row_major, match_loaded_operand, match_strided_operand
from tenonrt_loops.analysis.gemm import match_gemm
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.loop_ir import Kernel, Reduction, Value
from tenonrt_loops.ir.loop_transforms import flatten_loops


class _BatchedGemm(NamedTuple):
    """`reduction` is `dot(left[batch, row, depth], right[batch, depth, column])`, the only one in `kernel`."""

    kernel: Kernel
    reduction: Reduction
    left: Value
    right: Value
    batch: Symbol
    row: Symbol
    column: Symbol
    depth: Symbol


def plan_library_gemm(kernel: Kernel) -> KernelList:
    """Returns `[kernel]` unless it is a GEMM that cuBLASLt supports."""
    gemm = _match_batched_gemm(kernel)
    if gemm is None:
        return [kernel]
    flat_kernel = gemm.kernel
    reduction = gemm.reduction
    is_float = reduction.dtype.kind == "f"
    input_dtype = gemm.left.dtype if gemm.left.dtype == gemm.right.dtype else reduction.dtype
    output_dtype = input_dtype if is_float and flat_kernel.buffer.dtype == input_dtype else reduction.dtype
    output_loops = gemm.batch, gemm.row, gemm.column
    stager = OperandStager(flat_kernel)
    operands = _stage_inputs(gemm, input_dtype, stager)

    # cuBLASLt's tanh is approximate, which only a 16-bit result hides.
    gelu_operand = match_tanh_gelu(flat_kernel.value) if output_dtype in FLOAT16_DTYPES else None
    root = gelu_operand or flat_kernel.value
    epilogue = match_epilogue(root, reduction) if is_float or root is reduction else None
    if gelu_operand and epilogue and (epilogue.relu or is_cast_to_float16(gelu_operand)):
        epilogue = None
    output = match_strided_operand(flat_kernel.buffer, flat_kernel.offset, output_loops)
    addends = None
    if epilogue and output and is_row_major(output) and flat_kernel.buffer.dtype == output_dtype:
        addends = _stage_addends(epilogue, output_loops, output_dtype, stager)
    if epilogue and output and addends is not None:
        operands |= addends
        activation = "GELU" if gelu_operand else "RELU" if epilogue.relu else None
        fallback = kernel
    else:
        epilogue = Epilogue()
        activation = None
        output, fallback = stager.stage_result(reduction, output_loops, output_dtype)
    call = LibraryCall(
        LibraryOperation.GEMM, operands | {"y": output}, {"scale": epilogue.scale, "activation": activation}, [fallback]
    )
    return [*stager.prologue_kernels, call.to_extern_kernel([kernel]), *stager.epilogue_kernels]


def _match_batched_gemm(kernel: Kernel) -> _BatchedGemm | None:
    gemm = match_gemm(kernel)
    if gemm is None:
        return None
    if gemm.reduction.dtype.kind != "f" and not gemm.left.dtype == gemm.right.dtype == np.int8:
        return None
    # The output's columns must be contiguous, so `right` is the operand that varies with the innermost loop.
    operands = gemm.reduction.operands
    left_index = operands.index(gemm.right if kernel.loops[-1] in gemm.rows else gemm.left)
    right_index = 1 - left_index
    rows = [loop for loop in kernel.loops if loop not in operands[right_index].free_indices]
    columns = [loop for loop in kernel.loops if loop not in operands[left_index].free_indices and loop not in rows]
    batch_loops = [loop for loop in kernel.loops if loop not in rows + columns]
    kernel, batch = flatten_loops(kernel, batch_loops, "batch")
    kernel, row = flatten_loops(kernel, rows, "m")
    kernel, column = flatten_loops(kernel, columns, "n")
    kernel, depth = flatten_loops(kernel, gemm.reduction.loops, "k")
    (reduction,) = kernel.find_reductions()
    left = reduction.operands[left_index]
    right = reduction.operands[right_index]
    return _BatchedGemm(kernel, reduction, left, right, batch, row, column, depth)


def _stage_inputs(gemm: _BatchedGemm, dtype: DType, stager: OperandStager) -> dict[str, StridedOperand]:
    left_loops = gemm.batch, gemm.row, gemm.depth
    if gemm.reduction.dtype.kind == "f":
        left = stager.stage_operand(gemm.left, left_loops, dtype, _is_blas_matrix)
        right = stager.stage_operand(gemm.right, (gemm.batch, gemm.depth, gemm.column), dtype, _is_blas_matrix)
    else:  # The int8 kernels need both operands contiguous in depth.
        left = stager.stage_operand(gemm.left, left_loops, dtype)
        right = _transpose_operand(stager.stage_operand(gemm.right, (gemm.batch, gemm.column, gemm.depth), dtype))
    return {"left": left, "right": right}


def _transpose_operand(operand: StridedOperand) -> StridedOperand:
    batch_size, row_count, column_count = operand.shape
    batch_stride, row_stride, column_stride = operand.strides
    shape = batch_size, column_count, row_count
    return operand._replace(shape=shape, strides=(batch_stride, column_stride, row_stride))


def _is_blas_matrix(operand: StridedOperand) -> bool:
    """Whether `operand` is row-major or column-major."""
    return is_row_major(operand) or is_row_major(_transpose_operand(operand))


def _stage_addends(
    epilogue: Epilogue, loops: Sequence[Symbol], dtype: DType, stager: OperandStager
) -> dict[str, StridedOperand] | None:
    """Returns the "bias" and "residual" operands, or None if cuBLASLt cannot fuse the addends.

    The bias sums the addends that vary only by column. At most one other is allowed: a row-major matrix in memory.
    """
    biases = [addend for addend in epilogue.addends if addend.free_indices <= {loops[-1]}]
    residuals = [addend for addend in epilogue.addends if addend not in biases]
    residual = match_loaded_operand(residuals[0], loops, dtype) if len(residuals) == 1 else None
    if residuals and not (residual and is_row_major(residual)):
        return None
    operands = {}
    if biases:
        operands["bias"] = stager.stage_operand(sum_values(biases), loops[-1:], dtype)
    if residual:
        operands["residual"] = residual
    return operands
