"""Random graphs on special values, in 16-bit floats, and with view chains into attention."""

import pytest

from tenonrt_testing.attention_graphs import build_attention_graph
from tenonrt_testing.random_graphs import build_random_graph, check_random_graph
from tenonrt_testing.rounding_graphs import check_single_value
from tenonrt_testing.special_values import NON_FINITE_VALUES, check_outlier_isolation, insert_values
from tests.support.compiler import CPU
from tests.support.seeds import list_seeds

for_each_builder = pytest.mark.parametrize(
    "build_graph", [build_random_graph, build_attention_graph], ids=["general", "attention"]
)


@pytest.mark.parametrize("seed", list_seeds(20, 400))
def test_attention_through_view_chains_agrees_with_the_reference(seed):
    check_random_graph(build_attention_graph(seed), [CPU])


@for_each_builder
@pytest.mark.parametrize("seed", list_seeds(10, 300))
def test_nan_and_infinity_reach_the_same_outputs_as_on_the_reference(build_graph, seed):
    check_random_graph(insert_values(build_graph(seed), NON_FINITE_VALUES, seed), [CPU])


@for_each_builder
@pytest.mark.parametrize("seed", list_seeds(10, 300))
def test_an_outlier_changes_only_the_outputs_that_depend_on_it(build_graph, seed):
    check_outlier_isolation(build_graph(seed), CPU, seed)


@for_each_builder
@pytest.mark.parametrize("seed", list_seeds(10, 200))
def test_a_16_bit_tensor_has_one_value_for_all_consumers(build_graph, seed):
    check_single_value(build_graph(seed), CPU, "bfloat16" if seed % 3 == 0 else "float16", seed)
