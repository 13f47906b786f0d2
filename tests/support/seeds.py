"""Seeds for property tests."""

import pytest


def list_seeds(quick_count, full_count):
    """The first `quick_count` always run, and the rest are marked `full`."""
    slow_seeds = [pytest.param(seed, marks=pytest.mark.full) for seed in range(quick_count, full_count)]
    return [*range(quick_count), *slow_seeds]
