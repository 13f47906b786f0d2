"""Compares an exported model's outputs with those of its source library."""

import numpy as np
import pytest

import tenonrt
from tests.benchmarks.accuracy import compute_relative_error

parametrize_providers = pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])


def build_feeds(session, inputs):
    return {arg.name: value for arg, value in zip(session.get_inputs(), inputs, strict=True)}


def assert_matches_source_library(model, provider, cases):
    """Each of `cases` pairs the model's inputs, in order, with the expected outputs. One session runs them all."""
    session = tenonrt.InferenceSession(model, providers=[provider])
    for inputs, expected in cases:
        for actual_output, expected_output in zip(
            session.run(None, build_feeds(session, inputs)), expected, strict=True
        ):
            _assert_output_close(actual_output, expected_output)


def _assert_output_close(actual, expected):
    if isinstance(expected, list):
        assert [list(row) for row in actual] == [list(row) for row in expected]
        actual, expected = (np.float32([list(row.values()) for row in rows]) for rows in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert compute_relative_error(actual, expected) < 1e-4
