"""MoEGroupRouter: selects experts by sigmoid scores, from the highest-scoring groups of experts only."""

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Builder, exact_quotient, require_at_least
from tenonrt_contrib.primitives import (
    arange,
    emit_dim,
    emit_ints,
    flatten_input,
    require_input_shape,
    unsqueeze,
    upcast,
)
from tenonrt_contrib.schema import Float32, NarrowFloat, OptionalNarrowFloat, expansion

_MIN_SCORE = 1e-20


def _emit_top_k_mask(op: Builder, scores: Value, k: int) -> Value:
    """Whether each element of the matrix `scores` is among the `k` largest of its row."""
    _, indices = op.TopK(scores, emit_ints(op, [k]), outputs=2)
    is_match = op.Equal(unsqueeze(op, indices, 2), arange(op, emit_dim(op, scores, 1)))
    return op.ReduceMax(is_match, emit_ints(op, [1]), keepdims=0)


@expansion("MoEGroupRouter", outputs=3)
def moe_group_router(
    op: Builder,
    logits: NarrowFloat,
    expert_bias: Float32,
    projection_weight: OptionalNarrowFloat,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
) -> list[Value]:
    """Returns the log scores of the selected experts, and then all scores with and without `expert_bias`."""
    require_at_least(op.type_of(logits).ndim, 1, "the rank of its input 'logits'")
    expert_count = op.type_of(logits).shape[-1]
    rows = op.Flatten(upcast(op, logits), axis=-1)
    if projection_weight is not None:
        expert_count = require_input_shape(op, projection_weight, [None, expert_count], "projection_weight")[0]
        rows = op.MatMul(rows, op.Transpose(upcast(op, projection_weight)))
    expert_bias = flatten_input(op, expert_bias, expert_count, "expert_bias")
    group_size = exact_quotient(expert_count, n_group, "the number of experts", "n_group")
    require_at_least(min(top_k, topk_group, group_topk), 1, "each of top_k, topk_group and group_topk")
    require_at_least(n_group, topk_group, "for this topk_group, n_group")
    require_at_least(topk_group * group_size, top_k, "for this top_k, the number of experts in the selected groups")

    scores = op.Sigmoid(rows)
    biased_scores = op.Add(scores, expert_bias)
    candidates = biased_scores
    if topk_group < n_group:
        experts_per_group = op.Div(op.Shape(expert_bias), emit_ints(op, n_group))
        groups = op.Reshape(biased_scores, op.Concat(emit_ints(op, [0, n_group]), experts_per_group, axis=0))
        best_scores, _ = op.TopK(groups, op.Min(experts_per_group, emit_ints(op, [group_topk])), outputs=2)
        group_scores = op.ReduceSum(best_scores, emit_ints(op, [2]), keepdims=0)
        is_selected_group = unsqueeze(op, _emit_top_k_mask(op, group_scores, topk_group), 2)
        candidates = op.Flatten(op.Where(is_selected_group, groups, op.constant(-np.inf, np.float32)))
    log_scores = op.Log(op.Max(scores, op.constant(_MIN_SCORE, np.float32)))
    routed = op.Where(_emit_top_k_mask(op, candidates, top_k), log_scores, op.constant(router_sentinel, np.float32))
    return [op.CastLike(routed, logits), biased_scores, scores]
