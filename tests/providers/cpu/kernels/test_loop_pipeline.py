"""Recurrent layers that run as a pipeline give the reference's results, and other loops stay out of one."""

import random

import numpy as np
import pytest

from tests.support.compiler import (
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)
from tests.support.seeds import list_seeds

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def build_stack(layers, size=20, batch="b", between="Identity({})"):
    """`layers` are pairs of an operator and its direction. `between` is applied to the output of each."""
    weights = {"merged": np.array([0, 0, -1]), "dense": generate_floats(size, size, seed=99) / size}
    weights |= {"last": np.array([-1]), "minimum": np.array([-(1 << 62)]), "zero": np.array([0])}
    nodes = []
    input_size = size
    for index, (op_type, direction) in enumerate(layers):
        direction_count = 2 if direction == "bidirectional" else 1
        gates_size = GATE_COUNTS[op_type] * size
        weights[f"w{index}"] = generate_floats(direction_count, gates_size, input_size, seed=index) / input_size**0.5
        weights[f"r{index}"] = generate_floats(direction_count, gates_size, size, seed=index + 50) / size
        input_size = direction_count * size
        attributes = f'hidden_size={size}, direction="{direction}"'
        nodes += [
            f"y{index}, h{index} = {op_type}<{attributes}>(x{index}, w{index}, r{index})",
            f"t{index} = Transpose<perm=[0,2,1,3]>(y{index})  m{index} = Reshape(t{index}, merged)",
            f"x{index + 1} = {between.format(f'm{index}')}",
        ]
    outputs = ", ".join([f"float[] x{len(layers)}", *(f"float[] h{index}" for index in range(len(layers)))])
    return build_model(f"(float[t,{batch},{size}] x0) => ({outputs}) {{ {'  '.join(nodes)} }}", **weights)


def generate_runs(shapes, size=20):
    return [{"x0": generate_floats(*shape, size)} for shape in shapes]


@pytest.mark.parametrize(
    "layers",
    [
        [("LSTM", "forward"), ("LSTM", "forward")],
        pytest.param([("GRU", "forward"), ("RNN", "forward"), ("GRU", "forward")], marks=pytest.mark.full),
        [("LSTM", "bidirectional")],
    ],
    ids=["stacked", "mixed", "bidirectional"],
)
def test_layers_share_a_pipeline(layers):
    source = build_stack(layers)
    runs = generate_runs([(25, 1), (24, 3), (1, 1), (11, 2), (300, 1), (30, 400)])
    assert "LoopPipeline" in dict(list_scheduled_kernels(source, runs[0]))
    assert_matches_reference(source, runs)


@pytest.mark.parametrize(
    ("second_direction", "between"),
    [
        ("reverse", "Identity({})"),
        ("forward", "Softmax<axis=0>({})"),
        ("forward", "Slice({}, last, minimum, zero, last)"),
    ],
    ids=["reversed layer", "reduction over time", "reversed input"],
)
def test_a_layer_that_reads_later_time_steps_waits_for_all_of_them(second_direction, between):
    source = build_stack([("GRU", "forward"), ("GRU", second_direction)], batch=1, between=between)
    runs = generate_runs([(40, 1)])
    assert "LoopPipeline" not in dict(list_scheduled_kernels(source, runs[0]))
    assert_matches_reference(source, runs)


def test_a_wide_layer_divides_each_kernel_among_the_threads():
    source = build_stack([("LSTM", "forward"), ("LSTM", "forward")], size=512, batch=1)
    assert "LoopPipeline" not in dict(list_scheduled_kernels(source, generate_runs([(20, 1)], 512)[0]))


def test_results_do_not_depend_on_the_thread_count():
    source = build_stack([("LSTM", "forward")] * 3, size=96, batch=1)
    (feeds,) = generate_runs([(200, 1)], 96)
    expected = create_compiled_session(source, threads=1).run(None, feeds)
    session = create_compiled_session(source, threads=3)
    for _ in range(10):
        np.testing.assert_equal(session.run(None, feeds), expected)


@pytest.mark.parametrize("seed", list_seeds(2, 30))
def test_random_stacks(seed):
    generator = random.Random(seed)
    directions = ["forward", "forward", "forward", "reverse", "bidirectional"]
    layers = [(generator.choice([*GATE_COUNTS]), generator.choice(directions)) for _ in range(generator.randint(2, 5))]
    functions = ["Identity({})", "Relu({})", "Softmax<axis=2>({})", "Softmax<axis=1>({})", "CumSum({}, zero)"]
    if all(direction != "bidirectional" for _, direction in layers):
        functions.append("MatMul({}, dense)")
    batch = generator.choice(["b", 1, 3])
    source = build_stack(layers, batch=batch, between=generator.choice(functions))
    batch_size = 2 if batch == "b" else batch
    assert_matches_reference(source, generate_runs([(generator.randint(1, 80), batch_size) for _ in range(3)]))
