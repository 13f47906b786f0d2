"""Finds the mask of a fused attention in the tensor IR, and the keys and values to which each mask element applies."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from tenonrt.dims import Symbol, get_symbols
from tenonrt_loops.analysis.data_flow import DataFlow
from tenonrt_loops.ir.indexing import Index, create_loop_indices, map_broadcast_index
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import Contraction, Elementwise, Fill, Tensor, View


@dataclass(eq=False, repr=False)
class MaskedAttention:
    """The softmax of `attention` reads `masked_scores`: `scores + mask`, or a `where` of `mask`, `scores` and a fill.

    These three have the shape `[batch, ..., key]`.
    """

    attention: Contraction
    masked_scores: Elementwise
    scores: Tensor
    mask: Tensor
    score_gemm: Contraction
    key_operand: int
    """The position of the keys in the operands of `score_gemm`."""
    key_index: Index
    """The element of the keys, for the loop indices of the softmax's input."""
    score_index: Index
    """Likewise, the element of `masked_scores`."""


def match_masked_attention(attention: Contraction, flow: DataFlow) -> MaskedAttention | None:
    """The mask must depend on a feed and on no GEMM, and nothing else may read the scores."""
    loops = create_loop_indices(attention.operands[0].shape)
    key = loops[-1]
    if not attention.has_softmax or not isinstance(key, Symbol):
        return None
    masked_scores = attention.operands[0]
    index = loops
    while isinstance(masked_scores, View) and flow.use_counts[masked_scores] == 1:
        index = masked_scores.map_index(index)
        masked_scores = masked_scores.operands[0]
    if not isinstance(masked_scores, Elementwise) or flow.use_counts[masked_scores] > 1 or len(index) < 3:
        return None
    if index[-1] != key or key in get_symbols(*index[:-1]) or masked_scores.shape[-1] != key.extent:
        return None
    scores = _find_only_operand(masked_scores, flow.after_gemm)
    mask = _find_mask(masked_scores, scores) if scores else None
    if scores is None or mask is None or mask not in flow.after_input:
        return None

    score_index = index
    source: Tensor | None = scores
    while isinstance(source, View | Elementwise) and flow.use_counts[source] == 1:
        if isinstance(source, View):
            index = source.map_index(index)
        source = _find_only_operand(source, flow.after_gemm)
    if not isinstance(source, Contraction) or source.has_softmax or flow.use_counts[source] > 1:
        return None
    depth_shape = source.operands[0].shape[len(index) :]
    index = (*index, *(Symbol(f"depth{axis}", size) for axis, size in enumerate(depth_shape)))
    operand_indices = [map_broadcast_index(index, operand.shape) for operand in source.operands[:2]]
    match [position for position in range(2) if key in get_symbols(*operand_indices[position])]:
        case [position] if masked_scores.dtype.kind == "f":
            key_index = operand_indices[position]
            return MaskedAttention(attention, masked_scores, scores, mask, source, position, key_index, score_index)
    return None


def _find_only_operand(tensor: Tensor, candidates: Container[Tensor]) -> Tensor | None:
    operands = [operand for operand in tensor.operands if operand in candidates]
    return operands[0] if len(operands) == 1 else None


def _find_mask(masked_scores: Elementwise, scores: Tensor) -> Tensor | None:
    others = [operand for operand in masked_scores.operands if operand is not scores]
    match masked_scores.op, others:
        case ElementwiseOp.ADD, [bias]:
            return bias
        case ElementwiseOp.WHERE, [View() as condition, Fill()] if condition is masked_scores.operands[0]:
            return condition
    return None
