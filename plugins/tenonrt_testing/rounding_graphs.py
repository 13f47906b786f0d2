"""Checks, on a random graph in 16-bit floats, that a tensor has one value for consumers of different kinds."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tenonrt import GraphOptimizationLevel, apply_passes
from tenonrt_testing.comparison import EXACT, assert_matches
from tenonrt_testing.random_graphs import RandomGraph

type Array = NDArray[Any]

_CONSUMERS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "output": ("y = Identity(x)", lambda x: x),
    "concat": ("f = Reshape(x, flat) y = Concat<axis=0>(f, f)", lambda x: np.tile(x.ravel(), 2)),
    "pad": ("f = Reshape(x, flat) y = Pad(f, pads)", lambda x: np.pad(x.ravel(), 1)),
    "floor": ("y = Floor(x)", np.floor),
    "ceil": ("y = Ceil(x)", np.ceil),
    "greater": ("y = Greater(x, threshold)", lambda x: x > 256),
    "is_inf": ("w = Cast<to=1>(x) y = IsInf(w)", np.isinf),
    "to_bool": ("y = Cast<to=9>(x)", lambda x: x != 0),
    "to_integer": ("y = Cast<to=3>(x)", lambda x: np.clip(np.nan_to_num(x), -128, 127).astype(np.int8)),
}
"""Consumers that must see the rounded value: their nodes, and what those make of `x` in float32."""
_HEADER = '<ir_version: 10, opset_import: ["": 19]> consumer (float[] x) => (float[] y)'


def check_single_value(graph: RandomGraph, provider: str, dtype_name: str, seed: int) -> None:
    """Gives each output of `graph`, converted to `dtype_name`, a Cast to float32 and one other consumer.

    The Cast alone could read the unrounded value. It must give a 16-bit value, and the one that the other consumer saw.
    """
    conversion = "FloatConversion", {"dtype": dtype_name, "keep_io_types": False}
    model = ir.to_proto(apply_passes(graph.model, conversion).model)
    dtype = np.dtype(dtype_name)
    choices = random.Random(seed).choices(list(_CONSUMERS), k=len(model.graph.output))
    sources = [output.name for output in model.graph.output]
    del model.graph.output[:]
    for source, choice in zip(sources, choices):
        _add_consumers(model.graph, source, choice, dtype)
    feeds = [{name: feed.astype(dtype) for name, feed in run.items()} for run in graph.feeds]
    for outputs in RandomGraph(model, feeds).run(provider, GraphOptimizationLevel.ORT_ENABLE_ALL):
        for source, choice, widened, consumed in zip(sources, choices, outputs[::2], outputs[1::2], strict=True):
            what = f"{graph.model.graph.name} on {provider}: {source} beside its consumer {choice!r}"
            assert_matches(widened, widened.astype(dtype).astype(np.float32), EXACT, what)
            assert_matches(consumed, np.asarray(_CONSUMERS[choice][1](widened)).astype(consumed.dtype), EXACT, what)


def _add_consumers(graph: onnx.GraphProto, source: str, choice: str, dtype: np.dtype[Any]) -> None:
    """Scales `source` first, so that a step of Floor is near its ulp. Adds the Cast's output, then the consumer's."""
    prefix = f"{source}/"
    constants = {
        "factor": np.array(701, dtype),
        "threshold": np.array(256, dtype),
        "flat": np.array([-1]),
        "pads": np.array([1, 1]),
    }
    graph.initializer.extend(numpy_helper.from_array(value, prefix + name) for name, value in constants.items())
    graph.node.append(helper.make_node("Mul", [source, f"{prefix}factor"], [f"{prefix}x"]))
    graph.node.append(helper.make_node("Cast", [f"{prefix}x"], [f"{prefix}widened"], to=TensorProto.FLOAT))
    for node in onnx.parser.parse_model(f"{_HEADER} {{ {_CONSUMERS[choice][0]} }}").graph.node:
        node.input[:] = [prefix + name for name in node.input]
        node.output[:] = [prefix + name for name in node.output]
        graph.node.append(node)
    graph.output.extend(onnx.ValueInfoProto(name=prefix + name) for name in ("widened", "y"))
