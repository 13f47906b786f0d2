"""The hash table of Unique and the dynamic programming of DynamicTimeWarping, against other implementations."""

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import REFERENCE, build_model, create_compiled_session
from tests.support.dynamic_runs import assert_runs_match_onnxruntime

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("length", ["n", 5000])
def test_unsorted_unique_agrees_with_onnxruntime(length):
    source = build_model(f"""(int64[{length}] x) => (int64[] y, int64[] i, int64[] j, int64[] c) {{
        y, i, j, c = Unique <sorted=0> (x) }}""")
    limits = np.iinfo(np.int64)
    runs = [
        RNG.integers(-900, 900, 5000),
        np.arange(5000) << 48,
        np.zeros(5000, np.int64),
        RNG.choice([limits.min, limits.max, -1, 0], 5000),
    ]
    if length == "n":
        runs += [np.arange(count) // 2 for count in (1, 2, 3)]
    assert_runs_match_onnxruntime(create_compiled_session(source), source, [{"x": x} for x in runs])


@pytest.mark.parametrize("values", [[0, 1], [-3, 0.5, 2, 7], [0, 1, 2, 3, 4, np.inf, -np.inf, np.nan]])
def test_a_warping_path_with_ties_and_special_values_agrees_with_the_reference(values):
    source = build_model("(float[m,n] x) => (y) { y = com.microsoft.DynamicTimeWarping(x) }")
    shapes = [(1, 1), (1, 9), (9, 1), (13, 40), (40, 13), *[(3, 4)] * 20]
    runs = [RNG.choice(np.float32(values), shape) for shape in shapes]
    oracle = tenonrt.InferenceSession(source, providers=[REFERENCE])
    session = create_compiled_session(source)
    for x in runs:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], oracle.run(None, {"x": x})[0], strict=True)
