"""Finds the parts of a fused attention kernel: its `SoftmaxDot`, queries, keys, values and mask."""

from __future__ import annotations

import math
from typing import NamedTuple

from tenonrt_loops.ir.loop_ir import Apply, ExternKernel, IndexExpr, Kernel, Literal, Reduction, SoftmaxDot, Value
from tenonrt_loops.ir.ops import ElementwiseOp

MAX_HEAD_SIZE = 512
"""Kernels keep a tile of queries and of results on the stack, so a head's sizes must be static and at most this."""


class AttentionOperands(NamedTuple):
    score_gemm: Reduction
    """Its operands are `queries` and `keys`, in either order."""
    queries: Value
    keys: Value
    values: Value


class KeyRange(NamedTuple):
    """The scores are `scores` for the keys from `start` to before `stop`, and -inf for the others."""

    start: Value
    stop: Value
    scores: Value


def find_attention(kernel: Kernel | ExternKernel) -> SoftmaxDot | None:
    if not isinstance(kernel, Kernel):
        return None
    return next((reduction for reduction in kernel.find_reductions() if isinstance(reduction, SoftmaxDot)), None)


def get_attention(kernel: Kernel) -> SoftmaxDot:
    attention = find_attention(kernel)
    assert attention is not None
    return attention


def find_score_gemm(attention: SoftmaxDot) -> Reduction | None:
    """Returns the GEMM of queries and keys, or None if the scores are loaded from memory."""
    return next((value for value in attention.operands[0].walk() if isinstance(value, Reduction)), None)


def get_score_gemm(attention: SoftmaxDot) -> Reduction:
    score_gemm = find_score_gemm(attention)
    assert score_gemm is not None
    return score_gemm


def find_mask(attention: SoftmaxDot) -> Value | None:
    """Returns the additive mask: the last addend of the scores."""
    scores = attention.operands[0]
    score_gemm = find_score_gemm(attention)
    if score_gemm and isinstance(scores, Apply) and scores.op is ElementwiseOp.ADD:
        return next((operand for operand in scores.operands if score_gemm not in operand.walk()), None)
    return None


def match_key_range(attention: SoftmaxDot) -> KeyRange | None:
    """Matches `where(start <= key & key < stop, scores, -inf)`, for bounds that do not depend on the key."""
    match attention.operands[0]:
        case Apply(op=ElementwiseOp.WHERE, operands=(is_visible, scores, Literal(value=fill))) if fill == -math.inf:
            match is_visible:
                case Apply(
                    op=ElementwiseOp.BITWISE_AND,
                    operands=(
                        Apply(op=ElementwiseOp.LESS_EQUAL, operands=(start, IndexExpr() as key)),
                        Apply(op=ElementwiseOp.LESS, operands=(same_key, stop)),
                    ),
                ) if same_key is key and attention.loops == (key.dim,):
                    if (start.free_indices | stop.free_indices).isdisjoint(attention.loops):
                        return KeyRange(start, stop, scores)
    return None


def match_attention_operands(attention: SoftmaxDot) -> AttentionOperands | None:
    """Returns None unless the scores come from a GEMM in which only one operand, the keys, varies along the softmax."""
    score_gemm = find_score_gemm(attention)
    if score_gemm is None or not attention.loops:
        return None
    queries, keys = sorted(score_gemm.operands, key=lambda operand: attention.loops[0] in operand.free_indices)
    if not queries.free_indices.isdisjoint(attention.loops) or attention.loops[0] not in keys.free_indices:
        return None
    return AttentionOperands(score_gemm, queries, keys, attention.operands[1])
