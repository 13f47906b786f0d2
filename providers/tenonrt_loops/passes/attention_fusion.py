"""Recognizes attention by its data flow: a softmax whose one consumer is a contraction along the softmax's axis."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from tenonrt.dims import Symbol, get_symbols
from tenonrt_loops.analysis.attention import MAX_HEAD_SIZE
from tenonrt_loops.ir.indexing import Index
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp
from tenonrt_loops.ir.tensor_ir import Contraction, Elementwise, Fill, Reduce, Tensor, View, sort_topologically


def fuse_attention(outputs: Sequence[Tensor]) -> None:
    """Moves each such softmax into its contraction, in place. The scores then need not be materialized."""
    graph = sort_topologically(outputs)
    use_counts = Counter(operand for tensor in graph for operand in tensor.operands) + Counter(outputs)
    for tensor in graph:
        if isinstance(tensor, Contraction) and _has_attention_shape(tensor):
            _fuse_softmax(tensor, use_counts)


def _has_attention_shape(contraction: Contraction) -> bool:
    """Whether it is a float matmul whose column count, the size of a value head, is static and small enough."""
    if contraction.contracted_rank != 1 or contraction.dtype.kind != "f":
        return False
    weights_shape = contraction.operands[0].shape
    column_sizes = [size for size, weights_size in zip(contraction.shape, weights_shape) if size != weights_size]
    return len(column_sizes) == 1 and isinstance(column_sizes[0], int) and column_sizes[0] <= MAX_HEAD_SIZE


def _fuse_softmax(contraction: Contraction, use_counts: Counter[Tensor]) -> None:
    weights, values = contraction.operands
    views: list[View] = []
    source = weights
    while isinstance(source, View) and use_counts[source] == 1 and source.is_bijective:
        views.append(source)
        source = source.operands[0]
    if use_counts[source] > 1:
        return
    softmax = _match_nan_to_zero(source, use_counts) or source
    softmax_match = _match_softmax(softmax)
    if softmax_match is None:
        return
    scores, axis = softmax_match
    if not _is_contracted_axis(axis, weights, views):
        return
    for view in reversed(views):
        scores = dataclasses.replace(view, operands=(scores,))
    contraction.operands = (scores, values)
    contraction.has_softmax = True
    contraction.zero_nans = softmax is not source
    contraction.softmax_nodes = (softmax.source_node, source.source_node)


def _is_contracted_axis(axis: int, weights: Tensor, views: Sequence[View]) -> bool:
    """Whether the last axis of `weights` maps through `views` to `axis`, and to no other."""
    loops = tuple(Symbol(f"axis{number}", size) for number, size in enumerate(weights.shape))
    index: Index = loops
    for view in views:
        index = view.map_index(index)
    return index[axis] == loops[-1] and loops[-1] not in get_symbols(*index[:axis], *index[axis + 1 :])


def _match_nan_to_zero(tensor: Tensor, use_counts: Counter[Tensor]) -> Tensor | None:
    """Matches `where(~(x == x), 0, x)`, and returns `x` if it has no other use."""
    match tensor:
        case Elementwise(op=ElementwiseOp.WHERE, operands=(is_nan, Fill(value=0), x)):
            match is_nan:
                case Elementwise(op=ElementwiseOp.INVERT, operands=(Elementwise(op=ElementwiseOp.EQUAL) as equal,)):
                    if equal.operands == (x, x) and use_counts[x] == 3:
                        return x
    return None


def _match_softmax(tensor: Tensor) -> tuple[Tensor, int] | None:
    """Matches `e / sum(e)` with `e = exp(x - max(x))`, and returns `x` and the axis."""
    match tensor:
        case Elementwise(op=ElementwiseOp.DIVIDE, operands=(exponentials, sums)):
            match exponentials:
                case Elementwise(op=ElementwiseOp.EXP, operands=(Elementwise(op=ElementwiseOp.SUBTRACT) as shifted,)):
                    scores, maxima = shifted.operands
                    axis = _match_broadcast_reduction(sums, ReductionOp.SUM, exponentials)
                    if axis is not None and axis == _match_broadcast_reduction(maxima, ReductionOp.MAX, scores):
                        return scores, axis
    return None


def _match_broadcast_reduction(tensor: Tensor, op: ReductionOp, operand: Tensor) -> int | None:
    """The axis, if `tensor` is the reduction `op` of `operand` along one axis, broadcast back to its shape."""
    match tensor:
        case View(repeats_elements=True, omits_elements=False, operands=(Reduce(axes=(axis,)) as reduction,)):
            if reduction.op is op and reduction.operands[0] is operand and tensor.shape == operand.shape:
                return axis
    return None
