"""The distributions of the random operators, and the effect of seeds."""

import numpy as np
import pytest

import tenonrt
from tenonrt_testing import Sample, trials_of

SAMPLE_COUNT = 20_000
PROBABILITIES = np.full(SAMPLE_COUNT, 0.25, np.float32)
SAMPLE_FACTORIES = {
    "RandomNormal": lambda **seed: Sample("RandomNormal", shape=[SAMPLE_COUNT], mean=2.0, scale=3.0, **seed),
    "RandomNormalLike": lambda **seed: Sample("RandomNormalLike", PROBABILITIES, **seed),
    "RandomUniform": lambda **seed: Sample("RandomUniform", shape=[SAMPLE_COUNT], low=-1.0, high=5.0, **seed),
    "RandomUniformLike": lambda **seed: Sample("RandomUniformLike", PROBABILITIES, **seed),
    "Bernoulli": lambda **seed: Sample("Bernoulli", PROBABILITIES, **seed),
    "Multinomial": lambda **seed: Sample(
        "Multinomial", np.log(np.float32([[1, 2, 1]])), sample_size=SAMPLE_COUNT, **seed
    ),
    "Dropout": lambda **seed: Sample("Dropout", PROBABILITIES, 0.75, True, **{key: int(seed[key]) for key in seed}),
}
MEANS_AND_VARIANCES = {
    "RandomNormal": (2, 9),
    "RandomNormalLike": (0, 1),
    "RandomUniform": (2, 3),
    "RandomUniformLike": (1 / 2, 1 / 12),
    "Bernoulli": (1 / 4, 3 / 16),
    "Multinomial": (1, 1 / 2),
    "Dropout": (1 / 4, 3 / 16),
}
pytestmark = pytest.mark.parametrize("operator", SAMPLE_FACTORIES)


def run_twice(sample):
    """All inputs are initializers, so the tests detect a pass that constant-folds the node."""
    variant = trials_of([sample])[0].variant
    session = tenonrt.InferenceSession(variant.build_model(constants=range(len(variant.inputs))).SerializeToString())
    return np.array([session.run(None, {})[0] for _ in range(2)])


def test_outputs_follow_the_distribution(operator):
    outputs = run_twice(SAMPLE_FACTORIES[operator](seed=1.0))
    (mean, variance) = MEANS_AND_VARIANCES[operator]
    assert outputs.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / outputs.size))
    assert outputs.var() == pytest.approx(variance, rel=0.03)


def test_seeded_node_repeats_across_sessions_but_not_across_runs(operator):
    first, same_seed, other_seed = (run_twice(SAMPLE_FACTORIES[operator](seed=seed)) for seed in (7.0, 7.0, -8.0))
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)
    assert not np.array_equal(*first)


def test_global_seed_makes_unseeded_nodes_reproducible(operator):
    def run_with_global_seed(seed):
        tenonrt.set_seed(seed)
        return run_twice(SAMPLE_FACTORIES[operator]())

    assert np.array_equal(run_with_global_seed(3), run_with_global_seed(3))
    assert not np.array_equal(run_with_global_seed(3), run_with_global_seed(4))


def test_unseeded_runs_differ(operator):
    first = run_twice(SAMPLE_FACTORIES[operator]())
    second = run_twice(SAMPLE_FACTORIES[operator]())
    assert not np.array_equal(first, second)
    assert not np.array_equal(*first)
