"""Runs each token through the experts that were selected for it, and through no others.

A route is a pair of a token and one of its experts. Few routes share no weights, so each is a GEMV. Many routes are
grouped by expert into tiles, and each tile is a GEMM.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenonrt.dims import ceil_div, maximum, minimum
from tenonrt.plugin import Array, Dim, Namespace, TensorType, Turn, exact_quotient, integers, require_at_least
from tenonrt_contrib.moe.expert_weights import ExpertProjection, ProjectionLayout
from tenonrt_contrib.nn.array_functions import compute_sigmoid
from tenonrt_contrib.schema import internal_operator

_MIN_ROUTES_PER_EXPERT_FOR_GEMM = 4
_OPERANDS_PER_PROJECTION = 4

type _Multiply = Callable[[ExpertProjection, Array], Array]
type _FeedForward = Callable[[Array, _Multiply], Array]


def _get_layouts(hidden_size: Dim, fc2_shape: Sequence[Dim], attributes: Mapping[str, Any]) -> list[ProjectionLayout]:
    bits = attributes["bits"]
    expert_count, row_count, column_count = integers(fc2_shape)
    weight_count = row_count * column_count * (8 // bits if bits else 1)
    (hidden,) = integers([hidden_size])
    (inner,) = integers(
        [exact_quotient(weight_count, hidden, "the weight count of an expert's fc2", "the hidden size")]
    )
    require_at_least(inner, 1, "the experts' intermediate size")
    fc1_output_size = 2 * inner if attributes["activation"] == "swiglu" else inner
    fc1_block_size, fc2_block_size = attributes["block_sizes"]
    return [
        ProjectionLayout("fc1", expert_count, fc1_output_size, hidden, bits, fc1_block_size),
        ProjectionLayout("fc2", expert_count, hidden, inner, bits, fc2_block_size),
    ]


def _group_operands(operands: Sequence[Any]) -> list[Sequence[Any]]:
    padded = [*operands, *[None] * (2 * _OPERANDS_PER_PROJECTION - len(operands))]
    return [padded[:_OPERANDS_PER_PROJECTION], padded[_OPERANDS_PER_PROJECTION:]]


def _infer_expert_outputs_shape(
    x: TensorType, expert_ids: TensorType, *operands: TensorType | None, prepared: Mapping[str, Any]
) -> TensorType:
    groups = _group_operands(operands)
    for layout, group in zip(_get_layouts(x.shape[1], groups[1][0].shape, prepared), groups):
        layout.validate_operands(*group)
    return TensorType(np.float32, [x.shape[0], expert_ids.shape[1], x.shape[1]])


def _apply_activation(xp: Namespace, x: Array, attributes: Mapping[str, Any]) -> Array:
    match attributes["activation"]:
        case "relu":
            return xp.maximum(x, 0)
        case "gelu":
            return 0.5 * x * (1 + xp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))
        case "silu":
            return x * compute_sigmoid(xp, x)
        case "swiglu":
            limit = attributes["limit"]
            gate = xp.minimum(xp.slice(x, 1, 0, x.shape[1] // 2, 2), limit)
            linear = xp.clip(xp.slice(x, 1, 1, x.shape[1] // 2, 2), -limit, limit)
            return gate * compute_sigmoid(xp, attributes["alpha"] * gate) * (linear + attributes["beta"])
    return x


def _stack_results(xp: Namespace, count: Dim, shape: Sequence[Dim], compute: Callable[[Dim], Array]) -> Array:
    """`compute(index)`, which has `shape`, for each index below `count`."""

    def run_iteration(index: Dim) -> Turn:
        return None, [], [compute(index)]

    _, stacked = xp.loop(count, None, [], run_iteration)
    return stacked[0] if stacked else xp.broadcast_to(xp.constant(0, np.float32), [count, *shape])


def _run_routes(xp: Namespace, x: Array, expert_ids: Array, feed_forward: _FeedForward, accuracy_level: int) -> Array:
    token_count, top_k = expert_ids.shape

    def run_token(token: Dim) -> Array:
        token_experts = xp.reshape(xp.slice(expert_ids, 0, token, 1), [top_k])
        token_row = xp.slice(x, 0, token, 1)
        return feed_forward(token_row, lambda weights, rows: weights.multiply_rows(rows, token_experts, accuracy_level))

    return _stack_results(xp, token_count, [top_k, x.shape[1]], run_token)


def _count_true(xp: Namespace, mask: Array) -> Array:
    """The number of true elements along the last axis, which is removed."""
    return xp.reshape(xp.sum(xp.cast(mask, np.int64), [-1]), mask.shape[:-1])


def _run_tiles(
    xp: Namespace, x: Array, expert_ids: Array, feed_forward: _FeedForward, expert_count: int, accuracy_level: int
) -> Array:
    token_count, top_k = expert_ids.shape
    hidden_size = x.shape[1]
    # A tile holds an average expert's routes. So at most `expert_count` tiles are full, and as many are partial.
    tile_size = maximum(ceil_div(token_count * top_k, expert_count), 1)
    max_tile_count = 2 * expert_count * minimum(token_count, 1)
    rows_per_tile = xp.constant(tile_size, np.int64)

    is_route = xp.reshape(expert_ids, [token_count, 1, top_k]) == xp.reshape(xp.arange(expert_count), [expert_count, 1])
    # `routes_before[t, e]` counts the tokens before `t` that selected expert `e`.
    routes_before = xp.accumulate("sum", _count_true(xp, is_route))
    route_counts = xp.reshape(xp.slice(routes_before, 0, token_count, 1), [expert_count])
    first_tiles = xp.accumulate("sum", xp.divide(route_counts + (rows_per_tile - 1), rows_per_tile))

    def run_tile(tile: Dim) -> Array:
        tile_index = xp.constant(tile, np.int64)
        expert_id = _count_true(xp, xp.slice(first_tiles, 0, 1, expert_count) <= tile_index)

        def run_expert() -> list[Array]:
            first_rank = (tile_index - xp.take(first_tiles, expert_id, 0)) * rows_per_tile
            ranks = first_rank + xp.arange(tile_size)
            row_count = xp.minimum(xp.take(route_counts, expert_id, 0) - first_rank, rows_per_tile)
            running_counts = xp.slice(xp.take(routes_before, expert_id, 1), 0, 1, token_count)
            tokens = _count_true(xp, running_counts <= xp.reshape(ranks, [tile_size, 1]))
            # The unused rows of a partial tile repeat the last token.
            rows = xp.take(x, xp.minimum(tokens, xp.constant(token_count - 1, np.int64)), 0)

            def multiply(weights: ExpertProjection, operand: Array) -> Array:
                return weights.multiply_tile(operand, expert_id, row_count, accuracy_level)

            return [feed_forward(rows, multiply)]

        def skip_tile() -> list[Array]:
            return [xp.broadcast_to(xp.constant(0, np.float32), [tile_size, hidden_size])]

        return xp.branch(expert_id < expert_count, run_expert, skip_tile)[0]

    tiles = _stack_results(xp, max_tile_count, [tile_size, hidden_size], run_tile)
    route_offsets = xp.reshape(xp.arange(token_count), [token_count, 1]) * expert_count + expert_ids
    route_ranks = xp.take(xp.reshape(routes_before, [(token_count + 1) * expert_count]), route_offsets, 0)
    result_rows = xp.take(first_tiles, expert_ids, 0) * rows_per_tile + route_ranks
    return xp.take(xp.reshape(tiles, [max_tile_count * tile_size, hidden_size]), result_rows, 0)


@internal_operator("ExpertOutputs", shape=_infer_expert_outputs_shape, prepare=dict)
def expert_outputs(
    xp: Namespace, x: Array, expert_ids: Array, *operands: Array | None, prepared: Mapping[str, Any], **attributes: Any
) -> Array:
    """Maps float32 `x` of [tokens, hidden] and `expert_ids` of [tokens, k] to [tokens, k, hidden].

    `operands` are the weights, scales, zero points and bias of fc1, and then those of fc2.
    """
    groups = _group_operands(operands)
    layouts = _get_layouts(x.shape[1], groups[1][0].shape, prepared)
    fc1, fc2 = (ExpertProjection.from_operands(xp, layout, *group) for layout, group in zip(layouts, groups))
    expert_count = fc1.layout.expert_count

    def feed_forward(rows: Array, multiply: _Multiply) -> Array:
        return multiply(fc2, _apply_activation(xp, multiply(fc1, rows), prepared))

    def run_routes(count: Dim) -> Array:
        ids = xp.slice(expert_ids, 0, 0, count)
        return _run_routes(xp, xp.slice(x, 0, 0, count), ids, feed_forward, prepared["accuracy_level"])

    def run_tiles(count: Dim) -> Array:
        ids = xp.slice(expert_ids, 0, 0, count)
        return _run_tiles(xp, xp.slice(x, 0, 0, count), ids, feed_forward, expert_count, prepared["accuracy_level"])

    token_count = x.shape[0]
    uses_gemm = minimum(token_count * expert_ids.shape[1] // (_MIN_ROUTES_PER_EXPERT_FOR_GEMM * expert_count), 1)
    if isinstance(uses_gemm, int):
        return run_tiles(token_count) if uses_gemm else run_routes(token_count)
    # The token count is dynamic, so one plan holds both forms, and the one that does not apply gets no tokens.
    gemm_token_count = token_count * uses_gemm
    return xp.concatenate([run_routes(token_count - gemm_token_count), run_tiles(gemm_token_count)], 0)
