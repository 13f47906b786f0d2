"""Seeded random graphs with dynamic dims and several outputs, for differential testing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from tenonrt import GraphOptimizationLevel, InferenceSession, SessionOptions
from tenonrt_testing.comparison import Tolerance, assert_matches
from tenonrt_testing.graph_builder import (
    DYNAMIC_DIMS,
    RUN_COUNT,
    DimValues,
    GraphBuilder,
    Tensor,
    count_elements,
    is_static,
    make_static_dim,
)
from tenonrt_testing.graph_steps import ANY_RANK_STEPS, NONSCALAR_STEPS

GRAPH_TOLERANCE = Tolerance(1e-4, 1e-4)
_INPUT_SHAPES: list[tuple[str | int, ...]] = [
    ("batch", 6),
    ("batch", "length", 8),
    ("batch", 2, "length", 17),
    ("batch", 3, "side", "side"),
    ("batch", 4, "side"),
    (1, 4, 6, 9),
    (5, 33),
]
_MAX_ELEMENTS = 30_000
_MAX_RANK = 5
_MAX_MAGNITUDE = 12


@dataclass(frozen=True)
class RandomGraph:
    model: onnx.ModelProto
    feeds: list[dict[str, NDArray[Any]]]
    """One set for each run. The dims include 0 and 1."""

    def __str__(self) -> str:
        return onnx.printer.to_text(self.model.graph)

    def run(self, provider: str, level: GraphOptimizationLevel) -> list[list[Any]]:
        """The outputs of each run."""
        options = SessionOptions()
        options.graph_optimization_level = level
        session = InferenceSession(self.model.SerializeToString(), options, [provider])
        return [session.run(None, feeds) for feeds in self.feeds]


def build_random_graph(seed: int, steps: int = 10) -> RandomGraph:
    """Builds a float32 graph of elementwise operators, views, indexing, reductions, matmuls, convolutions and pools."""
    builder = GraphBuilder(seed)
    shape = [
        make_static_dim(size) if isinstance(size, int) else DYNAMIC_DIMS[size]
        for size in builder.random.choice(_INPUT_SHAPES)
    ]
    builder.tensors.append(builder.add_input(shape))
    while len(builder.tensors) <= steps:
        _add_random_step(builder)
    produced = builder.tensors[1:]
    consumed = {name for node in builder.nodes for name in node.input}
    outputs = [
        x for x in produced if x is produced[-1] or builder.random.random() < (0.15 if x.name in consumed else 0.8)
    ]
    return finish_graph(builder, f"seed{seed}", outputs)


def finish_graph(builder: GraphBuilder, name: str, outputs: Sequence[Tensor]) -> RandomGraph:
    """Returns the model of `builder`, with random feeds for each run."""
    inputs = [_make_value_info(x, named=True) for x in builder.inputs]
    graph = helper.make_graph(builder.nodes, name, inputs, [_make_value_info(x) for x in outputs], builder.constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 19)])
    return RandomGraph(model, [_generate_feeds(builder, run) for run in range(RUN_COUNT)])


def check_random_graph(graph: RandomGraph, providers: Sequence[str]) -> None:
    """Each provider, with passes off and on, must agree with the reference provider without them."""
    expected = graph.run("ReferenceExecutionProvider", GraphOptimizationLevel.ORT_DISABLE_ALL)
    for provider in providers:
        for level in (GraphOptimizationLevel.ORT_DISABLE_ALL, GraphOptimizationLevel.ORT_ENABLE_ALL):
            description = f"{graph.model.graph.name} on {provider} at {level.name}: [run][output] "
            assert_matches(graph.run(provider, level), expected, GRAPH_TOLERANCE, description)


def _add_random_step(builder: GraphBuilder) -> None:
    x = builder.tensors[-1] if builder.random.random() < 0.75 else builder.random.choice(builder.tensors)
    node_count = len(builder.nodes)
    constant_count = len(builder.constants)
    input_count = len(builder.inputs)
    y = builder.random.choice(ANY_RANK_STEPS + NONSCALAR_STEPS if x.shape else ANY_RANK_STEPS)(builder, x)
    if y is None or len(y.shape) > _MAX_RANK or not 0 < max(count_elements(y.shape)) <= _MAX_ELEMENTS:
        del builder.nodes[node_count:], builder.constants[constant_count:], builder.inputs[input_count:]
    elif y.bound > _MAX_MAGNITUDE:
        scaled = builder.add_node("Div", y.name, builder.add_constant(y.bound / 2, np.float32))
        builder.tensors.append(y._replace(name=scaled, bound=2))
    else:
        builder.tensors.append(y)


def _make_value_info(x: Tensor, named: bool = False) -> onnx.ValueInfoProto:
    names: dict[DimValues, str] = {size: name for name, size in DYNAMIC_DIMS.items()} if named else {}
    shape = [size[0] if is_static(size) else names.get(size) for size in x.shape]
    return helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, shape)


def _generate_feeds(builder: GraphBuilder, run: int) -> dict[str, NDArray[Any]]:
    shapes = {x.name: [size[run] for size in x.shape] for x in builder.inputs}
    return {name: np.asarray(builder.element_rng.uniform(-1, 1, shape), np.float32) for name, shape in shapes.items()}
