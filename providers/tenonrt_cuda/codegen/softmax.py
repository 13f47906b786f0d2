"""The handling of non-finite scores and the final normalization, which both attention kernels share."""

from __future__ import annotations

import math

from tenonrt.plugin import DType
from tenonrt_cuda.codegen.expressions import format_literal
from tenonrt_cuda.codegen.writer import KernelWriter
from tenonrt_loops.ir.loop_ir import SoftmaxDot


def emit_score_check(writer: KernelWriter, dtype: DType, score: str, denominator: str) -> None:
    """A score of NaN or +inf sets `denominator` to NaN and gets zero weight, so the accumulators stay finite."""
    nan = format_literal(math.nan, dtype)
    infinity = format_literal(math.inf, dtype)
    writer.emit_line(f"if (!({score} < {infinity})) {{ {denominator} = {nan}; {score} = -{infinity}; }}")


def emit_normalization(
    writer: KernelWriter, attention: SoftmaxDot, key_count: str, weighted_sum: str, denominator: str
) -> str:
    """Zero weights, from no keys or from a guarded NaN, still multiply the values, so a NaN value propagates."""
    has_zero_weights = f"!({denominator} > 0)" if attention.zero_nans else f"{key_count} == 0"
    return writer.declare_variable(
        attention.dtype, f"{has_zero_weights} ? {weighted_sum} * 0 : {weighted_sum} / {denominator}"
    )
