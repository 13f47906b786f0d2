"""The generators behind the random operators: on the fast path, across a fork, and over rows."""

import itertools
import multiprocessing

import numpy as np
import pytest

from tenonrt._ops import random
from tests.support.compiler import CPU
from tests.support.models import create_session


def test_a_model_with_a_random_node_takes_the_fast_path():
    session = create_session("g(float[N] x) => (y) {noise = RandomNormalLike(x) y = Add(x, noise)}", [CPU])
    feeds = {"x": np.zeros(8, np.float32)}
    session.run(None, feeds)
    (fast_path,) = session._runner.fast_paths.values()
    assert not np.array_equal(fast_path.run(feeds), fast_path.run(feeds))


def draw_number():
    return random.new_generator().random()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_repeat_the_stream_of_its_parent(monkeypatch):
    monkeypatch.setattr(random, "_seeds", itertools.repeat(None))
    draw_number()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(draw_number) != draw_number()


@pytest.mark.parametrize("sample_size", [1, 500])
def test_multinomial_draws_each_row_from_its_own_classes(sample_size):
    is_possible = np.array([[1, 0, 0, 0], [0, 0, 0, 1], [0, 1, 1, 0], [1, 0, 0, 0]], bool)
    session = create_session(f"g(float[4, 4] x) => (y) {{y = Multinomial<sample_size = {sample_size}>(x)}}")
    (classes,) = session.run(None, {"x": np.where(is_possible, 0, -np.inf).astype(np.float32)})
    assert np.take_along_axis(is_possible, classes, 1).all()


def test_a_uniform_range_may_span_all_of_float32():
    session = create_session("g() => (y) {y = RandomUniform<shape = [100], low = -3e38, high = 3e38>()}")
    assert np.isfinite(session.run(None, {})[0]).all()
