import pytest

import tenonrt
from tenonrt_testing import assert_matches
from tenonrt_testing.random_graphs import GRAPH_TOLERANCE, build_random_graph, check_random_graph
from tests.plugins.passes.harness import apply_and_check, create_oracle
from tests.support.seeds import list_seeds


@pytest.mark.parametrize("seed", list_seeds(20, 400))
def test_providers_agree_with_passes_on_and_off(seed):
    check_random_graph(build_random_graph(seed), tenonrt.get_available_providers())


@pytest.mark.parametrize("seed", list_seeds(40, 400))
def test_onnxruntime_agrees_on_the_optimized_model(seed):
    """Uses only a run without empty tensors, since onnxruntime rejects many of those."""
    graph = build_random_graph(seed)
    session = create_oracle(apply_and_check(graph.model))
    expected = graph.run("ReferenceExecutionProvider", tenonrt.GraphOptimizationLevel.ORT_DISABLE_ALL)
    assert_matches(session.run(None, graph.feeds[3]), expected[3], GRAPH_TOLERANCE)
