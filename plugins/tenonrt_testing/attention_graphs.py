"""Seeded random attention graphs, in which each operand comes through a chain of views."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tenonrt_testing import graph_steps
from tenonrt_testing.graph_builder import (
    DYNAMIC_DIMS,
    DimValues,
    GraphBuilder,
    Tensor,
    count_elements,
    is_static,
    make_static_dim,
)
from tenonrt_testing.graph_steps import ONE
from tenonrt_testing.random_graphs import RandomGraph, finish_graph

_MAX_RANK = 6


def build_attention_graph(seed: int) -> RandomGraph:
    """`Softmax(q @ k) @ v`, with or without a scale, a mask, an IsNaN guard and views of the scores and the result."""
    builder = GraphBuilder(seed)
    choose = builder.random.choice
    batch = choose(
        [
            (),
            (DYNAMIC_DIMS["batch"],),
            (DYNAMIC_DIMS["batch"], make_static_dim(4)),
            (make_static_dim(2), make_static_dim(6)),
        ]
    )
    query_count = choose([DYNAMIC_DIMS["length"], DYNAMIC_DIMS["side"], ONE, make_static_dim(12)])
    key_count = choose([query_count, DYNAMIC_DIMS["side"], make_static_dim(6), make_static_dim(140)])
    head_size, value_size = (make_static_dim(choose([1, 4, 6, 16, 18])) for _ in range(2))
    shared_batch = [choose([size, size, ONE]) for size in batch]
    queries = _create_operand(builder, [*batch, query_count, head_size])
    keys = _create_operand(builder, [*shared_batch, head_size, key_count])
    values = _create_operand(builder, [*shared_batch, key_count, value_size])
    scores = Tensor(builder.add_node("MatMul", queries, keys), (*batch, query_count, key_count), 1)
    scores = _add_round_trip(builder, _add_mask(builder, scores))
    weights = builder.add_node("Softmax", scores.name, axis=-1)
    if builder.random.random() < 0.5:
        weights = builder.add_node(
            "Where", builder.add_node("IsNaN", weights), builder.add_constant(0, np.float32), weights
        )
    weights = _add_round_trip(builder, scores._replace(name=weights)).name
    result = Tensor(builder.add_node("MatMul", weights, values), (*batch, query_count, value_size), 1)
    for _ in range(builder.random.randint(0, 3)):
        result = choose([graph_steps.add_transpose, graph_steps.add_reshape, graph_steps.add_unary])(builder, result)
    return finish_graph(builder, f"attention{seed}", [result])


def _add_mask(builder: GraphBuilder, scores: Tensor) -> Tensor:
    name = scores.name
    if builder.random.random() < 0.5:
        name = builder.add_node("Mul", name, builder.add_constant(0.25, np.float32))
    mask_shape = [builder.random.choice([size, ONE]) for size in scores.shape]
    match builder.random.choice(["none", "bias", "boolean"]):
        case "bias":
            name = builder.add_node("Add", name, _create_operand(builder, mask_shape))
        case "boolean":
            is_visible = builder.add_node(
                "Greater", _create_operand(builder, mask_shape), builder.add_constant(-0.5, np.float32)
            )
            name = builder.add_node("Where", is_visible, name, builder.add_constant(-np.inf, np.float32))
    return scores._replace(name=name)


def _add_round_trip(builder: GraphBuilder, x: Tensor) -> Tensor:
    """Perhaps reshapes `x` and restores its shape, as exporters do between their batched matmuls."""
    if builder.random.random() < 0.7:
        return x
    reshaped = graph_steps.add_reshape(builder, x)
    sizes = builder.add_node("Concat", *(builder.add_dim_tensor(x, axis) for axis in range(len(x.shape))), axis=0)
    return x._replace(name=builder.add_node("Reshape", reshaped.name, sizes, allowzero=1))


def _create_operand(builder: GraphBuilder, shape: Sequence[DimValues]) -> str:
    return _create_view_chain(builder, tuple(shape), builder.random.randint(0, 4)).name


def _create_view_chain(builder: GraphBuilder, shape: tuple[DimValues, ...], length: int) -> Tensor:
    """A tensor of `shape` that is at most `length` views away from an input or a weight."""
    if length == 0:
        return builder.choose_operand(shape) if builder.inputs else builder.add_input(shape)
    target = Tensor("", shape, 1)
    axis = builder.random.randrange(len(shape))
    size = shape[axis]

    def create_source(source_shape: Sequence[DimValues]) -> Tensor:
        return _create_view_chain(builder, tuple(source_shape), length - 1)

    match builder.random.choice(["transpose", "transpose", "merge", "merge", "split", "slice", "expand", "concat"]):
        case "transpose":
            order = builder.random.sample(range(len(shape)), len(shape))
            source = create_source([shape[order.index(index)] for index in range(len(shape))])
            name = builder.add_node("Transpose", source.name, perm=order)
        case "merge" if is_static(size) and size[0] % 2 == 0 and len(shape) < _MAX_RANK:
            factors = builder.random.sample([make_static_dim(2), make_static_dim(size[0] // 2)], 2)
            source = create_source(target.replace_axis(axis, *factors))
            name = _add_reshape(builder, source, range(axis, axis + 2), [size[0]])
        case "split" if axis + 1 < len(shape) and is_static(size) and is_static(shape[axis + 1]):
            source = create_source([*shape[:axis], count_elements(shape[axis : axis + 2]), *shape[axis + 2 :]])
            name = _add_reshape(builder, source, range(axis, axis + 1), [size[0], shape[axis + 1][0]])
        case "slice" if is_static(size):
            start, step = builder.random.choice([(1, 1), (0, 2), (-1, -2)])
            source = create_source(
                target.replace_axis(axis, make_static_dim(size[0] + 1 if step == 1 else 2 * size[0]))
            )
            bounds = start, step * 2**31, axis, step
            name = builder.add_node("Slice", source.name, *(builder.add_constant([bound]) for bound in bounds))
        case "expand" if is_static(size):
            sizes = [size[0] if index == axis else 1 for index in range(len(shape))]
            name = builder.add_node(
                "Expand", create_source(target.replace_axis(axis, ONE)).name, builder.add_constant(sizes)
            )
        case "concat" if is_static(size) and size[0] > 1:
            parts = [create_source(target.replace_axis(axis, make_static_dim(part))).name for part in (size[0] - 1, 1)]
            name = builder.add_node("Concat", *parts, axis=axis)
        case _:
            return create_source(shape)
    return target._replace(name=name)


def _add_reshape(builder: GraphBuilder, x: Tensor, axes: range, new_sizes: Sequence[int]) -> str:
    """Replaces the neighbouring `axes` of `x` with axes of `new_sizes`."""
    before = [builder.add_dim_tensor(x, axis) for axis in range(axes.start)]
    after = [builder.add_dim_tensor(x, axis) for axis in range(axes.stop, len(x.shape))]
    sizes = builder.add_node("Concat", *before, builder.add_constant(new_sizes), *after, axis=0)
    return builder.add_node("Reshape", x.name, sizes, allowzero=1)
