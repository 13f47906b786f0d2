"""Properties that the samples do not check: the sign of zero, and arithmetic on symbolic dims."""

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt.dims import evaluator
from tenonrt_testing.trials import build_typed_graph


def parse_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 28]> test {text}')


@pytest.mark.parametrize("provider", tenonrt.get_available_providers())
def test_zero_remainder_has_sign_of_divisor(provider):
    proto = parse_model("(float[4] a, float[4] b) => (float[4] y) { y = Mod(a, b) }")
    feeds = {"a": np.float32([0.0, -0.0, 6, -6]), "b": np.float32([-3, 3, -3, 3])}
    (y,) = tenonrt.InferenceSession(proto.SerializeToString(), providers=[provider]).run(None, feeds)
    assert y.tobytes() == np.float32([-0.0, 0.0, -0.0, 0.0]).tobytes()


def test_dims_stay_symbolic_through_cast_and_mod():
    body = "s = Shape(x) t = Cast<to=6>(s) y = Mod(t, seven)"
    graph = build_typed_graph(parse_model(f"(float[n] x) => (int32[1] y) <int32 seven = {{7}}> {{ {body} }}"))
    (dim,) = graph.nodes[0].output_types[0].static_value
    (remainder,) = graph.nodes[-1].output_types[0].static_value
    assert [evaluator([remainder])({dim: n})[0] for n in (0, 7, 23)] == [0, 0, 2]
