"""The interpreter caches a node's checks. A cache entry must serve only the inputs that it is valid for."""

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import TensorType, operator
from tests.support.compiler import build_options
from tests.support.models import assert_same, create_session, generate_normal_floats, to_int64


def test_a_rule_that_reads_elements_runs_again_when_they_change():
    session = create_session("g (float[6] x, int64[2] s) => (y) { t = Abs(s)  y = Reshape(x, t) }")
    for shape in ([2, 3], [3, 2], [2, 3], [1, 6]) * 2:
        assert_same(
            session.run(None, {"x": generate_normal_floats(6), "s": to_int64(shape)}),
            [generate_normal_floats(6).reshape(shape)],
        )


@pytest.mark.parametrize("shape", [(), (5,), (2, 0), (2, 3, 2)])
def test_a_data_dependent_shape_is_not_cached(shape):
    session = create_session("g (float[] x) => (y) { y = NonZero(x) }")
    rng = np.random.default_rng(0)
    for _ in range(4):
        x = rng.choice(np.float32([0, -0.0, 2, np.nan]), shape)
        assert_same(session.run(None, {"x": x}), [np.argwhere(x).T])


@pytest.mark.parametrize(
    "feeds", [{"x": generate_normal_floats(4)}, {"x": to_int64([1, 2, 3])}, {"z": generate_normal_floats(3)}, {}]
)
def test_later_runs_check_their_feeds(feeds):
    session = create_session("g (float[3] x) => (y) { y = Neg(x) }")
    session.run(None, {"x": generate_normal_floats(3)})
    with pytest.raises((tenonrt.InvalidArgument, ValueError), match="'x'"):
        session.run(None, feeds)


@pytest.mark.parametrize(
    ("invalid_output", "message"),
    [(np.array(["a"], object), "shape"), (np.zeros(2), "double"), (np.array(["a", 1], object), "int objects")],
)
def test_an_invalid_output_is_detected_in_a_cached_call(invalid_output, message):
    outputs = [invalid_output, *[np.array(["a", "b"], object)] * 3]
    rule_calls = []

    def infer_shape(x):
        rule_calls.append(x.shape)
        return TensorType(object, [2])

    settings = build_options()
    settings.register_custom_ops_library(
        operator("Odd", domain="local", shape=infer_shape)(lambda xp, x: outputs.pop())
    )
    session = create_session("g (float[3] x) => (y) { y = local.Odd(x) }", settings=settings)
    session.run(None, {"x": generate_normal_floats(3)})
    rule_calls.clear()
    for scale in (2, 3):
        session.run(None, {"x": scale * generate_normal_floats(3)})
    with pytest.raises(tenonrt.errors.Fail, match=message):
        session.run(None, {"x": generate_normal_floats(3)})
    assert not rule_calls


def test_a_compiled_step_between_interpreted_nodes_is_checked_in_every_run():
    model = "g (float[n] x, int64[1] i) => (a, y) { u = Unique(x)  a = Gather(u, i)  y = NonZero(a) }"
    session = create_session(model, ["CPUExecutionProvider"])
    all_results = []
    for size in (3, 4, 3, 20_000):
        all_results.append(session.run(None, {"x": np.arange(size, dtype=np.float32), "i": to_int64([-1])}))
        with pytest.raises(tenonrt.InvalidArgument, match=f"index {size} is outside"):
            session.run(None, {"x": np.arange(size, dtype=np.float32), "i": to_int64([size])})
    for results, last in zip(all_results, (2, 3, 2, 19_999)):
        assert_same(results, [np.float32([last]), to_int64([[0]])])
