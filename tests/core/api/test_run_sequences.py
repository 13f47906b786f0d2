"""Every way of running gives a fresh reference session's results, whatever was run, updated or bound before.

A plan may be specialized on the values of small inputs, so each model here has inputs whose values decide a shape.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import tenonrt
from tenonrt import OrtValue, OrtValueVector
from tenonrt.transformers.io_binding_helper import CudaSession, GpuBindingManager, IOBindingHelper
from tests.support.models import assert_same, create_session, parse_model, to_int64

CPU = "CPUExecutionProvider"
STEP_COUNT = 24
TIMEOUT_SECONDS = 120
X_SHAPES = [(4, 6), (6, 4), (6, 6), (12, 2)]


class Case(NamedTuple):
    inputs: str
    """The declarations of the inputs other than `x`."""
    nodes: str
    draw_values: Callable
    """Maps a random generator to a value for each of `inputs`. Their shapes may vary too."""

    def serialize_model(self):
        graph = f"g (float[n, m] x, {self.inputs}) => (float[] y, float[] z) {{ {self.nodes}  y = Abs(t)  z = Neg(x) }}"
        return parse_model(graph, zero=to_int64(0), one=to_int64(1)).SerializeToString()


def draw_one_of(**choices):
    return lambda rng: {name: np.array(values[rng.integers(len(values))]) for name, values in choices.items()}


def draw_window(rng):
    """Both bounds move together, so that a stale result has the expected shape."""
    first = rng.integers(3)
    return {"first": to_int64([first]), "last": to_int64([first + 2])}


def format_if(then_node, else_node):
    branches = f"then_branch = a () => (float[] p) {{ p = {then_node} }}, "
    branches += f"else_branch = b () => (float[] q) {{ q = {else_node} }}"
    return f"t = If <{branches}> (condition)"


BODY_INPUTS = "b (int64 i, bool c, float[] p)"
CASES = {
    "slice window": Case("int64[1] first, int64[1] last", "t = Slice(x, first, last)", draw_window),
    "slice bounds, axes and steps": Case(
        "int64[1] first, int64[1] last, int64[1] axes, int64[1] steps",
        "t = Slice(x, first, last, axes, steps)",
        draw_one_of(first=[[0], [1]], last=[[2], [9]], axes=[[0], [1]], steps=[[1], [2]]),
    ),
    "computed bound": Case(
        "int64[1] first", "last = Add(first, one)  t = Slice(x, first, last)", draw_one_of(first=[[0], [1], [2], [3]])
    ),
    "reduction axes": Case("int64[k] axes", "t = ReduceMax(x, axes)", draw_one_of(axes=[[0], [1], [-1], [0, 1]])),
    "unsqueeze axes": Case("int64[1] axes", "t = Unsqueeze(x, axes)", draw_one_of(axes=[[0], [1], [2]])),
    "cumulative axis": Case("int64 axis", "t = CumSum(x, axis)", draw_one_of(axis=[0, 1])),
    "k": Case("int64[1] k", "t, i = TopK <axis = 0> (x, k)", draw_one_of(k=[[1], [2], [3], [4]])),
    "shape": Case(
        "int64[k] shape", "t = Reshape(x, shape)", draw_one_of(shape=[[2, -1], [-1, 2], [3, -1], [4, -1], [-1, 2, 2]])
    ),
    "expanded shape": Case("int64[3] shape", "t = Expand(x, shape)", draw_one_of(shape=[[1, 1, 1], [2, 1, 1]])),
    "pads": Case("int64[4] pads", "t = Pad(x, pads)", draw_one_of(pads=[[1, 0, 0, 0], [0, 0, 1, 0], [0, 2, 0, 1]])),
    "repeats": Case("int64[2] repeats", "t = Tile(x, repeats)", draw_one_of(repeats=[[1, 2], [2, 1], [1, 1]])),
    "scales": Case(
        "float[2] scales", 't = Resize(x, "", scales)', draw_one_of(scales=np.float32([[1, 2], [2, 1], [1, 0.5]]))
    ),
    "range limit": Case("int64 limit", "r = Range(zero, limit, one)  t = Gather(x, r)", draw_one_of(limit=[0, 1, 3])),
    "condition": Case("bool condition", format_if("Relu(x)", "Floor(x)"), draw_one_of(condition=[True, False])),
    "condition of a shape": Case(
        "bool condition", format_if("Transpose(x)", "Concat <axis = 0> (x, x)"), draw_one_of(condition=[True, False])
    ),
    "trip count": Case(
        "int64 count",
        f't = Loop <body = {BODY_INPUTS} => (bool d, float[] q) {{ d = Identity(c)  q = Add(p, x) }}> (count, "", x)',
        draw_one_of(count=[0, 1, 2, 3]),
    ),
    "trip count of a scan output": Case(
        "int64 count",
        f"s, t = Loop <body = {BODY_INPUTS} => (bool d, float[] q, float[] r) "
        '{ d = Identity(c)  q = Add(p, x)  r = Neg(q) }> (count, "", x)',
        draw_one_of(count=[1, 2, 3]),
    ),
    "bound of an unbacked dim": Case(
        "int64[1] first, int64[1] last",
        "i = NonZero(x)  f = Cast <to = 1> (i)  r = Transpose(f)  t = Slice(r, first, last)",
        draw_window,
    ),
    "bound after a graph break": Case(
        "int64[1] first, int64[1] last",
        "i = NonZero(x)  m = ReduceMax(i)  lowest = Constant <value_int = 0> ()  k = Min(m, lowest) "
        "axis = Squeeze(k)  r = CumSum(x, axis)  t = Slice(r, first, last)",
        draw_window,
    ),
}


def run_on_arrays(session, feeds, expected):
    return session.run(None, feeds)


def run_on_ort_values(session, feeds, expected):
    values = {name: OrtValue.ortvalue_from_numpy(feed) for name, feed in feeds.items()}
    return [value.numpy() for value in session.run_with_ort_values(None, values)]


def run_on_value_vector(session, feeds, expected):
    fetches = OrtValueVector(OrtValue.ortvalue_from_numpy(np.empty_like(array)) for array in expected)
    values = list(map(OrtValue.ortvalue_from_numpy, feeds.values()))
    session.run_with_ortvaluevector(None, list(feeds), values, ["y", "z"], fetches, [])
    return [value.numpy() for value in fetches]


def run_asynchronously(session, feeds, expected):
    future = Future()
    session.run_async(None, feeds, lambda results, user_data, error: future.set_result((results, error)), None)
    results, error = future.result(TIMEOUT_SECONDS)
    assert not error
    return results


def bind_array(binding, name, array):
    binding.bind_cpu_input(name, array)


def bind_value(binding, name, array):
    binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))


def bind_pointer(binding, name, array):
    binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)


def bind_output_device(binding, name, array):
    binding.bind_output(name)


def bind_output_value(binding, name, array):
    binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))


def bind_output_pointer(binding, name, array):
    binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)


class BindingRoute:
    """Rebinds only an input whose array was replaced, and an output buffer whose shape no longer fits."""

    def __init__(self, session, bind_input, bind_output, run_options=None):
        self.binding = session.io_binding()
        self.bind_input = bind_input
        self.bind_output = bind_output
        self.run_options = run_options
        self.bound_arrays = {}

    def __call__(self, session, feeds, expected):
        for name, feed in feeds.items():
            if self.bound_arrays.get(name) is not feed:
                self.bound_arrays[name] = feed
                self.bind_input(self.binding, name, feed)
        has_buffers = self.bind_output is not bind_output_device
        for name, array in zip("yz", expected):
            if name not in self.bound_arrays or (has_buffers and self.bound_arrays[name].shape != array.shape):
                self.bound_arrays[name] = np.empty(array.shape, array.dtype)
                self.bind_output(self.binding, name, self.bound_arrays[name])
            self.bound_arrays[name].fill(np.nan)
        session.run_with_iobinding(self.binding, self.run_options)
        return [self.bound_arrays[name] for name in "yz"] if has_buffers else self.binding.copy_outputs_to_cpu()


def create_numpy_routes(session):
    routes = {run.__name__: run for run in (run_on_arrays, run_on_ort_values, run_on_value_vector, run_asynchronously)}
    for bind_input in (bind_array, bind_value, bind_pointer):
        for bind_output in (bind_output_device, bind_output_value, bind_output_pointer):
            routes[f"{bind_input.__name__}, {bind_output.__name__}"] = BindingRoute(session, bind_input, bind_output)
    routes["binding with run options"] = BindingRoute(session, bind_array, bind_output_value, tenonrt.RunOptions())
    return routes


def create_torch_routes(session):
    torch = pytest.importorskip("torch")

    def run_helper(get_helper, session, feeds, expected):
        shapes = {name: array.shape for name, array in [*feeds.items(), *zip("yz", expected)]}
        outputs = get_helper(shapes).infer({name: torch.from_numpy(feed) for name, feed in feeds.items()})
        return [outputs[name].numpy() for name in "yz"]

    rebinding_helper = CudaSession(session, "cpu")
    fixed_helpers = {}

    def get_rebinding_helper(shapes):
        rebinding_helper.allocate_buffers(shapes)
        return rebinding_helper

    def get_fixed_helper(shapes):
        """It copies each feed into a tensor that stays bound."""
        helper = fixed_helpers.setdefault(tuple(shapes.items()), CudaSession(session, "cpu", enable_cuda_graph=True))
        helper.allocate_buffers(shapes)
        return helper

    manager = GpuBindingManager(session, "cpu", max_cuda_graphs=2)
    return {
        "CudaSession": partial(run_helper, get_rebinding_helper),
        "CudaSession with fixed inputs": partial(run_helper, get_fixed_helper),
        "GpuBindingManager": partial(run_helper, partial(manager.get_binding, use_cuda_graph=True)),
    }


def draw_feeds(rng, case, x_shape):
    return {"x": rng.integers(-9, 10, x_shape).astype(np.float32), **case.draw_values(rng)}


def change_feeds(rng, case, feeds):
    """Returns the name of the change. An update keeps each array whose shape stays."""
    change = rng.choice(["none", "update", "replace", "reshape"], p=[0.15, 0.6, 0.15, 0.1])
    if change == "none":
        return change
    x_shape = X_SHAPES[rng.integers(len(X_SHAPES))] if change == "reshape" else feeds["x"].shape
    for name, array in draw_feeds(rng, case, x_shape).items():
        if array.shape != feeds[name].shape or (change == "replace" and rng.random() < 0.5):
            feeds[name] = array
        else:
            feeds[name][...] = array
    return change


def check_sequence(case, seed, create_routes):
    rng = np.random.default_rng(seed)
    model = case.serialize_model()
    session = create_session(model, [CPU])
    routes = create_routes(session)
    feeds = draw_feeds(rng, case, X_SHAPES[rng.integers(len(X_SHAPES))])
    # A binding takes its fast path from the third run on, and only with the session's first plan.
    for step in range(STEP_COUNT):
        change = change_feeds(rng, case, feeds) if step >= 3 else "none"
        original_feeds = {name: feed.copy() for name, feed in feeds.items()}
        expected = create_session(model).run(None, original_feeds)
        for route_name in rng.permutation(list(routes)):
            actual = routes[route_name](session, feeds, expected)
            for pair in zip([*actual, *feeds.values()], [*expected, *original_feeds.values()], strict=True):
                np.testing.assert_array_equal(*pair, f"{route_name}, step {step}, after {change}", strict=True)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("create_routes", [create_numpy_routes, create_torch_routes], ids=["numpy", "torch"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_route_agrees_with_a_fresh_reference_session(case, create_routes, seed):
    check_sequence(case, seed, create_routes)


@pytest.mark.parametrize("bound_first", [0, 2])
def test_a_binding_takes_the_fast_path_whenever_the_specialized_values_match(monkeypatch, bound_first):
    session = create_session(CASES["slice window"].serialize_model(), [CPU])
    feeds = {"x": np.arange(24, dtype=np.float32).reshape(4, 6), "first": to_int64([0]), "last": to_int64([2])}
    session.run(["y", "z"], feeds)
    route = BindingRoute(session, bind_array, bind_output_value)

    def run_window(first):
        feeds["first"][0] = first
        feeds["last"][0] = first + 2
        expected = [feeds["x"][first : first + 2], -feeds["x"]]
        assert_same(route(session, feeds, expected), expected)

    for first in (bound_first, bound_first, 1):
        run_window(first)
    monkeypatch.setattr(session._runner, "run", lambda *arguments: pytest.fail("The run took the general path."))
    run_window(0)


def test_a_prepared_decoder_binding_reads_updated_values():
    torch = pytest.importorskip("torch")
    graph = """g (int64[n] input_ids, int64[1] position_ids) => (int64[1] y) <int64[1] one = {1}> {
        last = Add(position_ids, one)  token = Slice(input_ids, position_ids, last)  y = Neg(token) }"""
    session = create_session(graph, [CPU])
    position = torch.tensor([0])
    shapes = {"y": [1]}
    buffers = IOBindingHelper.get_output_buffers(session, shapes, "cpu")
    binding = IOBindingHelper.prepare_io_binding(session, torch.arange(8), position, None, None, buffers, shapes)
    for index in (0, 0, 0, 1, 2, 3, 4, 5, 0):
        position[0] = index
        session.run_with_iobinding(binding)
        assert_same(IOBindingHelper.get_outputs_from_io_binding_buffer(session, buffers, shapes), [to_int64([-index])])


def test_an_output_bound_over_a_specialized_input_decides_the_next_run():
    graph = """g (float[n] x, int64[1] first) => (float[1] y, int64[1] last) <int64[1] one = {1}> {
        last = Add(first, one)  element = Slice(x, first, last)  y = Neg(element) }"""
    session = create_session(graph, [CPU])
    cursor = OrtValue.ortvalue_from_numpy(to_int64([0]))
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.arange(8, dtype=np.float32))
    binding.bind_ortvalue_input("first", cursor)
    binding.bind_output("y")
    binding.bind_ortvalue_output("last", cursor)
    for _ in range(2):
        cursor.update_inplace(to_int64([0]))
        for index in range(7):
            session.run_with_iobinding(binding)
            assert_same(binding.copy_outputs_to_cpu(), [np.float32([-index]), to_int64([index + 1])])
