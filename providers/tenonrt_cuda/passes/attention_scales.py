"""Sinks the scaling of queries and keys into the attention scores, so that their GEMMs can be merged."""

from __future__ import annotations

import dataclasses

from tenonrt_cuda.ir.buffers import find_single_use_buffers
from tenonrt_loops import Program
from tenonrt_loops.analysis.attention import find_attention, find_score_gemm
from tenonrt_loops.ir.loop_ir import Apply, Kernel, Literal, Load, Value
from tenonrt_loops.ir.loop_transforms import replace_value
from tenonrt_loops.ir.ops import ElementwiseOp


def sink_attention_scales(program: Program) -> Program:
    """Must run before `narrow_temporaries`: a result that the model rounds to 16 bits may overflow unless scaled."""
    single_use = find_single_use_buffers(program)
    kernels = list(program.kernels)
    producer_indices = {kernel.buffer: index for index, kernel in enumerate(kernels) if kernel.buffer in single_use}
    for index, kernel in enumerate(program.kernels):
        attention = find_attention(kernel)
        score_gemm = find_score_gemm(attention) if attention else None
        if score_gemm is None or not isinstance(kernel, Kernel):
            continue
        scores: Value = score_gemm
        for operand in score_gemm.operands:
            if not isinstance(operand, Load) or operand.buffer not in producer_indices:
                continue
            producer_index = producer_indices[operand.buffer]
            producer = kernels[producer_index]
            match producer:
                case Kernel(value=Apply(op=ElementwiseOp.MULTIPLY, operands=(unscaled, Literal() as factor))):
                    kernels[producer_index] = dataclasses.replace(producer, value=unscaled)
                    scores = Apply(score_gemm.dtype, (scores, factor), op=ElementwiseOp.MULTIPLY)
        if scores is not score_gemm:
            kernels[index] = replace_value(kernel, score_gemm, scores)
    return dataclasses.replace(program, kernels=kernels)
