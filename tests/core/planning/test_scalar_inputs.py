"""An input that is declared as a scalar takes a tensor of any shape, as in onnxruntime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tests.core.api.test_run_sequences import create_numpy_routes
from tests.support.compiler import REFERENCE
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

CPU = "CPUExecutionProvider"
SHAPES = [(), (1,), (1,), (1,), (3,), (), (1, 1), (2, 3), (0,), (1,)]
NEGATE = "g (float x) => (float y, float z) { y = Neg(x)  z = Abs(x) }"


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[1:]], ids=["scalar first", "vector first"])
def test_every_route_agrees_with_onnxruntime(provider, shapes):
    session = create_session(NEGATE, [provider])
    routes = create_numpy_routes(session)
    arrays = {shape: np.zeros(shape, np.float32) for shape in shapes}
    for step, shape in enumerate(shapes):
        arrays[shape][...] = step + 1
        feeds = {"x": arrays[shape]}
        expected = create_onnxruntime_session(NEGATE).run(None, feeds)
        for route in routes.values():
            assert_same(route(session, feeds, expected), expected)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Range(zero, x, one)",
        "y = Gather(table, x)",
        "y = Unsqueeze(x, axes)",
        "y = Shape(x)",
        "s = Shape(one)  r = Reshape(x, s)  y = Neg(r)",
        "c = Greater(x, one)  y = If (c) <then_branch = a () => (int64[] p) { p = Neg(x) }, "
        "else_branch = b () => (int64[] q) { q = Abs(x) }>",
    ],
)
def test_no_pass_relies_on_the_declared_rank(tmp_path, nodes):
    """onnxruntime's own passes do rely on it, so they are off."""
    constants = {"zero": to_int64(0), "one": to_int64(1), "axes": to_int64([0]), "table": to_int64([5, 6, 7, 8])}
    path = tmp_path / "model.onnx"
    onnx.save(parse_model(f"g (int64 x) => (int64[] y) {{ {nodes} }}", **constants), path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    oracle = onnxruntime.InferenceSession(path, options)
    session = create_session(path, [CPU])
    for candidate in (session, pickle.loads(pickle.dumps(session))):
        for x in (to_int64([3]), to_int64(2), to_int64([1])):
            assert_same(candidate.run(None, {"x": x}), oracle.run(None, {"x": x}))


def test_an_overridable_scalar_initializer_takes_a_vector():
    model = parse_model("g (float[n] x, float gain) => (float[n] y) { y = Mul(x, gain) }", gain=np.array(2, np.float32))
    session = create_session(model, [CPU])
    for override in ({"gain": np.float32([3])}, {}, {"gain": generate_normal_floats(4)}):
        feeds = {"x": generate_normal_floats(4), **override}
        assert_same(session.run(None, feeds), create_onnxruntime_session(model).run(None, feeds))


def test_a_node_that_needs_one_element_rejects_more():
    session = create_session(
        parse_model("g (int64 x) => (int64[n] y) { y = Range(one, x, one) }", one=to_int64(1)), [CPU]
    )
    with pytest.raises(tenonrt.InvalidArgument, match=r"Range.*'limit'"):
        session.run(None, {"x": to_int64([3, 4])})
    assert_same(session.run(None, {"x": [3]}), [to_int64([1, 2])])


def test_an_input_of_rank_one_still_rejects_a_scalar():
    with pytest.raises(tenonrt.InvalidArgument, match=r"rank 0.*expects rank 1"):
        create_session("g (float[1] x) => (float[1] y) { y = Neg(x) }").run(None, {"x": np.float32(1)})
