"""The operator samples. Run all trials of one family or operator with `-m full -k "Reference and logic"`."""

import random

import pytest

import tenonrt
from tenonrt_testing import check_trials, trials_of
from tenonrt_testing.samples import get_samples_by_operator

SAMPLES_BY_OPERATOR = get_samples_by_operator()
pytestmark = [
    pytest.mark.parametrize("operator", SAMPLES_BY_OPERATOR),
    pytest.mark.parametrize("provider", tenonrt.get_available_providers()),
]


def test_random_subset_of_trials(provider, operator):
    """Runs one trial of every sample on the reference provider, and of two samples on each compiling provider."""
    rng = random.Random(operator + provider)
    samples = (
        SAMPLES_BY_OPERATOR[operator]
        if provider == "ReferenceExecutionProvider"
        else rng.choices(SAMPLES_BY_OPERATOR[operator], k=2)
    )
    check_trials([rng.choice(trials_of([sample])) for sample in samples], provider)


@pytest.mark.full
def test_all_trials(provider, operator):
    check_trials(trials_of(SAMPLES_BY_OPERATOR[operator]), provider)
