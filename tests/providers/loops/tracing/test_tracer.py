"""What the tracer supports, and what it leaves to other providers."""

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import Unknown
from tenonrt_loops.tracing.namespace import TracingNamespace
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats


@pytest.mark.parametrize("read", [bool, float, np.asarray, list, lambda x: x[0], lambda x: x.xp.library])
def test_reading_a_traced_array_is_unsupported(read):
    with pytest.raises(Unknown):
        read(TracingNamespace().arange(4))


def test_operands_are_not_promoted():
    xp = TracingNamespace()
    for other in (xp.constant([1, 2], np.float32), 0.5):
        with pytest.raises(TypeError):
            xp.arange(2) + other


def test_a_branch_on_a_specialized_input_is_compiled_with_its_own_shapes():
    source = build_model("""(float[n,m] x, bool c) => (float[] y) { y = If (c) <
        then_branch = t () => (float[] a) { a = Concat <axis=0> (x, x) },
        else_branch = e () => (float[] b) { b = ReduceSum <keepdims=0> (x) }> }""")
    assert_matches_reference(source, [{"x": generate_floats(3, 2), "c": np.array(taken)} for taken in (True, False)])


def test_a_loop_whose_state_changes_rank_runs_its_body_from_python():
    source = build_model("""(float[n] x) => (float[] y) <int64 m = {3}, int64[1] axes = {0}> { y = Loop (m, , x) <
        body = b (int64 i, bool on, float[] p) => (bool again, float[] q) {
        again = Identity(on)  q = Unsqueeze(p, axes) }> }""")
    with pytest.raises(tenonrt.errors.NotImplemented, match="Loop"):
        create_compiled_session(source).run(None, {"x": generate_floats(2)})
    (result,) = tenonrt.InferenceSession(source).run(None, {"x": generate_floats(2)})
    np.testing.assert_array_equal(result, generate_floats(2).reshape(1, 1, 1, 2), strict=True)
