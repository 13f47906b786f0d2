"""A first run compiles nothing that the load could have."""

import numpy as np
import pytest

import tenonrt
from tenonrt._planning import planner
from tests.support.compiler import build_model, generate_floats
from tests.support.dynamic_runs import assert_runs_match_onnxruntime

MERGED_DECODER = build_model(
    """(bool[1] use_cache, float[b,n] x, float[b,m] past) => (float[] y) {
        y = If(use_cache) <then_branch = t () => (float[] u) { u = Concat<axis=1>(past, x) },
            else_branch = f () => (float[] v) { v = Neg(x) }> }"""
)


@pytest.fixture
def replanned_inputs(monkeypatch):
    """Gets the inputs of each run that matches no plan."""
    recorded_inputs = []
    replan = planner.Planner._replan

    def record_replan(self, inputs):
        recorded_inputs.append(inputs)
        return replan(self, inputs)

    monkeypatch.setattr(planner.Planner, "_replan", record_replan)
    return recorded_inputs


def test_the_load_plans_both_values_of_a_flag(replanned_inputs):
    x = generate_floats(2, 3)
    runs = [
        {"use_cache": np.array([False]), "x": x, "past": generate_floats(1, 0)},  # A placeholder of another batch size.
        {"use_cache": np.array([True]), "x": x, "past": generate_floats(2, 5)},
    ]
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(MERGED_DECODER), MERGED_DECODER, runs)
    assert not replanned_inputs


def test_a_flag_beside_a_fed_shape_is_specialized_by_the_run():
    source = build_model(
        """(bool flag, float[n] x, int64[2] shape) => (float[] y) { r = Reshape(x, shape)
            y = If(flag) <then_branch = t () => (float[] u) { u = Concat<axis=1>(r, r) },
                else_branch = f () => (float[] v) { v = Neg(r) }> }"""
    )
    runs = [
        {"flag": np.array(flag), "x": generate_floats(6), "shape": np.array(shape)}
        for flag, shape in [(True, [2, 3]), (False, [2, 3]), (True, [3, 2])]
    ]
    assert_runs_match_onnxruntime(tenonrt.InferenceSession(source), source, runs)


@pytest.mark.parametrize("operands", ["x, edge", "edge, x"])
@pytest.mark.parametrize("start, end", [(-1, 2**63 - 1), (0, 1)])
def test_a_slice_of_one_row_is_expected_to_broadcast(operands, start, end, replanned_inputs):
    source = build_model(
        f"(float[n,3] x) => (float[] y) {{ edge = Slice(x, starts, ends) y = Sub({operands}) }}",
        starts=np.array([start]),
        ends=np.array([end]),
    )
    session = tenonrt.InferenceSession(source)
    assert_runs_match_onnxruntime(session, source, [{"x": generate_floats(n, 3)} for n in (5, 1, 2)])
    assert not replanned_inputs
    assert_runs_match_onnxruntime(session, source, [{"x": generate_floats(0, 3)}])
