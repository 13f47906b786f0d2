"""Seeded random graphs of shape arithmetic. The symbolic shapes of the plan that serves a run must be correct."""

import itertools
import random

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import build_unoptimized_options
from tests.support.models import (
    RecordingProvider,
    assert_same,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

NODE_TEMPLATES = [
    "{y} = Add({a}, {b})",
    "{y} = Transpose({a})",
    "{y} = MatMul({a}, {b})",
    "{y} = Concat <axis = 0> ({a}, {b})",
    "{y} = Slice({a}, one, last, zero)",
    "{y} = Slice({a}, last, first, one, back)",
    "{y} = ReduceSum({a}, one)",
    "{y} = Reshape({a}, pairs)",
    "{y}s = Shape({b})  {y} = Reshape({a}, {y}s)",
    "{y}s = Shape({b})  {y} = Expand({a}, {y}s)",
    "{y}s = Shape <end = 1> ({b})  {y} = Slice({a}, zero, {y}s, one)",
    "{y}s = Shape({b})  {y}h = Div({y}s, two)  {y} = Tile({a}, {y}h)",
    "{y}r = Relu({a})  {y}i = NonZero({y}r)  {y} = Cast <to = 1> ({y}i)",
    "{y}q = Squeeze({a})  {y} = Flatten <axis = 0> ({y}q)",
    "{y} = If (c) <then_branch = t () => ({y}t) {{ {y}t = Neg({a}) }}, "
    "else_branch = e () => ({y}e) {{ {y}e = Mul({a}, {b}) }}>",
]
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "first": [-99], "back": [-2], "pairs": [-1, 2]}


class ShapeCheckingProvider(RecordingProvider):
    def compile(self, part):
        run = super().compile(part)

        def run_and_check_shapes(inputs, call):
            results = run(inputs, call)
            assert [x.shape for x in results] == [call.output(index).shape for index in range(len(results))]
            return results

        return run_and_check_shapes


def generate_model(rng):
    names = ["p", "q"]
    lines = []
    for y in ("v0", "v1", "v2"):
        lines.append(rng.choice(NODE_TEMPLATES).format(y=y, a=names[-1], b=rng.choice(names)))
        names.append(y)
    graph = f"g (bool c, float[n, m] p, float[n, k] q) => (v0, v1, v2) {{ {' '.join(lines)} }}"
    return parse_model(graph, **{name: to_int64(value) for name, value in CONSTANTS.items()})


def specialize_input_shapes(model, feeds):
    specialized = type(model).FromString(model.SerializeToString())
    for value_info in specialized.graph.input:
        for dim, size in zip(value_info.type.tensor_type.shape.dim, feeds[value_info.name].shape):
            dim.dim_value = size
    return specialized


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.full) for n in range(15, 200))])
def test_symbolic_shapes_match_static_shapes(plug, seed):
    plug(providers=[ShapeCheckingProvider().build_factory("A")])
    rng = random.Random(seed)
    model = generate_model(rng)
    sessions = [create_session(model, "A", build_unoptimized_options()), create_session(model, "A")]
    for n, m, j, k in [(2, 2, 2, 2), *rng.sample(list(itertools.product([0, 1, 2, 4], repeat=4)), 11)]:
        feeds = {
            "c": np.array(rng.random() < 0.5),
            "p": generate_normal_floats(n, m),
            "q": generate_normal_floats(j, k),
        }
        try:
            expected = create_session(specialize_input_shapes(model, feeds), settings=build_unoptimized_options()).run(
                None, feeds
            )
        except (tenonrt.InvalidGraph, tenonrt.InvalidArgument):
            with pytest.raises(tenonrt.InvalidArgument):
                sessions[0].run(None, feeds)
            continue
        for session in sessions:
            assert_same(session.run(None, feeds), expected)
