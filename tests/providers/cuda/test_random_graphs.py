"""Random graphs against the reference: attention through views, special values, and blocks of GEMMs with weights."""

import random

import numpy as np
import pytest

from tenonrt_testing.attention_graphs import build_attention_graph
from tenonrt_testing.random_graphs import build_random_graph, check_random_graph
from tenonrt_testing.rounding_graphs import check_single_value
from tenonrt_testing.special_values import NON_FINITE_VALUES, insert_values
from tests.support.compiler import build_model, generate_floats
from tests.support.seeds import list_seeds
from tests.support.simulated_gpu.sessions import CUDA, assert_gpu_matches_reference, convert_to_16_bits

builders = pytest.mark.parametrize(
    "build_graph", [build_random_graph, build_attention_graph], ids=["general", "attention"]
)


@builders
@pytest.mark.parametrize("seed", list_seeds(1, 15))
def test_nan_and_infinity_reach_the_same_outputs_as_on_the_reference(any_gpu, build_graph, seed):
    check_random_graph(insert_values(build_graph(seed), NON_FINITE_VALUES, seed), [CUDA])


@builders
@pytest.mark.parametrize("seed", list_seeds(1, 15))
def test_a_16_bit_tensor_has_one_value_for_all_consumers(any_gpu, build_graph, seed):
    check_single_value(build_graph(seed), CUDA, "bfloat16" if seed % 3 == 0 else "float16", seed)


def build_gemm_block(seed):
    """Every tensor is [b, n, 32], so any may feed any node. That makes siblings, gates and shared results."""
    generator = random.Random(seed)
    weights = {"heads": np.array([0, 0, 2, 16]), "flat": np.array([0, 0, 32]), "half": np.array(0.5, np.float32)}
    templates = [
        "{y} = MatMul({a}, {w})",
        "{y} = MatMul({a}, {w})",
        "{y}_p = MatMul({a}, {w})  {y} = Add({y}_p, {bias})",
        "{y}_p = MatMul({a}, {w})  {y} = Mul({y}_p, {b})",
        "{y}_p = MatMul({a}, {w})  {y} = Add({y}_p, {b})",
        "{y} = Mul({a}, half)",
        "{y} = Tanh({a})",
        "{y} = RMSNormalization({a}, {bias})",
        "{y}_l, {y}_r = Split <axis=2, num_outputs=2> ({a})  {y} = Concat <axis=2> ({y}_r, {y}_l)",
        "{y}_h = Reshape({a}, heads)  {y}_t = Transpose <perm=[0,1,3,2]> ({y}_h)  {y} = Reshape({y}_t, flat)",
        "{y} = Attention <q_num_heads=2, kv_num_heads=2> ({a}, {b}, {c})",
    ]
    names = ["x"]
    nodes = []
    for index in range(12):
        operands = {key: generator.choice(names[-4:] + names[:2]) for key in "abc"}
        nodes.append(generator.choice(templates).format(y=f"v{index}", w=f"w{index}", bias=f"b{index}", **operands))
        weights |= {f"w{index}": generate_floats(32, 32, seed=index) / 4, f"b{index}": generate_floats(32, seed=index)}
        names.append(f"v{index}")
    outputs = ", ".join(f"float[] {name}" for name in sorted({*generator.sample(names[1:], 2), *names[-3:]}))
    return build_model(f"(float[b,n,32] x) => ({outputs}) {{ {'  '.join(nodes)} }}", opset=23, **weights)


@pytest.mark.parametrize("seed", list_seeds(2, 40))
def test_blocks_of_gemms(any_gpu, seed):
    source = build_gemm_block(seed)
    dtype = "float16" if seed % 2 else None
    runs = [{"x": generate_floats(*shape, 32)} for shape in [(1, 1), (2, 9), (2, 10), (2, 10), (1, 3), (0, 2)]]
    assert_gpu_matches_reference(convert_to_16_bits(source, dtype) if dtype else source, runs, precision=dtype)
