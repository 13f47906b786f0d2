"""The seed corpus: valid models with their feeds, from the samples, onnx's node cases and random graphs."""

from functools import cache

import numpy as np
import onnx

from tenonrt_testing.node_cases import node_cases
from tenonrt_testing.random_graphs import build_random_graph
from tenonrt_testing.samples import get_samples_by_operator
from tenonrt_testing.trials import get_constant_indices
from tenonrt_testing.variants import generate_variants

_MAX_FEED_SIZE = 20_000
_MAX_NODES = 12


@cache
def get_seed_corpus():
    """The samples by operator, and the node cases that are small enough to be quick."""
    cases = [
        case
        for case in node_cases()
        if len(onnx.ModelProto.FromString(case.model).graph.node) <= _MAX_NODES
        and all(getattr(feed, "size", 0) <= _MAX_FEED_SIZE for feed in case.data_sets[0][0])
    ]
    return list(get_samples_by_operator().values()), cases


def choose_seed_model(rng):
    return rng.choices([_from_sample, _from_node_case, _from_random_graph], [70, 27, 3])[0](rng)


def _from_sample(rng):
    sample = rng.choice(rng.choice(get_seed_corpus()[0]))
    variants = generate_variants(sample)
    variant = rng.choice([variants[0], rng.choice(variants)])
    constants = ()
    if rng.random() < 0.6:
        constants = get_constant_indices(sample)
    return variant.build_model(symbolic=rng.random() < 0.7, constants=constants), variant.build_feeds(constants)


def _from_node_case(rng):
    case = rng.choice(get_seed_corpus()[1])
    model = onnx.ModelProto.FromString(case.model)
    feeds = {value.name: feed for value, feed in zip(model.graph.input, case.data_sets[0][0])}
    if rng.random() < 0.6:
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return model, {name: np.asarray(feed) if np.isscalar(feed) else feed for name, feed in feeds.items()}


def _from_random_graph(rng):
    graph = build_random_graph(rng.randrange(1 << 30), steps=4)
    return graph.model, rng.choice(graph.feeds)
