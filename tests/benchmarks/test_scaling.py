import pytest

from tests.benchmarks.scaling import TOPOLOGIES, build_topology_model, count_load_calls, load_and_run


@pytest.mark.full
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_call_count_of_a_load_grows_linearly(topology):
    small, large = (build_topology_model(topology, node_count).SerializeToString() for node_count in (120, 600))
    for source in (small, large):  # Warms the code cache, so that compilation is not counted.
        load_and_run(source)
    assert count_load_calls(large) < 5.5 * count_load_calls(small)
