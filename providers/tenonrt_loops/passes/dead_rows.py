"""Skips the rows that reach no output in a run: padded tokens, and those that a gather does not select.

Each materialized tensor `x` with such rows becomes `where(is_live[row], x, undefined)`, and each attention gets a key
range that is empty for a dead query. A generator need not evaluate `x` where the condition is false.

A masked key is still read, with a weight that is 0 only if its score is small, and `0 * value` is 0 only if the value
is finite. So its row is dead only if interval analysis bounds both for every feed, and it is then filled with 0. A
whole-tensor reduction, such as the range in dynamic quantization, keeps every row live.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, substitute
from tenonrt.plugin import Shape
from tenonrt_loops.analysis.attention_masks import MaskedAttention, match_masked_attention
from tenonrt_loops.analysis.data_flow import DataFlow, strip_views
from tenonrt_loops.analysis.intervals import IntervalAnalysis
from tenonrt_loops.analysis.row_liveness import RowLiveness, RowMap, RowSpace, is_sparse_gather
from tenonrt_loops.fusion import FusionPlan
from tenonrt_loops.ir.dtypes import INT64
from tenonrt_loops.ir.indexing import Index, create_loop_indices, find_loop_indices
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import (
    Concat,
    Contraction,
    Elementwise,
    Fill,
    Gather,
    Tensor,
    View,
    is_size_binding,
)
from tenonrt_loops.ir.undefined import UndefinedFill
from tenonrt_loops.passes.live_row_masks import KeyBounds, LiveRowBuilder
from tenonrt_loops.tracing.key_ranges import apply_key_range
from tenonrt_loops.tracing.namespace import TracingNamespace
from tenonrt_loops.tracing.traced_array import TracedArray

_MAX_SCORE = 1e30
"""Adding it to a finite bias cannot overflow."""


class _Predicate(NamedTuple):
    """An element at `index` is needed only if `live_rows[row_map(index)]` is true."""

    live_rows: Tensor
    row_map: RowMap


class _Padding(NamedTuple):
    predicates: Mapping[Tensor, _Predicate]
    zero_weighted: Sequence[Tensor]
    """The tensors whose dead rows are read, and so must be finite."""
    attentions: Mapping[Tensor, MaskedAttention]
    key_bounds: KeyBounds | None


_NO_PADDING = _Padding({}, (), {}, None)


def skip_dead_rows(outputs: Sequence[Tensor]) -> bool:
    """Edits the graph in place, and returns whether any row may be skipped."""
    flow = DataFlow(outputs)
    # A mask could then depend on a symbol, or be in a region, that is not available to the first of its users.
    if any(tensor.region or is_size_binding(tensor) for tensor in flow.graph):
        return False
    padding = _analyze_padding(flow)
    predicates = {**padding.predicates, **_analyze_gathers(flow)}
    if not predicates:
        return False
    materialized = FusionPlan(outputs).storages
    replacements = {
        tensor: _fill_dead_rows(tensor, predicate, UndefinedFill)
        for tensor, predicate in predicates.items()
        if tensor in materialized and not isinstance(tensor, Concat)
    }
    for tensor in padding.zero_weighted:
        replacements[tensor] = _fill_dead_rows(tensor, padding.predicates[tensor], Fill)
    for tensor in flow.graph:
        tensor.operands = tuple(replacements.get(operand, operand) for operand in tensor.operands)
        if _is_attention(tensor) and (tensor in predicates or tensor in padding.attentions):
            _restrict_keys(tensor, predicates.get(tensor), padding)
    return True


def _is_attention(tensor: Tensor) -> bool:
    return isinstance(tensor, Contraction) and tensor.has_softmax


def _analyze_gathers(flow: DataFlow) -> dict[Tensor, _Predicate]:
    """The tensors of which only gathered rows are read, such as the last layer before a last-token gather."""
    gathers = [tensor for tensor in flow.graph if isinstance(tensor, Gather) and is_sparse_gather(tensor, flow)]
    if not gathers:
        return {}
    shape = _get_source(gathers[-1].operands[0]).shape
    space = RowSpace(*shape[:2]) if len(shape) > 2 else RowSpace(1, shape[0])
    liveness = RowLiveness(flow, space)
    if not liveness.gathers or not any(isinstance(tensor, Contraction) for tensor in liveness.row_maps):
        return {}
    live_rows = LiveRowBuilder(liveness, gathers[-1].source_node).build_live_rows()
    return {tensor: _Predicate(live_rows, row_map) for tensor, row_map in liveness.row_maps.items()}


def _analyze_padding(flow: DataFlow) -> _Padding:
    matches = (match_masked_attention(tensor, flow) for tensor in flow.graph if isinstance(tensor, Contraction))
    attentions = list(filter(None, matches))
    if not attentions:
        return _NO_PADDING
    space = _get_key_space(attentions[0])
    attentions = [masked for masked in attentions if _get_key_space(masked) == space]
    liveness = RowLiveness(flow, space, attentions)
    if not any(map(_is_attention, liveness.row_maps)):  # Only projections of keys and values would gain.
        return _NO_PADDING

    scores = [masked.scores for masked in attentions]
    zero_weighted = [row_weight.operand for row_weight in liveness.row_weights]
    for masked in attentions:
        zero_weighted += [masked.score_gemm.operands[masked.key_operand], masked.attention.operands[1]]
    intervals = IntervalAnalysis([*scores, *zero_weighted], {masked.attention: masked.scores for masked in attentions})
    max_score = max(map(intervals.get_magnitude, scores))
    if max_score > _MAX_SCORE or math.inf in map(intervals.get_magnitude, zero_weighted):
        return _NO_PADDING

    builder = LiveRowBuilder(liveness, attentions[0].masked_scores.source_node)
    live_keys = builder.build_live_keys(attentions, max_score, intervals.float_inputs)
    live_rows = builder.build_live_rows(live_keys)
    predicates = {tensor: _Predicate(live_rows, row_map) for tensor, row_map in liveness.row_maps.items()}
    sources = [source for source in dict.fromkeys(map(_get_source, zero_weighted)) if source in predicates]
    key_bounds = builder.build_key_bounds(live_keys)
    return _Padding(predicates, sources, {masked.attention: masked for masked in attentions}, key_bounds)


def _get_key_space(masked: MaskedAttention) -> RowSpace:
    return RowSpace(masked.scores.shape[0], masked.scores.shape[-1])


def _get_source(tensor: Tensor) -> Tensor:
    return strip_views(tensor, create_loop_indices(tensor.shape))[0]


def _broadcast_vector(vector: Tensor, shape: Shape, map_element: Callable[[Index], Dim]) -> Tensor:
    return View(
        shape,
        vector.dtype,
        (vector,),
        map_index=lambda index: (map_element(index),),
        repeats_elements=True,
        omits_elements=True,
    )


def _fill_dead_rows(tensor: Tensor, predicate: _Predicate, fill_type: type[Fill]) -> Tensor:
    is_live = _broadcast_vector(predicate.live_rows, tensor.shape, predicate.row_map)
    fill = fill_type(tensor.shape, tensor.dtype, value=tensor.dtype.type(0))
    return Elementwise(
        tensor.shape,
        tensor.dtype,
        (is_live, tensor, fill),
        op=ElementwiseOp.WHERE,
        source_node=tensor.source_node,
        float16_dtype=tensor.float16_dtype,
    )


def _restrict_keys(attention: Tensor, predicate: _Predicate | None, padding: _Padding) -> None:
    """Limits the keys of each live query to its sequence's live keys, and gives a dead query none."""
    xp = TracingNamespace()
    xp.source_node = attention.source_node
    scores, values = attention.operands
    shape = scores.shape
    loops = create_loop_indices(shape)
    key_count = xp.broadcast_to(xp.constant(shape[-1], INT64), shape)
    start = xp.constant(0, INT64)
    stop = key_count
    if padding.key_bounds and attention in padding.attentions:
        batch = padding.attentions[attention].score_index[0]

        def map_batch(index: Index) -> Dim:
            return substitute(batch, {loop: value for loop, value in zip(loops, index) if isinstance(loop, Symbol)})

        start = TracedArray(xp, _broadcast_vector(padding.key_bounds.starts, shape, map_batch))
        stop = TracedArray(xp, _broadcast_vector(padding.key_bounds.stops, shape, map_batch))
    if predicate and find_loop_indices(predicate.row_map(create_loop_indices(attention.shape))) <= set(loops):
        is_live = TracedArray(xp, _broadcast_vector(predicate.live_rows, shape, predicate.row_map))
        start = xp.where(is_live, start, key_count)
        stop = xp.where(is_live, stop, 0)
    attention.operands = (apply_key_range(xp, TracedArray(xp, scores), start, stop).tensor, values)
