"""Equal layers share their lowering and scheduling, and keep their own weights, attributes, shapes and checks."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt.dims import Symbol
from tenonrt_cpu.kernels import loop_nest
from tenonrt_cpu.target import VECTOR_UNITS
from tenonrt_loops import lowering
from tenonrt_loops.ir.dtypes import FLOAT32
from tenonrt_loops.ir.kernel_template import abstract_kernel
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Kernel, Literal, Load
from tenonrt_loops.ir.ops import ElementwiseOp
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats

WIDTH = 24


def build_layers(layer_count, hidden_sizes=None, alphas=None, **replaced_weights):
    """Each layer has two GEMMs, and a loop nest that packs its transposed weight `t`."""
    nodes = []
    weights = {}
    for index in range(layer_count):
        hidden_size = hidden_sizes[index] if hidden_sizes else 32
        alpha = alphas[index] if alphas else 0.25
        nodes.append(f"""
            a{index} = MatMul(x{index}, u{index})  b{index} = LeakyRelu <alpha = {alpha}> (a{index})
            c{index} = MatMul(b{index}, v{index})  d{index} = Softmax(c{index})  e{index} = Transpose(t{index})
            x{index + 1} = Mul(d{index}, e{index})""")
        weights |= {f"u{index}": (WIDTH, hidden_size), f"v{index}": (hidden_size, WIDTH), f"t{index}": (WIDTH, 20)}
    text = f"(float[20, {WIDTH}] x0) => (x{layer_count}) {{ {' '.join(nodes)} }}"
    return build_model(text, **(weights | replaced_weights))


@pytest.mark.parametrize(
    "differences",
    [
        {},
        {"u2": np.full((WIDTH, 32), 1e-41, np.float32), "v1": np.zeros((32, WIDTH), np.float32)},
        {"alphas": [0.25, 0.25, -3.0, 0.25]},
        {"hidden_sizes": [32, 32, 48, 32]},
    ],
    ids=["weights", "denormal_and_zero_weights", "attribute", "shape"],
)
def test_layers_that_differ_give_the_reference_result(differences):
    assert_matches_reference(build_layers(4, **differences), [{"x0": generate_floats(20, WIDTH)}])


def count_transformations(layer_count):
    for function in (lowering._add_store, loop_nest._assign_loop_roles, loop_nest._schedule_template):
        function.cache_clear()
    with (
        mock.patch.object(lowering, "coalesce_loops", wraps=lowering.coalesce_loops) as coalesce_loops,
        mock.patch.object(loop_nest, "_find_row_loops", wraps=loop_nest._find_row_loops) as find_row_loops,
        mock.patch.object(loop_nest, "flatten_loops", wraps=loop_nest.flatten_loops) as flatten_loops,
    ):
        create_compiled_session(build_layers(layer_count))
    return [coalesce_loops.call_count, find_row_loops.call_count, flatten_loops.call_count]


def test_repeated_layers_add_no_loop_transformation():
    expected = count_transformations(3)
    assert min(expected) > 0
    assert count_transformations(9) == expected


def test_a_failed_check_names_the_node_of_its_own_layer():
    source = build_model(
        "(float[5] a, float[5] b, int64[3] i, int64[3] j) => (y, z) { y = Gather(a, i)  z = Gather(b, j) }"
    )
    feeds = {"a": generate_floats(5), "b": generate_floats(5), "i": np.int64([0, 1, 2]), "j": np.int64([0, 7, 2])}
    with pytest.raises(tenonrt.InvalidArgument, match="Gather 'n1'"):
        create_compiled_session(source).run(None, feeds)


def build_kernel(first, second, literal=1.0):
    loop = Symbol("i", 8)
    loads = tuple(Load(FLOAT32, buffer=buffer, offset=loop) for buffer in (first, second))
    operands = (Apply(FLOAT32, loads, op=ElementwiseOp.ADD), Literal(FLOAT32, value=np.float32(literal)))
    return Kernel((loop,), Buffer(FLOAT32, 8), loop, Apply(FLOAT32, operands, op=ElementwiseOp.DIVIDE))


def test_templates_differ_in_aliasing_weights_and_the_sign_of_zero():
    a, b, c = (Buffer(FLOAT32, 8) for _ in range(3))
    weight = Buffer(FLOAT32, 8, mock.sentinel.weight)
    assert abstract_kernel(build_kernel(a, b))[0] == abstract_kernel(build_kernel(c, a))[0]
    operand_lists = [(a, b, 0.0), (a, b, -0.0), (a, a, 0.0), (a, weight, 0.0)]
    assert len({abstract_kernel(build_kernel(*operands))[0] for operands in operand_lists}) == len(operand_lists)


def test_the_cache_of_schedules_keeps_no_buffer_alive():
    loop_nest._assign_loop_roles.cache_clear()
    loop_nest._schedule_template.cache_clear()
    buffer = Buffer(FLOAT32, 8)
    loop_nest.schedule_loop_nest(build_kernel(buffer, buffer), VECTOR_UNITS["avx2"])
    reference = weakref.ref(buffer)
    del buffer
    gc.collect()
    assert reference() is None
